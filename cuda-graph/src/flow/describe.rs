//! Runs the closures of steps and words, which gives each node its work.

use std::mem;

use cuda_handles::{AccessMode, Error, Result};

use super::{Description, Values, description::Recipe, values::Requests};
use crate::{
    compile::{Decision, Operands, Task, Term, Work},
    program::{Access, Accesses, Helper, Op, StepId, WordId},
};

impl Description {
    /// The work of a lowered node. This leaves in `values` the parameters that it has asked for.
    /// `earlier` gives the work that it has had, so that a block need not be recorded again.
    #[inline]
    pub(crate) fn describe<'a>(
        &self,
        op: &Op,
        values: &mut Values<'_>,
        earlier: impl FnOnce() -> Option<&'a Work>,
    ) -> Result<Work> {
        let work = match *op {
            Op::Step(step) => self.describe_step(step, values, earlier),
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
    fn describe_step<'a>(
        &self,
        step: StepId,
        values: &mut Values<'_>,
        earlier: impl FnOnce() -> Option<&'a Work>,
    ) -> Result<Work> {
        let blame = |error: Error| error.reporting(format_args!("describe step {}", step.0));
        let task = match &self.steps[step.0] {
            Recipe::Operation(describe) => Task::Operation(describe(values).map_err(blame)?),
            Recipe::Block(block) => return self.describe_block((step, block), values, earlier()),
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
            helper,
            description: self.parameters.id,
            word: &|word| self.words[word.0].get(values, &self.context),
            stop: self.yielding.map(|yielding| values.get(yielding.stop)).transpose()?,
            status: reported.map(|yielding| values.output(yielding.status)).transpose()?,
            monitor: self.monitor_words(values)?,
        };
        let launch = operands.launch(self.kernels()?);
        let launch = launch.map_err(|error| error.reporting("find a condition or flag"))?;
        Ok(Work::of_helper(helper, launch, &values.requests.get_mut().named))
    }

    /// By word, its reads of scratch buffers.
    pub(crate) fn word_accesses(&self, values: &mut Values<'_>) -> Vec<Accesses> {
        let of_word = |word: WordId| {
            // One that fails is not used, or has failed the description of its helper.
            let decision = self.words[word.0].get(values, &self.context).ok();
            let named = mem::take(&mut values.requests.get_mut().named);
            let numbers = decision.iter().flat_map(Decision::numbers).filter_map(Term::buffer);
            let reads = numbers.filter_map(|number| {
                let (resource, own) =
                    named.iter().find(|(_, own)| own.contains(&number.start()))?;
                let (start, read) =
                    (number.start() - own.start, Access::whole(*resource, AccessMode::Read));
                Some(Access { start, end: start + number.len() as u64, ..read })
            });
            Accesses::new(reads.collect(), false)
        };
        (0..self.words.len()).map(WordId).map(of_word).collect()
    }
}
