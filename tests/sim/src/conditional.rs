//! Conditional nodes, and the values of their handles while a launch runs.

use std::cell::RefCell;

use cuda_sys::{CUgraphConditionalHandle, CUgraphConditionalNodeType as Kind};

/// As in the driver, each outermost graph counts its handles from 1.
pub(crate) fn handle_at(index: usize) -> CUgraphConditionalHandle {
    index as u64 + 1
}

pub(crate) fn index_of(handle: CUgraphConditionalHandle) -> usize {
    handle.wrapping_sub(1) as usize
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Conditional {
    pub(crate) kind: Kind,
    pub(crate) handle: CUgraphConditionalHandle,
}

#[derive(Default)]
struct Values {
    all: Vec<u32>,
    /// A handle that the running kernel has set and its launch lacks.
    stray: Option<CUgraphConditionalHandle>,
}

// Those of the launch that this thread is running.
thread_local!(static VALUES: RefCell<Values> = RefCell::default());

/// A launch begins with its graph's values, and ends with none.
pub(crate) fn assign(values: &[u32]) {
    VALUES.set(Values { all: values.into(), stray: None });
}

/// What `cudaGraphSetConditional` stands for in a kernel that is compiled for the host.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuda_sim_set_conditional(handle: CUgraphConditionalHandle, value: u32) {
    VALUES.with_borrow_mut(|values| match values.all.get_mut(index_of(handle)) {
        Some(place) => *place = value,
        None => values.stray = Some(handle),
    });
}

/// For the end of each kernel: a handle that it has set and its launch lacks.
pub(crate) fn take_stray() -> Option<CUgraphConditionalHandle> {
    VALUES.with_borrow_mut(|values| values.stray.take())
}

impl Conditional {
    /// `run` is given a body for each pass. It returns false once the device has faulted, and so does this.
    pub(crate) fn run<B>(self, bodies: &[B], mut run: impl FnMut(&B) -> bool) -> bool {
        loop {
            let value = VALUES.with_borrow(|values| values.all[index_of(self.handle)]);
            let chosen = match self.kind {
                Kind::CU_GRAPH_COND_TYPE_SWITCH => value as usize,
                _ => usize::from(value == 0),
            };
            let Some(body) = bodies.get(chosen) else { return true };
            let is_running = run(body);
            if !is_running || self.kind != Kind::CU_GRAPH_COND_TYPE_WHILE {
                return is_running;
            }
        }
    }
}
