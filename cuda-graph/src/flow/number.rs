//! The numbers that the conditions of a program compare.

use std::{fmt, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use cuda_handles::Result;

use super::{Parameter, Scratch, Values};
use crate::{
    base::error::invalid,
    compile::{ScalarType, Term},
    device::context::Context,
    memory::buffer::DeviceBuffer,
};

/// What a [`Number`] can be: an integer or a float of 32 or 64 bits. This trait is sealed.
pub trait Scalar: Typed {}

/// Seals [`Scalar`].
pub trait Typed: Pod + Send + Sync {
    const TYPE: ScalarType;
    fn to_wide_bits(self) -> u64;
}

macro_rules! scalars {
    ($($type:ty: $name:ident in $bits:ty),*) => {$(
        impl Scalar for $type {}

        impl Typed for $type {
            const TYPE: ScalarType = ScalarType::$name;

            fn to_wide_bits(self) -> u64 {
                bytemuck::cast::<_, $bits>(self).into()
            }
        }
    )*};
}

scalars!(u32: U32 in u32, i32: I32 in u32, f32: F32 in u32, u64: U64 in u64, i64: I64 in u64, f64: F64 in u64);

type Derive = dyn Fn(&Values<'_>) -> Result<Lookup> + Send + Sync;

/// Where a number of any type comes from.
#[derive(Clone)]
pub(super) enum Lookup {
    Constant(u64),
    /// With the number of its elements.
    Device(DeviceBuffer<u8>, usize),
    Derived(Arc<Derive>),
}

impl Lookup {
    pub(super) fn derived(
        derive: impl Fn(&Values<'_>) -> Result<Self> + Send + Sync + 'static,
    ) -> Self {
        Self::Derived(Arc::new(derive))
    }

    /// One that is derived is checked each time.
    pub(super) fn check_if_fixed(&self, context: &Context) -> Result<()> {
        let Self::Device(bytes, len) = self else { return Ok(()) };
        context.handle().expect_same(bytes.context().handle().id(), "a condition or flag")?;
        match len {
            1 => Ok(()),
            len => Err(invalid(format!("a condition or flag has one element, not {len}"))
                .advising("slice the buffer")),
        }
    }

    pub(super) fn get(&self, values: &Values<'_>, context: &Context) -> Result<Term> {
        match self {
            Self::Constant(bits) => Ok(Term::Constant(*bits)),
            Self::Device(bytes, _) => {
                self.check_if_fixed(context).map(|()| Term::Device(bytes.clone()))
            }
            Self::Derived(derive) => derive(values)?.get(values, context),
        }
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(bits) => write!(f, "bits {bits:#x}"),
            Self::Device(bytes, _) => write!(f, "{:#x}", bytes.start()),
            Self::Derived(_) => f.write_str("derived"),
        }
    }
}

/// A side of a [comparison](super::Predicate), or a count of passes. It is made from any of these:
///
/// - A `T`, or a [`Parameter`] that is one.
/// - A [`DeviceBuffer`] of exactly one `T`, or a [`Parameter`] or a [`Scratch`] that is one. The
///   device reads it anew each time.
#[derive(Clone, Debug)]
pub struct Number<T>(pub(super) Lookup, PhantomData<fn() -> T>);

impl<T: Scalar> Number<T> {
    /// A number that follows parameters as a step does:
    /// `Number::derived(move |v| v.get(norms)?.slice(2..3))`.
    pub fn derived<N: Into<Self>>(
        derive: impl Fn(&Values<'_>) -> Result<N> + Send + Sync + 'static,
    ) -> Self {
        Self(Lookup::derived(move |values| Ok(derive(values)?.into().0)), PhantomData)
    }
}

impl<T: Scalar> From<T> for Number<T> {
    fn from(constant: T) -> Self {
        Self(Lookup::Constant(constant.to_wide_bits()), PhantomData)
    }
}

impl<T: Scalar> From<Parameter<T>> for Number<T> {
    fn from(parameter: Parameter<T>) -> Self {
        Self::derived(move |values| values.get(parameter).copied())
    }
}

impl<T: Scalar> From<&DeviceBuffer<T>> for Number<T> {
    fn from(buffer: &DeviceBuffer<T>) -> Self {
        Self(Lookup::Device(buffer.as_bytes(), buffer.len()), PhantomData)
    }
}

impl<T: Scalar> From<DeviceBuffer<T>> for Number<T> {
    fn from(buffer: DeviceBuffer<T>) -> Self {
        Self::from(&buffer)
    }
}

impl<T: Scalar> From<Parameter<DeviceBuffer<T>>> for Number<T> {
    fn from(parameter: Parameter<DeviceBuffer<T>>) -> Self {
        Self::derived(move |values| values.get(parameter).map(Self::from))
    }
}

impl<T: Scalar> From<Scratch<T>> for Number<T> {
    fn from(scratch: Scratch<T>) -> Self {
        Self::derived(move |values| values.scratch(scratch))
    }
}
