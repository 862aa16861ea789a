import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed: see .ci/reports.sh")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """Opens a page, which must fetch nothing, log no error, run no script and fit even a phone's width."""
    context = browser.new_context(offline=True)

    def opened(path):
        page, trouble = context.new_page(), []
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(path.as_uri())
        assert trouble == [] and page.locator("script, img, iframe, a, b").count() == 0
        for width in (400, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield opened
    context.close()
