//! The words that are a program's flags, and its plainest conditions.

use cuda_handles::Result;

use super::{
    Parameter, Scratch, Values,
    number::{Lookup, Number},
};
use crate::memory::buffer::DeviceBuffer;

/// One `u32` or `i32` in device memory that your steps write, and that steers a program. It is the
/// flag of a checkpoint, the index of a `switch`, or a condition that holds if it is not zero.
///
/// It is made from a [`DeviceBuffer`] of exactly one element, which can be a
/// [slice](crate::Buffer::slice) of a larger one. It can also be made from a [`Parameter`] or a
/// [`Scratch`] that is such a buffer, or be [derived](Self::derived) from any parameters.
#[derive(Clone, Debug)]
pub struct Word(pub(super) Lookup);

impl Word {
    /// A word that follows parameters as a step does:
    /// `Word::derived(move |v| v.get(words)?.slice(2..3))`.
    pub fn derived<W: Into<Self>>(
        derive: impl Fn(&Values<'_>) -> Result<W> + Send + Sync + 'static,
    ) -> Self {
        Self(Lookup::derived(move |values| Ok(derive(values)?.into().0)))
    }
}

macro_rules! words {
    ($type:ty: $($source:ty),*) => {$(
        impl From<$source> for Word {
            fn from(source: $source) -> Self {
                Self(Number::<$type>::from(source).0)
            }
        }
    )*};
}

words!(u32: &DeviceBuffer<u32>, DeviceBuffer<u32>, Parameter<DeviceBuffer<u32>>, Scratch<u32>);
words!(i32: &DeviceBuffer<i32>, DeviceBuffer<i32>, Parameter<DeviceBuffer<i32>>, Scratch<i32>);
