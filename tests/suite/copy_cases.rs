//! Copies that have gone wrong for users of other libraries.

use cuda_graph::{
    DeviceBuffer, ErrorKind, Fill, PinnedBuffer,
    transfer::{ElementType, convert, copy, load_kernels, safetensors::TensorFile, view},
};
use cuda_suite::{TempFile, refused, run, wants_gpu};

#[test]
fn each_matrix_of_a_batch_is_filled_while_the_one_before_is_in_flight() {
    const BLOCKS: usize = 3;
    // The first is a kernel's work, and the second a pitched copy.
    for side in [4, 64] {
        run(|t| {
            load_kernels(&t.context)?;
            let len = side * side;
            let inputs = PinnedBuffer::pin(&t.context, &mut vec![0u32; BLOCKS * len])?;
            let outputs = PinnedBuffer::pin(&t.context, &mut vec![0u32; BLOCKS * len])?;
            let block = |all, k| view(all)?.reshape(&[side, BLOCKS, side])?.index(1, k);
            let device = DeviceBuffer::<u32>::zeroed(&t.context, len)?;
            let matrix = view(&device)?.reshape(&[side, side])?;

            let gate = t.gate()?;
            for k in 0..BLOCKS {
                let (input, output) = (block(&inputs, k)?, block(&outputs, k)?);
                let mut guard = input.write()?;
                for row in 0..side {
                    guard.view().index(0, row)?.into_slice()?.fill((100 * k + row + 1) as u32);
                }
                refused(
                    copy(&input, &matrix, Some(&t.stream)),
                    ErrorKind::Guarded,
                    &["write guard"],
                );
                drop((guard, output.write()?));
                copy(&input, &matrix, Some(&t.stream))?;
                t.stream.submit(t.kernels.fold(&device, 0))?;
                copy(&matrix, &output, Some(&t.stream))?;
                assert!(input.try_write()?.is_none() && output.try_read()?.is_none());
            }
            assert!(inputs.try_read()?.is_some() && outputs.try_read()?.is_none());
            gate.open();
            let mut expected = inputs.read()?.to_vec();
            (0..BLOCKS).for_each(|k| expected[k * side] *= 3);
            assert_eq!(*outputs.read()?, expected);
            Ok(())
        });
    }
}

/// The simulator would take minutes and 30 GB for the real size, so there the marks are nearer.
#[test]
fn strided_and_converting_copies_reach_past_two_to_the_32_elements() {
    let len = if wants_gpu() { (1 << 32) + 1 } else { (1 << 20) + 1 };
    run(|t| {
        let marks = [0, len / 2, len - 2, len - 1];
        let mut host = vec![1u8; len];
        marks.iter().zip(10..).for_each(|(&at, mark)| host[at] = mark);
        let (bytes, wide) = (
            DeviceBuffer::<u8>::zeroed(&t.context, 2 * len)?,
            DeviceBuffer::<u16>::zeroed(&t.context, len)?,
        );
        let every_second = view(&bytes)?.step(0, 2)?;
        let check = |host: &[u8], expected: [u8; 4]| {
            assert_eq!(marks.map(|at| host[at]), expected);
            let ones = [1; 4096];
            let others = host.chunks(ones.len()).filter(|part| **part != ones[..part.len()]);
            assert_eq!(others.flatten().filter(|&&byte| byte != 1).count(), marks.len());
        };

        copy(&host, &every_second, None)?;
        copy(convert(&every_second), &wide, None)?;
        t.stream.submit(Fill::new(&bytes, 0)?)?;
        copy(convert(&wide), &bytes.slice(..len)?, None)?;
        copy(view(&bytes.slice(..len)?)?.flip(0)?, &bytes.slice(len..)?, None)?;
        host.fill(0);
        copy(&bytes.slice(len..)?, view(&mut host)?.flip(0)?, None)?;
        check(&host, [10, 11, 12, 13]);

        // 641 divides it, which gives the kernel an index of 33 bits to take apart.
        let rows = if wants_gpu() { 641 } else { 17 };
        let matrix = |buffer| view(buffer)?.reshape(&[rows, len / rows]);
        let mirrored = view(&bytes)?.slice(0, ..len)?.reshape(&[rows, len / rows])?.flip(1)?;
        t.stream.submit(Fill::new(&bytes, 0)?)?;
        copy(convert(matrix(&wide)?), &mirrored, None)?;
        host.fill(0);
        copy(mirrored, view(&mut host)?.reshape(&[rows, len / rows])?, None)?;
        check(&host, [10, 11, 12, 13]);
        Ok(())
    });
}

