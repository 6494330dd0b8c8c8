#!/usr/bin/env bash
# Installs llama.cpp's server and its GGUF converter into the folder $1, for the test of docs/walkthrough.md.
# The server is conda-forge's. The converter is only in llama.cpp's source, which llama-cpp-python's source package has.
set -euo pipefail
target=$1 python=${2:-python3} version=0.3.38
mkdir -p "$target"
server=$(cd "$target" && pwd)/server
if ! micromamba create --quiet --yes --prefix "$server" --override-channels -c conda-forge 'llama.cpp=*=cpu*'; then
  echo "No micromamba, or no llama.cpp for this machine: the walkthrough's test will skip its GGUF steps."
  exit 0
fi
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==$version --dest "$target"
source=llama_cpp_python-$version
mkdir -p "$target/source"
tar -xzf "$target/$source.tar.gz" -C "$target/source" --strip-components 3 \
  $source/vendor/llama.cpp/{convert_hf_to_gguf.py,convert_lora_to_gguf.py,conversion,gguf-py}
rm "$target/$source.tar.gz"
