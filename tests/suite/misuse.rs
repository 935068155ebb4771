//! Safe programs that try for a use after free, a data race or a crash: by forgetting, panicking, calling
//! back into the library, and moving things between threads. Those that must not compile are in
//! `src/rejected.rs`.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use cuda_graph::{
    transfer::{Batch, copy, hand_over, view},
    *,
};
use cuda_suite::{OnDrop, Probe, Rig, eventually, folded, refused, run};

#[track_caller]
fn panics<T>(work: impl FnOnce() -> T) {
    assert!(panic::catch_unwind(AssertUnwindSafe(work)).is_err());
}

/// Unwinds without a message.
fn give_up() -> ! {
    panic::resume_unwind(Box::new(()))
}

/// Forgets `value` for the length of `work`, so that the rig finds no leak afterwards.
fn forgetting<T, R>(value: T, work: impl FnOnce() -> R) -> R {
    let forgotten = mem::ManuallyDrop::new(value);
    let outcome = work();
    drop(mem::ManuallyDrop::into_inner(forgotten));
    outcome
}

#[test]
fn a_forgotten_guard_keeps_all_work_and_all_other_guards_away_for_good() {
    run(|t| {
        let (mut pinned, word) = (PinnedBuffer::pin(&t.context, &mut vec![1u32])?, t.word(2)?);
        let (exec, _) = t.exec_of(Transfer::new(&word, &pinned)?)?;
        mem::forget(pinned.write()?);
        refused(exec.launch(&t.stream), ErrorKind::Guarded, &[]);
        refused(copy(&word, &pinned, None), ErrorKind::Guarded, &[]);
        refused(pinned.read(), ErrorKind::Guarded, &[]);
        refused(view(&pinned)?.try_read(), ErrorKind::Guarded, &[]);
        drop(exec);
        refused(pinned.unpin(), ErrorKind::Guarded, &[]);
        Ok(())
    });
}

#[test]
fn a_guard_on_another_thread_counts_until_that_drops_it() {
    run(|t| {
        let pinned = PinnedBuffer::<u32>::zeroed(&t.context, 1)?;
        let ((release, released), mut guard) = (mpsc::channel(), pinned.write()?);
        thread::scope(|scope| {
            scope.spawn(move || guard[0] = released.recv().unwrap());
            refused(t.stream.submit(t.kernels.fold(&pinned, 1)), ErrorKind::Guarded, &[]);
            release.send(5).unwrap();
        });
        t.stream.submit(t.kernels.fold(&pinned, 1))?;
        assert_eq!(*pinned.read()?, [folded(5, [1])]);
        Ok(())
    });
}

#[test]
fn a_guard_is_refused_as_the_other_end_of_a_copy_of_its_own_memory() {
    run(|t| {
        let pinned = PinnedBuffer::from_slice(&t.context, &[1u32; 100_000])?;
        for stream in [None, Some(&t.stream)] {
            refused(copy(&pinned, &mut pinned.write()?[..], stream), ErrorKind::Guarded, &[]);
            refused(copy(&pinned.read()?[..], &pinned, stream), ErrorKind::Guarded, &[]);
        }
        Ok(())
    });
}

#[test]
fn a_copy_from_a_guard_is_done_with_it_when_it_returns() {
    run(|t| {
        for len in [1, 100_000] {
            let pinned = PinnedBuffer::from_slice(&t.context, &vec![1u32; len])?;
            let device = DeviceBuffer::zeroed(&t.context, len)?;
            // The ring grows now, and not behind the gate.
            copy(&vec![0; len], &device, Some(&t.stream))?;
            t.stream.synchronize()?;
            let (gate, mut guard) = (t.gate()?, pinned.write()?);
            copy(&guard[..], &device, Some(&t.stream))?;
            guard.fill(2);
            gate.open();
            assert!(device.to_vec()? == vec![1; len]);
        }
        Ok(())
    });
}

#[test]
fn a_vec_that_was_handed_over_is_out_of_reach_even_if_its_completion_is_forgotten() {
    run(|t| {
        let device = DeviceBuffer::from_slice(&t.context, &[7u32; 100_000])?;
        copy(&device, hand_over(&mut vec![0; device.len()])?, Some(&t.stream))?.wait()?;
        let (gate, mut vec) = (t.gate()?, vec![0; device.len()]);
        let completion = copy(&device, hand_over(&mut vec)?, Some(&t.stream))?;
        assert_eq!(vec.capacity(), 0);
        forgetting(completion, || {
            vec.resize(device.len(), 1);
            gate.open();
            t.stream.synchronize()
        })?;
        assert!(vec == [1; 100_000]);
        Ok(())
    });
}

