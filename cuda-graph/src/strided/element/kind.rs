//! The types that elements can be converted between.

use std::fmt;

/// How one element is stored, in little-endian order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// One byte, which is true unless it is zero.
    Bool,
    /// [`i8`].
    I8,
    /// [`i16`].
    I16,
    /// [`i32`].
    I32,
    /// [`i64`].
    I64,
    /// [`u8`].
    U8,
    /// [`u16`].
    U16,
    /// [`u32`].
    U32,
    /// [`u64`].
    U64,
    /// A float with 4 exponent bits and 3 fraction bits, up to 448, with no infinity (e4m3fn).
    F8E4M3,
    /// A float with 5 exponent bits and 2 fraction bits, up to 57,344.
    F8E5M2,
    /// IEEE 754's binary16, up to 65,504.
    F16,
    /// The upper half of an [`f32`].
    BF16,
    /// [`f32`].
    F32,
    /// [`f64`].
    F64,
}

impl ElementType {
    /// Every type.
    pub const ALL: &[Self] = &[
        Self::Bool,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
        Self::F8E4M3,
        Self::F8E5M2,
        Self::F16,
        Self::BF16,
        Self::F32,
        Self::F64,
    ];

    /// Whether it is one of the six floats.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2 | Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// The bytes that one element takes.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// In lower case, as `bf16`.
impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What an infinity, or a value that rounds past the largest finite one, becomes in an 8-bit float.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum F8Overflow {
    /// The largest finite value of its sign.
    #[default]
    Saturate,
    /// NaN in e4m3fn, and the infinity of its sign in e5m2.
    NonFinite,
}
