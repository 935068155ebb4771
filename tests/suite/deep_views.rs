//! Views with more axes than most kernels take.

use cuda_graph::{
    DeviceBuffer, PinnedBuffer, Transfer,
    transfer::{Batch, IntoView, MAX_RANK, Place, View, convert, copy, hand_over, view},
};
use cuda_suite::run;
use fastrand::Rng;
use ndarray::ArrayViewD;

fn shaped<V: IntoView>(elements: V, shape: &[usize]) -> View<V::Element, V::Place> {
    view(elements).unwrap().reshape(shape).unwrap()
}

const BITS: [usize; 16] = [2; 16];

fn bits<T, P: Place>(elements: impl IntoView<Element = T, Place = P>) -> View<T, P> {
    shaped(elements, &BITS)
}

#[test]
fn sixteen_axes_of_two_are_reversed_on_every_route() {
    run(|t| {
        let ramp = Vec::from_iter(0..1u32 << 16);
        let expected = Vec::from_iter(ramp.iter().map(|index| index.reverse_bits() >> 16));
        let device = DeviceBuffer::from_slice(&t.context, &ramp)?;
        let pinned = PinnedBuffer::from_slice(&t.context, &ramp)?;
        for stream in [None, Some(&t.stream)] {
            macro_rules! from {
                ($($source:expr),*) => {$(
                    let on_device = DeviceBuffer::<u32>::zeroed(&t.context, ramp.len())?;
                    let _queued = copy(bits($source).transpose(), bits(&on_device), stream)?;
                    assert!(on_device.to_vec()? == expected);
                    let in_pinned = PinnedBuffer::<u32>::zeroed(&t.context, ramp.len())?;
                    let _queued = copy(bits($source).transpose(), bits(&in_pinned), stream)?;
                    assert!(in_pinned.read()?[..] == expected);
                    let mut on_host = vec![0u32; ramp.len()];
                    let _queued = copy(bits($source).transpose(), bits(&mut on_host), stream)?;
                    assert!(on_host == expected);
                    let mut taken = vec![0f64; ramp.len()];
                    let floats = bits(hand_over(&mut taken)?);
                    let floats = copy(convert(bits($source).transpose()), floats, stream)?.wait()?;
                    assert!(floats.iter().map(|&float| float as u32).eq(expected.iter().copied()));
                )*};
            }
            from!(&ramp, &device, &pinned, hand_over(&mut ramp.clone())?);

            let (mut batch, mut on_host) = (Batch::new(), vec![0; ramp.len()]);
            batch.add(bits(&device).transpose(), bits(&mut on_host))?;
            batch.run(stream)?;
            assert!(on_host == expected);

            let in_place = DeviceBuffer::from_slice(&t.context, &ramp)?;
            copy(bits(&in_place).transpose(), bits(&in_place), stream)?;
            assert!(in_place.to_vec()? == expected);
        }
        Ok(())
    });
}

#[test]
fn a_node_is_updated_between_few_axes_and_many() {
    run(|t| {
        let ramp = Vec::from_iter(0..1u32 << 16);
        let from = DeviceBuffer::from_slice(&t.context, &ramp)?;
        let to = DeviceBuffer::<u32>::zeroed(&t.context, ramp.len())?;
        let reverse =
            |shape: &[usize]| Transfer::new(shaped(&from, shape).transpose(), shaped(&to, shape));
        let (mut exec, node) = t.exec_of(reverse(&BITS)?)?;
        for shape in [&BITS[..], &[256; 2], &BITS] {
            exec.update_node(&node, reverse(shape)?)?;
            assert!(t.after(&exec, &to)?.iter().eq(ArrayViewD::from_shape(shape, &ramp)?.t()));
        }
        Ok(())
    });
}

#[test]
fn permutations_of_many_axes_give_what_ndarray_gives() {
    run(|t| {
        let mut rng = Rng::with_seed(38);
        for (rank, transposes) in (8..=11).flat_map(|rank| [(rank, false), (rank, true)]) {
            // The two long axes are tiled, transposed or in groups, while there are few enough others.
            let (mut shape, mut axes) = (vec![2; rank], Vec::from_iter(0..rank));
            shape[rank - 2..].fill(32);
            axes[..rank - 2].reverse();
            if transposes {
                axes.swap(rank - 2, rank - 1);
            }
            let flipped = rank - 2;
            let values = Vec::from_iter((0..shape.iter().product()).map(|_| rng.u16(..)));
            let mut expected =
                ArrayViewD::from_shape(&shape[..], &values)?.permuted_axes(&axes[..]);
            expected.invert_axis(ndarray::Axis(flipped));

            let source = DeviceBuffer::from_slice(&t.context, &values)?;
            let source = shaped(&source, &shape).permute(&axes)?.flip(flipped)?;
            let same = DeviceBuffer::<u16>::zeroed(&t.context, values.len())?;
            let wide = DeviceBuffer::<u32>::zeroed(&t.context, values.len())?;
            copy(&source, shaped(&same, source.shape()), Some(&t.stream))?;
            copy(convert(&source), shaped(&wide, source.shape()), Some(&t.stream))?;
            assert!(same.to_vec()?.iter().eq(&expected), "{source:?}");
            let widened = expected.iter().map(|&value| u32::from(value));
            assert!(wide.to_vec()?.into_iter().eq(widened), "{source:?}");
        }
        Ok(())
    });
}

#[test]
fn a_view_of_the_most_axes_is_copied() {
    run(|t| {
        // Each element is three units of a byte, which adds an axis.
        let values = Vec::from_iter((0..1u32 << 11).map(|n| [n as u8, (n >> 8) as u8, 7]));
        let shape: [_; MAX_RANK] = std::array::from_fn(|axis| if axis % 3 == 0 { 2 } else { 1 });
        let to = DeviceBuffer::zeroed(&t.context, values.len())?;
        let source = shaped(&DeviceBuffer::from_slice(&t.context, &values)?, &shape).transpose();
        copy(&source, shaped(&to, source.shape()), None)?;
        assert!(to.to_vec()?.iter().eq(ArrayViewD::from_shape(&shape[..], &values)?.t()));
        Ok(())
    });
}
