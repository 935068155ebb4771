//! The conditions and flags of a program.

use std::{fmt, sync::Arc};

use cuda_handles::Result;

use super::{Parameter, Scratch, Values};
use crate::{base::error::invalid, device::context::Context, memory::buffer::DeviceBuffer};

type Bytes = DeviceBuffer<u8>;
type Lookup = dyn Fn(&Values<'_>) -> Result<Word> + Send + Sync;

/// A condition or a flag: a [`DeviceBuffer`] of exactly one `u32` or `i32`, which can be a
/// [slice](crate::Buffer::slice) of a larger one. It is made from that, from a [`Parameter`] or a [`Scratch`] that is one,
/// or [derived](Self::derived) from any parameters.
#[derive(Clone)]
pub struct Word(Origin);

#[derive(Clone)]
enum Origin {
    Fixed(Bytes),
    Derived(Arc<Lookup>),
}

fn check(bytes: &Bytes, context: &Context) -> Result<()> {
    context.handle().expect_same(bytes.context().handle().id(), "a condition or flag")?;
    match bytes.len() / size_of::<u32>() {
        1 => Ok(()),
        len => Err(invalid(format!("a condition or flag has one element, not {len}"))
            .advising("slice the buffer")),
    }
}

impl Word {
    /// A word that follows parameters as a step does: `Word::derived(move |v| v.get(words)?.slice(2..3))`.
    pub fn derived<W: Into<Self>>(
        derive: impl Fn(&Values<'_>) -> Result<W> + Send + Sync + 'static,
    ) -> Self {
        Self(Origin::Derived(Arc::new(move |values| derive(values).map(Into::into))))
    }

    /// One that is derived is checked each time.
    pub(super) fn check_if_fixed(&self, context: &Context) -> Result<()> {
        if let Origin::Fixed(bytes) = &self.0 { check(bytes, context) } else { Ok(()) }
    }

    /// Four aligned bytes in `context`.
    pub(super) fn get(&self, values: &Values<'_>, context: &Context) -> Result<Bytes> {
        match &self.0 {
            Origin::Fixed(bytes) => check(bytes, context).map(|()| bytes.clone()),
            Origin::Derived(derive) => derive(values)?.get(values, context),
        }
    }
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl From<&DeviceBuffer<$type>> for Word {
            fn from(buffer: &DeviceBuffer<$type>) -> Self {
                Self(Origin::Fixed(buffer.as_bytes()))
            }
        }

        impl From<DeviceBuffer<$type>> for Word {
            fn from(buffer: DeviceBuffer<$type>) -> Self {
                Self::from(&buffer)
            }
        }

        impl From<Parameter<DeviceBuffer<$type>>> for Word {
            fn from(parameter: Parameter<DeviceBuffer<$type>>) -> Self {
                Self::derived(move |values| values.get(parameter).map(Self::from))
            }
        }

        impl From<Scratch<$type>> for Word {
            fn from(scratch: Scratch<$type>) -> Self {
                Self::derived(move |values| values.scratch(scratch))
            }
        }
    )*};
}

words!(u32, i32);

impl fmt::Debug for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Fixed(bytes) => write!(f, "Word({:#x})", bytes.start()),
            Origin::Derived(_) => f.write_str("Word(derived)"),
        }
    }
}
