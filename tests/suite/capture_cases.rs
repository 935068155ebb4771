//! What has gone wrong in captures with other libraries.

use std::{
    error::Error as _,
    panic::{self, AssertUnwindSafe},
    thread,
    time::Duration,
};

use cuda_graph::*;
use cuda_suite::{Kernels, Outcome, Probe, Rig, folded, refused, run};

use crate::capture::MODES;

/// Captures one step on `stream` and runs it, which shows that the stream has left every capture.
fn captures_again(t: &Rig, stream: &Stream) -> Outcome {
    let state = t.word(0)?;
    stream.submit(t.kernels.fold(&state, 1))?;
    stream.synchronize()?;
    let (graph, _) = Graph::capture_with(&t.context, CaptureOptions::new().on(stream), |c| {
        Ok(c.submit(t.kernels.fold(&state, 2))?)
    })?;
    assert_eq!(t.after(&graph.instantiate()?, &state)?, [5]);
    Ok(())
}

#[test]
fn unrelated_drops_and_allocations_on_any_thread_leave_a_capture_alone() {
    run(|t| {
        for mode in MODES {
            let unrelated = || -> Result<_> {
                let (kernels, pinned) =
                    (Kernels::load(&t.context)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
                let (mut graph, root) = t.graph_of(kernels.fold(&t.word(0)?, 1))?;
                let branches = [
                    graph.add(kernels.fold(&pinned, 1), &[&root])?,
                    graph.add(Operation::empty(), &[&root])?,
                ];
                graph.add(Operation::empty(), &[&branches[0], &branches[1]])?;
                Ok((graph.instantiate()?, graph, Stream::new(&t.context)?, Event::new(&t.context)?))
            };
            t.context.trim()?;
            let (here, there, (spare, _)) =
                (unrelated()?, unrelated()?, t.graph_of(Operation::empty())?);
            let (graph, made) =
                Graph::capture_with(&t.context, CaptureOptions::new().mode(mode), |capture| {
                    drop(here);
                    let elsewhere = || {
                        (drop(there), spare.instantiate().map(drop), t.word(0).map(drop), flush())
                    };
                    let (_, instantiated, allocated, flushed) =
                        thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
                    instantiated.and(allocated).and(flushed).and(spare.instantiate().map(drop))?;
                    let made = DeviceBuffer::zeroed(&t.context, 1)?;
                    capture.submit(t.kernels.fold(&made, 8))?;
                    Ok(made)
                })?;
            assert_eq!((graph.nodes().len(), t.after(&graph.instantiate()?, &made)?), (1, vec![8]));
        }
        Ok(())
    });
}

#[test]
fn after_a_panic_an_error_or_an_unjoined_fork_every_stream_is_free_and_nothing_leaks() {
    type Ending<'a> = &'a dyn Fn(&Capture) -> CallbackResult;
    run(|t| {
        let (main, side, event) = (
            Stream::non_blocking(&t.context)?,
            Stream::non_blocking(&t.context)?,
            Event::new(&t.context)?,
        );
        let (state, driver) = (t.word(0)?, t.context.handle().driver());
        let bomb = || -> CallbackResult { panic::resume_unwind(Box::new("boom")) };
        let endings: [(Ending, Option<&str>); 6] = [
            (&|_| bomb(), None),
            (&|_| Err(std::fmt::Error.into()), Some("the closure failed")),
            (
                &|_| Ok(side.submit(t.kernels.fold(&state, 3).label("stray"))?),
                Some("node `stray` was not joined"),
            ),
            (
                &|capture| Ok(t.kernels.foreign_fold(&capture.fork()?, &state, 3).map(drop)?),
                Some("not joined"),
            ),
            (
                &|c| {
                    // SAFETY: it puts no work on the stream.
                    Ok(unsafe {
                        c.foreign(|work| Ok(_ = driver.cuStreamSynchronize(work.stream())))
                    }
                    .map(drop)?)
                },
                Some("invalidated"),
            ),
            (
                &|c| {
                    // SAFETY: as above.
                    let foreign = || unsafe { c.foreign(|_| bomb()) };
                    assert!(panic::catch_unwind(AssertUnwindSafe(foreign)).is_err());
                    Ok(())
                },
                Some("panicked"),
            ),
        ];
        for (mode, (ending, phrase)) in
            MODES.into_iter().flat_map(|mode| endings.map(|ending| (mode, ending)))
        {
            let (probe, owner) = Probe::new();
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                Graph::capture_with(
                    &t.context,
                    CaptureOptions::new().mode(mode).on(&main),
                    |capture| {
                        capture.submit(t.kernels.fold(&t.word(0)?, 1).keep(owner))?;
                        main.record(&event)?;
                        side.wait_for(&event)?;
                        ending(capture)
                    },
                )
            }));
            match phrase {
                Some(phrase) => {
                    let error = refused(
                        outcome.unwrap(),
                        ErrorKind::CaptureFailed,
                        &["capture a graph", phrase],
                    );
                    assert_eq!(
                        error.source().is_some_and(|e| e.is::<std::fmt::Error>()),
                        phrase == "the closure failed"
                    );
                }
                None => assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"boom")),
            }
            probe.assert_cleaned_up();
            captures_again(t, &main)?;
            captures_again(t, &side)?;
        }
        assert_eq!(state.to_vec()?, [0]);
        Ok(())
    });
}

