//! Host callbacks.

use std::sync::{
    Mutex,
    atomic::{AtomicU32, Ordering::SeqCst},
    mpsc,
};

use cuda_graph::{
    ErrorKind, Event, Executable, Fill, Graph, HostCall, PinnedBuffer, Result, Stream, Transfer,
    flush,
};
use cuda_suite::{Probe, Rig, refused, run};

const FAILED: ErrorKind = ErrorKind::CallbackFailed;

#[test]
fn a_callback_copies_from_and_to_its_buffers_between_device_steps() {
    run(|t| {
        let (state, staged) = (t.word(5)?, PinnedBuffer::zeroed(&t.context, 3)?);
        let cell = staged.slice(1..2)?;
        let add = |amount: u32| {
            let cell = cell.clone();
            let call = HostCall::new(move |host| {
                let mut value = [0];
                host.read(&cell, &mut value)?;
                Ok(host.write(&cell, &[value[0] + amount])?)
            });
            call.writes(&staged)
        };
        let (mut graph, download) = t.graph_of(Transfer::new(&state, &cell)?)?;
        let on_host = graph.add(add(10), &[&download])?;
        graph.add(Transfer::new(&cell, &state)?, &[&on_host])?;
        let (mut exec, gate) = (graph.instantiate()?, t.gate()?);
        exec.launch(&t.stream)?;
        exec.update_node(&on_host, add(200))?;
        exec.launch(&t.stream)?;
        graph.update_node(&on_host, add(3000))?;
        exec.update(&graph)?;
        exec.launch(&t.stream)?;
        t.stream.submit(add(40_000))?;
        drop((graph, exec));
        assert!(staged.slice(2..)?.try_read()?.is_none(), "all that it declared is guarded");
        gate.open();
        assert_eq!(*staged.read()?, [0, 43_215, 0]);
        assert_eq!(state.to_vec()?, [3215]);
        Ok(())
    });
}