#[test]
fn a_forgotten_batch_or_rebind_has_done_nothing() {
    run(|t| {
        let (mut plan, first, second) = (Replay::builder(&t.context), t.word(0)?, t.word(0)?);
        let (target, value) = (plan.parameter("target", first.clone()), plan.parameter("value", 1));
        plan.add(move |v| Fill::new(v.get(target)?, *v.get(value)?), &[]);
        let mut replay = plan.build()?;
        // SAFETY: a fill takes any value.
        mem::forget(unsafe { replay.rebind().set(value, 2) });
        drop(replay.rebind().swap(target, &second));
        replay.launch(&t.stream)?;

        let (mut batch, mut host) = (Batch::new(), [5]);
        batch.add(&first, &mut host)?;
        forgetting(batch, || t.stream.synchronize())?;
        assert_eq!((host, first.to_vec()?, second.to_vec()?), ([5], vec![1], vec![0]));
        Ok(())
    });
}

#[test]
fn nothing_writes_a_batchs_destination_once_its_progress_report_has_unwound() {
    run(|t| {
        let device = DeviceBuffer::from_slice(&t.context, &vec![7u8; 16 << 20])?;
        let (mut host, mut batch) = (vec![0; device.len()], Batch::new());
        batch.add(&device, &mut host)?;
        panics(|| batch.run_with_progress(Some(&t.stream), |_| give_up()));
        host.fill(1);
        t.stream.synchronize()?;
        assert!(host == vec![1; device.len()]);
        copy(&device, &mut host, Some(&t.stream))?;
        assert!(host == vec![7; device.len()]);
        Ok(())
    });
}

#[test]
fn a_step_that_unwinds_half_way_through_a_rebind_changes_nothing() {
    run(|t| {
        let (mut plan, [first, second]) = (Replay::builder(&t.context), [t.word(0)?, t.word(0)?]);
        let (target, mut last) = (plan.parameter("target", first.clone()), None);
        for value in [1, 2] {
            let (kernels, poisoned) = (t.kernels.clone(), second.address());
            let describe = move |v: &Values| match v.get(target)? {
                word if value == 2 && word.address() == poisoned => give_up(),
                word => Ok(kernels.fold(word, value)),
            };
            last = Some(plan.add(describe, last.as_slice()));
        }
        let (mut replay, third) = (plan.build()?, t.word(0)?);
        panics(|| replay.rebind().swap(target, &second).apply());
        assert_eq!(replay.get(target)?, &first);
        replay.launch(&t.stream)?;
        assert!(matches!(replay.rebind().swap(target, &third).apply()?, Applied::Patched(2)));
        replay.launch(&t.stream)?;
        let words = [first.to_vec()?[0], second.to_vec()?[0], third.to_vec()?[0]];
        assert_eq!(words, [5, 0, 5]);
        Ok(())
    });
}

#[test]
fn the_last_value_that_a_rebind_gives_a_parameter_counts() {
    run(|t| {
        let (mut plan, words) = (Replay::builder(&t.context), [t.word(0)?, t.word(0)?, t.word(0)?]);
        let [a, b] = ["a", "b"].map(|name| plan.parameter(name, words[0].clone()));
        plan.add(move |v| Fill::new(v.get(a)?, 1), &[]);
        let mut replay = plan.build()?;
        let undone = replay.rebind().swap(a, &words[1]).swap(a, &words[0]).apply()?;
        assert!(matches!(undone, Applied::Unchanged));
        replay.rebind().swap(a, &words[1]).swap(b, &words[1]).swap(a, &words[2]).apply()?;
        assert_eq!([replay.get(a)?, replay.get(b)?], [&words[2], &words[1]]);
        Ok(())
    });
}

