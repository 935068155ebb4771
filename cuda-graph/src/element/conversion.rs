//! Converts runs of elements on the calling thread, with the vectors that its processor has.
#![allow(unsafe_code)]

use bytemuck::{cast_slice, cast_slice_mut};
use cuda_handles::{Error, ErrorKind, Result};

use super::{
    ElementType, F8Overflow,
    number::{BF16, E4M3, E5M2, F16, Stored},
};
use crate::buffer::check_lengths;

/// Evaluates `$body` with `$stored` as the [`Stored`] of `$type`.
macro_rules! with_stored {
    ($type:expr, $stored:ident => $body:expr) => {
        with_stored!($type, $stored, $body; Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8,
            U16 u16, U32 u32, U64 u64, F8E4M3 E4M3, F8E5M2 E5M2, F16 F16, BF16 BF16, F32 f32, F64 f64)
    };
    ($type:expr, $stored:ident, $body:expr; $($variant:ident $as:ty),*) => {
        match $type {$(
            ElementType::$variant => {
                type $stored = $as;
                $body
            }
        )*}
    };
}

/// Converts the elements of type `from` in `source` to those of type `to` in `destination`. The bytes
/// can have any alignment.
///
/// ```
/// use cuda_graph::transfer::{ElementType, F8Overflow, convert};
///
/// let source = cuda_graph::bytemuck::bytes_of(&[1.0f32, -1e9]);
/// let mut bytes = [0; 2];
/// convert(source, ElementType::F32, &mut bytes, ElementType::F8E4M3, F8Overflow::Saturate)?;
/// assert_eq!(bytes, [0x38, 0xfe]); // 1 and -448
/// # Ok::<(), cuda_graph::Error>(())
/// ```
///
/// # Errors
/// If the two do not hold the same whole number of elements. Nothing is written then.
pub fn convert(
    source: &[u8],
    from: ElementType,
    destination: &mut [u8],
    to: ElementType,
    overflow: F8Overflow,
) -> Result<()> {
    count("source", source, from)
        .and_then(|len| check_lengths(len, count("destination", destination, to)?))
        .map_err(|error| error.attempting(format_args!("convert {from} to {to}")))?;
    if from == to {
        destination.copy_from_slice(source);
    } else {
        with_stored!(from, S => with_stored!(to, D => run::<S, D>(source, destination, overflow)));
    }
    Ok(())
}

fn count(side: &str, bytes: &[u8], element: ElementType) -> Result<usize> {
    let (len, size) = (bytes.len(), element.size());
    if len % size != 0 {
        let cause = format!("the {side} has {len} bytes, and each {element} takes {size}");
        return Err(Error::new(ErrorKind::InvalidArgument, cause));
    }
    Ok(len / size)
}

fn run<S: Stored, D: Stored>(source: &[u8], destination: &mut [u8], overflow: F8Overflow) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature.
        return unsafe { run_avx2::<S, D>(source, destination, overflow) };
    }
    run_plain::<S, D>(source, destination, overflow);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn run_avx2<S: Stored, D: Stored>(source: &[u8], destination: &mut [u8], overflow: F8Overflow) {
    run_plain::<S, D>(source, destination, overflow);
}

#[inline(always)]
fn run_plain<S: Stored, D: Stored>(source: &[u8], destination: &mut [u8], overflow: F8Overflow) {
    for (from, to) in cast_slice(source).iter().zip(cast_slice_mut(destination)) {
        *to = D::write(S::read(*from), overflow);
    }
}
