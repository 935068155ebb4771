//! Looking inside the launches of a [`Replay`]: profiling, checking and comparing.
//!
//! A program is one graph launch, so the host sees nothing of what happens within it. A replay has
//! three ways to look inside, none of which needs CUPTI or any other tool:
//!
//! | To | Use |
//! |---|---|
//! | see where the time goes | [`Replay::profile`] |
//! | find the step that traps, uses a bad address, or writes a NaN | [`Replay::set_checking`], or the environment variable [`CUDA_GRAPH_CHECK`](Checking) |
//! | find the step whose result the optimizer changes | [`Replay::compare_with_plain`] |
//!
//! Each launches a second graph, which has small kernels of the library's between the steps. The
//! replay's own graph never has those, so they cost nothing while they are off. The first use of
//! any of the three in a context loads those kernels, which waits for all work that is running on
//! the device.
//!
//! To see the graph without running it, use [`Replay::explain`], [`Replay::to_text`] and
//! [`Replay::to_dot`].
//!
//! # Other tools
//!
//! The simulator, which is the crate `cuda-sim`, finds accesses past the end of a buffer. It also
//! finds races, such as those from a missing edge, even where the result happens to be right.
//!
//! compute-sanitizer's memcheck follows a program through its loops and branches. Give it a GPU to
//! itself and keep other streams idle, because beside other work it can report faults in loops that
//! stay in bounds. If a program gives [`DeviceFault`](ErrorKind::DeviceFault) under memcheck and
//! memcheck names no access, check it with [`optimize(false)`](ReplayBuilder::optimize). Its
//! racecheck crashes on loops whose kernels use shared memory, so check those kernels on a stream.

pub use crate::replay::{Checking, Difference, Profile, StepTime};
#[cfg(doc)]
use crate::*;
