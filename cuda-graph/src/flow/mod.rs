//! Programs: loops, branches and checkpoints that run on the device, nested in any way.
//!
//! [`ReplayBuilder::program`](crate::ReplayBuilder::program) takes one as nested closures, and gives a
//! [`Replay`](crate::Replay). Each launch is one graph launch, in which the host decides nothing.
//! Statements have the result of running in order, and those that touch different memory overlap.
//! A [condition](Predicate) is a word or a comparison of numbers in device memory, which the program's own steps write.
//!
//! A [checkpoint](Sequence::checkpoint) hands control back to the host when its flag is raised. The
//! host can then grow or swap buffers, and [resume](crate::Replay::resume) at any label, or
//! [restart](crate::Replay::restart). [`Replay::run`](crate::Replay::run) does that until the program has ended. Launches that are queued behind one that yields run nothing.
//! `docs/control-flow.md` has the rules, and what each construct costs.
//!
//! ```
//! # use cuda_graph::*;
//! use cuda_graph::flow::{Label, Status};
//! # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
//! # let stream = Stream::new(&context)?;
//!
//! const FULL: Label = Label(0);
//! let x = DeviceBuffer::<f32>::zeroed(&context, 2)?;
//! let again = DeviceBuffer::from_slice(&context, &[1u32])?;
//! let is_full = DeviceBuffer::from_slice(&context, &[1u32])?;
//!
//! let mut replay = Replay::builder(&context).program(|p| {
//!     p.run(Fill::new(&x, 1.0)?)?;
//!     p.checkpoint(FULL, &is_full, |p| {
//!         p.while_loop(&again, |p| {
//!             p.run(Fill::new(&x.slice(1..)?, 2.0)?)?;
//!             p.run(Fill::new(&again, 0)?)
//!         })
//!     })
//! })?;
//!
//! assert_eq!(replay.launch_with_outputs(&stream)?.wait()?.status()?, Status::Yielded(FULL));
//! assert_eq!(x.to_vec()?, [1.0, 1.0]);
//! stream.submit(Fill::new(&is_full, 0)?)?;
//! assert_eq!(replay.resume(FULL, &stream)?.wait()?.status()?, Status::Done);
//! assert_eq!(x.to_vec()?, [1.0, 2.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod builder;
mod describe;
mod description;
mod draft;
mod include;
mod loops;
mod monitor;
mod number;
pub(crate) mod parameter;
mod predicate;
mod record;
pub(crate) mod ring;
pub(crate) mod scratch;
mod sequence;
pub(crate) mod values;
mod word;

pub(crate) use self::{
    builder::ReplayBuilder,
    description::{Description, Start},
    parameter::{Bound, Parameter, ParameterIndex, Parameters, Swappable, Value},
    ring::{Input, Output, RingKind, RingSlot},
    scratch::{Drafts, ScratchView},
    values::Values,
};
pub use self::{
    monitor::Monitor,
    number::{Number, Scalar},
    parameter::BufferList,
    predicate::Predicate,
    scratch::{Length, Scratch},
    sequence::{Branches, Sequence},
    word::Word,
};
pub use crate::program::{Label, Status, TestPoint};
