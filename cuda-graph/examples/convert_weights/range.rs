//! Which values a float type can hold, and how many of a tensor's it cannot.

use cuda_graph::{
    Result,
    transfer::{ElementType, F8Overflow, convert, copy, view},
};

/// The magnitudes that round to a finite value other than zero.
pub struct Range {
    least: f64,
    greatest: f64,
    has_infinity: bool,
}

/// What `value` becomes as an `element`.
fn rounded(value: f64, element: ElementType) -> Result<f64> {
    let (mut bytes, mut back) = ([0u8; 8], [0.0]);
    let mut narrow = view(&mut bytes[..element.size()])?.reinterpret(element, &[1])?;
    copy(convert(&[value]).overflow(F8Overflow::NonFinite), &mut narrow, None)?;
    copy(convert(narrow), &mut back, None)?;
    Ok(back[0])
}

/// The least positive number for which `holds` does, given that it does for all above that and for infinity.
fn first(holds: impl Fn(f64) -> Result<bool>) -> Result<f64> {
    // Positive floats are in the order of their bits.
    let (mut below, mut above) = (0, f64::INFINITY.to_bits());
    while above - below > 1 {
        let middle = below.midpoint(above);
        *(if holds(f64::from_bits(middle))? { &mut above } else { &mut below }) = middle;
    }
    Ok(f64::from_bits(above))
}

impl Range {
    /// It is found by converting, so that it agrees with the conversion about ties.
    pub fn of(element: ElementType) -> Result<Self> {
        Ok(Self {
            least: first(|value| Ok(rounded(value, element)? != 0.0))?,
            greatest: first(|value| Ok(!rounded(value, element)?.is_finite()))?.next_down(),
            has_infinity: rounded(f64::INFINITY, element)?.is_infinite(),
        })
    }

    /// As it is when what is too large for an 8-bit type becomes its largest value, infinities included.
    pub fn saturating(self) -> Self {
        Self { has_infinity: false, ..self }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.least <= other.least
            && self.greatest >= other.greatest
            && self.has_infinity >= other.has_infinity
    }
}

/// Counts of a tensor's values.
#[derive(Default)]
pub struct Losses {
    nonzero: usize,
    too_large: usize,
    pub too_small: usize,
}

impl Losses {
    pub fn count(&mut self, values: &[f64], range: &Range) {
        for size in values.iter().map(|value| value.abs()) {
            let stays_infinite = size.is_infinite() & range.has_infinity;
            self.nonzero += usize::from(size > 0.0);
            self.too_large += usize::from((size > range.greatest) & !stays_infinite);
            self.too_small += usize::from((size > 0.0) & (size < range.least));
        }
    }

    /// Why the tensor does not fit. A few values near zero are in every tensor, and losing them is only rounding.
    pub fn misfit(&self) -> Option<String> {
        let Self { nonzero, too_large, too_small } = *self;
        if too_large > 0 {
            Some(format!("{too_large} of its values overflow"))
        } else if too_small > 0 && too_small >= nonzero.div_ceil(2) {
            Some(format!("{too_small} of its {nonzero} nonzero values vanish"))
        } else {
            None
        }
    }
}
