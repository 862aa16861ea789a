# The tests of the HTML pages open them in Chromium.
if ! command -v chromium >/dev/null; then
    apt_install chromium fonts-dejavu-core
fi
