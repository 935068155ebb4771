#!/usr/bin/env bash
# The nvcc of `cargo xtask candle`. PTX is compiled by $REAL_NVCC. candle's quantized and mixture-of-experts kernels,
# which are machine code and take most of its build, become empty objects. Their entry points are stubs.
set -euo pipefail

object= output= previous=
for argument; do
  if [ "$argument" = -c ]; then object=yes; fi
  if [ "$previous" = -o ]; then output=$argument; fi
  previous=$argument
done
if [ -n "$object" ]; then exec cc -c -x c /dev/null -o "$output"; fi
exec "$REAL_NVCC" "$@"
