#!/usr/bin/env bash
# Builds the core with GCC's sanitizers in build/, and runs the op tests on it, in the active environment.
#   scripts/sanitize.sh address   AddressSanitizer and UBSan, with AVX-512's vector width emulated on AVX2
#   scripts/sanitize.sh thread    ThreadSanitizer, on the CUDA kernel's body
set -euo pipefail
cd "$(dirname "$0")/.."
case "${1:-}" in
  address) sanitizers=address,undefined runtime=libasan.so chosen="(baseline or avx or cuda or thread_count) and not compile" ;;
  thread) sanitizers=thread runtime=libtsan.so chosen="cuda" ;;
  *) echo "usage: $0 address|thread" >&2; exit 2 ;;
esac
build="$PWD/build/$1"
cmake -S . -B "$build" -DLAPGAN_SANITIZE=$sanitizers -DLAPGAN_EMULATE_AVX512=ON -DLAPGAN_CUDA=off \
  -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" >/dev/null
cmake --build "$build" --parallel "$(nproc)" >/dev/null
# Python itself is not instrumented, so the runtime must be loaded first, and libstdc++ for it to see exceptions.
# Nor are the thread pools of torch and OpenCV, which would look like races.
LD_PRELOAD="$(g++ -print-file-name=$runtime) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
  TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1 python - "$build"/_core*.so "$chosen" "${@:2}" <<'PYTHON'
import importlib.util, sys

import pytest, torch

spec = importlib.util.spec_from_file_location("lapgan_fast._core", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(["-q", "--capture=sys", "tests/pyramid", "tests/gpu/test_tiles.py", "tests/parzen", "tests/models/test_native_layers.py", "-k", *sys.argv[2:]]))
PYTHON
