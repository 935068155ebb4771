//! Reads of lent memory while a stream that another library knows is being captured.

use std::{
    ptr,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use cuda_graph::{
    sys::{CUstream, CUstreamCaptureMode},
    transfer::copy,
    *,
};
use cuda_suite::{Outcome, Rig, refused, run};

/// Runs `during` within another library's capture.
fn in_raw_capture(t: &Rig, raw: CUstream, during: impl FnOnce() -> Outcome) -> Outcome {
    let (mode, mut graph) =
        (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, ptr::null_mut());
    // SAFETY: the caller holds the stream, and the graph is the test's.
    unsafe {
        t.raw(|driver| driver.cuStreamBeginCapture(raw, mode))?;
        let outcome = during();
        t.raw(|driver| {
            driver.cuStreamEndCapture(raw, &mut graph).and_then(|()| driver.cuGraphDestroy(graph))
        })?;
        outcome
    }
}

#[test]
fn a_read_waits_for_the_end_of_another_librarys_capture_and_then_for_its_earlier_work() {
    run(|t| {
        let (word, shared) = (t.word(0)?, Stream::non_blocking(&t.context)?);
        let (address, raw) = (word.address(), shared.handle().as_raw());
        // A capture of ours must not be mistaken for the one that follows.
        Graph::capture_with(&t.context, CaptureOptions::new().on(&shared).allow_empty(), |_| {
            Ok(())
        })?;
        let ((gate, _flags), (sender, reads)) = (t.foreign_gate_on(&shared)?, mpsc::channel());
        // SAFETY: it fills the word, which is read before it is dropped.
        t.raw(|driver| unsafe { driver.cuMemsetD32Async(address, 7, 1, raw) })?;
        thread::scope(|scope| {
            in_raw_capture(t, raw, || {
                scope.spawn(|| sender.send(word.to_vec()));
                // Time for a read that does not wait to return.
                assert!(reads.recv_timeout(Duration::from_millis(50)).is_err());
                Ok(())
            })?;
            assert_eq!(gate.open_during(|| reads.recv())??, [7]);
            Ok(())
        })
    });
}

#[test]
fn a_read_within_that_capture_is_refused_and_leaves_it_whole() {
    run(|t| {
        let (lent, own, shared) = (t.word(1)?, t.word(2)?, Stream::non_blocking(&t.context)?);
        let (pinned, lent_pinned) =
            (PinnedBuffer::zeroed(&t.context, 1)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
        let _ = (lent.address(), lent_pinned.address());
        in_raw_capture(t, shared.handle().as_raw(), || {
            let words = ["another library is capturing", "before or after"];
            refused(lent.to_vec(), ErrorKind::Capturing, &words);
            refused(copy(&lent, &pinned, Some(&t.stream)), ErrorKind::Capturing, &words);
            assert!(lent_pinned.try_read()?.is_none());
            assert_eq!((own.to_vec()?, lent.peek()?), (vec![2], vec![1]));
            Ok(())
        })?;
        assert_eq!(lent.to_vec()?, [1]);
        Ok(())
    });
}

#[test]
fn reads_go_on_while_another_thread_begins_and_ends_captures() {
    run(|t| {
        let (lent, shared) = (t.word(7)?, Stream::non_blocking(&t.context)?);
        let _ = (lent.address(), shared.handle().as_raw());
        let is_over = AtomicBool::new(false);
        let read = || {
            (0..)
                .take_while(|_| !is_over.load(Relaxed))
                .all(|_| lent.to_vec().is_ok_and(|it| it == [7]))
        };
        let capture = |_| shared.handle().begin_capture(CaptureMode::ThreadLocal)?.end().map(drop);
        thread::scope(|scope| {
            let readers = [(); 2].map(|()| scope.spawn(read));
            let captured = (0..2000).try_for_each(capture);
            is_over.store(true, Relaxed);
            assert_eq!(readers.map(|reader| reader.join().unwrap()), [true; 2]);
            Ok(captured?)
        })
    });
}

#[test]
fn a_read_does_not_wait_for_our_capture_or_its_forks() {
    run(|t| {
        let (lent, state) = (t.word(7)?, t.word(0)?);
        lent.address();
        let (_, read) = Graph::capture(&t.context, |capture| {
            let fork = capture.fork()?;
            fork.submit(t.kernels.fold(&state, 1))?;
            let read = thread::scope(|scope| scope.spawn(|| lent.to_vec()).join());
            Ok(capture.join(&fork).map(|()| read)?)
        })?;
        assert_eq!(read.unwrap()?, [7]);
        Ok(())
    });
}

#[test]
fn a_shared_stream_that_joins_our_capture_is_followed_then_and_in_another_librarys_later() {
    run(|t| {
        let (word, state, side) = (t.word(0)?, t.word(0)?, Stream::non_blocking(&t.context)?);
        let (address, raw) = (word.address(), side.handle().as_raw());
        let (forked, joined) = (Event::new(&t.context)?, Event::new(&t.context)?);
        for value in [1, 2] {
            let (gate, _flags) = t.foreign_gate_on(&side)?;
            // SAFETY: it fills the word, which is read before it is dropped.
            t.raw(|driver| unsafe { driver.cuMemsetD32Async(address, value, 1, raw) })?;
            let (_, read) = Graph::capture(&t.context, |capture| {
                capture.stream().record(&forked).and_then(|()| side.wait_for(&forked))?;
                side.submit(t.kernels.fold(&state, 1))?;
                let read = thread::scope(|scope| {
                    scope.spawn(|| gate.open_during(|| word.to_vec())).join()
                });
                Ok(side
                    .record(&joined)
                    .and_then(|()| capture.stream().wait_for(&joined))
                    .map(|()| read)?)
            })?;
            assert_eq!(read.unwrap()?, [value]);
        }
        let read =
            || refused(word.to_vec(), ErrorKind::Capturing, &["another library is capturing"]);
        in_raw_capture(t, raw, || {
            let options = CaptureOptions::new().allow_empty();
            Graph::capture_with(&t.context, options, |_| {
                thread::scope(|scope| drop(scope.spawn(read)));
                Ok(())
            })?;
            Ok(())
        })
    });
}

#[test]
fn a_mark_from_before_one_capture_does_not_count_in_the_next() {
    run(|t| {
        let (word, forked, joined) = (t.word(0)?, Event::new(&t.context)?, Event::new(&t.context)?);
        let [origin, side] = [(); 2].map(|()| Stream::non_blocking(&t.context).unwrap());
        let empty = || CaptureOptions::new().allow_empty();
        word.address();
        // It joins another library's capture while one of ours is under way, and stays in it for longer.
        in_raw_capture(t, origin.handle().as_raw(), || {
            origin.handle().record(forked.handle())?;
            Graph::capture_with(&t.context, empty(), |_| {
                Ok(side.handle().wait_for(forked.handle())?)
            })?;
            side.handle().record(joined.handle())?;
            Ok(origin.handle().wait_for(joined.handle())?)
        })?;
        let read = || refused(word.to_vec(), ErrorKind::Capturing, &["another library"]);
        in_raw_capture(t, side.handle().as_raw(), || {
            let (_, read) = Graph::capture_with(&t.context, empty(), |_| {
                Ok(thread::scope(|scope| scope.spawn(read).join()))
            })?;
            assert!(read.is_ok());
            Ok(())
        })
    });
}

#[test]
fn what_a_private_stream_wrote_before_it_joined_a_capture_can_be_read_meanwhile() {
    run(|t| {
        let (word, state, side) = (t.word(1)?, t.word(0)?, Stream::non_blocking(&t.context)?);
        let (forked, joined) = (Event::new(&t.context)?, Event::new(&t.context)?);
        let (_, read) = Graph::capture(&t.context, |capture| {
            capture.stream().record(&forked)?;
            side.submit(t.kernels.fold(&word, 2)).and_then(|()| side.wait_for(&forked))?;
            side.submit(t.kernels.fold(&state, 1))?;
            let read = thread::scope(|scope| scope.spawn(|| word.to_vec()).join());
            side.record(&joined).and_then(|()| capture.stream().wait_for(&joined))?;
            Ok(read)
        })?;
        assert_eq!(read.unwrap()?, [5]);
        Ok(())
    });
}
