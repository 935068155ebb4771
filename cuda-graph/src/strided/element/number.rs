//! The conversion of one element.
//!
//! An element is read as a primitive that holds it exactly, and written from that. The narrow floats
//! are written by way of an `f32` that is rounded to odd. That keeps a trace of every bit that was cut
//! off, so the second rounding gives what a single one from the exact value would.
#![allow(unsafe_code)]

use std::convert::identity;

use bytemuck::Pod;

use super::{F8Overflow, narrow::Format};

/// A primitive number.
pub(super) trait Number: Copy {
    /// As `as` does, except that a NaN gives the one with every bit set but the sign.
    fn cast<T: Number>(self) -> T;
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;
    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn is_zero(self) -> bool;
    /// The value if an `f32` has it, and else the neighbour whose last bit is set.
    fn to_odd_f32(self) -> f32;
}

/// An element as it is stored.
pub(super) trait Stored {
    /// An array, and so of any alignment.
    type Bytes: Pod;
    fn read(bytes: Self::Bytes) -> impl Number;
    fn write(value: impl Number, overflow: F8Overflow) -> Self::Bytes;
}

#[inline(always)]
fn odd_of_f64(value: f64) -> f32 {
    let nearest = value as f32;
    let (is_larger, is_smaller) =
        (f64::from(nearest).abs() > value.abs(), f64::from(nearest).abs() < value.abs());
    f32::from_bits((nearest.to_bits() - u32::from(is_larger)) | u32::from(is_larger | is_smaller))
}

#[inline(always)]
fn odd_of_u64(value: u64) -> f32 {
    // The bits that an `f64` may have no room for are gathered in the one above them.
    const LOW: u64 = u64::MAX >> f64::MANTISSA_DIGITS;
    let gathered = (value | ((value & LOW) + LOW)) & !LOW;
    odd_of_f64(if value >> f64::MANTISSA_DIGITS == 0 { value } else { gathered } as f64)
}

#[inline(always)]
fn odd_of_i64(value: i64) -> f32 {
    let magnitude = odd_of_u64(value.unsigned_abs());
    if value < 0 { -magnitude } else { magnitude }
}

/// As `as` does, in a form that vectorizes.
macro_rules! truncated {
    ($value:expr, $float:ty) => {{
        // Both bounds are exact, as 0 or a power of two.
        let (low, high) = (Self::MIN as $float, (Self::MAX / 2 + 1) as $float * 2.0);
        let within = if $value > low && $value < high { $value } else { 0.0 };
        // SAFETY: it is a number within the type's range.
        let whole = unsafe { within.to_int_unchecked() };
        if $value >= high {
            Self::MAX
        } else if $value <= low {
            Self::MIN
        } else {
            whole
        }
    }};
}

macro_rules! rounded {
    ($value:expr, $float:ty) => {
        if $value.is_nan() { Self::from_bits(!(-0.0 as Self).to_bits()) } else { $value as Self }
    };
}

/// Each row has the type, the constructor that takes it exactly, how it takes a float, and `to_odd_f32`.
macro_rules! primitives {
    ($($type:ty: $from:ident, $of_float:ident, $odd:expr;)*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn cast<T: Number>(self) -> T {
                T::$from(self.into())
            }
            #[inline(always)]
            fn from_i64(value: i64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn from_u64(value: u64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                $of_float!(value, f32)
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                $of_float!(value, f64)
            }
            #[inline(always)]
            fn is_zero(self) -> bool {
                self == Self::default()
            }
            #[inline(always)]
            fn to_odd_f32(self) -> f32 {
                $odd(self.into())
            }
        }

        impl Stored for $type {
            type Bytes = [u8; size_of::<$type>()];
            #[inline(always)]
            fn read(bytes: Self::Bytes) -> impl Number {
                Self::from_le_bytes(bytes)
            }
            #[inline(always)]
            fn write(value: impl Number, _: F8Overflow) -> Self::Bytes {
                value.cast::<Self>().to_le_bytes()
            }
        }
    )*};
}

primitives! {
    i8: from_i64, truncated, identity;
    i16: from_i64, truncated, identity;
    i32: from_i64, truncated, odd_of_f64;
    i64: from_i64, truncated, odd_of_i64;
    u8: from_u64, truncated, identity;
    u16: from_u64, truncated, identity;
    u32: from_u64, truncated, odd_of_f64;
    u64: from_u64, truncated, odd_of_u64;
    f32: from_f32, rounded, identity;
    f64: from_f64, rounded, odd_of_f64;
}

impl Stored for bool {
    type Bytes = [u8; 1];
    #[inline(always)]
    fn read([byte]: Self::Bytes) -> impl Number {
        u8::from(byte != 0)
    }
    #[inline(always)]
    fn write(value: impl Number, _: F8Overflow) -> Self::Bytes {
        [u8::from(!value.is_zero())]
    }
}

macro_rules! narrow_floats {
    ($($name:ident: $bits:ty),*) => {$(
        pub(super) enum $name {}

        impl Stored for $name {
            type Bytes = [u8; size_of::<$bits>()];
            #[inline(always)]
            fn read(bytes: Self::Bytes) -> impl Number {
                Format::$name.decode(<$bits>::from_le_bytes(bytes).into())
            }
            #[inline(always)]
            fn write(value: impl Number, overflow: F8Overflow) -> Self::Bytes {
                let saturates = <$bits>::BITS == 8 && overflow == F8Overflow::Saturate;
                (Format::$name.encode(value.to_odd_f32(), saturates) as $bits).to_le_bytes()
            }
        }
    )*};
}

narrow_floats!(E4M3: u8, E5M2: u8, F16: u16, BF16: u16);
