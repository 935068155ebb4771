//! Pinned memory never races with the host.

use std::{
    mem, ptr,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use cuda_graph::{
    AnyBuffer, CaptureOptions, DeviceBuffer, ErrorKind, Fill, Graph, PinnedBuffer, Stream, Transfer,
};
use cuda_suite::{eventually, refused, run};

const GUARDED: ErrorKind = ErrorKind::Guarded;

#[test]
fn a_guard_waits_only_for_work_that_conflicts_with_it() {
    run(|t| {
        let (input, output) =
            (PinnedBuffer::from_slice(&t.context, &[5])?, PinnedBuffer::zeroed(&t.context, 1)?);
        let (device, gate) = (t.word(0)?, t.gate()?);
        t.stream.submit(Transfer::new(&input, &device)?)?;
        t.stream.submit(Transfer::new(&device, &output)?)?;
        assert_eq!(*input.read()?, [5]);
        assert!(input.try_write()?.is_none() && output.try_read()?.is_none());
        gate.open();
        assert_eq!(*output.read()?, [5]);
        assert!(input.try_write()?.is_some());
        Ok(())
    });
}

#[test]
fn a_guard_does_not_wait_for_later_work_on_the_same_stream() {
    run(|t| {
        let (output, first) = (PinnedBuffer::zeroed(&t.context, 1)?, t.gate()?);
        t.exec_of(t.kernels.fold(&output, 3))?.0.launch(&t.stream)?;
        let second = t.gate()?;
        first.open();
        assert_eq!(*output.read()?, [3]);
        second.open();
        Ok(())
    });
}

#[test]
fn a_guard_waits_for_every_stream_even_one_that_was_dropped() {
    run(|t| {
        let (buffer, other) =
            (PinnedBuffer::<u32>::zeroed(&t.context, 2)?, Stream::new(&t.context)?);
        let (ours, theirs) = (t.gate()?, t.gate_on(&other)?);
        t.stream.submit(Fill::new(&buffer.slice(..1)?, 1)?)?;
        other.submit(Fill::new(&buffer.slice(1..)?, 2)?)?;
        drop(other);
        ours.open();
        assert_eq!(*buffer.slice(..1)?.read()?, [1]);
        assert!(buffer.try_read()?.is_none());
        theirs.open();
        assert_eq!(*buffer.read()?, [1, 2]);
        Ok(())
    });
}

#[test]
fn work_that_conflicts_with_a_held_guard_is_refused_and_leaves_no_trace() {
    run(|t| {
        let (free, held) =
            (PinnedBuffer::zeroed(&t.context, 1)?, PinnedBuffer::from_slice(&t.context, &[9])?);
        let device = t.word(0)?;
        let (mut graph, _) = t.graph_of(t.kernels.fold(&free, 1))?;
        graph.add(Transfer::new(&device, &held)?.label("download"), &[])?;
        let (exec, gate) = (graph.instantiate()?, t.gate()?);

        let reading = held.read()?;
        let phrases = ["read guard is held on bytes 0..4", "`download` uses it"];
        assert_eq!(refused(exec.launch(&t.stream), GUARDED, &phrases).label(), Some("download"));
        t.stream.submit(Transfer::new(&held, &device)?)?;
        assert!(free.try_write()?.is_some(), "the refused launch claims nothing");
        drop(reading);
        gate.open();

        let writing = held.write()?;
        refused(t.stream.submit(Transfer::new(&held, &device)?), GUARDED, &["write guard"]);
        drop(writing);
        exec.launch(&t.stream)?;
        assert_eq!((free.read()?[0], held.read()?[0]), (1, 9));
        Ok(())
    });
}

#[test]
fn guards_exclude_each_other_by_range_without_blocking() {
    run(|t| {
        let buffer = PinnedBuffer::<u8>::zeroed(&t.context, 8)?;
        let (front, back) = (buffer.slice(..4)?, buffer.slice(4..)?);
        let (mut writing, reading) = (front.write()?, (back.read()?, back.read()?));
        refused(buffer.slice(3..4)?.read(), GUARDED, &["write guard"]);
        refused(back.try_write(), GUARDED, &["read guard", "4..8"]);
        assert!(buffer.slice(2..2)?.write()?.is_empty());
        thread::scope(|scope| drop(scope.spawn(move || writing.fill(1))));
        drop(reading.0);
        refused(back.write(), GUARDED, &[]);
        drop(reading.1);
        assert_eq!(*buffer.write()?, [1, 1, 1, 1, 0, 0, 0, 0]);

        mem::forget(back.write()?);
        refused(t.stream.submit(Fill::new(&buffer, 0)?), GUARDED, &[]);
        Ok(())
    });
}

#[test]
fn one_part_is_filled_while_anothers_copy_is_in_flight() {
    run(|t| {
        let host = PinnedBuffer::<u32>::zeroed(&t.context, 100)?;
        let (device, gate) = (DeviceBuffer::zeroed(&t.context, 100)?, t.gate()?);
        for index in 0..100 {
            let part = host.slice(index..=index)?;
            part.write()?[0] = index as u32;
            t.stream.submit(Transfer::new(&part, &device.slice(index..=index)?)?)?;
        }
        assert!((0..100).all(|i| host.slice(i..=i).unwrap().try_write().unwrap().is_none()));
        gate.open();
        assert!(device.to_vec()?.into_iter().eq(0..100));
        Ok(())
    });
}

#[test]
fn only_a_launchs_current_operands_count() {
    run(|t| {
        let (old, new) =
            (PinnedBuffer::zeroed(&t.context, 1)?, PinnedBuffer::zeroed(&t.context, 1)?);
        let (graph, node) = t.graph_of(t.kernels.fold(&old, 1))?;
        let (mut exec, gate) = (graph.instantiate()?, t.gate()?);
        let guard = old.write()?;
        exec.update_node(&node, t.kernels.fold(&new, 2))?;
        exec.launch(&t.stream)?;
        assert!(new.try_read()?.is_none());
        exec.update(&graph)?;
        refused(exec.launch(&t.stream), GUARDED, &[]);
        exec.update_node(&node, t.kernels.fold(&t.word(0)?, 3))?;
        exec.launch(&t.stream)?;
        drop(guard);
        assert_eq!(*old.write()?, [0]);
        gate.open();
        assert_eq!(*new.read()?, [2]);
        Ok(())
    });
}

#[test]
fn a_reader_on_another_thread_never_sees_half_a_fill() {
    run(|t| {
        let buffer = PinnedBuffer::<u32>::zeroed(&t.context, 1 << 14)?;
        thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for value in 1..=200 {
                    while let Err(error) = t.stream.submit(Fill::new(&buffer, value).unwrap()) {
                        assert_eq!(error.kind(), GUARDED);
                        thread::yield_now();
                    }
                    t.stream.synchronize().unwrap();
                }
            });
            while !writer.is_finished() {
                let words = buffer.read().unwrap();
                assert!(words[1..] == words[..words.len() - 1]);
                drop(words);
                thread::yield_now();
            }
        });
        assert_eq!(buffer.read()?[0], 200);
        Ok(())
    });
}

