#!/usr/bin/env bash
# The entry point of a bundle made by `cargo xtask bundle`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

usage() {
  echo "usage: $0 test [ARGS] | sanitize [ARGS] | bench [ARGS] | example NAME [ARGS]" >&2
  echo "examples: $(cd "$here/examples" && echo *)" >&2
  exit 2
}

# Tests provoke driver errors on purpose, so only memory errors and races count.
sanitize() {
  local tool=$1
  shift
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
    --target-processes application-only "$@"
}

# Tests share the device, and some hold it busy.
export CUDA_SUITE_BACKEND=gpu RUST_TEST_THREADS=1
export CUDA_SUITE_TEARDOWN=$here/bin/teardown

[ $# -gt 0 ] || usage
command=$1
shift
case $command in
  test)
    "$here/examples/devices"
    "$here/bin/suite" "$@"
    ;;
  sanitize)
    "$here/examples/devices"
    sanitize memcheck "$here/bin/suite" "$@"
    sanitize racecheck "$here/bin/suite" library_kernels::
    ;;
  bench) "$here/bin/bench" "$@" ;;
  example)
    [ $# -gt 0 ] && [ -f "$here/examples/$1" ] || usage
    "$here/examples/$1" "${@:2}"
    ;;
  *) usage ;;
esac
