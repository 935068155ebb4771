//! Logic, shifts and fields of bits. A predicate is the lowest bit of its register.

use super::{Decoder, statement::Statement};
use crate::ptx::number::Type;

const NOT_FOUND: u64 = u32::MAX as u64;

fn low_bits(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

fn shift_left(value: u64, by: u64) -> u64 {
    value.checked_shl(by as u32).unwrap_or(0)
}

fn extract(ty: Type, [value, start, len]: [u64; 3]) -> u64 {
    let (start, len) = (start & 0xFF, (len & 0xFF).min(64));
    let shifted = (ty.value(value) >> start.min(64)) as u64;
    if len == 0 { 0 } else { Type { bits: len as u32, ..ty }.extend(shifted) }
}

fn permute([low, high, selectors]: [u64; 3]) -> u64 {
    let bytes = (low & 0xFFFF_FFFF | high << 32).to_le_bytes();
    let pick = |selector: u64| {
        let byte = bytes[selector as usize & 7];
        if selector & 8 == 0 { byte } else { (byte.cast_signed() >> 7).cast_unsigned() }
    };
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| pick(selectors >> shift))).into()
}

fn look_up([a, b, c, table]: [u64; 4]) -> u64 {
    let either = |value: u64, is_set: u64| if is_set != 0 { value } else { !value };
    let rows = (0..8).filter(|row| table >> row & 1 == 1);
    rows.fold(0, |all, row| all | either(a, row & 4) & either(b, row & 2) & either(c, row & 1))
}

/// The position of the set bit that is the `offset`th from `base`, in either direction.
fn find_nth([mask, base, offset]: [u64; 3]) -> u64 {
    let (base, offset, is_set) = (base & 31, offset as i32, |bit: &u64| mask >> bit & 1 == 1);
    let skipped = offset.unsigned_abs().saturating_sub(1) as usize;
    let found = match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped),
        _ => (0..=base).rev().filter(is_set).nth(skipped),
    };
    found.unwrap_or(NOT_FOUND)
}

impl<'a> Decoder<'a> {
    pub(super) fn bits(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let ty = s.modifiers.ty().filter(|ty| ty.format.is_none())?;
        let (mask, unused) = (ty.mask(), 64 - ty.bits);
        match s.opcode {
            "and" => self.apply(s, ty, |[a, b]| a & b),
            "or" => self.apply(s, ty, |[a, b]| a | b),
            "xor" => self.apply(s, ty, |[a, b]| a ^ b),
            "not" => self.apply(s, ty, |[a]| !a),
            "cnot" => self.apply_rare(s, ty, move |[a]| (a & mask == 0).into()),
            "lop3" => self.apply_rare(s, ty, look_up),
            "shl" => self.apply(s, ty, |[a, by]| shift_left(a, by)),
            "shr" if ty.is_signed => self.apply(s, ty, move |[a, by]| {
                (ty.extend(a).cast_signed() >> (by as u32).min(63)).cast_unsigned()
            }),
            "shr" => {
                self.apply(s, ty, move |[a, by]| (a & mask).checked_shr(by as u32).unwrap_or(0))
            }
            "popc" => self.apply_rare(s, ty, move |[a]| (a & mask).count_ones().into()),
            "clz" => {
                self.apply_rare(s, ty, move |[a]| ((a & mask).leading_zeros() - unused).into())
            }
            "brev" => self.apply_rare(s, ty, move |[a]| a.reverse_bits() >> unused),
            "bfind" => {
                let gives_shift = s.modifiers.take(".shiftamt");
                self.apply_rare(s, ty, move |[a]| {
                    let top = (if ty.value(a) < 0 { !a } else { a } & mask).checked_ilog2();
                    top.map_or(NOT_FOUND, |top| {
                        if gives_shift { ty.bits - 1 - top } else { top }.into()
                    })
                })
            }
            "bfe" => self.apply_rare(s, ty, move |operands| extract(ty, operands)),
            "bfi" => self.apply_rare(s, ty, |[field, into, start, len]| {
                let place = shift_left(low_bits(len & 0xFF), start & 0xFF);
                into & !place | shift_left(field, start & 0xFF) & place
            }),
            "prmt" => self.apply_rare(s, ty, permute),
            "fns" => self.apply_rare(s, ty, find_nth),
            _ => self.bits_with_count(s, ty),
        }
    }

    /// Those whose counts of bits either wrap at 32 or stop there.
    fn bits_with_count(&mut self, s: &mut Statement<'a>, ty: Type) -> Option<()> {
        let wraps = s.modifiers.pick(&[(".wrap", true), (".clamp", false)])?;
        let count =
            move |count: u64| if wraps { count & 31 } else { (count as u32).min(32).into() };
        match s.opcode {
            "shf" => {
                let goes_left = s.modifiers.pick(&[(".l", true), (".r", false)])?;
                self.apply(s, ty, move |[low, high, by]| {
                    (low & 0xFFFF_FFFF | high << 32)
                        >> if goes_left { 32 - count(by) } else { count(by) }
                })
            }
            "bmsk" => {
                self.apply_rare(s, ty, move |[start, len]| low_bits(count(len)) << count(start))
            }
            "szext" => self.apply_rare(s, ty, move |[a, len]| extract(ty, [a, 0, count(len)])),
            _ => None,
        }
    }
}
