//! Conversion between element types, on the host and by each kernel.

use cuda_graph::{
    Context, DeviceBuffer, ErrorKind, Result,
    half::{bf16, f16},
    sys::CUdevice_attribute,
    transfer::{
        self, Dynamic, Element,
        ElementType::{self, *},
        F8Overflow::{self, *},
        IntoView, View, convert, copy, view,
    },
};
use cuda_suite::{Outcome, Rig, converted, hard_cases, refused, run, run_as_sm_75};

const CANARY: u8 = 0xa5;
const ROW: usize = 64;

fn bytes_of(values: &[u64], element: ElementType) -> Vec<u8> {
    values.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(element.size())).collect()
}

/// The elements after `skip` bytes.
fn blob<V: IntoView<Element = u8>>(
    bytes: V,
    skip: usize,
    element: ElementType,
    shape: &[usize],
) -> Result<View<Dynamic, V::Place>> {
    let len = shape.iter().product::<usize>() * element.size();
    view(bytes)?.slice(0, skip..skip + len)?.reinterpret(element, shape)
}

/// Both sides start at an odd address.
fn on_host(
    source: &[u8],
    from: ElementType,
    to: ElementType,
    overflow: F8Overflow,
) -> Result<Vec<u8>> {
    let (len, source) = (source.len() / from.size(), [&[CANARY], source].concat());
    let mut bytes = vec![CANARY; len * to.size() + 2];
    let source = convert(blob(&source, 1, from, &[len])?).overflow(overflow);
    copy(source, blob(&mut bytes, 1, to, &[len])?, None)?;
    assert_eq!([bytes.remove(0), bytes.pop().unwrap()], [CANARY; 2]);
    Ok(bytes)
}

/// The results of each converting kernel: in groups, at odd addresses, and in tiles.
fn on_device(
    context: &Context,
    source: &[u8],
    from: ElementType,
    to: ElementType,
    overflow: F8Overflow,
) -> Result<Vec<Vec<u8>>> {
    let rows = source.len() / from.size() / ROW;
    let way = |(skip, transposes)| {
        let source = DeviceBuffer::from_slice(context, &[&[CANARY][..skip], source].concat())?;
        let source = convert(blob(&source, skip, from, &[rows, ROW])?).overflow(overflow);
        let mut bytes = vec![0; rows * ROW * to.size()];
        let result = DeviceBuffer::<u8>::zeroed(context, skip + bytes.len())?;
        let result = match transposes {
            true => blob(&result, skip, to, &[ROW, rows])?.transpose(),
            false => blob(&result, skip, to, &[rows, ROW])?,
        };
        copy(source, &result, None)?;
        copy(result, blob(&mut bytes, 0, to, &[rows, ROW])?, None).map(|()| bytes)
    };
    [(0, false), (1, false), (0, true)].into_iter().map(way).collect()
}

/// Through the ring, up and down.
fn across_the_link(
    context: &Context,
    source: &[u8],
    from: ElementType,
    to: ElementType,
    overflow: F8Overflow,
) -> Result<Vec<Vec<u8>>> {
    let shape = [source.len() / from.size()];
    let up = DeviceBuffer::<u8>::zeroed(context, shape[0] * to.size())?;
    copy(
        convert(blob(source, 0, from, &shape)?).overflow(overflow),
        blob(&up, 0, to, &shape)?,
        None,
    )?;
    let (source, mut down) = (DeviceBuffer::from_slice(context, source)?, vec![0; up.len()]);
    let source = convert(blob(&source, 0, from, &shape)?).overflow(overflow);
    copy(source, blob(&mut down, 0, to, &shape)?, None)?;
    Ok(vec![up.to_vec()?, down])
}