#[test]
fn an_ignored_error_fails_the_capture_and_the_first_one_counts() {
    type Mistake<'a> = &'a dyn Fn(&Capture) -> Result<()>;
    run(|t| {
        let (state, far) = (t.word(0)?, Rig::foreign()?);
        let stray = far.kernels.fold(&far.word(0)?, 1).label("stray");
        let elsewhere = |stream: &Stream| {
            thread::scope(|scope| scope.spawn(|| stream.submit(&stray)).join().unwrap())
        };
        let mistakes: [(Mistake, ErrorKind, &str); 5] = [
            (&|c| c.submit(&stray).map(drop), ErrorKind::WrongContext, "`stray`"),
            (&|c| elsewhere(c.stream()), ErrorKind::WrongContext, "`stray`"),
            (
                &|_| Transfer::snapshot(&[1, 2], &state).map(drop),
                ErrorKind::InvalidArgument,
                "describe a transfer",
            ),
            (&|_| state.slice(..2).map(drop), ErrorKind::InvalidArgument, "0..2 is out of bounds"),
            (
                &|_| DeviceBuffer::<u8>::zeroed(&t.context, 1 << 50).map(drop),
                ErrorKind::OutOfMemory,
                "allocate",
            ),
        ];
        for (mistake, kind, phrase) in mistakes {
            let outcome = Graph::capture(&t.context, |capture| {
                capture.submit(t.kernels.fold(&state, 1))?;
                assert!(mistake(capture).is_err());
                assert!(capture.submit(stray.clone().label("second")).is_err());
                Ok(capture.submit(t.kernels.fold(&state, 2))?)
            });
            refused(outcome, kind, &["capture a graph", phrase]);
        }
        captures_again(t, &t.stream)
    });
}

#[test]
fn a_capture_goes_on_after_it_has_refused_a_launch() {
    run(|t| {
        let state = t.word(0)?;
        let step = t.kernels.fold(&state, 1);
        let (exec, mut plan, theirs) =
            (t.exec_of(&step)?.0, Replay::builder(&t.context), step.clone());
        plan.add(move |_| Ok(theirs.clone()), &[]);
        let mut replay = plan.build()?;
        let mut fall_back = |stream: &Stream| {
            refused(exec.launch(stream), ErrorKind::Capturing, &["embed its graph"]);
            refused(exec.try_launch(stream), ErrorKind::Capturing, &[]);
            refused(replay.launch(stream), ErrorKind::Capturing, &[]);
            stream.submit(&step)
        };
        let (ours, ()) = Graph::capture(&t.context, |capture| Ok(fall_back(capture.stream())?))?;
        assert_eq!(t.after(&ours.instantiate()?, &state)?, [1]);

        // SAFETY: the stream outlives its borrower, and only gets work.
        let theirs = unsafe {
            let raw = t.raw_graph(|_, raw| {
                let stream = Stream::from_raw(&t.context, raw, Custody::Borrowed(())).unwrap();
                fall_back(&stream).unwrap();
                Ok(())
            })?;
            Graph::from_raw(&t.context, raw, Custody::Adopted(()), |_| ())?
        };
        assert_eq!(t.after(&theirs.instantiate()?, &state)?, [4]);
        Ok(())
    });
}

#[test]
fn a_relaxed_capture_can_wait_for_work_that_is_not_captured() {
    run(|t| {
        let (state, tuned, event) = (t.word(0)?, t.word(0)?, Event::new(&t.context)?);
        let (own, relaxed) =
            (Stream::non_blocking(&t.context)?, CaptureOptions::new().mode(CaptureMode::Relaxed));
        let (graph, _) = Graph::capture_with(&t.context, relaxed, |capture| {
            let waits: [&dyn Fn() -> Result<()>; 3] =
                [&|| own.synchronize(), &|| own.completion()?.wait(), &|| {
                    own.record(&event).and_then(|()| event.wait())
                }];
            for wait in waits {
                let gate = t.gate_on(&own)?;
                own.submit(t.kernels.fold(&tuned, 1))?;
                gate.open_during(wait)?;
            }
            Ok(capture.submit(t.kernels.fold(&state, 1))?)
        })?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [1]);
        assert_eq!(tuned.to_vec()?, [folded(0, [1; 3])]);
        Ok(())
    });
}

