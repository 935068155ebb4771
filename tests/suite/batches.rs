//! Many copies as one pipeline.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use cuda_graph::{
    DeviceBuffer, ErrorKind, Fill, PinnedBuffer,
    handles::CaptureMode,
    transfer::{Batch, convert, copy, view},
};
use cuda_suite::{refused, run};

const ROWS: usize = 1000;
const WIDTH: usize = 600;

#[test]
fn sources_of_any_place_and_type_fill_the_columns_of_a_fused_weight() {
    run(|t| {
        let fused = DeviceBuffer::<f32>::zeroed(&t.context, ROWS * 3 * WIDTH)?;
        let part = |index| view(&fused)?.reshape(&[ROWS, 3, WIDTH])?.index(1, index);
        let (len, shape) = (ROWS * WIDTH, [ROWS, WIDTH]);
        let (wide, narrow) = (Vec::from_iter((0..len).map(|n| n as f64)), vec![-3i8; len]);
        let pinned = PinnedBuffer::from_slice(&t.context, &vec![0.5f32; len])?;
        let (other, mut back, mut local) =
            (DeviceBuffer::zeroed(&t.context, len)?, vec![0u32; len], [0u8; 2]);
        t.stream.submit(Fill::new(&other, 8u32)?)?;

        let mut batch = Batch::new();
        batch.add(convert(view(&wide)?.reshape(&shape)?), part(0)?)?;
        batch.add(convert(view(&narrow)?.reshape(&shape)?), part(1)?)?;
        batch.add(view(&pinned)?.reshape(&shape)?, part(2)?)?;
        batch.add(&other, &mut back)?;
        batch.add(&[1, 2], &mut local)?;
        batch.add(&[0u32; 0], &other.slice(..0)?)?;
        let mut reports = Vec::new();
        batch.run_with_progress(Some(&t.stream), |progress| reports.push(progress))?;

        let total = 16 * len + 2;
        assert!(reports.len() > 1 && reports.iter().all(|report| report.total == total));
        assert!(
            reports.is_sorted_by(|a, b| a.done < b.done)
                && reports[reports.len() - 1].done == total
        );
        let rows = wide
            .chunks(WIDTH)
            .flat_map(|row| row.iter().map(|&n| n as f32).chain([-3.0; WIDTH]).chain([0.5; WIDTH]));
        assert!(rows.eq(fused.to_vec()?) && back == vec![8; len] && local == [1, 2]);
        Ok(())
    });
}

#[test]
fn a_batch_with_one_bad_copy_writes_nothing() {
    run(|t| {
        let (invalid, device) =
            (ErrorKind::InvalidArgument, DeviceBuffer::<u8>::zeroed(&t.context, 4)?);
        let pinned = PinnedBuffer::<u8>::zeroed(&t.context, 2)?;
        let started = || {
            let mut batch = Batch::new();
            batch.add(&[1, 2], &device.slice(..2)?).map(|()| batch)
        };
        let mut batch = started()?;
        refused(
            batch.add(&[1], &device),
            invalid,
            &["add copy 1", "source has 1", "destination 4"],
        );
        batch.add(&[3, 4], &device.slice(1..3)?)?;
        refused(
            batch.run(None),
            invalid,
            &["destination of copy 0 overlaps the destination of copy 1"],
        );

        let mut batch = started()?;
        batch.add(&device.slice(1..3)?, &pinned)?;
        refused(batch.run(None), invalid, &["destination of copy 0 overlaps the source of copy 1"]);

        let (mut batch, _guard) = (started()?, pinned.write()?);
        batch.add(&pinned, &device.slice(2..)?)?;
        refused(batch.run(None), ErrorKind::Guarded, &["write guard"]);
        assert_eq!(device.to_vec()?, [0; 4]);
        Ok(Batch::new().run(None)?)
    });
}

