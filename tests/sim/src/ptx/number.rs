//! PTX's types and literals, and floats of each format in each rounding mode.

use half::{bf16, f16};
pub(super) use rustc_apfloat::Round;
use rustc_apfloat::{Float, FloatConvert, ieee};

pub(super) const NEAREST: Round = Round::NearestTiesToEven;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    E4M3,
    E5M2,
    F16,
    BF16,
    F32,
    F64,
}

/// A register's bits above those of the type that reads it mean nothing.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Type {
    pub(super) bits: u32,
    pub(super) is_signed: bool,
    /// If it is narrower than the type, that is a pair of floats.
    pub(super) format: Option<Format>,
}

impl Type {
    pub(super) const PRED: Self = Self::unsigned(1);
    pub(super) const U32: Self = Self::unsigned(32);
    pub(super) const U64: Self = Self::unsigned(64);

    pub(super) const fn unsigned(bits: u32) -> Self {
        Self { bits, is_signed: false, format: None }
    }

    pub(super) fn parse(token: &str) -> Option<Self> {
        let name = token.strip_prefix('.')?;
        let (element, count) = name.strip_suffix("x2").map_or((name, 1), |element| (element, 2));
        let format = match (element, count) {
            ("e4m3", 2) => Format::E4M3,
            ("e5m2", 2) => Format::E5M2,
            ("f16", _) => Format::F16,
            ("bf16", _) => Format::BF16,
            ("f32", _) => Format::F32,
            ("f64", 1) => Format::F64,
            ("pred", 1) => return Some(Self::PRED),
            _ => {
                let bits = name.strip_prefix(['b', 's', 'u'])?.parse().ok();
                let bits = bits.filter(|bits| [8, 16, 32, 64].contains(bits))?;
                return Some(Self { bits, is_signed: name.starts_with('s'), format: None });
            }
        };
        Some(Self { bits: count * format.bits(), is_signed: false, format: Some(format) })
    }

    pub(super) fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub(super) fn is_pair(self) -> bool {
        self.format.is_some_and(|format| format.bits() < self.bits)
    }

    pub(super) fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    fn sign(self) -> u64 {
        u64::from(self.is_signed) << (self.bits - 1)
    }

    /// Sorts as the integer in `register` does.
    pub(super) fn rank(self, register: u64) -> u64 {
        (register & self.mask()) ^ self.sign()
    }

    /// The integer in `register`, in 64 bits.
    pub(super) fn extend(self, register: u64) -> u64 {
        self.rank(register).wrapping_sub(self.sign())
    }

    pub(super) fn value(self, register: u64) -> i128 {
        i128::from(self.rank(register)) - i128::from(self.sign())
    }

    /// The nearest integer of this type.
    pub(super) fn saturate(self, value: i128) -> u64 {
        let least = -i128::from(self.sign());
        value.clamp(least, least + i128::from(self.mask())) as u64
    }
}

/// Evaluates `$body` with `$float` as the software float of a format.
macro_rules! in_software {
    ($format:expr, $float:ident => $body:expr) => {
        in_software!($format, $float, $body, E4M3 Float8E4M3FN, E5M2 Float8E5M2, F16 Half, BF16 BFloat,
            F32 Single, F64 Double)
    };
    ($format:expr, $float:ident, $body:expr, $($name:ident $type:ident),+) => {
        match $format {
            $(Format::$name => {
                type $float = ieee::$type;
                $body.value.to_bits() as u64
            })+
        }
    };
}

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    MultiplyAdd,
}