#[test]
fn work_on_another_stream_is_an_error_unless_an_empty_capture_is_allowed() {
    run(|t| {
        let state = t.word(0)?;
        let astray = |_: &Capture| Ok(t.stream.submit(t.kernels.fold(&state, 1))?);
        refused(
            Graph::capture(&t.context, astray),
            ErrorKind::CaptureFailed,
            &["nothing was captured", "another stream"],
        );
        let (graph, ()) =
            Graph::capture_with(&t.context, CaptureOptions::new().allow_empty(), astray)?;
        assert_eq!((graph.nodes().len(), t.after(&graph.instantiate()?, &state)?), (0, vec![4]));
        Ok(())
    });
}

#[test]
fn a_blocking_read_is_refused_before_it_reaches_the_driver() {
    run(|t| {
        let (state, pinned, event) =
            (t.word(0)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?, Event::new(&t.context)?);
        for mode in MODES {
            // A wait that reached the driver would wait for this.
            let gate = t.gate()?;
            t.stream.record(&event)?;
            let completion = t.stream.completion()?;
            let outcome =
                Graph::capture_with(&t.context, CaptureOptions::new().mode(mode), |capture| {
                    let mut reads = vec![
                        state.to_vec().map(drop),
                        pinned.read().map(drop),
                        pinned.write().map(drop),
                        capture.stream().synchronize(),
                        capture.stream().completion().map(drop),
                    ];
                    if mode != CaptureMode::Relaxed {
                        reads.extend([t.stream.synchronize(), event.wait(), completion.wait()]);
                    }
                    reads
                        .into_iter()
                        .for_each(|read| drop(refused(read, ErrorKind::Capturing, &[])));
                    // The driver still takes the capture for valid.
                    Ok(capture
                        .submit(t.kernels.fold(&state, 1))
                        .map(drop)
                        .inspect_err(|error| panic!("{error}"))?)
                });
            assert_eq!(
                refused(outcome, ErrorKind::Capturing, &["read device memory"]).code(),
                None
            );
            gate.open();
        }
        Ok(())
    });
}

#[test]
fn another_threads_read_of_lent_memory_is_refused_while_a_blocking_stream_is_captured() {
    run(|t| {
        let (state, private) = (t.word(0)?, t.word(5)?);
        assert_ne!(state.address(), 0);
        let (graph, _) =
            Graph::capture_with(&t.context, CaptureOptions::new().on(&t.stream), |capture| {
                let reads = thread::scope(|scope| {
                    scope
                        .spawn(|| {
                            assert_eq!(private.to_vec().unwrap(), [5]);
                            [state.to_vec().map(drop), t.stream.synchronize()]
                        })
                        .join()
                        .unwrap()
                });
                reads.into_iter().for_each(|read| {
                    drop(refused(read, ErrorKind::Capturing, &["being captured"]))
                });
                Ok(capture.submit(t.kernels.fold(&state, 1))?)
            })?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [1]);
        Ok(())
    });
}

#[test]
fn two_events_in_a_graph_time_each_replay() {
    run(|t| {
        let (start, end) = (Event::timed(&t.context)?, Event::timed(&t.context)?);
        let millis = PinnedBuffer::<u64>::zeroed(&t.context, 1)?;
        let theirs = millis.clone();
        let pause = HostCall::new(move |host| {
            let mut millis = [0];
            host.read(&theirs, &mut millis)?;
            thread::sleep(Duration::from_millis(millis[0]));
            Ok(())
        });
        let (graph, ()) = Graph::capture(&t.context, |capture| {
            capture.stream().record(&start)?;
            capture.submit(pause.reads(&millis))?;
            Ok(capture.stream().record(&end)?)
        })?;
        let (exec, mut last) = (graph.instantiate()?, Duration::ZERO);
        for _ in 0..3 {
            // Longer than the replay before took, so a stale time cannot pass.
            let pause = last.as_millis() as u64 + 3;
            millis.write()?[0] = pause;
            exec.launch(&t.stream)?;
            end.wait()?;
            last = end.elapsed_since(&start)?;
            assert!(last >= Duration::from_millis(pause - 1), "{last:?} for a pause of {pause} ms");
        }
        Ok(())
    });
}
