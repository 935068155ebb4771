//! Writes one description's program into another, through the calls that a user would make. So the
//! same rules hold.

use std::sync::Arc;

use cuda_handles::Result;
use rustc_hash::FxHashSet;

use super::{
    Bound, Branches, Description, ParameterIndex, Sequence,
    draft::{Construct, Draft},
};
use crate::{
    base::error::invalid,
    program::{NodeId, Op, ScratchId, WordId},
};

struct Inclusion<'a> {
    inner: &'a Description,
    /// By its scratch buffer, the outer one.
    scratch: Vec<ScratchId>,
}

impl Draft {
    /// Takes in the parameters of `inner`, except for the library's own.
    fn include_parameters<'a>(
        &mut self,
        inner: &'a Description,
        values: &[Bound],
    ) -> Result<Inclusion<'a>> {
        let (known, is_in_parallel) = (self.values.len(), self.is_in_parallel());
        let (outer, mut indices) = (&mut self.description, Vec::new());
        let (values, declared) = (&values[..inner.given_parameters], inner.declared_scratch());
        let managed =
            inner.rings.iter().map(|it| it.parameter).chain(declared.iter().map(|it| it.parameter));
        let managed = FxHashSet::from_iter(managed);
        for index in (0..values.len()).map(ParameterIndex).filter(|it| !managed.contains(it)) {
            // The steps of each were vouched for with its own value.
            let known = outer.parameters.included_index(&inner.parameters, index);
            if known.is_some_and(|it| !Arc::ptr_eq(&self.values[it.0], &values[index.0])) {
                let name = inner.parameters.name(index);
                let cause = format!(
                    "its parameter `{name}` is included already, and has been rebound in one of the two"
                );
                return Err(invalid(cause)
                    .with_label(Some(name))
                    .advising("build a replay for each set of values"));
            }
        }
        outer.optimizes &= inner.optimizes;
        for (index, value) in values.iter().enumerate() {
            let included = Arc::make_mut(&mut outer.parameters)
                .include(&inner.parameters, ParameterIndex(index));
            self.values.extend((included.0 == self.values.len()).then(|| value.clone()));
            indices.push(included);
        }
        let new = |index: ParameterIndex| indices.get(index.0).copied().filter(|it| it.0 >= known);
        for ring in &inner.rings {
            outer.rings.extend(new(ring.parameter).map(|index| ring.moved_to(index)));
        }
        for scratch in declared {
            if let Some(index) = new(scratch.parameter) {
                self.values[index.0] = Arc::new(ScratchId(outer.scratch.len()));
                outer.scratch.push(scratch.moved_to(index));
            }
        }
        if is_in_parallel && declared.iter().any(|it| new(it.parameter).is_none()) {
            return Err(invalid(
                "it is included already, and parallel branches would share its scratch buffers",
            )
            .advising("build a replay for each branch"));
        }
        let id = |index: ParameterIndex| self.values[indices[index.0].0].downcast_ref().copied();
        Ok(Inclusion {
            inner,
            scratch: declared.iter().filter_map(|it| id(it.parameter)).collect(),
        })
    }
}

impl Inclusion<'_> {
    fn region(&self, p: &mut Sequence<'_>, region: &[NodeId]) -> Result<()> {
        region.iter().try_for_each(|&node| self.node(p, node))
    }

    fn node(&self, p: &mut Sequence<'_>, id: NodeId) -> Result<()> {
        let Description { program, steps, words, .. } = self.inner;
        let bodies = &program[id].bodies;
        let word = |word: WordId| words[word.0].clone();
        let body = |p: &mut Sequence<'_>| self.region(p, &bodies[0]);
        let branches = |all: &mut Branches<'_>| {
            bodies.iter().try_for_each(|body| all.branch(|p| self.region(p, body)))
        };
        match program[id].op {
            Op::Step(step) => p.step(steps[step.0].clone()),
            Op::Parallel => p.parallel(branches),
            Op::Wired => p.nest(Construct::Parallel, |draft| {
                let copies = draft.body(body)?;
                for (&original, &copy) in bodies[0].iter().zip(&copies) {
                    let mut after = program[original].after.clone();
                    after.iter_mut().for_each(|it| {
                        it.from = copies[bodies[0].partition_point(|&n| n < it.from)]
                    });
                    draft.description.program[copy].after = after;
                }
                Ok((Op::Wired, vec![copies]))
            }),
            Op::Declare(scratch) => {
                p.region.push(p.draft.node(Op::Declare(self.scratch[scratch.0]), Vec::new()));
                Ok(())
            }
            Op::IfElse(it) => p.if_else(word(it), body, |p| self.region(p, &bodies[1])),
            Op::Switch(it) => p.switch_on(word(it), branches),
            Op::While(it) => p.any_loop(("while_loop", Op::While), word(it.word), body),
            Op::DoWhile(it) => p.any_loop(("do_while", Op::DoWhile), word(it.word), body),
            Op::Checkpoint(it) => {
                p.any_checkpoint((it.label, it.resume_point), word(it.flag), body)
            }
            Op::ResumePoint(label) => p.resume_point(label),
            Op::Inside(_)
            | Op::Continue(_)
            | Op::Helper(_)
            | Op::Conditional(..)
            | Op::Imported(_)
            | Op::Probe => {
                unreachable!("only passes make these")
            }
        }
    }
}

impl Sequence<'_> {
    /// `values` are those of the parameters of `inner`.
    pub(crate) fn include_description(
        &mut self,
        inner: &Description,
        values: &[Bound],
    ) -> Result<()> {
        self.draft.description.context.handle().expect_same(inner.context.handle().id(), "it")?;
        let inclusion = self.draft.include_parameters(inner, values)?;
        self.all_or_none(|p| inclusion.region(p, &inner.program.root))
    }
}
