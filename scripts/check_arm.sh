#!/usr/bin/env bash
# Cross-compiles the core for aarch64 and runs the op tests on it under qemu. Arguments go to pytest.
# For Debian on x86-64, with g++-aarch64-linux-gnu, qemu-user, and an environment that has pybind11 and CMake.
set -euo pipefail
cd "$(dirname "$0")/.."
build="$PWD/build/aarch64" version=$(/usr/bin/python3 -c 'import sys; print(*sys.version_info[:2], sep=".")')
root="$build/root" site="$build/site"

if [ ! -d "$site/torch" ]; then
  mkdir -p "$build/apt/lists/partial" "$build/apt/archives/partial" && touch "$build/apt/status"
  apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$build/apt/lists"
    "-oDir::State::status=$build/apt/status" "-oDir::Cache=$build/apt" -oDebug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends "python$version" "libpython$version-dev" libstdc++6 libgomp1
  for package in "$build"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
  pip=(python -m pip install --quiet --no-compile --target "$site" --only-binary=:all: --python-version "$version"
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
  "${pip[@]}" numpy pytest hypothesis opencv-python-headless typer sympy networkx jinja2 fsspec filelock typing-extensions
  # The last torch whose aarch64 wheel needs no CUDA libraries. The ops use nothing newer.
  "${pip[@]}" --no-deps torch==2.10.0
fi

cmake -S . -B "$build/core" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" -DLAPGAN_CUDA=off \
  -DPython_EXECUTABLE=/usr/bin/python3 -DPython_INCLUDE_DIR="$root/usr/include/python$version" \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" >/dev/null
cmake --build "$build/core" --parallel "$(nproc)" >/dev/null
cp -r lapgan_fast lapgan_fast_cli "$site"
cp "$build"/core/_core*.so "$site/lapgan_fast/_core.so"
PYTHONPATH="$site" qemu-aarch64 -L "$root" "$root/usr/bin/python$version" -P -m pytest -q -p no:cacheprovider \
  tests/pyramid/test_values.py tests/pyramid/test_loss.py tests/parzen/test_contract.py tests/parzen/test_cases.py \
  -k baseline "$@"
