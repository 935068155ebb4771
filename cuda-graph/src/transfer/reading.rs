//! Keeps a disk busy while a pipeline reads files that are not in the page cache.
//!
//! The system reads ahead in long requests, whatever the sizes of the tensors, but only a little way for each run of reads that
//! it sees. So the threads take the chunks in several stripes.

use std::ptr;

use cuda_handles::AccessMode;
use rustc_hash::FxHashMap;

use super::task::Task;
use crate::strided::plan::SOURCE;

const STRIPES: usize = 16;

/// Has the system read ahead in each file of which the tasks leave little out. Returns whether they read any file.
pub(super) fn prepare_files(tasks: &[Task<'_>]) -> bool {
    let mut files = FxHashMap::default();
    for pair in tasks.iter().flat_map(Task::pairs) {
        let Some(file) = pair.ends[SOURCE].store.file() else { continue };
        let span = pair.walk.span(SOURCE, AccessMode::Read);
        let (_, all, bytes) = files.entry(ptr::from_ref(file)).or_insert((file, span, 0u64));
        (all.start, all.end) = (all.start.min(span.start), all.end.max(span.end));
        *bytes += (span.end - span.start).min(pair.walk.bytes(SOURCE) as u64);
    }
    for (file, all, bytes) in files.values() {
        file.allow_reading_ahead(*bytes >= (all.end - all.start) / 4 * 3);
    }
    !files.is_empty()
}

/// Which of `count` chunks is taken in this turn.
pub(super) fn in_stripes(turn: usize, count: usize) -> usize {
    let len = count / STRIPES;
    if turn < len * STRIPES { turn % STRIPES * len + turn / STRIPES } else { turn }
}
