#!/usr/bin/env bash
# Runs the GPU tests and chosen benchmarks on a host without a network, from a wheel built elsewhere.
set -euo pipefail

usage() {
  cat <<'USAGE'
usage: scripts/gpu_host.sh [--out DIR] [--tests EXPR | --no-tests] WHEEL ["COMMAND" ...]

  WHEEL           from `make wheel`; it is installed into a temporary folder
  COMMAND         arguments for hemibit, such as "bench fpx" or "compare --shape llama-3-8b"
  --out DIR       where the logs go (default: build/gpu_host)
  --tests EXPR    only the GPU tests that match this pytest -k expression
  --no-tests      only the commands

The host's python3 needs torch, transformers, typer, rich, pytest, pytest-timeout, hypothesis and safetensors.
The tests of transformers' device_map are skipped without accelerate.
USAGE
}

root=$(cd "$(dirname "$0")/.." && pwd)
out=$root/build/gpu_host
selection=""
run_tests=true
while [[ ${1:-} == --* ]]; do
  case $1 in
    --out) out=${2:?--out needs a folder} && shift ;;
    --tests) selection=${2:?--tests needs an expression} && shift ;;
    --no-tests) run_tests=false ;;
    --help) usage && exit 0 ;;
    *) usage >&2 && exit 2 ;;
  esac
  shift
done
[[ -f ${1:-} ]] || { usage >&2 && exit 2; }

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m pip install --quiet --no-index --no-deps --no-compile --root-user-action=ignore --target "$site" "$1"
shift
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
mkdir -p "$out"

status=0
if $run_tests; then
  # HEMIBIT_REQUIRE_GPU turns the skips of a host without a usable GPU into failures.
  HEMIBIT_REQUIRE_GPU=1 python3 -m pytest "$root/tests/python" -q -m gpu -k "$selection" --tb=short \
    -p no:cacheprovider -o timeout_method=thread --timeout 120 2>&1 | tee "$out/tests.log" || status=1
fi
index=0
for command in "$@"; do
  read -ra words <<<"$command"
  index=$((index + 1))
  python3 -m hemibit "${words[@]}" | tee "$out/command$index.log" || status=1
done
exit $status