impl Format {
    pub(super) fn bits(self) -> u32 {
        match self {
            Self::E4M3 | Self::E5M2 => 8,
            Self::F16 | Self::BF16 => 16,
            Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub(super) fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    pub(super) fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    /// The one that a GPU's arithmetic gives. Only doubles keep their payloads.
    pub(super) fn nan(self) -> u64 {
        if self == Self::F64 { 0xFFF8 << 48 } else { self.sign() - 1 }
    }

    pub(super) fn largest(self) -> f64 {
        match self {
            Self::E4M3 => 448.0,
            Self::E5M2 => 57344.0,
            Self::F16 => f16::MAX.into(),
            Self::BF16 => bf16::MAX.into(),
            Self::F32 => f32::MAX.into(),
            Self::F64 => f64::MAX,
        }
    }

    pub(super) fn is_subnormal(self, bits: u64) -> bool {
        let fraction_bits = match self {
            Self::E4M3 => 3,
            Self::E5M2 => 2,
            Self::F16 => 10,
            Self::BF16 => 7,
            Self::F32 => 23,
            Self::F64 => 52,
        };
        (1..1 << fraction_bits).contains(&(bits & (self.sign() - 1)))
    }

    /// Makes a subnormal number a zero of its sign, if `flushes`.
    pub(super) fn flush(self, flushes: bool, bits: u64) -> u64 {
        if flushes && self.is_subnormal(bits) { bits & self.sign() } else { bits }
    }

    /// A double holds each number of each format exactly.
    pub(super) fn decode(self, bits: u64) -> f64 {
        match self {
            Self::E4M3 => {
                let narrow = ieee::Float8E4M3FN::from_bits((bits & 0xFF).into());
                let wide: ieee::Double = narrow.convert(&mut false).value;
                f64::from_bits(wide.to_bits() as u64)
            }
            Self::E5M2 => f16::from_bits((bits << 8) as u16).into(),
            Self::F16 => f16::from_bits(bits as u16).into(),
            Self::BF16 => bf16::from_bits(bits as u16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    pub(super) fn encode(self, value: f64, round: Round) -> u64 {
        let single = value as f32;
        let rounds_once = round == NEAREST && f64::from(single) == value;
        match self {
            Self::F64 => value.to_bits(),
            _ if value.is_nan() => self.nan(),
            Self::F32 if round == NEAREST => single.to_bits().into(),
            Self::F16 if rounds_once => f16::from_f32(single).to_bits().into(),
            Self::BF16 if rounds_once => bf16::from_f32(single).to_bits().into(),
            _ => {
                let wide = ieee::Double::from_bits(value.to_bits().into());
                in_software!(self, F => FloatConvert::<F>::convert_r(wide, round, &mut false))
            }
        }
    }

    pub(super) fn encode_integer(self, value: i128, round: Round) -> u64 {
        match i32::try_from(value) {
            Ok(small) => self.encode(small.into(), round),
            Err(_) => in_software!(self, F => F::from_i128_r(value, round)),
        }
    }

    /// Rounds once. Only a multiply-add uses the third operand.
    pub(super) fn calculate(self, what: Arithmetic, operands: [u64; 3], round: Round) -> u64 {
        let bits = in_software!(self, F => {
            let [a, b, c] = operands.map(|bits| F::from_bits((bits & self.mask()).into()));
            match what {
                Arithmetic::Add => a.add_r(b, round),
                Arithmetic::Subtract => a.sub_r(b, round),
                Arithmetic::Multiply => a.mul_r(b, round),
                Arithmetic::Divide => a.div_r(b, round),
                Arithmetic::MultiplyAdd => a.mul_add_r(b, c, round),
            }
        });
        if self.decode(bits).is_nan() { self.nan() } else { bits }
    }

    pub(super) fn square_root(self, bits: u64, round: Round) -> u64 {
        let square = self.decode(bits);
        let nearest = self.encode(square.sqrt(), NEAREST);
        // Scaled up, the excess of a tiny root does not underflow.
        let scale = if square < 1e-200 { 2f64.powi(200) } else { 1.0 };
        let root = self.decode(nearest) * scale;
        let excess = root.mul_add(root, -square * scale * scale);
        match round {
            Round::TowardPositive if excess < 0.0 => nearest + 1,
            Round::TowardNegative | Round::TowardZero if excess > 0.0 => nearest - 1,
            _ => nearest,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Literal {
    Integer(u64),
    Single(u32),
    Double(f64),
}

impl Literal {
    pub(super) fn parse(token: &str) -> Option<Self> {
        if !token.starts_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let digits =
            |text: &str, radix| u64::from_str_radix(text.trim_end_matches('U'), radix).ok();
        match token.split_at_checked(2) {
            Some(("0f" | "0F", bits)) => digits(bits, 16)?.try_into().ok().map(Self::Single),
            Some(("0d" | "0D", bits)) => digits(bits, 16).map(f64::from_bits).map(Self::Double),
            Some(("0x" | "0X", rest)) => digits(rest, 16).map(Self::Integer),
            Some(("0b" | "0B", rest)) => digits(rest, 2).map(Self::Integer),
            _ if token.contains(['.', 'e', 'E']) => token.parse().ok().map(Self::Double),
            _ => digits(token, if token.starts_with('0') { 8 } else { 10 }).map(Self::Integer),
        }
    }

    pub(super) fn negated(self) -> Self {
        match self {
            Self::Integer(value) => Self::Integer(value.wrapping_neg()),
            Self::Single(bits) => Self::Single(bits ^ (1 << 31)),
            Self::Double(value) => Self::Double(-value),
        }
    }

    /// As an operand of this type.
    pub(super) fn bits(self, ty: Type) -> Option<u64> {
        match (self, ty.format, ty.bits) {
            (Self::Integer(value), None, _) | (Self::Integer(value @ 0), ..) => Some(value),
            (Self::Single(bits), None | Some(Format::F32), 32) => Some(bits.into()),
            (Self::Single(bits), Some(Format::F64), _) => {
                Some(f64::from(f32::from_bits(bits)).to_bits())
            }
            (Self::Double(value), None | Some(Format::F32), 32) => {
                Some((value as f32).to_bits().into())
            }
            (Self::Double(value), None | Some(Format::F64), 64) => Some(value.to_bits()),
            _ => None,
        }
    }
}
