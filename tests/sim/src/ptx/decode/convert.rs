//! `cvt`.

use super::{Decoder, float::Limits, statement::Statement};
use crate::ptx::number::{Format, NEAREST, Type};

type ToInteger = fn(f64) -> f64;

const TO_INTEGER: [(&str, ToInteger); 4] = [
    (".rni", f64::round_ties_even),
    (".rzi", f64::trunc),
    (".rmi", f64::floor),
    (".rpi", f64::ceil),
];

impl<'a> Decoder<'a> {
    pub(super) fn convert(&mut self, s: &mut Statement<'a>) -> Option<()> {
        if s.modifiers.take(".tf32") {
            let from = s.modifiers.ty().filter(|_| s.modifiers.take(".rna"))?;
            return self.apply_rare(s, from, |[a]| match Format::F32.decode(a).is_nan() {
                true => 0x7FFF_E000,
                false => a.wrapping_add(0x1000) & !0x1FFF,
            });
        }
        let (to, from) = (s.modifiers.ty()?, s.modifiers.ty()?);
        match (to.format, from.format) {
            (None, None) if s.modifiers.take(".sat") => {
                self.apply_rare(s, from, move |[a]| to.saturate(from.value(a)))
            }
            (None, None) => self.apply(s, from, move |[a]| to.extend(from.extend(a))),
            (None, Some(format)) if !from.is_pair() => {
                let (round, flushes) = (s.modifiers.pick(&TO_INTEGER)?, s.modifiers.take(".ftz"));
                s.modifiers.take(".sat");
                let is_wide = to.bits == 64 || format == Format::F64;
                let nan = to.extend(u64::from(is_wide) << (to.bits - 1));
                self.apply_rare(s, from, move |[a]| match format.decode(format.flush(flushes, a)) {
                    value if value.is_nan() => nan,
                    value => to.saturate(round(value) as i128),
                })
            }
            (Some(format), None) if !to.is_pair() => {
                let (round, limits) = (s.modifiers.round()?, Limits::take(&mut s.modifiers));
                self.apply_rare(s, from, move |[a]| {
                    limits.apply(format, format.encode_integer(from.value(a), round))
                })
            }
            (Some(_), Some(_)) => self.convert_float(s, to, from),
            _ => None,
        }
    }

    fn convert_float(&mut self, s: &mut Statement<'a>, to: Type, from: Type) -> Option<()> {
        let (new, old) = (to.format?, from.format?);
        let (round, to_integer) =
            (s.modifiers.round().unwrap_or(NEAREST), s.modifiers.pick(&TO_INTEGER));
        let mut limits = Limits::take(&mut s.modifiers);
        // Only singles are flushed.
        let flushes = limits.flushes && old == Format::F32;
        limits.flushes &= new == Format::F32;
        let bound = if s.modifiers.take(".satfinite") { new.largest() } else { f64::INFINITY };
        let one = move |a: u64| {
            let value = old.decode(old.flush(flushes, a));
            let value = to_integer.map_or(value, |round| round(value)).clamp(-bound, bound);
            limits.apply(new, new.encode(value, round))
        };
        match (to.is_pair(), from.is_pair()) {
            (false, false) => self.apply_rare(s, from, move |[a]| one(a)),
            (true, false) => {
                self.apply_rare(s, from, move |[high, low]| one(high) << new.bits() | one(low))
            }
            (true, true) => {
                self.apply_rare(s, from, move |[a]| one(a >> old.bits()) << new.bits() | one(a))
            }
            (false, true) => None,
        }
    }
}