#[test]
fn an_outer_dimension_of_600_000_is_copied_whole() {
    const ROWS: usize = 600_000;
    run(|t| {
        let all = Vec::from_iter(0..3 * ROWS as u32);
        let device = view(&DeviceBuffer::from_slice(&t.context, &all)?)?
            .reshape(&[ROWS, 3])?
            .slice(1, 1..)?;
        let expected = Vec::from_iter(all.iter().copied().filter(|n| n % 3 > 0));
        let (same, wide) = (
            DeviceBuffer::<u32>::zeroed(&t.context, 2 * ROWS)?,
            DeviceBuffer::<u64>::zeroed(&t.context, 2 * ROWS)?,
        );
        copy(&device, view(&same)?.reshape(&[ROWS, 2])?, None)?;
        copy(convert(&device), view(&wide)?.reshape(&[ROWS, 2])?, None)?;
        assert!(
            same.to_vec()? == expected
                && wide.to_vec()?.into_iter().eq(expected.iter().map(|&n| u64::from(n)))
        );

        // Rows that are long enough for the driver's pitched copy.
        let pinned = PinnedBuffer::<u8>::zeroed(&t.context, ROWS * 257)?;
        let rows = DeviceBuffer::<u8>::zeroed(&t.context, ROWS * 256)?;
        t.stream.submit(Fill::new(&rows, 1)?)?;
        copy(
            view(&rows)?.reshape(&[ROWS, 256])?,
            view(&pinned)?.reshape(&[ROWS, 257])?.slice(1, ..256)?,
            None,
        )?;
        let row = [&[1; 256][..], &[0]].concat();
        assert!(pinned.read()?.chunks(257).all(|got| got == row));
        Ok(())
    });
}

#[test]
fn a_flipped_image_is_downloaded() {
    run(|t| {
        let (height, width) = (480, 640);
        let pixels = Vec::from_iter((0..height * width * 3).map(|n| (n % 251) as u8));
        let image =
            view(&DeviceBuffer::from_slice(&t.context, &pixels)?)?.reshape(&[height, width, 3])?;
        let mut flipped = vec![0; pixels.len()];
        copy(image.flip(0)?, view(&mut flipped)?.reshape(&[height, width, 3])?, None)?;
        assert!(flipped.chunks(3 * width).eq(pixels.chunks(3 * width).rev()));
        Ok(())
    });
}

#[test]
fn tensors_at_odd_offsets_load_exactly_and_with_no_whole_temporary() {
    run(|t| {
        let mut large = vec![0u8; 72 << 20];
        fastrand::Rng::with_seed(1).fill(&mut large[..1 << 20]);
        (1..72).for_each(|part| large.copy_within(part..1 << 20, part << 20));
        let file = TempFile::with_tensors(&[
            ("large", "F64", &[9, 1 << 20], &large),
            ("flags", "BOOL", &[3], &[0, 1, 1]),
            ("none", "F32", &[0, 5], &[]),
            ("small", "F16", &[2], &[0, 0x3c, 0, 0xc0]),
        ]);
        let loaded = TensorFile::open(&file)?.load(&t.context)?;
        assert!(t.context.staging_bytes() <= 60 << 20);
        assert_eq!((t.device_bytes(), t.context.memory_in_use().pinned), (large.len() + 7, 0));
        assert_eq!(
            Vec::from_iter(loaded.values().map(|tensor| tensor.shape())),
            [&[3][..], &[9, 1 << 20], &[0, 5], &[2]]
        );

        let words = loaded["large"].clone().typed::<f64>()?.to_buffer()?.to_vec()?;
        assert!(bytemuck::cast_slice::<_, u8>(&words) == large);
        let (mut small, mut flags) = ([0f32; 2], [false; 3]);
        copy(convert(&loaded["small"]), &mut small, None)?;
        copy(loaded["flags"].clone().typed()?, &mut flags, None)?;
        assert_eq!((small, flags), ([1.0, -2.0], [false, true, true]));
        Ok(())
    });
}

#[test]
fn a_blob_of_the_wrong_length_is_refused_with_both_numbers() {
    run(|t| {
        let device = DeviceBuffer::from_slice(&t.context, &[7f32; 6])?;
        let upload = |blob: &[u8]| {
            let source = view(blob)?.reinterpret(ElementType::BF16, &[2, 3])?;
            copy(convert(source), view(&device)?.reshape(&[2, 3])?, None)
        };
        refused(upload(&[0; 11]), ErrorKind::InvalidArgument, &["take 12 bytes, and there are 11"]);
        refused(upload(&[0; 24]), ErrorKind::InvalidArgument, &["take 12 bytes, and there are 24"]);
        assert_eq!(device.to_vec()?, [7.0; 6]);
        upload(&[0; 12])?;
        assert_eq!(device.to_vec()?, [0.0; 6]);
        Ok(())
    });
}
