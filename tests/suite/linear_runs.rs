//! Copies by linear index: what is refused, and what a large one takes.

use cuda_graph::{
    AnyBuffer, DeviceBuffer, ErrorKind, Fill, PinnedBuffer, Stream,
    transfer::{
        ElementType,
        Order::{ColumnMajor, RowMajor},
        copy_linear, view,
    },
};
use cuda_suite::{refused, run};

#[test]
fn a_run_that_does_not_fit_is_refused_before_anything_is_written() {
    run(|t| {
        let (invalid, pinned) = (ErrorKind::InvalidArgument, PinnedBuffer::zeroed(&t.context, 12)?);
        let source = view(&[1u8; 10])?.reshape(&[2, 5])?.transpose();
        let columns = view(&pinned)?.reshape(&[3, 4])?.slice(1, ..3)?;
        let copy = |range, start| copy_linear(&source, range, &columns, start, RowMajor, None);
        refused(copy(4..11, 0), invalid, &["4..11", "length of 10", "source"]);
        refused(copy(0..5, 5), invalid, &["has 9 elements", "5 from index 5"]);
        refused(copy(0..1, usize::MAX), invalid, &["has 9 elements"]);

        let repeated = view(&pinned)?.broadcast(&[2, 12])?;
        refused(
            copy_linear(&source, .., repeated, 8, RowMajor, None),
            invalid,
            &["overlaps itself"],
        );
        let words = view(&pinned)?.reinterpret(ElementType::U32, &[3])?;
        let untyped = source.clone().untyped()?;
        refused(copy_linear(untyped, ..0, words, 0, RowMajor, None), invalid, &["convert"]);

        let last = pinned.slice(10..11)?;
        let guard = last.read()?;
        refused(copy(0..8, 1), ErrorKind::Guarded, &["read guard"]);
        assert_eq!(*pinned.read()?, [0; 12]);
        copy(0..7, 1)?;
        drop(guard);
        assert_eq!(*pinned.read()?, [0, 1, 1, 0, 1, 1, 1, 0, 1, 1, 0, 0]);
        Ok(())
    });
}

#[test]
fn a_run_that_is_longer_than_its_temporary_goes_in_pieces() {
    run(|t| {
        // Each element is 4 KiB, so that few make 100 MiB.
        let (rows, widths) = ([260, 370], [100, 70]);
        let source = Vec::from_iter((0..rows[0] * (widths[0] + 1)).map(|n| [n as u32; 1024]));
        let device = DeviceBuffer::<[u32; 1024]>::zeroed(&t.context, rows[1] * (widths[1] + 1))?;
        let from = view(&source)?.reshape(&[rows[0], widths[0] + 1])?.slice(1, 1..)?;
        let to = view(&device)?.reshape(&[rows[1], widths[1] + 1])?.slice(1, 1..)?;
        copy_linear(from, 7..25_007, to, 3, RowMajor, Some(&t.stream))?;

        let place = |index, side: usize| index / widths[side] + index + 1;
        let mut expected = vec![[0; 1024]; device.len()];
        (0..25_000).for_each(|n| expected[place(n + 3, 1)] = source[place(n + 7, 0)]);
        assert!(device.to_vec()? == expected);
        Ok(())
    });
}

#[test]
fn a_run_that_comes_to_the_host_follows_the_writes_on_other_streams() {
    run(|t| {
        let other = Stream::non_blocking(&t.context)?;
        let sources: [AnyBuffer<u32>; 2] = [
            DeviceBuffer::zeroed(&t.context, 6)?.into(),
            PinnedBuffer::zeroed(&t.context, 6)?.into(),
        ];
        for source in sources {
            let (gate, mut host) = (t.gate_on(&other)?, [0; 6]);
            other.submit(Fill::new(&source, 7)?)?;
            let (from, to) = (view(&source)?.reshape(&[2, 3])?, view(&mut host)?.reshape(&[3, 2])?);
            gate.open_during(|| copy_linear(from, .., to, 0, ColumnMajor, Some(&t.stream)))?;
            assert_eq!(host, [7; 6]);
        }
        Ok(())
    });
}

#[test]
fn runs_of_one_buffer_that_are_apart_need_no_temporary() {
    run(|t| {
        let buffer = DeviceBuffer::from_slice(&t.context, &[1u32, 2, 3, 4])?;
        let gate = t.gate()?;
        copy_linear(&buffer, ..2, &buffer, 2, RowMajor, Some(&t.stream))?;
        assert_eq!(t.device_bytes(), 16);
        gate.open();
        assert_eq!(buffer.to_vec()?, [1, 2, 1, 2]);
        Ok(())
    });
}
