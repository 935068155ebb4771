#!/usr/bin/env bash
# The entry point of a bundle made by `cargo xtask bundle`, which may have only some of its parts.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

has() {
  case $1 in
    examples) [ -f "$here/examples/solver.gz" ] ;;
    *) [ -f "$here/bin/$1.gz" ] ;;
  esac
}

usage() {
  local part parts=()
  for part in suite libraries faults bench stress examples; do
    if has "$part"; then parts+=("$part"); fi
  done
  echo "usage: $0 test [ARGS] | sweep | sanitize [ARGS] | bench [ARGS] | stress [ARGS] | example NAME [ARGS]" >&2
  echo "this bundle has: ${parts[*]:-nothing}" >&2
  if has examples; then echo "examples: $(basename -s .gz "$here"/examples/*.gz | xargs)" >&2; fi
  exit 2
}

# Ends the script unless the bundle has at least one of these parts.
need() {
  local part
  for part; do
    if has "$part"; then return; fi
  done
  echo "error: this bundle lacks what \`$command\` runs; add it with \`cargo xtask bundle DIR $*\`" >&2
  exit 2
}

# As `has`, and says so if the part is skipped.
can_run() {
  has "$1" && return
  echo "skipped: \`$1\` is not in this bundle; add it with \`cargo xtask bundle DIR $1\`" >&2
  return 1
}

# The first argument names the run. One that fails is noted, so that the others still run.
unclean=
sanitize() {
  compute-sanitizer --error-exitcode 1 --target-processes application-only "${@:2}" || unclean+=" $1"
}

# Tests provoke driver errors on purpose, so only memory errors and races count there.
sanitize_tests() {
  sanitize "$1" --tool "$2" --report-api-errors no "$unpacked/bin/$3" "${@:4}"
}

# After each of these groups memcheck itself is slow at every launch, so each gets a process of its own.
conditional=(bodies:: conditional_facts:: conditionals:: edge_model:: foreign_steps:: gates:: nesting:: overlap::
  overlap_races:: program_refusals:: programs:: resuming:: scratch:: twins::)
counted=(checking:: loops:: profiles:: running::)
interop=(cache:: foreign_owners:: futures:: raw_graphs:: raw_handles:: traces::)
blocks=(import_model:: import_owners:: imports:: unimported::)
# These assert which calls wait for a held stream, and memcheck changes that.
waiting=(a_read_follows_every_kind_of_write a_stream_takes_1021_kernels a_thread_that_waits_for_room close_destroys_at_once
  no_executable_that_is_destroyed_at_once pinned_buffers_of_growing_sizes the_first_program_is_built
  a_stream_takes_hundreds_of_a_replays_launches a_try_leaves_room_for_the_copy)
# The first two are too slow under memcheck, the next two have loops that can fault only there, and the last races on purpose.
unfit=(eight_threads_that_launch_replays_with_loops program_model:: optimized_programs_give_the_interpreters_bits
  eight_threads_that_do_everything each_fails_without_the_wait)
# The examples that need no input file and no other library.
examples=(quickstart capture replay raw_graph solver)

unpacked=$(mktemp -d)
trap 'rm -r "$unpacked"' EXIT
mkdir "$unpacked"/{bin,examples}
shopt -s nullglob
for packed in "$here"/{bin,examples}/*.gz; do
  program=$unpacked/${packed#"$here"/}
  gzip --decompress <"$packed" >"${program%.gz}"
  chmod +x "${program%.gz}"
done

# Tests share the device, and some hold it busy.
export CUDA_SUITE_BACKEND=gpu RUST_TEST_THREADS=1
export CUDA_SUITE_TEARDOWN=$unpacked/bin/teardown CUDA_SUITE_NCCL_RANKS=$unpacked/bin/nccl_ranks

[ $# -gt 0 ] || usage
command=$1
shift
case $command in
  test)
    need suite libraries
    "$unpacked/examples/devices"
    if can_run suite; then
      "$unpacked/bin/suite" "$@"
      "$unpacked/bin/manual" --include-ignored "$@"
    fi
    if can_run libraries; then "$unpacked/bin/libraries" --ignored "$@"; fi
    ;;
  sweep)
    need faults
    "$unpacked/bin/faults" sweep::
    ;;
  sanitize)
    need suite libraries examples
    "$unpacked/examples/devices"
    if can_run examples; then
      for example in "${examples[@]}"; do
        echo "example $example"
        sanitize "$example" "$unpacked/examples/$example"
      done
    fi
    if can_run suite; then
      if [ $# -gt 0 ]; then
        sanitize_tests suite memcheck suite "$@"
      else
        sanitize_tests suite memcheck suite "${waiting[@]/#/--skip=}" "${unfit[@]/#/--skip=}" \
          "${conditional[@]/#/--skip=}" "${interop[@]/#/--skip=}" "${blocks[@]/#/--skip=}" "${counted[@]/#/--skip=}"
        sanitize_tests counted memcheck suite "${counted[@]}"
        sanitize_tests blocks memcheck suite "${blocks[@]}"
        sanitize_tests interop memcheck suite "${interop[@]}"
        sanitize_tests conditional memcheck suite "${conditional[@]}" "${waiting[@]/#/--skip=}" "${unfit[@]/#/--skip=}"
      fi
      sanitize_tests races racecheck suite library_kernels::
    fi
    if can_run libraries; then sanitize_tests cudarc memcheck libraries --ignored cudarc::; fi
    if [ -n "$unclean" ]; then
      echo "error: these failed under compute-sanitizer:$unclean" >&2
      exit 1
    fi
    ;;
  bench | stress)
    need "$command"
    "$unpacked/bin/$command" "$@"
    ;;
  example)
    [ $# -gt 0 ] || usage
    if [ ! -f "$unpacked/examples/$1" ]; then
      need examples
      usage
    fi
    "$unpacked/examples/$1" "${@:2}"
    ;;
  *) usage ;;
esac