#[test]
fn an_owners_drop_can_build_launch_and_drop_graphs_wherever_it_runs() {
    run(|t| {
        let (state, count) = (t.word(0)?, Arc::new(Mutex::new(0)));
        let reentrant = || {
            let (rig, state, count) = (Rig::new(&t.context).unwrap(), state.clone(), count.clone());
            let stream = t.stream.clone();
            Owner::new(Arc::new(OnDrop::new(move || {
                let (exec, _) = rig.exec_of(rig.kernels.fold(&state, 1)).unwrap();
                exec.launch(&stream).unwrap();
                *count.lock().unwrap() += 1;
            })))
        };
        let step = || t.kernels.fold(&state, 1).keep(reentrant());
        let (mut graph, node) = t.graph_of(step())?;
        let (mut exec, stranger) = (graph.instantiate()?, t.graph_of(Operation::empty())?.1);
        // On this thread, in the middle of a call that is refused.
        refused(graph.add(step(), &[&stranger]), ErrorKind::WrongGraph, &[]);
        refused(graph.update_node(&stranger, step()), ErrorKind::WrongGraph, &[]);
        refused(exec.update_node(&stranger, step()), ErrorKind::WrongGraph, &[]);
        // On the cleanup thread.
        exec.update_node(&node, step())?;
        graph.update_node(&node, step())?;
        graph.remove(&node)?;
        drop((graph, node, exec));
        eventually("each has run", || *count.lock().unwrap() == 6);
        assert_eq!(state.to_vec()?, [folded(0, [1; 6])]);
        Ok(())
    });
}

#[test]
fn a_callback_that_drops_its_own_executable_and_stream_runs_to_its_end() {
    run(|t| {
        let (held, (probe, owner)) = (Arc::new(Mutex::new(None)), Probe::new());
        let (stream, state, theirs) = (Stream::new(&t.context)?, t.word(0)?, held.clone());
        let call = HostCall::new(move |_| {
            theirs.lock().unwrap().take();
            Ok(())
        });
        let (mut graph, node) = t.graph_of(call.keep(owner))?;
        graph.add(t.kernels.fold(&state, 4), &[&node])?;
        let (exec, gate) = (graph.instantiate()?, t.gate_on(&stream)?);
        (0..2).try_for_each(|_| exec.launch(&stream))?;
        *held.lock().unwrap() = Some((exec, graph, node, stream));
        gate.open();
        probe.assert_cleaned_up();
        assert_eq!(state.to_vec()?, [folded(0, [4, 4])]);
        Ok(())
    });
}

#[test]
fn a_callback_is_refused_every_call_that_would_reach_the_driver_or_wait() {
    run(|t| {
        let (rig, pinned) = (Rig::new(&t.context)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
        let (mut plan, word) = (Replay::builder(&t.context), t.word(0)?);
        let (graph, node) = t.graph_of(t.kernels.fold(&word, 1))?;
        let target = plan.parameter("target", t.word(0)?);
        plan.add(move |v| Fill::new(v.get(target)?, 1), &[]);
        let objects = Mutex::new((graph.instantiate()?, graph, plan.build()?));
        let (completion, event) = (t.stream.completion()?, Event::new(&t.context)?);
        t.stream.submit(HostCall::new(move |_| {
            let (exec, graph, replay) = &mut *objects.lock().unwrap();
            let (context, fold) = (&rig.context, || rig.kernels.fold(&word, 1));
            let outcomes = [
                exec.launch(&rig.stream),
                exec.update_node(&node, fold()),
                exec.update(graph),
                graph.add(fold(), &[]).map(drop),
                graph.remove(&node),
                graph.instantiate().map(drop),
                graph.try_clone().map(drop),
                replay.rebind().swap(target, &word).apply().map(drop),
                replay.launch(&rig.stream),
                Graph::capture(context, |_| Ok(())).map(drop),
                rig.stream.submit(fold()),
                rig.stream.synchronize(),
                completion.clone().wait(),
                event.wait(),
                pinned.read().map(drop),
                PinnedBuffer::<u8>::zeroed(context, 1).map(drop),
                copy(&[1], &word, None),
                copy(&pinned, &mut [0], None),
                context.trim(),
                flush(),
            ];
            outcomes
                .into_iter()
                .for_each(|outcome| drop(refused(outcome, ErrorKind::WrongThread, &[])));
            Ok(())
        }))?;
        Ok(t.stream.synchronize()?)
    });
}

#[test]
fn a_fork_that_is_smuggled_out_of_its_capture_adds_nothing_to_the_graph() {
    run(|t| {
        let state = t.word(0)?;
        let (graph, side) = Graph::capture(&t.context, |capture| {
            let side = capture.fork()?;
            side.submit(t.kernels.fold(&state, 1))?;
            capture.join(&side).map(|()| side).map_err(Into::into)
        })?;
        let late =
            thread::scope(|scope| scope.spawn(|| side.submit(t.kernels.fold(&state, 2))).join());
        refused(late.unwrap(), ErrorKind::CaptureFailed, &["has ended"]);
        refused(side.embed(&graph), ErrorKind::CaptureFailed, &["has ended"]);
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [1]);
        Ok(())
    });
}

