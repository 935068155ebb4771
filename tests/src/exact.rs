//! The reference for conversions. It works on integers alone, and shares no code with the library.

use cuda_graph::transfer::{
    ElementType::{self, *},
    F8Overflow,
};

/// What an element stands for.
#[derive(Clone, Copy)]
enum Exact {
    Nan,
    Infinite { is_negative: bool },
    Finite { is_negative: bool, units: u128, exponent: i32 },
}

struct Float {
    fraction_bits: i32,
    /// That of the smallest subnormal.
    least_exponent: i32,
    /// The bits of the largest finite value.
    largest: u128,
}

fn float(element: ElementType) -> Option<Float> {
    let (fraction_bits, least_exponent, largest) = match element {
        F8E4M3 => (3, -9, 0x7e),
        F8E5M2 => (2, -16, 0x7b),
        F16 => (10, -24, 0x7bff),
        BF16 => (7, -133, 0x7f7f),
        F32 => (23, -149, 0x7f7f_ffff),
        F64 => (52, -1074, 0x7fef_ffff_ffff_ffff),
        _ => return None,
    };
    Some(Float { fraction_bits, least_exponent, largest })
}

fn top_bit(element: ElementType) -> u128 {
    1 << (8 * element.size() - 1)
}

fn is_signed(element: ElementType) -> bool {
    matches!(element, I8 | I16 | I32 | I64)
}

fn decode(bits: u128, element: ElementType) -> Exact {
    let top = top_bit(element);
    let Some(Float { fraction_bits, least_exponent, largest }) = float(element) else {
        let is_negative = is_signed(element) && bits >= top;
        let units = if is_negative { 2 * top - bits } else { bits };
        let units = if element == Bool { units.min(1) } else { units };
        return Exact::Finite { is_negative, units, exponent: 0 };
    };
    let (is_negative, code) = (bits >= top, bits % top);
    if code == largest + 1 && element != F8E4M3 {
        return Exact::Infinite { is_negative };
    } else if code > largest {
        return Exact::Nan;
    }
    let doublings = (code >> fraction_bits).saturating_sub(1);
    let units = code - (doublings << fraction_bits);
    Exact::Finite { is_negative, units, exponent: least_exponent + doublings as i32 }
}

/// The code of the nearest magnitude, if the exponent had no upper limit.
fn nearest(units: u128, exponent: i32, float: &Float) -> u128 {
    let Some(leading) = units.checked_ilog2() else { return 0 };
    let place = (exponent + leading as i32 - float.fraction_bits).max(float.least_exponent);
    let places = if place <= exponent {
        units << (exponent - place)
    } else {
        let divisor = 1 << (place - exponent).min(100);
        let (whole, twice_rest) = (units / divisor, units % divisor * 2);
        whole + u128::from(twice_rest > divisor || (twice_rest == divisor && whole % 2 == 1))
    };
    places + (((place - float.least_exponent) as u128) << float.fraction_bits)
}

fn to_float(value: Exact, element: ElementType, float: &Float, overflow: F8Overflow) -> u128 {
    let top = top_bit(element);
    let (is_negative, code) = match value {
        Exact::Nan => return top - 1,
        Exact::Infinite { is_negative } => (is_negative, u128::MAX),
        Exact::Finite { is_negative, units, exponent } => {
            (is_negative, nearest(units, exponent, float))
        }
    };
    let sign = if is_negative { top } else { 0 };
    match (element, overflow) {
        _ if code <= float.largest => sign + code,
        (F8E4M3 | F8E5M2, F8Overflow::Saturate) => sign + float.largest,
        (F8E4M3, _) => top - 1,
        _ => sign + float.largest + 1,
    }
}

fn to_integer(value: Exact, element: ElementType, saturates: bool) -> u128 {
    let (is_negative, magnitude) = match value {
        Exact::Nan => (false, 0),
        Exact::Infinite { is_negative } => (is_negative, i128::MAX),
        Exact::Finite { is_negative, units, exponent } => {
            (is_negative, (units as i128) << exponent.clamp(0, 64) >> (-exponent).clamp(0, 64))
        }
    };
    let (whole, top) = (if is_negative { -magnitude } else { magnitude }, top_bit(element) as i128);
    let least = if is_signed(element) { -top } else { 0 };
    let whole = if saturates { whole.clamp(least, least + 2 * top - 1) } else { whole };
    whole.rem_euclid(2 * top) as u128
}

/// The bits that an element with these `bits` must convert to.
pub fn converted(bits: u64, from: ElementType, to: ElementType, overflow: F8Overflow) -> u64 {
    let value = decode(bits.into(), from);
    match float(to) {
        _ if from == to => bits,
        Some(float) => to_float(value, to, &float, overflow) as u64,
        None if to == Bool => u64::from(!matches!(value, Exact::Finite { units: 0, .. })),
        None => to_integer(value, to, float(from).is_some()) as u64,
    }
}

/// The bits of every value of an 8- or 16-bit type. For a wider one they are seeded random values, and
/// with both signs the boundaries and ties of every type, each with its neighbours.
pub fn hard_cases(element: ElementType) -> Vec<u64> {
    let width = 8 * element.size() as u32;
    let mask = u64::MAX >> (64 - width);
    if width <= 16 {
        return (0..=mask).collect();
    }
    // A run of ones is a limit or a tie at any place, and one bit alone is a tie that rounds down.
    let runs = |bits: u32| (0..bits).flat_map(move |low| [1 << low, (1 << bits) - (1 << low)]);
    let centres: Vec<u128> = match float(element) {
        None => (0..width).flat_map(|top| runs(top).map(move |run| run + (1 << top))).collect(),
        Some(Float { fraction_bits, largest, .. }) => {
            let last = (largest >> fraction_bits) + 1;
            let is_telling =
                |&field: &u128| field < 2 || field + 2 > last || field.abs_diff(last / 2) < 155;
            let fields = (0..=last).filter(is_telling).map(|field| field << fraction_bits);
            fields
                .flat_map(|field| runs(fraction_bits as u32).map(move |run| field + run))
                .collect()
        }
    };
    let negated = |bits: u64| {
        if float(element).is_some() { bits ^ top_bit(element) as u64 } else { bits.wrapping_neg() }
    };
    let near = centres.iter().chain(&[1, 2]).flat_map(|centre| centre - 1..=centre + 1);
    let mut rng = fastrand::Rng::with_seed(width.into());
    let random = (0..4096).map(|index| rng.u64(..) >> (index % 2 * rng.u32(..64)));
    let all = near.map(|bits| bits as u64).chain(random).flat_map(|bits| [bits, negated(bits)]);
    all.map(|bits| bits & mask).collect()
}
