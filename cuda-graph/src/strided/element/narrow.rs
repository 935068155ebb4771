//! The floats that are narrower than `f32`, to and from it.
//!
//! Each function computes all its cases and then picks one, so that a loop over it vectorizes.
//!
//! Other crates do not serve here: `half` 2.7 rounds an `f64` twice, and `float8` 0.7 has other limits.

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const BIAS: u32 = f32::MAX_EXP as u32 - 1;

/// A sign bit, and below it a code for the magnitude that grows with the value.
#[derive(Clone, Copy)]
pub(super) struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    has_infinity: bool,
}

impl Format {
    pub(super) const E4M3: Self = Self { exponent_bits: 4, fraction_bits: 3, has_infinity: false };
    pub(super) const E5M2: Self = Self { exponent_bits: 5, fraction_bits: 2, has_infinity: true };
    pub(super) const F16: Self = Self { exponent_bits: 5, fraction_bits: 10, has_infinity: true };
    pub(super) const BF16: Self = Self { exponent_bits: 8, fraction_bits: 7, has_infinity: true };

    #[inline(always)]
    fn sign_bit(self) -> u32 {
        self.exponent_bits + self.fraction_bits
    }

    #[inline(always)]
    fn nan(self) -> u32 {
        (1 << self.sign_bit()) - 1
    }

    /// The first code that is not finite: the infinity, or else the NaN.
    #[inline(always)]
    fn limit(self) -> u32 {
        if self.has_infinity { self.nan() + 1 - (1 << self.fraction_bits) } else { self.nan() }
    }

    /// How much larger an `f32`'s exponent field is for the same value.
    #[inline(always)]
    fn rebias(self) -> u32 {
        BIAS + 1 - (1 << (self.exponent_bits - 1))
    }

    /// The `f32` whose last place is worth this format's smallest subnormal. A sum with it has a
    /// subnormal's code in its low bits.
    #[inline(always)]
    fn anchor(self) -> f32 {
        f32::from_bits((self.rebias() + 1 + FRACTION_BITS - self.fraction_bits) << FRACTION_BITS)
    }

    /// Exact.
    #[inline(always)]
    pub(super) fn decode(self, bits: u32) -> f32 {
        let shift = FRACTION_BITS - self.fraction_bits;
        if self.rebias() == 0 {
            return f32::from_bits(bits << shift);
        }
        let code = bits & self.nan();
        let normal = (code << shift) + (self.rebias() << FRACTION_BITS);
        let subnormal = f32::from_bits(self.anchor().to_bits() + code) - self.anchor();
        let finite = if code >> self.fraction_bits == 0 { subnormal.to_bits() } else { normal };
        let other =
            if self.has_infinity && code == self.limit() { f32::INFINITY } else { f32::NAN };
        let magnitude = if code < self.limit() { finite } else { other.to_bits() };
        f32::from_bits(magnitude | bits >> self.sign_bit() << 31)
    }

    /// Rounds to the nearest value, and a tie to the even one.
    #[inline(always)]
    pub(super) fn encode(self, value: f32, saturates: bool) -> u32 {
        let (bits, shift) = (value.abs().to_bits(), FRACTION_BITS - self.fraction_bits);
        let nudge = (1 << (shift - 1)) - 1 + (bits >> shift & 1);
        if self.rebias() == 0 {
            // The carry stops at the infinity, short of the sign.
            return if value.is_nan() {
                self.nan()
            } else {
                value.to_bits().wrapping_add(nudge) >> shift
            };
        }
        let normal = (bits + nudge).wrapping_sub(self.rebias() << FRACTION_BITS) >> shift;
        let subnormal = (value.abs() + self.anchor()).to_bits() - self.anchor().to_bits();
        let is_subnormal = bits >> FRACTION_BITS <= self.rebias();
        let code = if is_subnormal { subnormal } else { normal };
        let code = code.min(self.limit() - u32::from(saturates));
        let is_nan = value.is_nan() || (!self.has_infinity && code == self.nan());
        if is_nan { self.nan() } else { code | value.to_bits() >> 31 << self.sign_bit() }
    }
}
