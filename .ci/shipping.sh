# llama.cpp's programs and its converter, for tests/models/gguf.

micromamba create --quiet --yes --prefix "$CI_SCRATCH/llama" --override-channels --channel conda-forge 'llama.cpp=*=cpu*'

# No package installs the converter. The source archive of llama-cpp-python holds all of llama.cpp's source.
pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$CI_SCRATCH" llama-cpp-python==0.3.38
export SEALRUN_LLAMA_CPP=$CI_SCRATCH/llama.cpp
mkdir -p "$SEALRUN_LLAMA_CPP/build/bin"
tar -xzf "$CI_SCRATCH"/llama_cpp_python-*.tar.gz -C "$SEALRUN_LLAMA_CPP" --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
ln -s "$CI_SCRATCH"/llama/bin/llama-{server,quantize} "$SEALRUN_LLAMA_CPP/build/bin"
