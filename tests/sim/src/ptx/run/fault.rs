//! What ends a kernel early, and the words for it.

use cuda_sys::CUresult;

use super::{Grid, coordinates};
use crate::kernel::Abort;

const MAX_QUOTED_CHARS: usize = 200;

pub(super) struct Fault {
    pub(super) code: CUresult,
    /// The words that follow the kernel's name. A trap is the kernel's own decision, and has none.
    pub(super) what: Option<String>,
    /// Its index in its block.
    pub(super) thread: usize,
    /// Of the instruction.
    pub(super) position: usize,
}

pub(super) type Faults<T = ()> = Result<T, Box<Fault>>;

impl Fault {
    pub(super) fn report(self, grid: &Grid<'_>, block: [u32; 3]) -> Abort {
        let Some(what) = self.what else { return Abort::Trap };
        let (kernel, name) = (grid.kernel, &grid.launch.name);
        let source = &kernel.code[self.position].source;
        let words = Vec::from_iter(kernel.text[source.statement.clone()].split_whitespace());
        let statement = String::from_iter(words.join(" ").chars().take(MAX_QUOTED_CHARS));
        let line = source
            .line
            .and_then(|(file, line)| Some(format!(" of {}:{line}", kernel.files.get(&file)?)));
        let thread = coordinates(self.thread as u64, grid.launch.shape[1]);
        let [thread, block] = [thread, block].map(|[x, y, z]| format!("({x}, {y}, {z})"));
        let place = format!(
            "thread {thread} of block {block} is at `{statement}`{}",
            line.unwrap_or_default()
        );
        Abort::Fault(self.code, format!("kernel `{name}` {what}; {place}"))
    }
}
