//! Loads of some of a model's tensors, and of slices of them.

use std::ops::Range;

use cuda_graph::{
    ErrorKind,
    transfer::{ElementType, MAX_RANK, copy, safetensors::TensorFile, view},
};
use cuda_suite::{TempFile, TempFolder, refused, run};

#[test]
fn each_rank_loads_its_share_of_the_tensors_that_it_wants() {
    run(|t| {
        let numbers = Vec::from_iter(0..8u16);
        let entry = |name| (name, "U16", &[2, 4][..], bytemuck::cast_slice(&numbers));
        let shards = [["rows", "unwanted"].map(entry), ["columns", "whole"].map(entry)];
        let model = TensorFile::open(TempFolder::with_shards(&shards))?;
        let wanted = model.filter(|tensor| tensor.name() != "unwanted");
        for (rank, rows, columns) in
            [(0, [0, 1, 2, 3], [0, 1, 4, 5]), (1, [4, 5, 6, 7], [2, 3, 6, 7])]
        {
            let axes = ["rows", "columns"];
            let share =
                wanted.split(rank, 2, |it| axes.iter().position(|&name| name == it.name()))?;
            let loaded = share.load(&t.context)?;
            assert_eq!((loaded.len(), t.device_bytes()), (3, 32));
            for (name, shape, expected) in [
                ("rows", [1, 4], &rows[..]),
                ("columns", [2, 2], &columns),
                ("whole", [2, 4], &numbers),
            ] {
                assert_eq!([share.tensor(name)?.shape(), loaded[name].shape()], [shape; 2]);
                assert_eq!(loaded[name].clone().typed::<u16>()?.to_buffer()?.to_vec()?, expected);
            }
        }
        assert_eq!((model.tensors().len(), wanted.tensor("rows")?.shape()), (4, &[2, 4][..]));
        Ok(())
    });
}

/// The bits of the elements within `ranges`, each with its place in the file.
fn bits_within(shape: &[usize], ranges: &[Range<usize>], bits: usize) -> Vec<usize> {
    let is_within = |bit: &usize| {
        let mut rest = bit / bits;
        shape.iter().zip(ranges).rev().all(|(len, range)| {
            let index = rest % len;
            rest /= len;
            range.contains(&index)
        })
    };
    (0..shape.iter().product::<usize>() * bits).filter(is_within).collect()
}

#[test]
fn random_slices_of_slices_have_their_bytes_or_are_refused_for_cutting_one() {
    const TYPES: [(&str, usize); 6] =
        [("F4", 4), ("F6_E3M2", 6), ("F8_E8M0", 8), ("BF16", 16), ("F32", 32), ("C64", 64)];
    run(|t| {
        let mut rng = fastrand::Rng::with_seed(1);
        let cases = Vec::from_iter((0..400).map(|number| {
            let (type_name, bits) = TYPES[number % TYPES.len()];
            let mut shape = Vec::from_iter((0..rng.usize(..4)).map(|_| rng.usize(1..6)));
            shape.push(4 * rng.usize(1..3));
            shape.extend([1; MAX_RANK].iter().filter(|_| number % 5 == 0));
            rng.shuffle(&mut shape);
            let mut data = vec![0; shape.iter().product::<usize>() * bits / 8];
            rng.fill(&mut data);
            (number.to_string(), type_name, bits, shape, data)
        }));
        let entries =
            cases.iter().map(|(name, ty, _, shape, data)| (&name[..], *ty, &shape[..], &data[..]));
        let file = TensorFile::open(TempFile::with_tensors(&Vec::from_iter(entries)))?;
        let (mut compared, mut cut) = (0, 0);
        for (name, _, bits, shape, data) in &cases {
            let mut part = file.filter(|tensor| tensor.name() == name);
            let mut ranges = Vec::from_iter(shape.iter().map(|&len| 0..len));
            for _ in 0..3 {
                let axis = rng.usize(..shape.len());
                let Range { start: old, end: old_end } = ranges[axis];
                let start = rng.usize(..=(old_end - old) / 2);
                let end = rng.usize(start..=old_end - old).max(rng.usize(start..=old_end - old));
                ranges[axis] = old + start..old + end;
                let places = bits_within(shape, &ranges, *bits);
                let is_byte =
                    |it: &[usize]| it.len() == 8 && it[0].is_multiple_of(8) && it[7] == it[0] + 7;
                let sliced = part.slice(|_| Some((axis, start..end)));
                if !places.chunks(8).all(is_byte) {
                    refused(sliced, ErrorKind::InvalidArgument, &["cut through bytes"]);
                    cut += 1;
                    break;
                }
                part = sliced?;
                let expected = Vec::from_iter(places.chunks(8).map(|byte| data[byte[0] / 8]));
                let (tensor, loaded) = (part.tensor(name)?, &part.load(&t.context)?[name]);
                assert_eq!(tensor.shape(), Vec::from_iter(ranges.iter().map(Range::len)));
                let mut bytes = vec![0u8; expected.len()];
                let (element, shape) = (loaded.element_type(), loaded.shape());
                copy(loaded, view(&mut bytes)?.reinterpret(element, shape)?, None)?;
                assert_eq!(bytes, expected, "{tensor:?}");
                if element != ElementType::U8 {
                    bytes.fill(0);
                    copy(tensor.view()?, view(&mut bytes)?.reinterpret(element, shape)?, None)?;
                    assert_eq!(bytes, expected, "{tensor:?}");
                }
                compared += usize::from(!expected.is_empty());
            }
        }
        assert!(compared > 500 && cut > 10, "{compared} and {cut}");
        Ok(())
    });
}

#[test]
fn a_slice_that_a_tensor_lacks_is_refused_with_its_name() {
    let tensors = [("odd", "U8", &[2, 3][..], &[0; 6][..]), ("secret", "Q3", &[2, 3], &[0; 6])];
    let file = TensorFile::open(TempFile::with_tensors(&tensors)).unwrap();
    for (result, phrases) in [
        (file.split(2, 2, |_| None), ["no rank 2 among 2", "from 0"]),
        (file.split(0, 0, |_| None), ["no rank 0 among 0", "split a model"]),
        (
            file.split(0, 2, |_| Some(1)),
            ["`odd`: axis 1 of [2, 3] has no 2 equal parts", "`slice`"],
        ),
        (file.split(0, 2, |_| Some(2)), ["`odd`", "no axis 2"]),
        (file.slice(|_| Some((0, 1..3))), ["`odd`", "1..3 is out of bounds"]),
    ] {
        refused(result, ErrorKind::InvalidArgument, &phrases);
    }
    refused(
        file.split(0, 2, |_| Some(0)),
        ErrorKind::Unsupported,
        &["`secret`", "Q3", "load it whole"],
    );
}
