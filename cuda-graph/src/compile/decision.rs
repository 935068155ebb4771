//! What a helper reads to decide on a loop or a branch.

use cuda_handles::Result;

use crate::{memory::buffer::DeviceBuffer, program::Label};

/// The helper kernels' `Scalar`. Outside this crate it has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarType {
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
}

/// A set of the kernels' `Outcome`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outcomes(pub(crate) u32);

impl Outcomes {
    pub(crate) const LESS: Self = Self(1);
    pub(crate) const SAME: Self = Self(2);
    pub(crate) const GREATER: Self = Self(4);
    /// Also that of a NaN.
    pub(crate) const ALL: Self = Self(15);

    pub(crate) const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) const fn inverse(self) -> Self {
        Self(self.0 ^ Self::ALL.0)
    }
}

/// A number, with the parameters' present values.
#[derive(Clone, Debug)]
pub(crate) enum Term {
    /// Its bits, with zeros above them.
    Constant(u64),
    /// One aligned element.
    Device(DeviceBuffer<u8>),
}

impl Term {
    pub(crate) fn buffer(&self) -> Option<&DeviceBuffer<u8>> {
        if let Self::Device(buffer) = self { Some(buffer) } else { None }
    }
}

/// A comparison of two numbers, each an `N`. For a loop, it also has what concerns the count of its
/// passes.
#[derive(Clone, Debug)]
pub(crate) struct Decision<N> {
    pub(crate) sides: [N; 2],
    pub(crate) scalar: ScalarType,
    /// Those with which it holds.
    pub(crate) outcomes: Outcomes,
    /// The most passes, a `u32`.
    pub(crate) cap: Option<N>,
    /// Without one, the cap ends the loop and does not stop the launch.
    pub(crate) cap_label: Option<Label>,
    /// The count, a `u32` on the device.
    pub(crate) passes: Option<N>,
    /// The word of the monitor that shows the count.
    pub(crate) watched_at: Option<usize>,
}

impl<N> Decision<N> {
    pub(crate) fn of(sides: [N; 2], scalar: ScalarType, outcomes: Outcomes) -> Self {
        Self { sides, scalar, outcomes, cap: None, cap_label: None, passes: None, watched_at: None }
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = &N> {
        self.sides.iter().chain(&self.cap).chain(&self.passes)
    }

    pub(crate) fn try_map<M>(&self, map: impl Fn(&N) -> Result<M>) -> Result<Decision<M>> {
        let Self { sides: [left, right], cap, passes, .. } = self;
        Ok(Decision {
            sides: [map(left)?, map(right)?],
            scalar: self.scalar,
            outcomes: self.outcomes,
            cap: cap.as_ref().map(&map).transpose()?,
            cap_label: self.cap_label,
            passes: passes.as_ref().map(&map).transpose()?,
            watched_at: self.watched_at,
        })
    }
}

impl Decision<Term> {
    /// The word, if this only asks whether that is not zero.
    pub(crate) fn as_word(&self) -> Option<&DeviceBuffer<u8>> {
        let [Term::Device(word), Term::Constant(0)] = &self.sides else { return None };
        let is_plain = (self.scalar, self.outcomes) == (ScalarType::U32, Outcomes::SAME.inverse());
        (is_plain && self.passes.is_none()).then_some(word)
    }
}
