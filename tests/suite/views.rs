//! Views of host memory, which need no device: their methods, against `ndarray`'s, and their refusals.

use cuda_graph::{
    ErrorKind::InvalidArgument,
    transfer::{ElementType, Host, Order, View, convert, copy, view},
};
use cuda_suite::{Outcome, refused};
use fastrand::Rng;
use ndarray::{Array, ArrayD, ArrayViewD, Axis, ShapeBuilder, Slice, s};

fn elements(source: &View<u32, Host<'_>>) -> Vec<u32> {
    let mut all = vec![u32::MAX; source.len()];
    copy(source, view(&mut all).unwrap().reshape(source.shape()).unwrap(), None).unwrap();
    all
}

/// Another shape with as many elements.
fn factors(rng: &mut Rng, mut len: usize) -> Vec<usize> {
    let mut shape = Vec::new();
    for _ in 0..rng.usize(..4) {
        let factor = (rng.usize(1..7)..=len.min(12)).find(|&n| len.is_multiple_of(n)).unwrap_or(1);
        shape.push(factor);
        len /= factor;
    }
    [shape, vec![len]].concat()
}

#[test]
fn chains_of_methods_give_what_ndarray_gives() -> Outcome {
    let (all, mut rng, mut reshapes) = (Vec::from_iter(0..720), Rng::with_seed(1), [0; 2]);
    for _ in 0..1500 {
        let shape = factors(&mut rng, all.len());
        let (mut ours, mut theirs) =
            (view(&all)?.reshape(&shape)?, ArrayViewD::from_shape(shape, &all)?);
        while theirs.ndim() > 0 && rng.usize(..6) > 0 {
            let axis = rng.usize(..theirs.ndim());
            let len = theirs.shape()[axis];
            match rng.usize(..6) {
                0 => {
                    let (start, step) = (rng.usize(..=len / 2), rng.usize(1..4));
                    let end = rng.usize(start..=len).max(rng.usize(start..=len));
                    ours = ours.slice(axis, start..end)?.step(axis, step)?;
                    theirs.slice_axis_inplace(
                        Axis(axis),
                        Slice::from(start..end).step_by(step as isize),
                    );
                }
                1 if len > 0 => {
                    let index = rng.usize(..len);
                    (ours, theirs) =
                        (ours.index(axis, index)?, theirs.index_axis_move(Axis(axis), index));
                }
                2 => {
                    ours = ours.flip(axis)?;
                    theirs.invert_axis(Axis(axis));
                }
                3 => {
                    let mut axes = Vec::from_iter(0..theirs.ndim());
                    rng.shuffle(&mut axes);
                    (ours, theirs) = (ours.permute(&axes)?, theirs.permuted_axes(axes));
                }
                4 => (ours, theirs) = (ours.transpose(), theirs.reversed_axes()),
                _ => {
                    let shape = factors(&mut rng, theirs.len());
                    let orders = [
                        (Order::RowMajor, ndarray::Order::C),
                        (Order::ColumnMajor, ndarray::Order::F),
                    ];
                    let (our_order, order) = orders[rng.usize(..2)];
                    let expected = theirs.to_shape((&shape[..], order))?;
                    match ours.clone().reshape_in(our_order, &shape) {
                        Ok(reshaped) => assert!(
                            elements(&reshaped).iter().eq(&expected),
                            "{ours:?} to {shape:?}"
                        ),
                        Err(error) => assert!(expected.is_owned(), "{error}"),
                    }
                    reshapes[usize::from(expected.is_owned())] += 1;
                }
            }
            assert_eq!(ours.shape(), theirs.shape());
            assert!(elements(&ours).iter().eq(&theirs), "{ours:?}");
            assert_eq!(elements(&view(&theirs)?), elements(&ours));
        }
        let wider = [&[2], theirs.shape()]
            .concat()
            .iter()
            .map(|&len| if len == 1 { 3 } else { len })
            .collect::<Vec<_>>();
        assert!(elements(&ours.broadcast(&wider)?).iter().eq(&theirs.broadcast(wider).unwrap()));
    }
    assert!(reshapes.iter().all(|&count| count > 100), "{reshapes:?}");
    Ok(())
}