#[test]
fn a_callback_reaches_only_what_it_declared() {
    run(|t| {
        let buffer = PinnedBuffer::from_slice(&t.context, &[1u32, 2])?;
        let (whole, first, (sender, results)) =
            (buffer.clone(), buffer.slice(..1)?, mpsc::channel());
        let other = PinnedBuffer::<u32>::zeroed(&t.context, 1)?;
        let call = HostCall::new(move |host| {
            Ok(sender.send([
                (host.write(&first, &[0]), "did not declare that it writes"),
                (host.read(&whole, &mut [0; 2]), "did not declare that it reads"),
                (host.read(&other, &mut [0]), "did not declare that it reads"),
                (host.read(&first, &mut [0; 2]), "source has 1 elements and the destination 2"),
            ])?)
        });
        t.stream.submit(call.reads(&buffer.slice(..1)?))?;
        for (result, phrase) in results.recv()? {
            refused(result, ErrorKind::InvalidArgument, &[phrase]);
        }
        assert_eq!(*buffer.read()?, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_callback_that_calls_the_library_gets_errors_and_can_drop_anything() {
    run(|t| {
        let (probe, owner) = Probe::new();
        let (buffer, pinned) = (t.word(0)?, PinnedBuffer::<u8>::zeroed(&t.context, 1)?);
        let (exec, node) = t.exec_of(t.kernels.fold(&buffer, 1).keep(owner))?;
        let (things, (sender, results)) =
            (Mutex::new(Some((exec, node, buffer, pinned))), mpsc::channel());
        let stream = t.stream.clone();
        t.stream.submit(HostCall::new(move |_| {
            let (exec, _node, buffer, pinned) = things.lock().unwrap().take().ok_or("run twice")?;
            Ok(sender.send([
                exec.launch(&stream),
                stream.synchronize(),
                buffer.to_vec().map(drop),
                pinned.try_read().map(drop),
                PinnedBuffer::<u8>::zeroed(stream.context(), 1).map(drop),
                flush(),
            ])?)
        }))?;
        for result in results.recv()? {
            refused(result, ErrorKind::WrongThread, &["host callback"]);
        }
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_failure_goes_once_to_the_first_wait_that_covers_it_on_its_own_stream() {
    run(|t| {
        let (other, output) =
            (Stream::new(&t.context)?, PinnedBuffer::<u8>::zeroed(&t.context, 1)?);
        let failing = HostCall::new(|_| Err("the disk is full".into())).writes(&output);
        let (phrases, before) =
            (["a host callback failed: the disk is full"], t.stream.completion()?);

        t.stream.submit(&failing)?;
        let (probe, owner) = Probe::new();
        t.stream.submit(t.kernels.fold(&t.word(0)?, 1).keep(owner))?;
        // The cleanup thread has seen it end by then.
        probe.await_release();
        other.synchronize()?;
        before.wait()?;
        refused(t.stream.synchronize(), FAILED, &phrases);
        t.stream.synchronize()?;

        t.stream.submit(&failing)?;
        refused(t.stream.completion()?.wait(), FAILED, &phrases);
        t.stream.submit(&failing)?;
        refused(output.read(), FAILED, &phrases);
        assert_eq!(*output.read()?, [0]);
        Ok(())
    });
}

#[test]
fn updating_to_the_same_callback_adds_nothing() {
    run(|t| {
        let call = HostCall::new(|_| Ok(())).reads(&PinnedBuffer::<u8>::zeroed(&t.context, 1)?);
        let (mut exec, node) = t.exec_of(&call)?;
        (0..10).try_for_each(|_| exec.update_node(&node, &call))?;
        assert_eq!(exec.accumulated_owners(), 2);
        Ok(())
    });
}

/// Fails in the runs whose numbers, from 0, are listed.
fn failing_in(failures: &'static [u32]) -> HostCall {
    let runs = AtomicU32::new(0);
    HostCall::new(move |_| match runs.fetch_add(1, SeqCst) {
        run if failures.contains(&run) => Err(format!("run {run}").into()),
        _ => Ok(()),
    })
}

#[test]
fn each_launchs_completion_reports_its_own_run_however_late_it_is_asked() {
    run(|t| {
        let (exec, _) = t.exec_of(failing_in(&[1, 2, 4]))?;
        let launch = |_| exec.launch(&t.stream).and_then(|()| t.stream.completion());
        let completions: Vec<_> = (0..5).map(launch).collect::<Result<_, _>>()?;
        t.word(0)?.to_vec()?;
        for (run, completion) in completions.into_iter().enumerate() {
            match run {
                0 | 3 => completion.wait()?,
                _ => drop(refused(completion.wait(), FAILED, &[&format!("run {run}")])),
            }
        }
        Ok(())
    });
}

#[test]
fn one_callback_submitted_to_two_streams_fails_on_the_right_one() {
    run(|t| {
        let (call, other, done) =
            (failing_in(&[1]), Stream::new(&t.context)?, Event::new(&t.context)?);
        other.submit(&call)?;
        other.record(&done)?;
        t.stream.wait_for(&done)?;
        t.stream.submit(&call)?;
        other.synchronize()?;
        refused(t.stream.synchronize(), FAILED, &["run 1"]);
        Ok(())
    });
}

#[test]
fn a_guard_reports_the_failure_on_its_own_bytes_even_after_the_stream_is_gone() {
    run(|t| {
        let (out, stream) = (PinnedBuffer::<u8>::zeroed(&t.context, 40)?, Stream::new(&t.context)?);
        for index in 0..40 {
            let call = failing_in(if index == 3 { &[0] } else { &[] });
            stream.submit(call.writes(&out.slice(index..=index)?))?;
            t.word(0)?.to_vec()?;
            flush()?;
        }
        drop(stream);
        flush()?;
        out.slice(..3)?.read()?;
        refused(out.slice(3..4)?.try_read(), FAILED, &["run 0"]);
        out.write()?;
        Ok(())
    });
}

#[test]
fn one_executable_launched_on_two_streams_fails_on_the_right_one() {
    run(|t| {
        let ((exec, _), other) = (t.exec_of(failing_in(&[1]))?, Stream::new(&t.context)?);
        exec.launch(&t.stream)?;
        exec.launch(&other)?;
        refused(other.synchronize(), FAILED, &["run 1"]);
        Ok(t.stream.synchronize()?)
    });
}

#[test]
fn executables_that_share_a_callback_each_report_their_own_run() {
    type Share = fn(&Rig, &HostCall) -> Result<[Executable; 2]>;
    fn twice(make: impl Fn() -> Result<Executable>) -> Result<[Executable; 2]> {
        Ok([make()?, make()?])
    }
    let ways: [Share; 6] = [
        |t, call| twice(|| Ok(t.exec_of(call)?.0)),
        |t, call| {
            let (graph, _) = t.graph_of(call)?;
            twice(|| graph.instantiate())
        },
        |t, call| {
            // Its join makes it one that is recycled.
            let (mut graph, fills) = t.fan(2, Fill::new(&t.word(0)?, 1)?)?;
            graph.add(call, &[&fills[0], &fills[1]])?;
            twice(|| graph.instantiate())
        },
        |t, call| {
            let (graph, _) = t.graph_of(call)?;
            twice(|| {
                let (mut exec, _) = t.exec_of(failing_in(&[]))?;
                exec.update(&graph).map(|()| exec)
            })
        },
        |t, call| {
            let (graph, node) = t.graph_of(failing_in(&[]))?;
            twice(|| {
                let mut exec = graph.instantiate()?;
                exec.update_node(&node, call).map(|()| exec)
            })
        },
        |t, call| {
            let (mut graph, (child, _)) = (Graph::new(&t.context)?, t.graph_of(call)?);
            let node = graph.embed(&t.graph_of(failing_in(&[]))?.0, &[])?;
            twice(|| {
                let mut exec = graph.instantiate()?;
                exec.update_child(&node, &child).map(|()| exec)
            })
        },
    ];
    run(|t| {
        let other = Stream::new(&t.context)?;
        for share in ways {
            let ([late, early], gate) = (share(t, &failing_in(&[1]))?, t.gate()?);
            late.launch(&t.stream)?;
            early.launch(&other)?;
            other.synchronize()?;
            let other_gate = t.gate_on(&other)?;
            early.launch(&other)?;
            gate.open();
            refused(t.stream.synchronize(), FAILED, &["run 1"]);
            other_gate.open();
            other.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn a_failure_is_not_lost_when_two_executables_overtake_each_other() {
    run(|t| {
        let ((graph, _), other) = (t.graph_of(failing_in(&[0, 1]))?, Stream::new(&t.context)?);
        let (first, second, gate) = (graph.instantiate()?, graph.instantiate()?, t.gate()?);
        first.launch(&t.stream)?;
        second.launch(&other)?;
        refused(other.synchronize(), FAILED, &["run 0"]);
        gate.open();
        refused(t.stream.synchronize(), FAILED, &["run 1"]);
        Ok(())
    });
}

#[test]
fn a_guard_reports_a_second_failure_after_a_wait_took_the_first() {
    run(|t| {
        let out = PinnedBuffer::<u8>::zeroed(&t.context, 1)?;
        let call = failing_in(&[0, 1]).writes(&out);
        t.stream.submit(&call)?;
        let first = t.stream.completion()?;
        t.stream.submit(&call)?;
        t.word(0)?.to_vec()?;
        flush()?;
        refused(first.wait(), FAILED, &["run 0"]);
        refused(out.read(), FAILED, &["run 1"]);
        Ok(())
    });
}

#[test]
fn a_callback_that_a_whole_update_replaces_is_dropped_on_the_cleanup_thread() {
    run(|t| {
        let (next, _) = t.graph_of(failing_in(&[]))?;
        for _ in 0..50 {
            let (probe, owner) = Probe::new();
            let (mut exec, _) = t.exec_of(HostCall::new(move |_| {
                let _captured = &owner;
                Ok(())
            }))?;
            flush()?;
            exec.update(&next)?;
            probe.assert_cleaned_up();
        }
        Ok(())
    });
}