#[test]
fn a_progress_callback_may_copy_or_panic() {
    run(|t| {
        let source = vec![7u8; 8 << 20];
        let (device, other) = (
            DeviceBuffer::from_slice(&t.context, &source)?,
            DeviceBuffer::zeroed(&t.context, 1 << 20)?,
        );
        let mut back = vec![0; source.len()];
        let mut batch = Batch::new();
        batch.add(&device, &mut back)?;
        batch.run_with_progress(None, |_| copy(&source[..1 << 20], &other, None).unwrap())?;
        assert!(back == source && other.to_vec()? == source[..1 << 20]);

        let mut batch = Batch::new();
        batch.add(&device, &mut back)?;
        let run = || batch.run_with_progress(None, |_| std::panic::resume_unwind(Box::new(())));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
        back.fill(0);
        copy(&device, &mut back, None)?;
        assert!(back == source);
        Ok(())
    });
}

#[test]
fn copies_between_buffers_report_their_progress_too() {
    run(|t| {
        const PART: usize = 2 << 20;
        let (source, device) = (
            PinnedBuffer::from_slice(&t.context, &vec![1u8; PART])?,
            DeviceBuffer::zeroed(&t.context, 3 * PART)?,
        );
        let (mut batch, mut reports) = (Batch::new(), Vec::new());
        (0..3).try_for_each(|part| {
            batch.add(&source, &device.slice(part * PART..(part + 1) * PART)?)
        })?;
        batch.run_with_progress(None, |progress| reports.push(progress.done))?;
        assert_eq!(reports, [PART, 2 * PART, 3 * PART]);
        assert!(device.to_vec()? == vec![1; 3 * PART]);
        Ok(())
    });
}

/// One long copy, and then so many short ones that they become a kernel.
const COUNTS: [usize; 2] = [1, 300];

/// Downloads every second word of `device` to the same place in `pinned`, each by itself.
fn even_words(
    device: &DeviceBuffer<u32>,
    pinned: &PinnedBuffer<u32>,
) -> cuda_graph::Result<Batch<'static>> {
    let mut batch = Batch::new();
    let mut words = (0..device.len()).step_by(2);
    words.try_for_each(|at| batch.add(&device.slice(at..=at)?, &pinned.slice(at..=at)?))?;
    Ok(batch)
}

#[test]
fn a_batch_without_a_stream_follows_the_work_on_its_pinned_operands() {
    run(|t| {
        for count in COUNTS {
            let device = DeviceBuffer::from_slice(&t.context, &vec![1u32; 2 * count])?;
            let pinned = PinnedBuffer::zeroed(&t.context, 2 * count)?;
            let (batch, gate) = (even_words(&device, &pinned)?, t.gate()?);
            t.stream.submit(Fill::new(&pinned, 7)?)?;
            gate.open_during(|| batch.run(None))?;
            assert_eq!(*pinned.read()?, [1, 7].repeat(count));
        }
        Ok(())
    });
}

#[test]
fn blocks_are_guarded_exactly() {
    run(|t| {
        for (count, stream) in COUNTS.into_iter().flat_map(|n| [(n, None), (n, Some(&t.stream))]) {
            let device = DeviceBuffer::from_slice(&t.context, &vec![1u32; 2 * count])?;
            let pinned = PinnedBuffer::zeroed(&t.context, 2 * count)?;
            let (gap, last) = (pinned.slice(1..2)?, pinned.slice(2 * count - 2..)?);
            let guard = last.read()?;
            refused(even_words(&device, &pinned)?.run(stream), ErrorKind::Guarded, &["read guard"]);
            assert_eq!(*pinned.read()?, [0, 0].repeat(count));
            drop(guard);

            let guard = gap.write()?;
            even_words(&device, &pinned)?.run(stream)?;
            drop(guard);
            assert_eq!(*pinned.read()?, [1, 0].repeat(count));
        }
        Ok(())
    });
}

#[test]
fn a_batch_is_refused_by_a_capture_from_any_thread() {
    run(|t| {
        for count in COUNTS {
            let device = DeviceBuffer::from_slice(&t.context, &vec![1u32; 2 * count])?;
            let pinned = PinnedBuffer::zeroed(&t.context, 2 * count)?;
            let attempt = || even_words(&device, &pinned)?.run(Some(&t.stream));
            let capture = t.stream.handle().begin_capture(CaptureMode::Relaxed)?;
            for outcome in [attempt(), thread::scope(|it| it.spawn(attempt).join().unwrap())] {
                refused(outcome, ErrorKind::Capturing, &["being captured"]);
            }
            drop(capture);
            assert_eq!(*pinned.read()?, [0, 0].repeat(count));
        }
        Ok(())
    });
}
