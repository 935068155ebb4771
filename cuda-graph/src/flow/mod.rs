//! Programs: steps in order, with loops, branches and checkpoints that run on the device.
//!
//! [`ReplayBuilder::program`](crate::ReplayBuilder::program) takes a program as nested closures,
//! and gives a [`Replay`](crate::Replay). Write the steps in the order in which they would go on a
//! stream. The library keeps only the [edges](#edges) that their memory accesses need, so the rest
//! overlaps and the result has the same bits. Each launch is one graph launch, in which the host
//! decides nothing.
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
//!
//! # Statements
//!
//! Each is a method of [`Sequence`], and they nest in any way.
//!
//! | Statement | What runs |
//! |---|---|
//! | [`run`](Sequence::run) | an operation, such as a kernel's launch or a transfer |
//! | [`add`](Sequence::add) | an operation that is made from the replay's parameters |
//! | [`capture`](Sequence::capture) | a [block](crate::blocks) of another library's calls |
//! | [`embed`](Sequence::embed), [`include`](Sequence::include) | a graph, or another replay's work |
//! | [`scratch`](Sequence::scratch), [`scratch_uninit`](Sequence::scratch_uninit) | the fill of a [temporary buffer](Scratch), or nothing |
//! | [`parallel`](Sequence::parallel) | all its branches, with no edges between them |
//! | [`if_then`](Sequence::if_then), [`if_else`](Sequence::if_else) | a body, by whether a [condition](Predicate) holds |
//! | [`switch`](Sequence::switch) | the case that a [`Word`] names, or none |
//! | [`while_loop`](Sequence::while_loop), [`do_while`](Sequence::do_while) | a body, for as long as a condition holds |
//! | [`repeat`](Sequence::repeat) | a body, a given number of times |
//! | [`checkpoint`](Sequence::checkpoint) | a body that can [yield](#yielding-and-resuming) to the host |
//! | [`resume_point`](Sequence::resume_point) | nothing: it marks a place to resume at |
//!
//! # Edges
//!
//! Each operation already says what it reads and writes. Two steps get an edge if they have a byte
//! in common and at least one of them writes it. [`Replay::to_text`](crate::Replay::to_text) and
//! [`Replay::to_dot`](crate::Replay::to_dot) show each edge with its reason.
//!
//! ```
//! # use cuda_graph::*;
//! # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
//! # let stream = Stream::new(&context)?;
//! let q = DeviceBuffer::<f32>::zeroed(&context, 4)?;
//! let k = DeviceBuffer::<f32>::zeroed(&context, 4)?;
//! let replay = Replay::builder(&context).program(|p| {
//!     let x = p.scratch_uninit::<f32>("x", 4);
//!     p.add(move |v| Fill::new(&v.scratch(x)?, 1.0))?;
//!     p.add(move |v| Transfer::new(&v.scratch(x)?, &q))?; // These two only read `x`,
//!     p.add(move |v| Transfer::new(&v.scratch(x)?, &k)) // so they run together.
//! })?;
//! assert!(replay.to_text().contains("s2 after 0  // read after write of `x`"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A body runs as at most four chains of steps. Where it could have more, a step waits for the
//! chain that has the fewest steps behind it.
//! [`ReplayBuilder::optimize`](crate::ReplayBuilder::optimize) says what else is done to a program,
//! and turns all of it off.
//!
//! ## Accesses
//!
//! | Work | Reads | Writes |
//! |---|---|---|
//! | a kernel | its [`ConstPtr`](crate::ConstPtr) arguments, and what [`Launch::reads`](crate::Launch::reads) declares | its [`DevicePtr`](crate::DevicePtr) arguments, and what [`Launch::writes`](crate::Launch::writes) declares |
//! | a copy or a fill | its source | its destination, gaps included |
//! | a graph or a [block](crate::blocks) | what its nodes read | what its nodes write |
//! | a condition or a flag | its word, or the numbers that it compares | the count of its loop's passes |
//!
//! So give a kernel each buffer that it only reads as a `ConstPtr`, and as small a slice as it
//! needs. Memory is compared by address: two borrowings of one allocation conflict, and slices that
//! do not overlap do not.
//!
//! Kernels use their module's variables by name, which no argument shows. So the kernels of a
//! module stay in order if it has variables that they may write. PTX and cubins show whether it
//! has, while a fatbin and a kernel from `Kernel::from_raw` are taken to have some. String literals
//! do not count, so kernels that call `printf` can overlap. If one kernel gets a module's variable
//! as an argument, those that use it by name must declare that buffer with `reads` or `writes`.
//!
//! ## Barriers
//!
//! A *barrier* waits for all work before it, and all work after it waits for the barrier. Work is a
//! barrier if its accesses are not all known, or if nothing may run beside it:
//!
//! - An event or a host callback.
//! - A block that has one of those, or that has another library's kernel which no
//!   [catalog](crate::blocks::KernelCatalog) knows.
//! - A launch that [keeps](crate::Operation::keep) anything, or that declares no write.
//! - A copy, a fill or a condition on borrowed device memory that is not from a pool, since that
//!   could be a module's variable.
//! - A loop, a branch or a checkpoint as a whole, because the device can hang if other nodes run
//!   beside a conditional node. The steps within its body overlap each other as usual.
//! - [`Operation::empty`](crate::Operation::empty) as a step of its own.
//!
//! Use the last before a step that tells the host or another stream that the work is done, such as
//! the fill of a flag. That step has no byte in common with the work, and would not wait for it
//! otherwise. [`Replay::explain`](crate::Replay::explain) says why each barrier is one.
//!
//! ## Edges of your own
//!
//! The branches of a [`parallel`](Sequence::parallel) have no edges between them, even where they
//! use the same memory. The steps of [`ReplayBuilder::add`](crate::ReplayBuilder::add) have just
//! the edges that you list. To the statements around it, a `parallel` is one statement with the
//! accesses of all that is within it, and so are all the builder's steps together.
//!
//! ## When parameters change
//!
//! A [rebind](crate::Rebind::apply) is a patch as long as the edges suffice. If it makes two steps
//! conflict that can run together, the program gets the edge and a new executable, and `apply`
//! gives [`Reason::NewEdges`](crate::Reason::NewEdges). Edges are never taken away, so values that
//! take turns cost one rebuild each at most.
//!
//! # Yielding and resuming
//!
//! The device cannot do everything, such as growing a buffer that is full. A
//! [checkpoint](Sequence::checkpoint) hands control back to the host when one of your steps raises
//! its flag. The host can then rebind what it likes, and go on at a [`Label`].
//!
//! Flags are read only at *test points*. Those are each checkpoint's entry and end and, outside
//! parallel branches, each loop's entry and the end of each of its passes. At a test point, the
//! flags of all checkpoints around it are read, outermost first, and the first that is not zero
//! *yields*. A checkpoint counts as around its own entry and end. Each test point, and the end of
//! each pass, waits for all the work before it.
//!
//! Nothing else of a launch runs after a yield. Its [status](crate::Outputs::status) is then
//! [`Status::Yielded`], with that checkpoint's label.
//!
//! | To | Use |
//! |---|---|
//! | launch, handle each yield in a closure, and go on to the end | [`Replay::run`](crate::Replay::run) |
//! | go on at a label, without waiting | [`Replay::resume`](crate::Replay::resume) |
//! | give up what a yield has left undone | [`Replay::restart`](crate::Replay::restart) |
//! | queue launches ahead of the device, which run nothing behind a yield | [`Replay::launch`](crate::Replay::launch) |
//! | stop a loop after so many passes | [`Predicate::at_most`] |
//! | stop a running program from the host | [`Monitor`] |
//!
//! # The graph
//!
//! Small *helper* kernels read the flags and conditions, and steer CUDA's conditional nodes. A
//! profiler shows them under names that start with `cuda_graph_`. Take a `do_while` with a cap,
//! whose body has a step `assemble`, a checkpoint around a step and an inner loop, and a step
//! `advance`. With the helpers in brackets, it becomes:
//!
//! ```text
//! zero the count of passes
//! [start the WHILE, if its cap allows]
//! WHILE ─┬─ assemble
//!        ├─ [test the flag; open the IF]
//!        ├─ IF ─┬─ start_inner
//!        │      ├─ [test the flag; start the WHILE]
//!        │      └─ WHILE ─┬─ inner_pass
//!        │                └─ [test the flag; read the inner condition]
//!        ├─ [open the IF, unless stopped]
//!        ├─ IF ─── advance
//!        └─ [count the pass and read the condition, unless stopped]
//! [report the status]
//! ```
//!
//! - Adjacent tests and conditions share a helper, up to 8 flags and 4 conditions. A flag is not
//!   read again until a step has run or a pass has ended.
//! - A run of steps that a yield could skip shares one IF node. Other steps have none.
//! - A program without checkpoints, caps and a monitor has no tests, no such IF and no status to
//!   report.
//! - An `if_else` is two IF nodes. A `switch` is a SWITCH node, or before CUDA 12.8 an IF for each
//!   case.
//! - On newer GPUs, [gates](crate::ReplayBuilder::optimize) take the place of short IF nodes, and
//!   short loops are unrolled. [`Replay::to_dot`](crate::Replay::to_dot) draws the graph as it
//!   runs.
//!
//! # Limits
//!
//! Each of these is an error. It comes from the statement itself where that can tell, and otherwise
//! from [`program`](crate::ReplayBuilder::program).
//!
//! - A label that is used twice or lies within a parallel branch. That includes the label of a cap.
//! - A checkpoint that names a resume point which the program lacks.
//! - Work that a conditional node cannot hold, in a place where it may be skipped or repeated.
//!   Those places are a loop, a branch of an `if` or a `switch`, a checkpoint, and all that follows
//!   a checkpoint, a loop with a cap, or any loop of a monitored program. That work is a host
//!   callback, an event, a copy with pageable, managed or array memory, and a block that is
//!   [recorded for each graph](crate::blocks#blocks-that-are-recorded-for-each-graph).
//! - Nesting more than 64 deep, or a `switch` with more than 4,096 cases.
//! - A condition or a flag that is of another context, or that has not exactly one element.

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