#[test]
fn a_waiting_guard_keeps_new_work_from_starving_it() {
    run(|t| {
        let (buffer, gate) = (PinnedBuffer::<u32>::zeroed(&t.context, 1)?, t.gate()?);
        t.stream.submit(Fill::new(&buffer, 1)?)?;
        thread::scope(|scope| {
            let reader = scope.spawn(|| buffer.read().unwrap()[0]);
            eventually("the reader waits", || buffer.try_write().is_err());
            refused(t.stream.submit(Fill::new(&buffer, 2).unwrap()), GUARDED, &["read guard"]);
            gate.open();
            assert_eq!(reader.join().unwrap(), 1);
        });
        Ok(())
    });
}

#[test]
fn a_guard_on_lent_memory_follows_another_librarys_work() {
    run(|t| {
        let (shared, unlent) =
            (Stream::non_blocking(&t.context)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
        let streams = [(&shared, shared.handle().as_raw()), (&t.stream, ptr::null_mut())];
        for (value, (stream, raw)) in (1..).zip(streams.into_iter().cycle().take(4)) {
            let (source, pinned) = (t.word(value)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
            let to = match value {
                1 | 2 => pinned.address(),
                _ => AnyBuffer::from(pinned.clone()).address(),
            };
            let gate = t.gate_on(stream)?;
            // SAFETY: both have a word, and outlive the read that waits for this.
            t.raw(|driver| unsafe { driver.cuMemcpyAsync(to, source.address(), 4, raw) })?;
            assert!(pinned.try_read()?.is_none() && pinned.try_write()?.is_none());
            assert_eq!(unlent.read()?[0], 0);
            assert_eq!(gate.open_during(|| pinned.read().map(|guard| guard[0]))?, value);
            eventually("a poll succeeds", || pinned.try_write().unwrap().is_some());
        }
        Ok(())
    });
}

#[test]
fn a_poll_of_lent_memory_that_fails_gets_no_work_refused() {
    run(|t| {
        let (word, pinned) = (t.word(7)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
        let (shared, is_over) = (Stream::non_blocking(&t.context)?, AtomicBool::new(false));
        let ((gate, _flags), _) = (t.foreign_gate_on(&shared)?, pinned.address());
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    assert!(pinned.try_read().unwrap().is_none());
                }
            });
            let submitted = (0..20).try_for_each(|_| {
                t.stream.submit(Transfer::new(&word, &pinned)?)?;
                t.stream.synchronize()
            });
            is_over.store(true, Relaxed);
            submitted
        })?;
        assert_eq!(gate.open_during(|| pinned.read())?[0], 7);
        Ok(())
    });
}

#[test]
fn a_guard_on_lent_memory_is_refused_where_its_wait_is_not_possible() {
    struct Reader(PinnedBuffer<u32>, mpsc::Sender<Option<ErrorKind>>);
    impl Drop for Reader {
        fn drop(&mut self) {
            self.1.send(self.0.read().err().map(|error| error.kind())).unwrap();
        }
    }
    run(|t| {
        let (pinned, (sender, outcomes)) =
            (PinnedBuffer::<u32>::zeroed(&t.context, 1)?, mpsc::channel());
        pinned.address();
        let read_in_a_drop = || {
            t.context.handle().drop_later(Reader(pinned.clone(), sender.clone()));
            outcomes.recv().unwrap()
        };
        let gate = t.gate()?;
        assert_eq!(read_in_a_drop(), Some(ErrorKind::WrongThread));
        gate.open();
        t.stream.synchronize()?;
        assert_eq!(read_in_a_drop(), None);

        let elsewhere = || {
            refused(pinned.read().map(drop), ErrorKind::Capturing, &["a blocking stream"]);
            assert!(pinned.try_read().unwrap().is_none());
        };
        Graph::capture_with(&t.context, CaptureOptions::new().on(&t.stream).allow_empty(), |_| {
            thread::scope(|scope| drop(scope.spawn(elsewhere)));
            Ok(())
        })?;
        Ok(())
    });
}
