//! Runs a program optimized and in plain order from the same state, and compares what its steps
//! write.
#![allow(unsafe_code)]

use std::{cmp::Reverse, fmt, sync::Arc};

use cuda_handles::{Access, Error, ErrorKind, Result, Span};
use rustc_hash::FxHashMap;

use super::Replay;
use crate::{
    compile::Work,
    memory::buffer::DeviceBuffer,
    op::{ConstPtr, DevicePtr, Kernel, Operation, OperationData},
    probe::{self, Digester, LOG_ENTRIES, Probes, Site, striding},
    stream::Stream,
};

/// The first step that wrote other bytes when its program was optimized, from
/// [`Replay::compare_with_plain`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// Its number, which is the 3 of `s3` in [`Replay::to_text`].
    pub step: usize,
    /// Its label, if it has one, and its kernel's name or what it does.
    pub name: String,
    /// How often it had run before, in a loop.
    pub run: usize,
    /// Whether two runs in plain order agree on it. If they do not, as with a sum of floats by
    /// atomics, the optimizer is not the cause.
    pub is_steady: bool,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, name, run, is_steady } = self;
        write!(f, "run {run} of step {step} ({name}) writes other bytes ")?;
        f.write_str(match is_steady {
            true => "when the program is optimized; it or a step before it touches memory that it has not declared",
            false => "even in plain order; it depends on the order of its threads, or on state that no step declares",
        })
    }
}

/// The digests of one launch.
struct Run {
    /// Each [unit](probe::units) that ran, with how often it had before.
    order: Vec<(usize, usize)>,
    /// By unit.
    digests: FxHashMap<usize, Vec<u64>>,
    is_whole: bool,
}

impl Run {
    fn get(&self, (unit, run): (usize, usize)) -> Option<u64> {
        self.digests.get(&unit)?.get(run).copied()
    }

    fn agrees(&self, other: &Self, at: (usize, usize)) -> bool {
        let is_unknown = |run: &Self| !run.is_whole && run.get(at).is_none();
        self.get(at) == other.get(at) || is_unknown(self) || is_unknown(other)
    }
}

/// A comparison puts back whole spans, but a step's claim on pinned memory leaves out the gaps, on
/// which the host can have a guard.
fn writes_pinned_with_gaps(data: &OperationData) -> bool {
    let is_write = |access: &Access| {
        let mut written = access.clone();
        written.assume_written();
        written == *access
    };
    data.action.leaves_gaps() && data.uses.accesses().iter().any(is_write)
}

impl Replay {
    /// Finds the first step whose result the [optimizer](crate::ReplayBuilder::optimize) changes,
    /// if there is one.
    ///
    /// [Inferred edges](crate::flow#edges) give the result of the steps in order only if each
    /// kernel declares all that it touches. The step that this returns, or one before it, does not.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let x = DeviceBuffer::<u32>::zeroed(&context, 4)?;
    /// let mut replay = Replay::builder(&context).program(|p| p.run(Fill::new(&x, 7)?))?;
    /// if let Some(difference) = replay.compare_with_plain(&stream)? {
    ///     panic!("{difference}");
    /// }
    /// assert_eq!(x.to_vec()?, [0; 4]); // The state has been put back.
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// It runs the program twice in *plain order*, where each step waits for the whole of the one
    /// before it, and then once optimized. Each run starts at the top from the same state, and ends
    /// at the program's end or its first yield. Each time that a step runs, a digest is taken of
    /// all that it declares that it writes, and those digests are compared.
    ///
    /// After each run it puts back all that the steps declare that they write, for which it takes
    /// as much device memory. That includes the gaps of a strided destination, so no other stream
    /// should write those meanwhile.
    ///
    /// # Limits
    /// - If the driver fails while it puts memory back, that memory can stay as a run has left it.
    /// - It cannot put back a module's variables, or what a host callback has done. Of another
    ///   library's kernels, it knows only the declared writes of those that a
    ///   [catalog](crate::blocks::KernelCatalog) knows, in an imported block.
    /// - A block counts as one step. The steps of a `parallel`, and those with edges of your own,
    ///   count only if what they leave together differs too.
    /// - Scratch buffers have the same places in all three runs. To rule out their sharing too,
    ///   build the replay with `optimize(false)`.
    /// - A missing edge is a race, and can give the right bytes by chance. The
    ///   [simulator](crate::debug#other-tools) finds those too.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) in these cases:
    ///
    /// - The first 1,048,576 runs of steps agree, and there are more.
    /// - A block is [recorded for each
    ///   graph](crate::blocks#blocks-that-are-recorded-for-each-graph), so its writes are not
    ///   known.
    /// - A strided copy or fill writes pinned memory. The host may be using the gaps.
    pub fn compare_with_plain(&mut self, stream: &Stream) -> Result<Option<Difference>> {
        self.compare(stream)
            .map_err(|error| error.reporting("compare a program with its plain order"))
    }

