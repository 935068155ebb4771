//! Floating-point arithmetic. An approximate function gives the nearest result, which is within any GPU's error.

use super::{
    Decoder,
    statement::{Modifiers, Statement},
};
use crate::ptx::{
    code::Scalar,
    number::{Arithmetic, Format, NEAREST, Round, Type},
};

fn single(register: u64) -> f32 {
    f32::from_bits(register as u32)
}

fn from_single(value: f32) -> u64 {
    if value.is_nan() { Format::F32.nan() } else { value.to_bits().into() }
}

/// What the modifiers do to the operands and the result of one element.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Limits {
    pub(super) flushes: bool,
    saturates: bool,
    rectifies: bool,
}

impl Limits {
    pub(super) fn take(modifiers: &mut Modifiers<'_>) -> Self {
        let [flushes, saturates, rectifies] =
            [".ftz", ".sat", ".relu"].map(|it| modifiers.take(it));
        Self { flushes, saturates, rectifies }
    }

    pub(super) fn apply(self, format: Format, bits: u64) -> u64 {
        let bits = format.flush(self.flushes, bits);
        if !self.saturates && !self.rectifies {
            return bits;
        }
        match format.decode(bits) {
            value if value.is_nan() => {
                if self.saturates {
                    0
                } else {
                    format.nan()
                }
            }
            ..=0.0 => 0,
            1.0.. if self.saturates => format.encode(1.0, NEAREST),
            _ => bits,
        }
    }
}

/// Applies `f` to a float, or to each of a pair.
pub(super) fn each_element<const N: usize>(ty: Type, f: Scalar<N>) -> Scalar<N> {
    let Some(format) = ty.format.filter(|_| ty.is_pair()) else { return f };
    let (shift, mask) = (format.bits(), format.mask());
    Box::new(move |operands| f(operands) & mask | f(operands.map(|it| it >> shift)) << shift)
}

/// A NaN loses to a number, unless it `spreads`. Of two zeros the negative is the less.
pub(super) fn extreme(format: Format, wants_least: bool, spreads: bool, [a, b]: [u64; 2]) -> u64 {
    let (x, y) = (format.decode(a), format.decode(b));
    match (x.is_nan(), y.is_nan()) {
        (false, false) => {
            if x.total_cmp(&y).is_lt() == wants_least {
                a
            } else {
                b
            }
        }
        (true, false) if !spreads => b,
        (false, true) if !spreads => a,
        _ => format.nan(),
    }
}

impl<'a> Decoder<'a> {
    pub(super) fn float(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let (ty, limits) = (s.modifiers.ty()?, Limits::take(&mut s.modifiers));
        let format = ty.format.filter(|format| format.bits() >= 16)?;
        let is_approximate = s.modifiers.take(".approx");
        let round = s.modifiers.round().unwrap_or(NEAREST);
        let (sign, form) = (format.sign(), (ty, limits));
        match s.opcode {
            "add" => self.arithmetic(s, form, Arithmetic::Add, round),
            "sub" => self.arithmetic(s, form, Arithmetic::Subtract, round),
            "mul" => self.arithmetic(s, form, Arithmetic::Multiply, round),
            "fma" | "mad" => self.arithmetic(s, form, Arithmetic::MultiplyAdd, round),
            // It multiplies by a reciprocal, which is zero for the largest divisors.
            "div" if is_approximate => self.elementwise(s, form, move |[a, b]| {
                let (a, b) = (single(a), single(b));
                from_single(if b.abs() > 2f32.powi(126) { a * 0f32.copysign(b) } else { a / b })
            }),
            "div" => {
                s.modifiers.take(".full");
                self.arithmetic(s, form, Arithmetic::Divide, round)
            }
            "rcp" if !is_approximate && round != NEAREST => {
                let one = format.encode(1.0, NEAREST);
                self.elementwise(s, form, move |[a]| {
                    format.calculate(Arithmetic::Divide, [one, a, 0], round)
                })
            }
            "sqrt" if round != NEAREST => {
                self.elementwise(s, form, move |[a]| format.square_root(a, round))
            }
            "abs" => self.elementwise(s, form, move |[a]| a & !sign),
            "neg" => self.elementwise(s, form, move |[a]| a ^ sign),
            "copysign" => self.elementwise(s, form, move |[a, b]| a & sign | b & !sign),
            "min" | "max" => {
                let (wants_least, spreads) = (s.opcode == "min", s.modifiers.take(".NaN"));
                self.elementwise(s, form, move |both| extreme(format, wants_least, spreads, both))
            }
            "testp" => self.classify(s, ty, format),
            _ => self.function(s, form, is_approximate),
        }
    }