fn check_every_pair(
    results: impl Fn(&[u8], ElementType, ElementType, F8Overflow) -> Result<Vec<Vec<u8>>>,
) -> Outcome {
    assert_eq!(ElementType::ALL.len(), 15);
    for &from in ElementType::ALL {
        let mut values = hard_cases(from);
        values.resize(values.len().next_multiple_of(ROW).max(16 * ROW), 0);
        let source = bytes_of(&values, from);
        let saturating = ElementType::ALL.iter().map(|&to| (to, Saturate));
        for (to, overflow) in saturating.chain([F8E4M3, F8E5M2].map(|to| (to, NonFinite))) {
            let expected: Vec<_> =
                values.iter().map(|&bits| converted(bits, from, to, overflow)).collect();
            let bytes = bytes_of(&expected, to);
            for (way, got) in results(&source, from, to, overflow)?.iter().enumerate() {
                if *got != bytes {
                    let at = got.iter().zip(&bytes).position(|(a, b)| a != b).unwrap() / to.size();
                    let (bits, right, got) =
                        (values[at], expected[at], &got[at * to.size()..][..to.size()]);
                    panic!(
                        "way {way}: {from} {bits:#x} to {to}, {overflow:?}, is {right:#x}, not {got:x?}"
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn every_pair_of_types_matches_the_exact_reference_in_every_direction() {
    run(|Rig { context, .. }| {
        check_every_pair(|source, from, to, overflow| {
            let mut all = on_device(context, source, from, to, overflow)?;
            all.extend(across_the_link(context, source, from, to, overflow)?);
            all.push(on_host(source, from, to, overflow)?);
            Ok(all)
        })
    });
}

#[test]
fn the_software_forms_for_older_gpus_match_it_too() {
    run_as_sm_75(|Rig { context, .. }| {
        assert_eq!(
            context
                .handle()
                .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            7
        );
        check_every_pair(|source, from, to, overflow| {
            on_device(context, source, from, to, overflow)
        })
    });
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
        let got = on_host(&bytes_of(&[value], from), from, to, overflow).unwrap();
        assert_eq!(got, bytes_of(&[expected], to), "{from} {value:#x} to {to}");
        assert_eq!(converted(value, from, to, overflow), expected, "{from} {value:#x} to {to}");
    }
}

#[test]
fn each_rust_type_has_its_element_type() {
    fn of<T: Element>() -> ElementType {
        ElementType::of::<T>()
            .inspect(|element| assert_eq!(element.size(), size_of::<T>()))
            .unwrap()
    }
    let integers = [
        of::<i8>(),
        of::<i16>(),
        of::<i32>(),
        of::<i64>(),
        of::<u8>(),
        of::<u16>(),
        of::<u32>(),
        of::<u64>(),
    ];
    let floats = [
        of::<transfer::F8E4M3>(),
        of::<transfer::F8E5M2>(),
        of::<f16>(),
        of::<bf16>(),
        of::<f32>(),
        of::<f64>(),
    ];
    assert_eq!([&[of::<bool>()][..], &integers, &floats].concat(), ElementType::ALL);
    assert_eq!(ElementType::of::<[f32; 2]>(), None);
}

#[test]
fn a_type_changes_only_when_asked_and_only_between_the_fifteen() {
    let (invalid, mut bytes) = (ErrorKind::InvalidArgument, [CANARY; 4]);
    let (floats, halves) =
        (view(&[1f32; 2]).unwrap().untyped().unwrap(), blob(&mut bytes, 0, BF16, &[2]).unwrap());
    refused(
        copy(&floats, halves, None),
        invalid,
        &["source is f32", "destination bf16", "`convert`"],
    );
    refused(floats.typed::<u32>(), invalid, &["as u32", "are f32"]);
    refused(copy(convert(&[[0u16; 2]; 4]), &mut bytes, None), invalid, &["`[u16; 2]`", "15"]);
    refused(view(&[[0u16; 2]]).unwrap().untyped(), invalid, &["`[u16; 2]`"]);
    refused(copy(&['a'], &mut ['b'], None), invalid, &["`char`", "invalid values"]);
    refused(view(&[(); 2]), invalid, &["no size"]);
    assert_eq!(bytes, [CANARY; 4]);
}

#[test]
fn bytes_that_reach_a_rust_bool_are_normalized() {
    run(|t| {
        let bytes: Vec<u8> = (0..=255).cycle().take(100_000).collect();
        let expected: Vec<_> = bytes.iter().map(|&byte| u8::from(byte != 0)).collect();
        let device = DeviceBuffer::from_slice(&t.context, &bytes)?;
        let check = |flags: &[bool]| {
            assert!(bytemuck::cast_slice::<_, u8>(flags) == &expected[..flags.len()])
        };
        for (len, stream) in
            [(7, None), (7, Some(&t.stream)), (bytes.len(), None), (bytes.len(), Some(&t.stream))]
        {
            let mut flags = vec![true; len];
            copy(blob(&bytes, 0, Bool, &[len])?.typed()?, &mut flags, stream)?;
            check(&flags);
            let on_device = blob(&device, 0, Bool, &[len])?.typed::<bool>()?;
            copy(&on_device, &mut flags, stream)?;
            check(&flags);
            check(&copy(on_device, transfer::hand_over(&mut flags)?, stream)?.wait()?);
        }
        Ok(())
    });
}