#[test]
fn ndarrays_are_operands_as_they_are() -> Outcome {
    let source = Array::from_shape_fn((4, 6), |(row, column)| (10 * row + column) as f32);
    let mut destination = Array::from_elem((4, 6).f(), -1i16);
    copy(convert(source.slice(s![..;-1, ..;2])), destination.slice_mut(s![.., 3..]), None)?;
    assert_eq!(destination.row(0).to_vec(), [-1, -1, -1, 30, 32, 34]);
    let mut flags = Array::from_elem((4, 6), false);
    copy(convert(&source), &mut flags, None)?;
    assert_eq!(flags, source.mapv(|value| value != 0.0));
    refused(view(&ArrayD::<u8>::zeros(vec![1; 33])), InvalidArgument, &["33 axes", "limit is 32"]);
    Ok(())
}

#[test]
fn the_parts_of_a_split_are_written_apart() -> Outcome {
    let mut matrix = [0u8; 6];
    let (mut left, right) = view(&mut matrix)?.reshape(&[2, 3])?.split_at_mut(1, 1)?;
    copy(view(&[7])?.broadcast(&[2, 1])?, &mut left, None)?;
    right.index(0, 1)?.into_slice()?.fill(9);
    refused(left.into_slice(), InvalidArgument, &["[2, 1] with strides [3, 1] is not contiguous"]);
    assert_eq!(matrix, [7, 0, 0, 7, 9, 9]);
    Ok(())
}

#[test]
fn what_is_out_of_bounds_or_overflows_is_refused_with_the_numbers() -> Outcome {
    let (mut bytes, all) = ([0u8; 12], [0u32; 12]);
    let (flat, max) = (view(&all)?, usize::MAX);
    let matrix = || flat.clone().reshape(&[3, 4]).unwrap();
    for (outcome, cause) in [
        (matrix().slice(1, 2..5), "2..5 is out of bounds of a length of 4"),
        (matrix().slice(0, ..=max), "out of bounds of a length of 3"),
        (matrix().index(0, 3), "3..4 is out of bounds"),
        (matrix().flip(2), "[3, 4] has no axis 2"),
        (matrix().step(0, 0), "the step is 0"),
        (matrix().permute(&[1, 1]), "[1, 1] does not name each of 2 axes once"),
        (matrix().reshape(&[5, 2]), "[3, 4] has 12 elements, and [5, 2] has 10"),
        (matrix().reshape(&[max, 2]), "overflows"),
        (matrix().reshape(&[1; 33]), "33 axes"),
        (matrix().transpose().reshape(&[12]), "no strides give [12] of [4, 3]"),
        (matrix().broadcast(&[3, 8]), "[3, 4] does not broadcast to [3, 8]"),
        (matrix().broadcast(&[max / 8, 3, 4]), "overflows"),
        (matrix().flip(0)?.strided(0, &[1], &[1]), "is not contiguous"),
        (flat.clone().strided(1, &[3, 4], &[4, 1]), "elements 1 to 12, out of bounds of 12"),
        (flat.clone().strided(1, &[3], &[-1]), "elements -1 to 1"),
        (flat.clone().strided(max, &[3; 32], &[isize::MIN; 32]), "out of bounds"),
        (flat.clone().strided(0, &[3], &[1, 1]), "differ in rank"),
    ] {
        refused(outcome, InvalidArgument, &[cause]);
    }
    refused(view(&mut bytes)?.broadcast(&[2, 12]), InvalidArgument, &["overlaps itself"]);
    refused(view(&mut bytes)?.strided(0, &[3, 3], &[2, 1]), InvalidArgument, &["overlaps itself"]);
    refused(
        view(&bytes)?.reinterpret(ElementType::F64, &[max, max]),
        InvalidArgument,
        &["overflows"],
    );
    let unaligned =
        view(bytemuck::bytes_of(&all))?.slice(0, 1..5)?.reinterpret(ElementType::U32, &[1])?;
    refused(unaligned.typed::<u32>()?.into_slice(), InvalidArgument, &["not aligned for u32"]);
    refused(
        copy(convert(matrix()), &mut bytes, None),
        InvalidArgument,
        &["shape [3, 4]", "destination [12]"],
    );

    // Strides that mean nothing may be anything.
    let empty =
        flat.clone().strided(max, &[0, 5], &[isize::MIN; 2])?.flip(1)?.step(1, 2)?.index(1, 2)?;
    assert_eq!(elements(&empty), [0u32; 0]);
    assert_eq!(elements(&flat.strided(0, &[1], &[isize::MIN])?.flip(0)?.step(0, max)?), [0]);
    // These interleave, and still have no element in common.
    copy(view(&[1])?.broadcast(&[3, 2])?, view(&mut bytes)?.strided(0, &[3, 2], &[2, 3])?, None)?;
    assert_eq!(bytes[..9], [1, 0, 1, 1, 1, 1, 0, 1, 0]);
    Ok(())
}
