//! Setting parameters, as one transaction.
#![allow(unsafe_code)]

use std::{fmt, mem, sync::Arc};

use cuda_handles::{Error, Result};

use super::{
    Replay,
    parameter::{Bound, Parameter, ParameterIndex, Swappable, Value, Values},
    strategy::Changes,
};
use crate::{base::error::invalid, exec::Applied};

type Binding = (ParameterIndex, Bound);

/// New values for some of a [`Replay`]'s parameters, which take effect together, at
/// [`apply`](Self::apply). That also reports what was wrong with one.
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

    /// Binds another buffer of the same length, or another view of the same type, shape and strides.
    #[inline]
    pub fn swap<V: Swappable>(mut self, parameter: Parameter<V>, value: &V) -> Self {
        // Each launch was vouched for with any memory of this layout.
        let is_same = self.replay.get(parameter).and_then(|old| match old.mismatch(value) {
            None => Ok(old.is_same(value)),
            Some(mismatch) => Err(invalid(format!("{parameter:?} {mismatch}; use `set`"))
                .with_label(Some(parameter.name))),
        });
        self.note(parameter.index, is_same, || Arc::new(value.clone()));
        self
    }

    /// Binds any value: a scalar, a grid, or a buffer or a view of another layout.
    ///
    /// # Safety
    /// The kernel launches and foreign work that the steps describe are sound with the values that
    /// the parameters have once this is applied, and with any buffer of the same length in the place
    /// of another.
    #[inline]
    pub unsafe fn set<V: Value>(mut self, parameter: Parameter<V>, value: V) -> Self {
        let is_same = self.replay.get(parameter).map(|old| old.is_same(&value));
        self.note(parameter.index, is_same, || Arc::new(value));
        self
    }

    #[inline(always)]
    fn note(
        &mut self,
        index: ParameterIndex,
        is_same: Result<bool>,
        value: impl FnOnce() -> Bound,
    ) {
        match is_same.map(|is_same| (!is_same).then(value)) {
            Ok(value) if self.first.is_none() => self.first = value.map(|value| (index, value)),
            Ok(value) => self.later.push((index, value)),
            Err(error) => _ = self.defect.get_or_insert(error),
        }
    }

    /// Describes again the steps that use the changed parameters, and gives later launches their new
    /// work by the cheapest way that is right. Launches that are queued keep what they had.
    ///
    /// # Errors
    /// If a value is refused, a step's closure fails, or the change needs a rebuild that is
    /// [forbidden](Replay::allow_rebuilds). Every parameter then has its previous value, as it does
    /// if a closure panics, and the replay works as before.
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

/// New values on trial. Unless they are kept, dropping this puts the old ones back.
struct Trial<'a> {
    values: &'a mut [Bound],
    others: &'a mut [Binding],
    changes: &'a mut Changes,
}

impl Trial<'_> {
    #[inline(always)]
    fn exchange(&mut self) {
        self.others
            .iter_mut()
            .for_each(|(index, value)| mem::swap(value, &mut self.values[index.0]));
    }
}

impl Drop for Trial<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.exchange();
        self.changes.clear();
    }
}

impl Replay {
    #[inline]
    fn apply(&mut self, bindings: &mut [Binding], defect: Option<Error>) -> Result<Applied> {
        let applied = defect.map_or_else(|| self.bind(bindings), Err);
        self.running.counts.patches += u64::from(matches!(applied, Ok(Applied::Patched(_))));
        self.let_go();
        applied.map_err(|error| self.blame(error, bindings))
    }

    #[cold]
    fn blame(&self, error: Error, bindings: &[Binding]) -> Error {
        let names = bindings.iter().map(|(index, _)| format!(" `{}`", self.plan.names[index.0]));
        error.reporting(format_args!("set a replay's parameters{}", String::from_iter(names)))
    }

    /// No parameter is listed twice. Unless this fails, `bindings` is left with the old values.
    ///
    /// It tends to run once between long waits, and so to find its code in no cache and its branches in
    /// no predictor. That is why its common way is in one piece, and the rest out of line.
    pub(super) fn bind(&mut self, bindings: &mut [Binding]) -> Result<Applied> {
        let Self { values, changes, users, plan, running, followers, .. } = self;
        followers.bindings += 1;
        let merged;
        let (steps, known) = match *bindings {
            [(only, _)] => (users.of(only), Some(only)),
            _ => {
                merged = users.of_any(bindings.iter().map(|&(index, _)| index));
                (&merged[..], None)
            }
        };

        let mut trial = Trial { values, others: bindings, changes };
        trial.exchange();
        let (mut values, mut new_uses) =
            (Values { known, ..plan.values(trial.values) }, Vec::new());
        for &step in steps {
            let work = plan.describe(step, running.source(step), &values)?;
            if !values.reads.get_mut().is_empty() {
                users.sift(step, &values.reads.take(), &mut new_uses);
            }
            if !running.has(step, &work) {
                trial.changes.push((step, work));
            }
        }
        if !new_uses.is_empty() {
            users.note(new_uses);
        }
        let applied = running.apply(plan, trial.changes)?;
        trial.others = &mut [];
        Ok(applied)
    }
}
