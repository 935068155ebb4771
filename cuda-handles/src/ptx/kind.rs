//! What the declaration of a kernel's parameter says of its type.

/// Whether a kernel's PTX declares a parameter as a float or as an integer.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ParamKind {
    /// Such as `.f32`.
    Float,
    /// Such as `.u32`, which does not tell the sign. Pointers are among these.
    Integer,
    /// Bits or an array, as for a struct. Some compilers declare floats and integers so too.
    #[default]
    Untyped,
}

impl ParamKind {
    /// The kind of a declaration that goes on with `token`.
    pub(super) fn after(self, token: &str) -> Self {
        match token {
            ".f16" | ".f32" | ".f64" => Self::Float,
            ".u8" | ".u16" | ".u32" | ".u64" | ".s8" | ".s16" | ".s32" | ".s64" | ".ptr" => {
                Self::Integer
            }
            "[" => Self::Untyped,
            _ => self,
        }
    }
}
