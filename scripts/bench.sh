#!/usr/bin/env bash
# Reruns the benchmarks into benches/results.json, and redraws the docs' tables and chart. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/setup.sh"
setup bench
LAPGAN_RESULTS=benches/results.json env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE pytest benches -s "$@"
python benches/tables.py
