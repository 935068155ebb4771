#!/usr/bin/env bash
# The entry point of a bundle made by `cargo xtask bundle --candle`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

usage() {
  echo "usage: $0 test [ARGS] | sanitize [ARGS] | bench [ARGS] | example llama [ARGS]" >&2
  exit 2
}

[ $# -gt 0 ] || usage
command=$1
shift
case $command in
  test | sanitize) packed=$here/bin/gpu.gz ;;
  bench) packed=$here/bin/decode.gz ;;
  example)
    if [ $# -eq 0 ] || [ ! -f "$here/examples/$1.gz" ]; then usage; fi
    packed=$here/examples/$1.gz
    shift
    ;;
  *) usage ;;
esac

unpacked=$(mktemp -d)
trap 'rm -r "$unpacked"' EXIT
program=$unpacked/$(basename "$packed" .gz)
gzip --decompress <"$packed" >"$program"
chmod +x "$program"

# candle links cuBLAS and cuRAND, which the loader may not look for in the toolkit.
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64
missing=$(ldd "$program" | awk '/not found/ { printf " %s", $1 }')
if [ -n "$missing" ]; then
  echo "error: this bundle needs an NVIDIA driver and CUDA 13's libraries, and the loader does not find$missing;" \
    "set CUDA_HOME or LD_LIBRARY_PATH" >&2
  exit 1
fi

export RUST_TEST_THREADS=1
if [ "$command" = sanitize ]; then
  # Tests provoke driver errors on purpose, so only memory errors count. The full-size model is too slow here,
  # and the tool can deadlock when a thread ends while another is in the driver.
  [ $# -gt 0 ] || set -- --skip=full_size --skip=threads::
  compute-sanitizer --error-exitcode 1 --target-processes application-only --report-api-errors no "$program" "$@"
else
  "$program" "$@"
fi
