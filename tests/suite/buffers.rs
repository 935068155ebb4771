//! Allocating and slicing buffers.

use cuda_graph::{DeviceBuffer, ErrorKind, Fill, PinnedBuffer, Stream, Transfer, flush};
use cuda_suite::{refused, run};

#[test]
fn a_new_buffer_is_zero_even_where_another_was() {
    run(|t| {
        for len in [1, 1000, 1 << 20] {
            for _ in 0..3 {
                let device = DeviceBuffer::<u8>::zeroed(&t.context, len)?;
                let pinned = PinnedBuffer::<u8>::zeroed(&t.context, len)?;
                assert!(device.to_vec()? == vec![0; len] && *pinned.read()? == vec![0; len]);
                t.stream.submit(Fill::new(&device, 0xFF)?)?;
                pinned.write()?.fill(0xFF);
                t.stream.synchronize()?;
                drop((device, pinned));
                flush()?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_new_buffer_is_ready_on_any_stream_while_another_is_held() {
    run(|t| {
        let (other, gate) = (Stream::non_blocking(&t.context)?, t.gate()?);
        let values: Vec<u64> = (0..100_000).collect();
        let device = DeviceBuffer::from_slice(&t.context, &values)?;
        let pinned = PinnedBuffer::zeroed(&t.context, values.len())?;
        other.submit(Transfer::new(&device, &pinned)?)?;
        assert!(*pinned.read()? == values);
        gate.open();
        Ok(())
    });
}

#[test]
fn dropped_pinned_memory_is_used_again() {
    run(|t| {
        let address = PinnedBuffer::<u8>::zeroed(&t.context, 100_000)?.address();
        flush()?;
        assert_eq!(PinnedBuffer::<u8>::zeroed(&t.context, 99_000)?.address(), address);
        Ok(())
    });
}

#[test]
fn slices_share_the_memory_and_keep_all_of_it() {
    run(|t| {
        // SAFETY: it is filled before it is read.
        let whole = unsafe { DeviceBuffer::<u16>::uninit(&t.context, 6) }?;
        let middle = whole.slice(1..)?.slice(1..=2)?;
        t.stream.submit(Fill::new(&whole, 1)?)?;
        t.stream.submit(Fill::new(&middle, 2)?)?;
        assert_eq!(whole.to_vec()?, [1, 1, 2, 2, 1, 1]);
        assert!(whole.slice(6..)?.to_vec()?.is_empty());
        drop(whole);
        t.stream.synchronize()?;
        assert_eq!((t.device_bytes(), middle.to_vec()?), (12, vec![2, 2]));
        Ok(())
    });
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn a_slice_out_of_bounds_is_refused_with_the_numbers() {
    run(|t| {
        let buffer = PinnedBuffer::<f32>::zeroed(&t.context, 8)?.slice(..4)?;
        refused(buffer.slice(2..5), ErrorKind::InvalidArgument, &["2..5", "length of 4"]);
        refused(buffer.slice(3..2), ErrorKind::InvalidArgument, &["3..2"]);
        refused(buffer.slice(..=usize::MAX), ErrorKind::InvalidArgument, &[]);
        Ok(())
    });
}

#[test]
fn impossible_buffers_are_refused_without_waiting_for_the_device() {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(512))]
    struct Overaligned([u64; 64]);

    run(|t| {
        let (context, gate) = (&t.context, t.gate()?);
        let invalid = ErrorKind::InvalidArgument;
        refused(DeviceBuffer::<u64>::zeroed(context, usize::MAX / 4), invalid, &["overflows"]);
        refused(DeviceBuffer::<()>::zeroed(context, 1), invalid, &["no size"]);
        refused(PinnedBuffer::<Overaligned>::zeroed(context, 1), invalid, &["alignment", "256"]);
        let phrases = ["1125899906842624 bytes of device memory", "in all"];
        refused(DeviceBuffer::<u8>::zeroed(context, 1 << 50), ErrorKind::OutOfMemory, &phrases);
        refused(
            PinnedBuffer::<u8>::zeroed(context, usize::MAX),
            ErrorKind::OutOfMemory,
            &["limit"],
        );
        gate.open();
        Ok(())
    });
}
