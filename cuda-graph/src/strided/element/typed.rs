//! The Rust types of elements, and what is known of one at run time.
#![allow(unsafe_code)]

use std::{
    any::{TypeId, type_name},
    fmt,
};

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use cuda_handles::{Error, Result};
use half::{bf16, f16};

use super::ElementType;
use crate::base::error::invalid;

/// What a typed view can hold: `bool`, or any [`Pod`]. Those that have an [`ElementType`] convert.
pub trait Element: NoUninit + CheckedBitPattern {}

impl<T: NoUninit + CheckedBitPattern> Element for T {}

/// Stands for the element of a view whose [`ElementType`] is known only at run time.
#[derive(Debug)]
pub enum Dynamic {}

macro_rules! eight_bit_floats {
    ($($name:ident),*) => {$(
        #[doc = concat!("The bits of an [`ElementType::", stringify!($name), "`].")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        // SAFETY: it is a `u8`.
        unsafe impl Zeroable for $name {}
        // SAFETY: it is a `u8`.
        unsafe impl Pod for $name {}
    )*};
}

eight_bit_floats!(F8E4M3, F8E5M2);

impl ElementType {
    /// That of `T`, if it has one.
    #[inline]
    pub fn of<T: Element>() -> Option<Self> {
        macro_rules! find {
            ($($type:ty: $variant:ident),*) => {$(
                if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return Some(Self::$variant);
                }
            )*};
        }
        find!(bool: Bool, i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64,
            F8E4M3: F8E4M3, F8E5M2: F8E5M2, f16: F16, bf16: BF16, f32: F32, f64: F64);
        None
    }
}

/// A view's element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    Number(ElementType),
    /// It can be copied, and not converted.
    Other {
        size: usize,
        name: &'static str,
    },
}

fn unsupported(name: &str, why: &str) -> Error {
    invalid(format!("the type `{name}` {why}"))
}

impl Item {
    #[inline]
    pub(crate) fn of<T: Element>() -> Result<Self> {
        let (size, name) = (size_of::<T>(), type_name::<T>());
        if size == 0 {
            return Err(unsupported(name, "has no size"));
        }
        Ok(ElementType::of::<T>().map_or(Self::Other { size, name }, Self::Number))
    }

    /// For host memory that a copy may write. Only a `bool` is made valid as it arrives.
    #[inline]
    pub(crate) fn of_writable<T: Element>() -> Result<Self> {
        // The type of a value's bits takes any bytes.
        if TypeId::of::<T::Bits>() != TypeId::of::<T>() && ElementType::of::<T>().is_none() {
            return Err(unsupported(
                type_name::<T>(),
                "has invalid values, so no copy can write it",
            ));
        }
        Self::of::<T>()
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        match self {
            Self::Number(element) => element.size(),
            Self::Other { size, .. } => size,
        }
    }

    pub(crate) fn number(self) -> Result<ElementType> {
        match self {
            Self::Number(element) => Ok(element),
            Self::Other { name, .. } => Err(unsupported(name, "is none of the 15 element types")),
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(element) => element.fmt(f),
            Self::Other { name, .. } => f.write_str(name),
        }
    }
}
