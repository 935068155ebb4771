//! The conditions and flags of a program.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::Result;

use crate::{
    buffer::DeviceBuffer,
    context::Context,
    error::invalid,
    replay::{Parameter, Values},
};

type Bytes = DeviceBuffer<u8>;
type Lookup = dyn Fn(&Values<'_>) -> Result<Bytes> + Send + Sync;

/// A condition or a flag: a [`DeviceBuffer`] of exactly one `u32` or `i32`, which can be a
/// [slice](crate::Buffer::slice) of a larger one. It is made from a reference to that, or from a
/// [`Parameter`], which can be rebound.
#[derive(Clone)]
pub struct Word(Origin);

#[derive(Clone)]
enum Origin {
    Fixed(Bytes),
    Parameter(Arc<Lookup>),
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
    fn of_parameter<T: Pod>(parameter: Parameter<DeviceBuffer<T>>) -> Self {
        Self(Origin::Parameter(Arc::new(move |values| Ok(values.get(parameter)?.as_bytes()))))
    }

    /// A parameter is checked with each value that it is given.
    pub(super) fn check_if_fixed(&self, context: &Context) -> Result<()> {
        if let Origin::Fixed(bytes) = &self.0 { check(bytes, context) } else { Ok(()) }
    }

    /// Four aligned bytes in `context`.
    pub(super) fn get(&self, values: &Values<'_>, context: &Context) -> Result<Bytes> {
        let bytes = match &self.0 {
            Origin::Fixed(bytes) => bytes.clone(),
            Origin::Parameter(lookup) => lookup(values)?,
        };
        check(&bytes, context).map(|()| bytes)
    }
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl From<&DeviceBuffer<$type>> for Word {
            fn from(buffer: &DeviceBuffer<$type>) -> Self {
                Self(Origin::Fixed(buffer.as_bytes()))
            }
        }

        impl From<Parameter<DeviceBuffer<$type>>> for Word {
            fn from(parameter: Parameter<DeviceBuffer<$type>>) -> Self {
                Self::of_parameter(parameter)
            }
        }
    )*};
}

words!(u32, i32);

impl fmt::Debug for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Fixed(bytes) => write!(f, "Word({:#x})", bytes.address()),
            Origin::Parameter(_) => f.write_str("Word(a parameter)"),
        }
    }
}