    fn compare(&mut self, stream: &Stream) -> Result<Option<Difference>> {
        if let Some(block) =
            self.running.work.iter().filter_map(Work::block).find(|it| it.nodes().is_none())
        {
            return Err(block.refuse(
                ErrorKind::Unsupported,
                "is recorded for each graph, so what it writes is not known",
            ));
        }
        let mut writers = self.running.work.iter().flat_map(Work::operations);
        if let Some(writer) = writers.find(|it| writes_pinned_with_gaps(it)) {
            let cause = "a step writes pinned memory with gaps, which the host may be using, \
                so that memory cannot be put back";
            return Err(Error::new(ErrorKind::Unsupported, cause)
                .with_label(writer.label.as_deref())
                .advising("skip that step, or have it write device memory"));
        }
        // The launches then write the memory that the steps have now.
        self.follow_launches(stream)?;
        self.carry_scratch(stream)?;
        self.free_outputs(stream, true)?;
        // What earlier launches have to tell is read before these overwrite the status.
        stream.synchronize()?;
        let (restores, lost) = (self.save_state(stream)?, self.kept.lost);
        let mut run = |is_plain| {
            let run = self.digest(stream, is_plain);
            self.kept.lost = lost;
            let restored = restores
                .iter()
                .try_for_each(|it| stream.submit(it))
                .and_then(|()| stream.synchronize());
            run.and_then(|run| restored.map(|()| run))
        };
        let (plain, again, optimized) = (run(true)?, run(true)?, run(false)?);

        let (all, steps) = (self.expanded(), self.description.step_count());
        let parts = probe::units(&self.description, &all).into_iter().filter(|it| it.id >= steps);
        let parts = FxHashMap::from_iter(
            parts.flat_map(|it| it.steps.into_iter().map(move |step| (step.0, it.id))),
        );
        let differs = |other: &Run, (unit, run)| {
            [Some(&unit), parts.get(&unit)]
                .into_iter()
                .flatten()
                .all(|&it| !plain.agrees(other, (it, run)))
        };
        let mut differing = plain
            .order
            .iter()
            .chain(&optimized.order)
            .copied()
            .filter(|&at| differs(&optimized, at));
        let first = differing.clone().find(|&at| !differs(&again, at)).or_else(|| differing.next());
        let Some((unit, run)) = first else {
            let cause = format!(
                "the first {LOG_ENTRIES} runs of its steps agree, and no more can be compared"
            );
            let refusal = || {
                Error::new(ErrorKind::Unsupported, cause).advising("give its loops fewer passes")
            };
            return (plain.is_whole && optimized.is_whole).then_some(None).ok_or_else(refusal);
        };
        let (step, nodes) = (unit % steps, self.running.ordered.program.step_nodes(steps));
        let site = nodes[step].map(|node| Site::of(self.context(), &all, step, node));
        let name = site.transpose()?.map(|it| it.name()).unwrap_or_default();
        Ok(Some(Difference { step, name, run, is_steady: !differs(&again, (unit, run)) }))
    }

    /// Copies all that the steps write, and returns the operations that put it back.
    fn save_state(&self, stream: &Stream) -> Result<Vec<Operation>> {
        let (context, mut restores, mut saved_to) = (self.context(), Vec::new(), 0);
        let copy = &context.kernels()?.copy;
        let save = Kernel::<(DevicePtr<u8>, u64, u64)>::new(copy.clone())?;
        let restore = Kernel::<(u64, ConstPtr<u8>, u64)>::new(copy.clone())?;
        let mut all = Vec::from_iter(self.running.work.iter().flat_map(probe::written));
        all.sort_by_key(|(span, _)| (span.start, Reverse(span.end)));
        for (Span { start, end, .. }, writer) in all {
            let start = start.max(saved_to);
            if start >= end {
                continue;
            }
            let (bytes, grid) = (end - start, striding((end - start).div_ceil(16)));
            // SAFETY: `save` writes all of it. Only `restore` reads it, which is dropped unless
            // `save` has been submitted.
            let saved = unsafe { DeviceBuffer::<u8>::uninit(context, bytes as usize) }?;
            // SAFETY: both sides have that many bytes. Each launch is given the writer's owners
            // below, and its claims on pinned memory. Those cover the whole span, since `compare`
            // refuses pinned memory with gaps.
            let launches = unsafe {
                [
                    save.launch(grid, (&saved, start, bytes)),
                    restore.launch(grid, (start, &saved, bytes)),
                ]
            };
            let [save, restore] = launches.map(|launch| {
                let mut operation = Operation::from(launch);
                operation.0.uses.merge_memory(&writer.uses);
                operation
            });
            stream.submit(save)?;
            restores.push(restore);
            saved_to = end;
        }
        Ok(restores)
    }

    fn digest(&mut self, stream: &Stream, is_plain: bool) -> Result<Run> {
        let digester = Arc::new(Digester::new(self.context(), is_plain)?);
        let probes = Probes::Digester(digester.clone());
        self.with_probes(probes, |this| this.launch_from_top(stream, None))?;
        let ((all, is_whole), mut digests) =
            (digester.digests()?, FxHashMap::<_, Vec<_>>::default());
        let number = |(unit, digest)| {
            let runs = digests.entry(unit).or_default();
            runs.push(digest);
            (unit, runs.len() - 1)
        };
        let order = all.into_iter().map(number).collect();
        Ok(Run { order, digests, is_whole })
    }
}
