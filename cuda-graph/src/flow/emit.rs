//! Turns a program into the steps of a replay.

use std::sync::{Arc, OnceLock};

use cuda_handles::Result;

use super::{
    helper::{Kernels, Operands, Yielding},
    lower::{Target, lower},
    lowered::{Helper, Item},
    tree::Statement,
};
use crate::{
    base::sync::get_or_make,
    graph::FIRST_WITH_SWITCH,
    op::{Operation, Transfer},
    replay::{AT_END, AT_START, Source, StepIndex, StepPlan, Values, Wiring, Within},
};

/// What the numbers in a program's tree stand for.
pub(super) struct Emitter {
    steps: Vec<Source>,
    operands: Arc<Operands>,
    /// Once a helper needs them.
    kernels: OnceLock<Arc<Kernels>>,
}

/// Where the next step goes.
#[derive(Clone, Default)]
struct Cursor {
    after: Vec<StepIndex>,
    within: Within,
}

#[derive(Default)]
struct Emitted {
    steps: Vec<StepPlan>,
    /// That of the program's own step that comes next.
    number: usize,
}

impl Emitted {
    fn push(&mut self, source: Source, cursor: &mut Cursor) -> StepIndex {
        let index = StepIndex(self.steps.len());
        let after = std::mem::replace(&mut cursor.after, vec![index]);
        self.steps.push(StepPlan {
            source,
            after,
            within: cursor.within,
            number: self.number,
            is_given: false,
            can_overlap: false,
        });
        index
    }
}

impl Emitter {
    pub(super) fn new(steps: Vec<Source>, operands: Operands) -> Self {
        Self { steps, operands: Arc::new(operands), kernels: OnceLock::new() }
    }

    /// If it `follows_status`, the launch runs nothing when the one before it has yielded.
    pub(super) fn wire(&self, tree: &[Statement], follows_status: bool) -> Result<Wiring> {
        let Operands { context, yielding, .. } = &*self.operands;
        let has_switch = context.handle().driver().version() >= FIRST_WITH_SWITCH;
        let reports = yielding.is_some();
        let lowered = lower(tree, Target { has_switch, reports, may_be_stopped: follows_status });
        let (mut cursor, mut emitted) = <(Cursor, Emitted)>::default();
        if let Some(Yielding { stop, status }) = yielding.filter(|_| follows_status) {
            let word = move |v: &Values<'_>, at| v.output(status)?.slice(at..=at);
            let keep = move |v: &Values<'_>| Transfer::new(&word(v, AT_END)?, &word(v, AT_START)?);
            let load = move |v: &Values<'_>| Transfer::new(&word(v, AT_END)?, v.get(stop)?);
            emitted.push(Source::operation(keep), &mut cursor);
            emitted.push(Source::operation(load), &mut cursor);
        }
        self.emit(&lowered.items, &mut cursor, &mut emitted)?;
        let conditions =
            lowered.conditions.into_iter().map(|(label, initial)| (label.into(), initial));
        Ok(Wiring { steps: emitted.steps, conditions: conditions.collect() })
    }

    fn emit_helper(
        &self,
        helper: &Helper,
        cursor: &mut Cursor,
        emitted: &mut Emitted,
    ) -> Result<()> {
        let kernels =
            get_or_make(&self.kernels, || Kernels::load(&self.operands.context).map(Arc::new));
        let (kernels, operands) = (kernels?.clone(), self.operands.clone());
        let (label, helper) = (Arc::<str>::from(helper.to_string()), helper.clone());
        let can_overlap = kernels.can_overlap;
        let source = Source::operation(move |values| {
            Ok(operands.launch(&kernels, &helper, values)?.label(label.clone()))
        });
        let index = emitted.push(source, cursor);
        emitted.steps[index.0].can_overlap = can_overlap;
        Ok(())
    }

    fn emit(&self, items: &[Item], cursor: &mut Cursor, emitted: &mut Emitted) -> Result<()> {
        for item in items {
            match item {
                Item::Step(step) => {
                    emitted.number = step.0;
                    let index = emitted.push(self.steps[step.0].clone(), cursor);
                    emitted.steps[index.0].is_given = true;
                    emitted.number += 1;
                }
                Item::Helper(helper) => self.emit_helper(helper, cursor, emitted)?,
                Item::Conditional(kind, condition, bodies) => {
                    let node = emitted.push(Source::Conditional(*kind, *condition), cursor);
                    for (index, body) in bodies.iter().enumerate() {
                        let mut start = Cursor { after: Vec::new(), within: Some((node, index)) };
                        self.emit(body, &mut start, emitted)?;
                    }
                }
                Item::Parallel(branches) => {
                    // Else each branch would have an edge from each branch before.
                    if cursor.after.len() > 1 {
                        emitted.push(Source::operation(|_| Ok(Operation::empty())), cursor);
                    }
                    let fork = cursor.clone();
                    cursor.after.clear();
                    for branch in branches {
                        let mut end = fork.clone();
                        self.emit(branch, &mut end, emitted)?;
                        cursor.after.extend(end.after);
                    }
                }
            }
        }
        Ok(())
    }
}
