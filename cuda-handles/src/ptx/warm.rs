//! Gives a copy of another library's kernel a first step, in which it loads its small inputs into
//! the L1 cache.
//!
//! A kernel that takes a row with one warp misses the cache in each pass of its loop, one after the
//! other. This has all those misses at once. The loads are ordinary ones, behind the kernel's wait,
//! and nothing uses their values.

use super::{outline::Entry, rewrite::edited};

/// How many inputs it loads. Each is two further parameters of 8 bytes: its address and its size. A
/// first size of zero skips the step.
#[doc(hidden)]
pub const WARMED_INPUTS: usize = 2;

/// The most that it loads of each for each thread of a block.
#[doc(hidden)]
pub const WARMED_BYTES: usize = LOADS * SECTOR_BYTES;

const LOADS: usize = 8;
/// What the cache fetches for one load.
const SECTOR_BYTES: usize = 32;

/// The text of a module with its one kernel changed, unless that has no parameters or has such
/// names.
pub(super) fn with_warming(text: &str, entry: &Entry<'_>) -> Option<String> {
    let list_end =
        entry.list_end.filter(|_| !entry.params.is_empty() && !text.contains("$warm"))?;
    let inputs = 0..WARMED_INPUTS;
    let params =
        inputs.clone().map(|it| format!(", .param .u64 $warm{it}, .param .u64 $warm{it}_bytes"));
    let params = String::from_iter(params) + ")";
    let mut step = format!(
        "{{ {{ .reg .b64 $warm_at, $warm_end, $warm_first, $warm_stride; .reg .b32 $warm_a, $warm_b, $warm_c, $warm_all; \
        .reg .pred $warm_if; ld.param.u64 $warm_end, [$warm0_bytes]; setp.eq.u64 $warm_if, $warm_end, 0; \
        @$warm_if bra.uni $warm_done; \
        mov.u32 $warm_a, %tid.z; mov.u32 $warm_b, %ntid.y; mov.u32 $warm_c, %tid.y; mad.lo.u32 $warm_a, $warm_a, $warm_b, $warm_c; \
        mov.u32 $warm_all, %ntid.x; mov.u32 $warm_c, %tid.x; mad.lo.u32 $warm_a, $warm_a, $warm_all, $warm_c; \
        mul.wide.u32 $warm_first, $warm_a, {SECTOR_BYTES}; \
        mov.u32 $warm_c, %ntid.z; mul.lo.u32 $warm_a, $warm_all, $warm_b; mul.lo.u32 $warm_a, $warm_a, $warm_c; \
        mul.wide.u32 $warm_stride, $warm_a, {SECTOR_BYTES}; mov.u32 $warm_all, 0;"
    );
    for input in inputs {
        step += &format!(
            " ld.param.u64 $warm_at, [$warm{input}]; ld.param.u64 $warm_end, [$warm{input}_bytes]; \
            add.u64 $warm_end, $warm_end, $warm_at; add.u64 $warm_at, $warm_at, $warm_first;"
        );
        step += &" setp.lt.u64 $warm_if, $warm_at, $warm_end; mov.u32 $warm_a, 0; @$warm_if ld.global.u8 $warm_a, [$warm_at]; \
            or.b32 $warm_all, $warm_all, $warm_a; add.u64 $warm_at, $warm_at, $warm_stride;"
            .repeat(LOADS);
    }
    // The compiler keeps a load only if an instruction needs it. This `pmevent` never runs, since a
    // size has 32 bits.
    step += " ld.param.u32 $warm_a, [$warm0_bytes+4]; setp.gt.u32 $warm_if, $warm_a, $warm_all; @$warm_if pmevent 0; $warm_done: }";
    Some(edited(text, vec![(list_end, &*params), (entry.brace, &*step)]))
}
