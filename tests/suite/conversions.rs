//! Conversion between element types on the host.

use cuda_graph::{
    ErrorKind,
    transfer::{
        ElementType::{self, *},
        F8Overflow::{self, *},
        convert,
    },
};
use cuda_suite::{converted, hard_cases, refused};

const CANARY: u8 = 0xa5;

/// Both sides start at an odd address.
fn on_host(values: &[u64], from: ElementType, to: ElementType, overflow: F8Overflow) -> Vec<u64> {
    let mut source = vec![CANARY];
    values.iter().for_each(|bits| source.extend_from_slice(&bits.to_le_bytes()[..from.size()]));
    let end = 1 + values.len() * to.size();
    let mut bytes = vec![CANARY; end + 1];
    convert(&source[1..], from, &mut bytes[1..end], to, overflow).unwrap();
    assert_eq!([bytes[0], bytes[end]], [CANARY; 2]);
    let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    bytes[1..end].chunks(to.size()).map(bits).collect()
}

#[test]
fn every_pair_of_types_matches_the_exact_reference() {
    assert_eq!(ElementType::ALL.len(), 15);
    for &from in ElementType::ALL {
        let values = hard_cases(from);
        let saturating = ElementType::ALL.iter().map(|&to| (to, Saturate));
        for (to, overflow) in saturating.chain([F8E4M3, F8E5M2].map(|to| (to, NonFinite))) {
            for (&bits, got) in values.iter().zip(on_host(&values, from, to, overflow)) {
                let expected = converted(bits, from, to, overflow);
                assert_eq!(got, expected, "{from} {bits:#x} to {to}, {overflow:?}");
            }
        }
    }
}

#[test]
fn the_documented_rules_give_these_values() {
    let bits = f64::to_bits;
    for (from, value, to, overflow, expected) in [
        // Rounding these to an `f32` or `f64` first would make a tie of them.
        (F64, bits(65519.9999), F16, Saturate, 0x7bff),
        (U64, (1 << 63) + (1 << 55) + 1, BF16, Saturate, 0x5f01),
        (F64, bits(65520.0), F16, Saturate, 0x7c00),
        (F64, bits(-1e-300), BF16, Saturate, 0x8000),
        (F64, bits(-f64::NAN), F32, Saturate, 0x7fff_ffff),
        (F64, bits(464.0), F8E4M3, NonFinite, 0x7e),
        (F64, bits(-464.001), F8E4M3, NonFinite, 0x7f),
        (F64, bits(-464.001), F8E4M3, Saturate, 0xfe),
        (F16, 0xfc00, F8E5M2, Saturate, 0xfb),
        (F16, 0xfc00, F8E5M2, NonFinite, 0xfc),
        (F16, 0xfd01, F16, Saturate, 0xfd01),
        (F64, bits(-1.9), I8, Saturate, 0xff),
        (F64, bits(300.0), U8, Saturate, 0xff),
        (F64, bits(f64::NAN), I32, Saturate, 0),
        (I16, 300, U8, Saturate, 44),
        (F64, bits(f64::NAN), Bool, Saturate, 1),
        (F64, bits(-0.0), Bool, Saturate, 0),
        (Bool, 7, F16, Saturate, 0x3c00),
    ] {
        assert_eq!(on_host(&[value], from, to, overflow), [expected], "{from} {value:#x} to {to}");
        assert_eq!(converted(value, from, to, overflow), expected, "{from} {value:#x} to {to}");
    }
}

#[test]
fn lengths_that_do_not_fit_are_refused_before_anything_is_written() {
    for (source, destination, cause) in [
        (7, 4, "the source has 7 bytes, and each f32 takes 4"),
        (8, 5, "the destination has 5 bytes, and each bf16 takes 2"),
        (8, 6, "the source has 2 elements and the destination 3"),
    ] {
        let mut bytes = vec![CANARY; destination];
        let outcome = convert(&vec![0; source], F32, &mut bytes, BF16, Saturate);
        refused(outcome, ErrorKind::InvalidArgument, &["convert f32 to bf16", cause]);
        assert_eq!(bytes, vec![CANARY; destination]);
    }
    assert_eq!(on_host(&[], F32, BF16, Saturate), []);
}