#[test]
fn a_thread_local_that_uses_the_library_while_its_thread_ends_works() {
    thread_local!(static LAST: Mutex<Option<OnDrop>> = const { Mutex::new(None) });
    run(|t| {
        let (rig, state) = (Rig::new(&t.context)?, t.word(0)?);
        let theirs = state.clone();
        let ending = thread::spawn(move || {
            let (stream, kernels, word) = (rig.stream.clone(), rig.kernels.clone(), theirs.clone());
            let at_the_end = OnDrop::new(move || {
                let (graph, _) = Graph::capture(&rig.context, |capture| {
                    Ok(capture.submit(rig.kernels.fold(&theirs, 2))?)
                })
                .unwrap();
                graph.instantiate().unwrap().launch(&rig.stream).unwrap();
            });
            LAST.with(|last| *last.lock().unwrap() = Some(at_the_end));
            // The library's own thread-locals come later, and so are destroyed first.
            Graph::capture(stream.context(), |capture| Ok(capture.submit(Operation::empty())?))?;
            stream.submit(kernels.fold(&word, 1))
        });
        ending.join().unwrap()?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
        Ok(())
    });
}

#[test]
fn a_block_that_unwinds_during_a_rebuild_changes_nothing() {
    cuda_suite::run_from(sys::Version::new(12, 9), |t| {
        let (mut plan, [first, second]) = (Replay::builder(&t.context), [t.word(0)?, t.word(0)?]);
        let (target, recordings) = (plan.parameter("target", first.clone()), Mutex::new(0));
        let child = t.graph_of(Operation::empty())?.0;
        let driver = t.context.handle().driver().clone();
        let allocates = move |capture: &Capture, _: &Values| {
            let recording = recordings.lock().map(|mut count| mem::replace(&mut *count, 1));
            if recording.is_ok_and(|count| count == 1) {
                give_up();
            }
            // With that it is not imported, and so is recorded again for each graph.
            capture.embed(&child)?;
            // SAFETY: nothing uses the allocation.
            unsafe {
                capture.foreign(|work| {
                    let mut address = 0;
                    driver.cuMemAllocAsync(&mut address, 4, work.stream())?;
                    Ok(driver.cuMemFreeAsync(address, work.stream())?)
                })
            }?;
            Ok(())
        };
        let earlier = plan.capture("allocates", allocates, &[]);
        plan.capture(
            "fills",
            move |c, v| {
                let mut fill = Graph::new(c.stream().context())?;
                fill.add(Fill::new(v.get(target)?, 1)?, &[])?;
                Ok(c.embed(&fill).map(drop)?)
            },
            &[earlier],
        );
        let mut replay = plan.build()?;
        panics(|| replay.rebind().swap(target, &second).apply());
        replay.launch(&t.stream)?;
        assert_eq!((first.to_vec()?, second.to_vec()?), (vec![1], vec![0]));
        Ok(())
    });
}

#[test]
fn the_fill_that_zeroes_an_allocation_cannot_be_disabled_or_changed() {
    run(|t| {
        let (mut graph, out) = (Graph::new(&t.context)?, t.word(1)?);
        let (scratch, ready) = graph.allocate::<u32>(1, &[])?;
        graph.add(Transfer::new(&scratch, &out)?, &[&ready])?;
        let (mut exec, elsewhere) = (graph.instantiate()?, Fill::new(&t.word(0)?, 0)?);
        let outcomes = [
            graph.update_node(&ready, &elsewhere),
            graph.change_node(&ready, Change::new().bytes(1)),
            exec.update_node(&ready, &elsewhere),
            exec.change_node(&ready, Change::new().bytes(1)),
            exec.set_enabled(&ready, false),
        ];
        for outcome in outcomes {
            refused(outcome, ErrorKind::InvalidArgument, &["zeroes an allocation"]);
        }
        assert_eq!(t.after(&exec, &out)?, [0]);
        Ok(())
    });
}

#[test]
fn a_stream_does_not_follow_the_launches_of_another_driver() {
    run(|t| {
        let other = Rig::foreign()?;
        let gate = other.gate()?;
        let followed = t.stream.handle().follow(&other.stream.handle().launches());
        refused(followed, ErrorKind::WrongContext, &["a launch"]);
        gate.open();
        Ok(other.stream.synchronize()?)
    });
}
