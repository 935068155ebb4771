//! The types that a header can name.

use std::fmt;

use safetensors::Dtype as Known;
use serde::Deserialize;

use crate::strided::element::ElementType;

/// The format gains types often, so a name that is not known yet is no error.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "its `dtype` is not a string")]
pub(super) enum Dtype {
    Known(Known),
    Unknown(Box<str>),
}

impl Dtype {
    /// The size of an element.
    pub(super) fn bits(&self) -> Option<usize> {
        if let Self::Known(known) = self { Some(known.bitsize()) } else { None }
    }

    pub(super) fn element_type(&self) -> Option<ElementType> {
        let Self::Known(known) = self else { return None };
        macro_rules! same {
            ($($name:ident)*) => {
                match known {
                    $(Known::$name => Some(ElementType::$name),)*
                    Known::BOOL => Some(ElementType::Bool),
                    Known::F8_E4M3 => Some(ElementType::F8E4M3),
                    Known::F8_E5M2 => Some(ElementType::F8E5M2),
                    _ => None,
                }
            };
        }
        same!(I8 I16 I32 I64 U8 U16 U32 U64 F16 BF16 F32 F64)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(known) => known.fmt(f),
            Self::Unknown(name) => name.fmt(f),
        }
    }
}
