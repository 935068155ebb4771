//! Setting parameters, as one transaction.
#![allow(unsafe_code)]

use std::{fmt, mem, sync::Arc};

use cuda_handles::{Error, Result};
use scopeguard::{ScopeGuard, guard};
use smallvec::SmallVec;

use super::{Replay, running::Due, users::Nodes};
use crate::{
    base::error::invalid,
    exec::Applied,
    flow::{Bound, Parameter, ParameterIndex, Swappable, Value, Values},
};

type Binding = (ParameterIndex, Bound);

/// New values for some of a [`Replay`]'s parameters, from [`Replay::rebind`].
///
/// They take effect together at [`apply`](Self::apply), which also reports a value that is refused.
/// [`swap`](Self::swap) changes only which memory is used, and is safe. [`set`](Self::set) binds
/// anything and is `unsafe`, because the kernels were vouched for with other sizes and scalars.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let first = DeviceBuffer::<u32>::zeroed(&context, 2)?;
/// let second = DeviceBuffer::<u32>::zeroed(&context, 2)?;
/// let mut plan = Replay::builder(&context);
/// let (x, value) = (plan.parameter("x", first), plan.parameter("value", 1u32));
/// let mut replay = plan.program(|p| p.add(move |v| Fill::new(v.get(x)?, *v.get(value)?)))?;
///
/// // SAFETY: a fill is sound with any value.
/// let applied = unsafe { replay.rebind().swap(x, &second).set(value, 7) }.apply()?;
/// assert_eq!(applied.to_string(), "patched 1 node");
/// replay.launch(&stream)?;
/// assert_eq!(second.to_vec()?, [7, 7]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing is set until this is applied"]
pub struct Rebind<'a> {
    replay: &'a mut Replay,
    /// That of a call which was the first to change a value.
    first: Option<Binding>,
    /// Those of the calls since. `None` stands for the value that the parameter has now.
    later: Vec<(ParameterIndex, Option<Bound>)>,
    defect: Option<Error>,
}

impl<'a> Rebind<'a> {
    #[inline]
    pub(super) fn new(replay: &'a mut Replay) -> Self {
        Self { replay, first: None, later: Vec::new(), defect: None }
    }

    /// Binds another buffer of the same length, another view of the same type, shape and strides,
    /// or another list of such buffers.
    #[inline]
    pub fn swap<V: Swappable>(mut self, parameter: Parameter<V>, value: &V) -> Self {
        // Each launch was vouched for with any memory of this layout.
        let Replay { description, values, .. } = &*self.replay;
        let found = description.parameters.value_in(values, parameter).and_then(|(index, old)| {
            let Some(mismatch) = old.mismatch(value) else {
                return Ok((index, old.is_same(value)));
            };
            let name = description.parameters.name(index);
            Err(invalid(format!("parameter `{name}` {mismatch}; use `set`")).with_label(Some(name)))
        });
        self.note(found, || Arc::new(value.clone()));
        self
    }

    /// Binds any value: a scalar, a grid, or a buffer or a view of another layout.
    ///
    /// # Safety
    /// The kernel launches and foreign work that the steps describe are sound with the values that
    /// the parameters have once this is applied, and with any buffer of the same length in the
    /// place of another.
    #[inline]
    pub unsafe fn set<V: Value>(mut self, parameter: Parameter<V>, value: V) -> Self {
        let found = self.replay.description.parameters.value_in(&self.replay.values, parameter);
        self.note(found.map(|(index, old)| (index, old.is_same(&value))), || Arc::new(value));
        self
    }

    /// `found` is the parameter, and whether it has that value already.
    #[inline(always)]
    fn note(&mut self, found: Result<(ParameterIndex, bool)>, value: impl FnOnce() -> Bound) {
        match found.map(|(index, is_same)| (index, (!is_same).then(value))) {
            Ok((index, value)) if self.first.is_none() => {
                self.first = value.map(|value| (index, value))
            }
            Ok(binding) => self.later.push(binding),
            Err(error) => _ = self.defect.get_or_insert(error),
        }
    }

