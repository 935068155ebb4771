//! Runs the closures of steps and words, which gives each node its work.

use std::{
    cell::RefCell,
    mem,
    sync::{Arc, Mutex},
};

use cuda_handles::{AccessMode, Error, Result};

use super::{
    Bound, Description, ScratchView, Values,
    description::{Block, Recipe},
    values::Requests,
};
use crate::{
    compile::{Allocating, Operands, Task, Work},
    device::context::Context,
    graph::Graph,
    memory::buffer::DeviceBuffer,
    op::Operation,
    program::{Access, Accesses, Helper, Op, StepId, WordId},
};

impl Description {
    /// The work of a lowered node. This leaves in `values` the parameters that it has asked for.
    #[inline]
    pub(crate) fn describe(&self, op: &Op, values: &mut Values<'_>) -> Result<Work> {
        let work = match *op {
            Op::Step(step) => self.describe_step(step, values),
            Op::Helper(ref helper) => self.describe_helper(helper, values),
            Op::Conditional(..) => Ok(Work::of_conditional()),
            _ => Ok(Work::default()),
        };
        let Requests { named, skips, .. } = values.requests.get_mut();
        named.clear();
        *skips = false;
        work
    }

    #[inline]
    fn describe_step(&self, step: StepId, values: &mut Values<'_>) -> Result<Work> {
        let blame = |error: Error| error.reporting(format_args!("describe step {}", step.0));
        let task = match &self.steps[step.0] {
            Recipe::Operation(describe) => Task::Operation(describe(values).map_err(blame)?),
            Recipe::Block(block) => self.record(block, values)?,
            Recipe::Graph(graph) => Task::Block(graph.clone()),
        };
        let Requests { named, skips, .. } = values.requests.get_mut();
        let work = Work::of_step(task, named);
        if *skips { work.skipped(&self.context).map_err(blame) } else { Ok(work) }
    }

    #[inline(never)]
    fn describe_helper(&self, helper: &Helper, values: &mut Values<'_>) -> Result<Work> {
        let reported = self.yielding.filter(|_| helper.reports);
        let operands = Operands {
            description: self.parameters.id,
            word: &|word| self.words[word.0].get(values, &self.context),
            stop: self.yielding.map(|yielding| values.get(yielding.stop)).transpose()?,
            status: reported.map(|yielding| values.output(yielding.status)).transpose()?,
        };
        let launch = operands.launch(self.kernels()?, helper);
        let launch = launch.map_err(|error| error.reporting("find a condition or flag"))?;
        Ok(Work::of_helper(helper, Operation::from(launch), &values.requests.get_mut().named))
    }

    /// By word, its read of a scratch buffer, if it is in one.
    pub(crate) fn word_accesses(&self, values: &mut Values<'_>) -> Vec<Accesses> {
        let of_word = |word: WordId| {
            // One that fails is not used, or has failed the description of its helper.
            let start = self.words[word.0].get(values, &self.context).map_or(0, |it| it.start());
            let named = mem::take(&mut values.requests.get_mut().named).into_iter();
            let reads = named.filter(|(_, own)| own.contains(&start)).map(|(resource, own)| {
                let start = start - own.start;
                Access {
                    resource,
                    start,
                    end: start + size_of::<u32>() as u64,
                    mode: AccessMode::Read,
                    is_nominal: false,
                }
            });
            Accesses::new(reads.collect(), false)
        };
        (0..self.words.len()).map(WordId).map(of_word).collect()
    }

    #[inline(never)]
    fn record(&self, block: &Arc<Block>, values: &mut Values<'_>) -> Result<Task> {
        let own = Values { is_block: true, known: None, requests: RefCell::default(), ..*values };
        let graph = capture(&self.context, block, &own);
        let (asked, requests) = (own.requests.into_inner(), values.requests.get_mut());
        requests.parameters.extend_from_slice(&asked.parameters);
        (requests.named, requests.skips) = (asked.named, asked.skips);
        requests.lacks_room |= asked.lacks_room;
        let graph = graph?;
        if graph.definition.allocations.is_empty() {
            return Ok(Task::Block(Arc::new(graph.stripped()?)));
        }

        // It holds no value that it has not asked for.
        let mut kept = vec![Arc::new(Withheld) as Bound; values.all.len()];
        asked.parameters.iter().for_each(|index| kept[index.0] = values.all[index.0].clone());
        let (rooms, sizes): (Vec<DeviceBuffer<u8>>, _) = match values.scratch {
            ScratchView::Placed(rooms, sizes) if !requests.named.is_empty() => {
                (rooms.into(), sizes.to_vec())
            }
            _ => Default::default(),
        };
        let (context, parameters, block) =
            (self.context.clone(), self.parameters.clone(), block.clone());
        let record = Box::new(move || {
            let values = Values::new(&parameters, &kept, ScratchView::Placed(&rooms, &sizes));
            capture(&context, &block, &Values { is_block: true, ..values })
        });
        Ok(Task::Allocating(Arc::new(Allocating { first: Mutex::new(Some(graph)), record })))
    }
}

/// Stands for the value of a parameter that a block has not asked for, when that is recorded again.
struct Withheld;

fn capture(
    context: &Context,
    Block { label, options, record }: &Block,
    values: &Values<'_>,
) -> Result<Graph> {
    let (graph, ()) =
        Graph::capture_with(context, options.clone(), |capture| record(capture, values))
            .map_err(|e| e.reporting(format_args!("record `{label}`")).with_label(Some(label)))?;
    Ok(graph.label(label.clone()))
}