    fn function(
        &mut self,
        s: &Statement<'a>,
        form: (Type, Limits),
        is_approximate: bool,
    ) -> Option<()> {
        let f: fn(f64) -> f64 = match s.opcode {
            "rcp" => f64::recip,
            "sqrt" => f64::sqrt,
            "rsqrt" => |x| x.sqrt().recip(),
            "sin" => f64::sin,
            "cos" => f64::cos,
            "tanh" => f64::tanh,
            "ex2" => f64::exp2,
            "lg2" => f64::log2,
            _ => return None,
        };
        let format = form.0.format?;
        // The first guesses for doubles have only the upper word.
        let is_guess = format == Format::F64 && is_approximate && form.1.flushes;
        let kept = if is_guess { u64::MAX << 32 } else { u64::MAX };
        self.elementwise(s, form, move |[a]| {
            format.encode(f(format.decode(a & kept)), NEAREST) & kept
        })
    }

    fn classify(&mut self, s: &mut Statement<'a>, ty: Type, format: Format) -> Option<()> {
        // Whether it holds of a normal number or zero, a subnormal one, an infinity and a NaN.
        let [normal, subnormal, infinite, nan] = s.modifiers.pick(&[
            (".finite", [1, 1, 0, 0]),
            (".infinite", [0, 0, 1, 0]),
            (".number", [1, 1, 1, 0]),
            (".notanumber", [0, 0, 0, 1]),
            (".normal", [1, 0, 0, 0]),
            (".subnormal", [0, 1, 0, 0]),
        ])?;
        self.apply_rare(s, ty, move |[a]| match format.decode(a) {
            value if value.is_nan() => nan,
            value if value.is_infinite() => infinite,
            _ if format.is_subnormal(a) => subnormal,
            _ => normal,
        })
    }

    fn elementwise<const N: usize>(
        &mut self,
        s: &Statement<'a>,
        (ty, limits): (Type, Limits),
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Option<()> {
        let format = ty.format?;
        let limited = move |operands: [u64; N]| {
            limits.apply(format, f(operands.map(|it| format.flush(limits.flushes, it))))
        };
        self.apply(s, ty, each_element(ty, Box::new(limited)))
    }

    fn arithmetic(
        &mut self,
        s: &Statement<'a>,
        form @ (ty, limits): (Type, Limits),
        what: Arithmetic,
        round: Round,
    ) -> Option<()> {
        use Arithmetic::*;
        let (format, double) = (ty.format?, f64::from_bits);
        let is_plain = round == NEAREST && limits == Limits::default() && !ty.is_pair();
        // A double has over twice the digits of each narrower float, so rounding to it first changes nothing.
        let through_double = move |f: fn(f64, f64) -> f64| {
            move |[a, b]: [u64; 2]| format.encode(f(format.decode(a), format.decode(b)), NEAREST)
        };
        match (is_plain.then_some(format), what) {
            (Some(Format::F32), Add) => {
                self.apply(s, ty, |[a, b]| from_single(single(a) + single(b)))
            }
            (Some(Format::F32), Subtract) => {
                self.apply(s, ty, |[a, b]| from_single(single(a) - single(b)))
            }
            (Some(Format::F32), Multiply) => {
                self.apply(s, ty, |[a, b]| from_single(single(a) * single(b)))
            }
            (Some(Format::F32), Divide) => {
                self.apply(s, ty, |[a, b]| from_single(single(a) / single(b)))
            }
            (Some(Format::F32), MultiplyAdd) => {
                self.apply(s, ty, |[a, b, c]| from_single(single(a).mul_add(single(b), single(c))))
            }
            (Some(Format::F64), Add) => {
                self.apply(s, ty, move |[a, b]| (double(a) + double(b)).to_bits())
            }
            (Some(Format::F64), Subtract) => {
                self.apply(s, ty, move |[a, b]| (double(a) - double(b)).to_bits())
            }
            (Some(Format::F64), Multiply) => {
                self.apply(s, ty, move |[a, b]| (double(a) * double(b)).to_bits())
            }
            (Some(Format::F64), Divide) => {
                self.apply(s, ty, move |[a, b]| (double(a) / double(b)).to_bits())
            }
            (Some(Format::F64), MultiplyAdd) => self
                .apply(s, ty, move |[a, b, c]| double(a).mul_add(double(b), double(c)).to_bits()),
            (_, MultiplyAdd) => {
                self.elementwise(s, form, move |all| format.calculate(what, all, round))
            }
            _ if round != NEAREST => {
                self.elementwise(s, form, move |[a, b]| format.calculate(what, [a, b, 0], round))
            }
            (_, Add) => self.elementwise(s, form, through_double(|a, b| a + b)),
            (_, Subtract) => self.elementwise(s, form, through_double(|a, b| a - b)),
            (_, Multiply) => self.elementwise(s, form, through_double(|a, b| a * b)),
            (_, Divide) => self.elementwise(s, form, through_double(|a, b| a / b)),
        }
    }
}