    /// Describes again the steps that use the changed parameters, and gives later launches their
    /// new work. Launches that are already queued keep what they had.
    ///
    /// It returns the first of these ways that worked, with its reason:
    ///
    /// | [`Applied`] | When |
    /// |---|---|
    /// | `Unchanged` | No step's work differs. |
    /// | `Patched` | The executable takes each node's update. |
    /// | `Updated` | It refuses one of those, or the [budget](crate::ReplayBuilder::budget) is passed. |
    /// | `Rebuilt` | It refuses the whole update too, a program [needs another edge](crate::flow#when-parameters-change), or a step that [starts early or stands behind a gate](crate::ReplayBuilder::optimize) gets work that cannot. |
    ///
    /// The launches of a new executable follow those in flight.
    ///
    /// # Errors
    /// If a value is refused, a step's closure fails, or the change needs a rebuild that is
    /// [forbidden](Replay::allow_rebuilds). Every parameter then has its previous value and the
    /// replay works as before. The same holds if a closure panics.
    #[inline]
    pub fn apply(self) -> Result<Applied> {
        let Self { replay, mut first, later, defect } = self;
        match later.is_empty() {
            true => replay.apply(first.as_mut_slice(), defect),
            false => replay.apply(&mut last_of_each(first, later), defect),
        }
    }
}

#[inline(never)]
fn last_of_each(
    first: Option<Binding>,
    mut all: Vec<(ParameterIndex, Option<Bound>)>,
) -> Vec<Binding> {
    all.reverse();
    all.extend(first.map(|(index, value)| (index, Some(value))));
    all.sort_by_key(|(index, _)| index.0);
    all.dedup_by_key(|(index, _)| *index);
    all.into_iter().filter_map(|(index, value)| Some((index, value?))).collect()
}

impl fmt::Debug for Rebind<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rebind({} changes)", self.first.iter().len() + self.later.len())
    }
}

impl Replay {
    #[inline]
    fn apply(&mut self, bindings: &mut [Binding], defect: Option<Error>) -> Result<Applied> {
        let applied = defect.map_or_else(|| self.bind(bindings, Due::Now), Err);
        self.running.counts.patches += u64::from(matches!(applied, Ok(Applied::Patched(_))));
        self.let_go();
        applied.map_err(|error| self.blame(error, bindings))
    }

    #[cold]
    fn blame(&self, error: Error, bindings: &[Binding]) -> Error {
        let names = bindings
            .iter()
            .map(|(index, _)| format!(" `{}`", self.description.parameters.name(*index)));
        error.reporting(format_args!("set a replay's parameters{}", String::from_iter(names)))
    }

    /// No parameter is listed twice. Unless this fails, `bindings` is left with the old values.
    pub(super) fn bind(&mut self, bindings: &mut [Binding], due: Due) -> Result<Applied> {
        let exchange = |values: &mut [Bound], bindings: &mut [Binding]| {
            bindings.iter_mut().for_each(|(index, value)| mem::swap(value, &mut values[index.0]));
        };
        let parameters = SmallVec::<[_; 2]>::from_iter(bindings.iter().map(|&(index, _)| index));
        exchange(&mut self.values, bindings);
        let mut trial = guard(self, |this| {
            exchange(&mut this.values, bindings);
            this.changes.clear();
        });
        let applied = match trial.scratch.sizes.is_empty() {
            true => trial.follow(&parameters, due)?,
            false => trial.follow_with_scratch(&parameters, due)?,
        };
        ScopeGuard::into_inner(trial).changes.clear();
        Ok(applied)
    }

    /// Gives later launches the work that the users of `parameters` do now.
    #[inline]
    fn follow(&mut self, parameters: &[ParameterIndex], due: Due) -> Result<Applied> {
        let Self { values, changes, users, description, running, variants, scratch, .. } = self;
        let values = &mut Values::new(&description.parameters, values, scratch.view());
        users.describe(
            (description, &running.ordered.program),
            Nodes::Using(parameters),
            values,
            |node| Some(&running.work[node.0]),
            |node, work| {
                if !running.work[node.0].is_same(&work) {
                    changes.push((node, work));
                }
            },
        )?;
        running.apply(description, changes, None, due).inspect(|_| variants.note(parameters))
    }
}
