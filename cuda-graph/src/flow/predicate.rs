//! The conditions of loops and branches.

use std::ops::Not;

use cuda_handles::Result;

use super::{
    Values, Word,
    number::{Lookup, Number, Scalar},
};
use crate::{
    compile::{Decision, Outcomes, ScalarType, Term},
    device::context::Context,
    program::Label,
};

/// The condition of a loop or a branch: that a [`Word`] is not zero, or a comparison of two
/// [`Number`]s of one type. `!` gives the opposite of any condition.
///
/// ```
/// # use cuda_graph::*;
/// use cuda_graph::flow::{Label, Predicate, Status};
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
///
/// const NEWTON: Label = Label(0);
/// let residual = DeviceBuffer::from_slice(&context, &[1.0f64])?;
/// let mut plan = Replay::builder(&context);
/// let tolerance = plan.parameter("tolerance", 1e-6);
/// let mut replay = plan.program(|p| {
///     let is_far = Predicate::greater(&residual, tolerance);
///     p.while_loop(is_far.at_most(20, NEWTON), |p| p.run(Fill::new(&residual, 1e-3)?))
/// })?;
/// assert_eq!(replay.launch_with_outputs(&stream)?.wait()?.status()?, Status::Capped(NEWTON));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # NaNs
/// Floats compare as in Rust and C, so only `not_equal` holds for a NaN. A loop on
/// `greater(residual, tolerance)` therefore ends at a NaN as if it had converged, while one on
/// `!less_or_equal(residual, tolerance)` goes on to its [cap](Self::at_most). The [checking
/// mode](crate::debug::Checking) names the step that wrote the NaN.
#[derive(Clone, Debug)]
#[must_use]
pub struct Predicate(pub(super) Decision<Lookup>);

macro_rules! comparisons {
    ($($name:ident $sign:literal $outcomes:expr;)*) => {$(
        #[doc = concat!("`left ", $sign, " right`")]
        pub fn $name<T: Scalar>(left: impl Into<Number<T>>, right: impl Into<Number<T>>) -> Self {
            Self(Decision::of([left.into().0, right.into().0], T::TYPE, $outcomes))
        }
    )*};
}

impl Predicate {
    comparisons! {
        less "<" Outcomes::LESS;
        less_or_equal "<=" Outcomes::LESS.or(Outcomes::SAME);
        greater ">" Outcomes::GREATER;
        greater_or_equal ">=" Outcomes::GREATER.or(Outcomes::SAME);
        equal "==" Outcomes::SAME;
        not_equal "!=" Outcomes::SAME.inverse();
    }

    /// Gives the loop that has this condition a cap.
    ///
    /// If the condition still holds after this many passes, the launch stops with
    /// [`Capped`](super::Status::Capped) and `label`. Nothing else of it runs, so no step takes the
    /// result for a converged one. A `do_while` with a cap of 0 stops at once. A
    /// [resume](crate::Replay::resume) at the label goes on after the loop.
    ///
    /// The passes are counted from the loop's entry. A resume within the loop keeps the count, and one
    /// before it, such as at a checkpoint around it, starts a new one.
    ///
    /// Since the work after such a loop can be skipped, it has the same
    /// [limits](crate::flow#limits) as the work after a checkpoint.
    pub fn at_most(self, passes: impl Into<Number<u32>>, label: Label) -> Self {
        Self(Decision { cap: Some(passes.into().0), cap_label: Some(label), ..self.0 })
    }

    /// That of a loop which makes just this many passes.
    pub(super) fn times(passes: Number<u32>) -> Self {
        Self(Decision { cap: Some(passes.0), ..Self::equal::<u32>(0, 0).0 })
    }

    pub(super) fn get(&self, values: &Values<'_>, context: &Context) -> Result<Decision<Term>> {
        self.0.try_map(|number| number.get(values, context))
    }
}

impl<W: Into<Word>> From<W> for Predicate {
    fn from(word: W) -> Self {
        let sides = [word.into().0, Lookup::Constant(0)];
        Self(Decision::of(sides, ScalarType::U32, Outcomes::SAME.inverse()))
    }
}

impl Not for Predicate {
    type Output = Self;

    fn not(self) -> Self {
        Self(Decision { outcomes: self.0.outcomes.inverse(), ..self.0 })
    }
}
