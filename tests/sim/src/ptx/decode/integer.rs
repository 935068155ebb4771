//! Integer arithmetic.

use super::{Decoder, operands::copy, statement::Statement};
use crate::ptx::{
    code::{CARRY, Op, Scalar},
    number::Type,
};

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Low,
    High,
    Wide,
}

const PARTS: [(&str, Part); 3] = [(".lo", Part::Low), (".hi", Part::High), (".wide", Part::Wide)];

fn product(ty: Type, part: Part, a: u64, b: u64) -> u64 {
    let shift = if part == Part::High { ty.bits } else { 0 };
    (ty.value(a).wrapping_mul(ty.value(b)) >> shift) as u64
}

pub(super) fn least(ty: Type, a: u64, b: u64) -> u64 {
    if ty.rank(a) < ty.rank(b) { a } else { b }
}

pub(super) fn greatest(ty: Type, a: u64, b: u64) -> u64 {
    if ty.rank(a) > ty.rank(b) { a } else { b }
}

impl<'a> Decoder<'a> {
    pub(super) fn integer(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let ty = s.modifiers.ty()?;
        let sets_carry = s.modifiers.take(".cc");
        if sets_carry || matches!(s.opcode, "addc" | "subc" | "madc") {
            return self.with_carry(s, ty, sets_carry);
        }
        match s.opcode {
            "add" if s.modifiers.take(".sat") => {
                self.apply_rare(s, ty, move |[a, b]| ty.saturate(ty.value(a) + ty.value(b)))
            }
            "sub" if s.modifiers.take(".sat") => {
                self.apply_rare(s, ty, move |[a, b]| ty.saturate(ty.value(a) - ty.value(b)))
            }
            "add" => self.apply(s, ty, |[a, b]| a.wrapping_add(b)),
            "sub" => self.apply(s, ty, |[a, b]| a.wrapping_sub(b)),
            "mul" => match s.modifiers.pick(&PARTS)? {
                Part::Low => self.apply(s, ty, |[a, b]| a.wrapping_mul(b)),
                Part::Wide => {
                    self.apply(s, ty, move |[a, b]| ty.extend(a).wrapping_mul(ty.extend(b)))
                }
                Part::High => self.apply_rare(s, ty, move |[a, b]| product(ty, Part::High, a, b)),
            },
            "mad" => match s.modifiers.pick(&PARTS)? {
                Part::Low => self.apply(s, ty, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
                part => {
                    self.apply_rare(s, ty, move |[a, b, c]| product(ty, part, a, b).wrapping_add(c))
                }
            },
            "mul24" | "mad24" => {
                let (short, shift) =
                    (Type { bits: 24, ..ty }, s.modifiers.pick(&[(".lo", 0), (".hi", 16)])?);
                let product = move |a, b| ((short.value(a) * short.value(b)) >> shift) as u64;
                match s.opcode {
                    "mul24" => self.apply_rare(s, ty, move |[a, b]| product(a, b)),
                    _ => self.apply_rare(s, ty, move |[a, b, c]| product(a, b).wrapping_add(c)),
                }
            }
            // What a division by zero gives is not specified.
            "div" => self.apply_rare(s, ty, move |[a, b]| {
                ty.value(a).checked_div(ty.value(b)).unwrap_or(-1) as u64
            }),
            "rem" => self.apply_rare(s, ty, move |[a, b]| {
                ty.value(a).checked_rem(ty.value(b)).unwrap_or(-1) as u64
            }),
            "neg" => self.apply(s, ty, |[a]| a.wrapping_neg()),
            "abs" => self.apply_rare(s, ty, move |[a]| ty.value(a).unsigned_abs() as u64),
            "sad" => self.apply_rare(s, ty, move |[a, b, c]| {
                (ty.value(a).abs_diff(ty.value(b)) as u64).wrapping_add(c)
            }),
            "min" | "max" if s.modifiers.take(".relu") => {
                let choose = if s.opcode == "min" { least } else { greatest };
                self.apply_rare(s, ty, move |[a, b]| greatest(ty, choose(ty, a, b), 0))
            }
            "min" => self.apply(s, ty, move |[a, b]| least(ty, a, b)),
            "max" => self.apply(s, ty, move |[a, b]| greatest(ty, a, b)),
            "dp4a" | "dp2a" => self.dot_product(s, ty),
            _ => None,
        }
    }

    fn dot_product(&mut self, s: &mut Statement<'a>, ty: Type) -> Option<()> {
        let (count, skipped) = match s.opcode {
            "dp4a" => (4, 0),
            _ => (2, s.modifiers.pick(&[(".lo", 0), (".hi", 2)])?),
        };
        let (left, right) =
            (Type { bits: 32 / count, ..ty }, Type { bits: 8, ..s.modifiers.ty()? });
        self.apply_rare(s, ty, move |[a, b, c]| {
            let term =
                |at| left.value(a >> (at * left.bits)) * right.value(b >> ((skipped + at) * 8));
            ((0..count).map(term).sum::<i128>() as u64).wrapping_add(c)
        })
    }

    /// The steps of arithmetic on integers of several words.
    fn with_carry(&mut self, s: &mut Statement<'a>, ty: Type, sets_carry: bool) -> Option<()> {
        let (to, [a, b]) = match s.opcode {
            "add" | "addc" | "sub" | "subc" => self.operands(s, ty)?,
            "mad" | "madc" => {
                let (part, (to, [a, b, c])) =
                    (s.modifiers.pick(&PARTS[..2])?, self.operands(s, ty)?);
                let multiply: Scalar<2> = Box::new(move |[a, b]| product(ty, part, a, b));
                (to, [self.temporary(|to| Op::compute(to, [a, b], multiply))?, c])
            }
            _ => return None,
        };
        let from = [a, b, if s.opcode.ends_with('c') { CARRY } else { self.constant(0) }];
        let (word, sign) =
            (Type::unsigned(ty.bits), if s.opcode.starts_with("sub") { -1 } else { 1 });
        let shifted_sum = |shift: u32| -> Scalar<3> {
            Box::new(move |[a, b, carry]| {
                ((word.value(a) + sign * (word.value(b) + i128::from(carry & 1))) >> shift) as u64
            })
        };
        let sum = self.temporary(|to| Op::compute(to, from, shifted_sum(0)))?;
        if sets_carry {
            self.emit(Op::compute(CARRY, from, shifted_sum(ty.bits)))?;
        }
        self.emit(copy(to, sum))
    }
}
