//! Comparisons and selections.

use super::{Decoder, operands::copy, statement::Statement};
use crate::ptx::{
    code::{Op, Register, SINK, Scalar},
    number::{Format, NEAREST, Type},
};

/// A comparison is the set of outcomes in which it holds.
const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

const ORDERED: [(&str, u8); 7] = [
    (".eq", EQUAL),
    (".ne", LESS | GREATER),
    (".lt", LESS),
    (".le", LESS | EQUAL),
    (".gt", GREATER),
    (".ge", GREATER | EQUAL),
    (".num", LESS | EQUAL | GREATER),
];
const UNSIGNED: [(&str, u8); 4] =
    [(".lo", LESS), (".ls", LESS | EQUAL), (".hi", GREATER), (".hs", GREATER | EQUAL)];

fn float_outcomes(modifier: &str) -> Option<u8> {
    let find = |name| ORDERED.iter().find(|(it, _)| *it == name).map(|&(_, outcomes)| outcomes);
    match modifier {
        ".nan" => Some(UNORDERED),
        _ => find(modifier).or_else(|| Some(find(modifier.strip_suffix('u')?)? | UNORDERED)),
    }
}

fn holds<T: PartialOrd>(outcomes: u8, a: T, b: T) -> u64 {
    let outcome = a.partial_cmp(&b).map_or(UNORDERED, |order| 1 << (order as i8 + 1));
    (outcomes & outcome != 0).into()
}

type Combine = fn(u64, u64) -> u64;

const COMBINATIONS: [(&str, Combine); 3] =
    [(".and", |a, b| a & b), (".or", |a, b| a | b), (".xor", |a, b| a ^ b)];

impl<'a> Decoder<'a> {
    pub(super) fn compare(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let result = if s.opcode == "set" { s.modifiers.ty()? } else { Type::PRED };
        let (ty, flushes) = (s.modifiers.ty()?, s.modifiers.take(".ftz"));
        let outcomes = match ty.format {
            Some(_) => s.modifiers.take_with(float_outcomes)?,
            None if ty.is_signed => s.modifiers.pick(&ORDERED)?,
            None => s.modifiers.pick(&ORDERED).or_else(|| s.modifiers.pick(&UNSIGNED))?,
        };
        let ([to, second], from) =
            (self.destinations(s.operands.first()?)?, self.sources(s.operands.get(1..3)?, ty)?);
        let test = |shift: u32, to| match ty.format {
            None => Op::compute(to, from, move |[a, b]| holds(outcomes, ty.rank(a), ty.rank(b))),
            Some(format) => Op::compute(to, from, move |both| {
                let [a, b] = both.map(|it| format.decode(format.flush(flushes, it >> shift)));
                holds(outcomes, a, b)
            }),
        };
        let combination = match (s.modifiers.pick(&COMBINATIONS), &s.operands[3..]) {
            (Some(combine), [other]) => Some((combine, self.source(other, Type::PRED)?)),
            (None, []) => None,
            _ => return None,
        };
        if result == Type::PRED && second == SINK && combination.is_none() {
            return self.emit(test(0, to));
        }

        // The second predicate is for the upper float of a pair, or else the opposite of the first.
        let first = self.temporary(|to| test(0, to))?;
        let other = match ty.is_pair() {
            true => self.temporary(|to| test(ty.bits / 2, to))?,
            false => self.temporary(|to| Op::compute(to, [first], |[a]| !a))?,
        };
        if let Some((combine, with)) = combination {
            for it in [first, other] {
                self.emit(Op::compute(
                    it,
                    [it, with],
                    Box::new(move |[a, b]: [u64; 2]| combine(a, b)) as Scalar<2>,
                ))?;
            }
        }
        if result == Type::PRED {
            self.emit(copy(to, first)).and(self.emit(copy(second, other)))
        } else {
            self.set(to, [first, other], result, ty.is_pair())
        }
    }

    /// Turns predicates into ones, or into words of set bits.
    fn set(&mut self, to: Register, from: [Register; 2], ty: Type, is_pair: bool) -> Option<()> {
        let half = ty.bits / 2;
        let all_set = if is_pair { ty.mask() >> half } else { ty.mask() };
        let truth = ty.format.map_or(all_set, |format| format.encode(1.0, NEAREST));
        let upper = if is_pair { truth << half } else { 0 };
        let join: Scalar<2> =
            Box::new(move |[low, high]| ((low & 1) * truth) | ((high & 1) * upper));
        self.emit(Op::compute(to, from, join))
    }

    pub(super) fn select(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let ty = s.modifiers.ty()?;
        let [to, a, b, by] = &s.operands[..] else { return None };
        let by_type = if s.opcode == "slct" { s.modifiers.ty()? } else { Type::PRED };
        let to = self.destination(to)?;
        let from = [self.source(a, ty)?, self.source(b, ty)?, self.source(by, by_type)?];
        if by_type == Type::PRED {
            return self.emit(Op::compute(to, from, |[a, b, by]| if by & 1 == 1 { a } else { b }));
        }
        let flushes = s.modifiers.take(".ftz");
        let choose: Scalar<3> = Box::new(move |[a, b, by]| {
            let is_first = match by_type.format {
                Some(_) => Format::F32.decode(Format::F32.flush(flushes, by)) >= 0.0,
                None => by_type.value(by) >= 0,
            };
            if is_first { a } else { b }
        });
        self.emit(Op::compute(to, from, choose))
    }
}
