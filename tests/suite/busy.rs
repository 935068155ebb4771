//! A context that is never idle: what is dropped stays within its budget, and no thread holds up another.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use cuda_graph::{
    transfer::{copy, hand_over},
    *,
};
use cuda_suite::{
    Kernels, Lanes, OnDrop, Outcome, Probe, Rig, TOPOLOGIES, Topology, Traces, Traffic, eventually,
    folded, refused, run,
};

const MIB: usize = 1 << 20;

/// Small, so that a test passes it many times.
const BUDGET: usize = 32 * MIB;

const TRAFFIC: Traffic = Traffic { streams: 2, milliseconds: 4, limit: Duration::from_secs(100) };

/// Runs `step` so many times beside traffic, and asserts that the memory stays within the budget and one step's.
fn stays_level(
    t: &Rig,
    steps: usize,
    each: usize,
    mut step: impl FnMut(usize) -> Outcome,
) -> Outcome {
    t.context.set_memory_budget(BUDGET);
    let steps = || {
        (0..steps).try_for_each(|number| {
            step(number)?;
            // In this order, memory that is on its way to the cache does not count twice.
            let (cached, held) = (t.context.memory_cached()?, t.context.memory_in_use());
            let sides = [
                held.pinned + held.dropped_host + cached.pinned,
                held.device + held.dropped_device,
            ];
            assert!(
                sides.iter().all(|&side| side <= BUDGET + each),
                "{number}: {held:?} {cached:?}"
            );
            Ok(())
        })
    };
    let outcome = TRAFFIC.beside(t, steps);
    t.context.set_memory_budget(512 * MIB);
    outcome.map(drop)
}

#[test]
fn pinned_vecs_are_counted_until_they_are_released_and_each_stall_is_traced() {
    run(|t| {
        let gate = t.gate()?;
        let before = t.context.memory_in_use().pinned;
        drop(PinnedBuffer::pin(&t.context, &mut vec![0u8; MIB])?);
        flush()?;
        assert_eq!(t.context.memory_in_use().pinned, before + MIB);
        gate.open();

        let (device, traces) = (DeviceBuffer::<u8>::zeroed(&t.context, 2 * MIB)?, Traces::watch());
        stays_level(t, 64, 2 * MIB, |number| {
            let pinned = PinnedBuffer::pin(&t.context, &mut vec![number as u8; 2 * MIB])?;
            copy(&pinned, &device, Some(&t.stream))?;
            Ok(t.stream.synchronize()?)
        })?;
        assert_eq!(device.slice(..1)?.to_vec()?, [63]);
        assert!(traces.take(&["stalled", "over budget"]) > 0);
        Ok(())
    });
}

#[test]
fn beside_a_kernel_that_does_not_end_leftovers_are_refused_before_they_pass_the_budget() {
    run(|t| {
        let pin = |bytes| PinnedBuffer::pin(&t.context, &mut vec![0u8; bytes]).map(drop);
        let (large, gate) = (PinnedBuffer::pin(&t.context, &mut vec![0u8; 2 * BUDGET])?, t.gate()?);
        let (before, mut vec) = (t.context.memory_in_use().pinned, vec![7u8; MIB]);
        t.context.set_memory_budget(BUDGET);
        // What was in use may be larger than the budget, and its drop leaves room for more.
        drop(large);
        flush()?;
        let made = (0..64).take_while(|_| pin(MIB).and_then(|()| flush()).is_ok()).count();
        assert_eq!((made, t.context.memory_in_use().pinned), (9, before + 9 * MIB));
        let remedy = ["73 MiB", "let that work end", "set_memory_budget"];
        refused(PinnedBuffer::pin(&t.context, &mut vec), ErrorKind::OutOfMemory, &remedy);
        assert_eq!(vec, [7; MIB]);
        let (wide, fold) = (Fill::new(&t.word(0)?, 1)?, t.kernels.fold(&t.word(0)?, 1));
        refused(t.fan(7, wide)?.0.instantiate(), ErrorKind::OutOfMemory, &remedy);
        PinnedBuffer::<u8>::zeroed(&t.context, MIB)?;
        t.exec_of(fold)?;
        gate.open();
        eventually("there is room again", || pin(MIB).is_ok());
        t.context.set_memory_budget(512 * MIB);
        Ok(())
    });
}

#[test]
fn pinned_buffers_of_growing_sizes_come_and_go_while_a_stream_is_held() {
    run(|t| {
        // The first use of the traffic's kernel loads it, which waits for the device.
        stays_level(t, 0, 0, |_| Ok(()))?;
        let gate = t.gate()?;
        stays_level(t, 40, 2 * 40 * MIB, |number| {
            Ok(PinnedBuffer::<u8>::zeroed(&t.context, (number + 1) * MIB).map(drop)?)
        })?;
        gate.open();
        Ok(())
    });
}

#[test]
fn wide_executables_of_ever_new_shapes_do_not_pile_up() {
    run(|t| {
        let mut lanes = Lanes::new(t, 1)?;
        stays_level(t, 100, 2 * MIB, |number| {
            let widths = [1, 7 + number % 10, 1 + number / 10];
            lanes.launch(t, Topology { widths: &widths, passes: 1 + number as u32 % 2 })?;
            Ok(lanes.check(t)?)
        })
    });
}

#[test]
fn buffers_do_not_pile_up_behind_foreign_owners_that_are_slow_to_drop() {
    run(|t| {
        stays_level(t, 100, 2 * MIB, |_| {
            let buffer = DeviceBuffer::<u8>::zeroed(&t.context, 2 * MIB)?;
            let slow = OnDrop::new(|| thread::sleep(Duration::from_millis(3)));
            drop(t.context.foreign_owner((slow, buffer)));
            Ok(())
        })
    });
}

#[test]
fn modules_do_not_pile_up() {
    run(|t| {
        let state = t.word(0)?;
        stays_level(t, 60, 4 * MIB, |_| {
            Ok(t.stream.submit(Kernels::load(&t.context)?.fold(&state, 1))?)
        })?;
        assert_eq!(state.to_vec()?, [folded(0, [1; 60])]);
        Ok(())
    });
}

#[test]
fn a_capture_that_is_under_way_neither_stops_the_releases_nor_suffers_from_them() {
    run(|t| {
        let (state, mut lanes) = (t.word(0)?, Lanes::new(t, 2)?);
        let churn = || {
            stays_level(t, 40, 2 * MIB, |number| {
                PinnedBuffer::pin(&t.context, &mut vec![0u8; MIB])?;
                lanes.launch(
                    t,
                    Topology { widths: &[7 + number % 10, 1 + number / 10], passes: 1 },
                )?;
                Ok(t.stream.synchronize()?)
            })
            .unwrap();
        };
        let (graph, _) = Graph::capture(&t.context, |capture| {
            capture.submit(t.kernels.fold(&state, 1))?;
            thread::scope(|scope| scope.spawn(churn).join()).unwrap();
            Ok(capture.submit(t.kernels.fold(&state, 2))?)
        })?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2])]);
        Ok(lanes.check(t)?)
    });
}

#[test]
fn executables_of_any_topology_come_and_go_while_a_stream_is_held() {
    run(|t| {
        let (mut lanes, held) = (Lanes::new(t, 3)?, Stream::non_blocking(&t.context)?);
        // The first instantiation of a larger graph than any before can wait for the device.
        let mut round = || {
            for topology in TOPOLOGIES {
                lanes.launch(t, topology)?;
                lanes.check(t)?;
            }
            flush()
        };
        round()?;
        let gate = t.gate_on(&held)?;
        round()?;
        let spares = t.context.memory_in_use().dropped_device;
        (0..30).try_for_each(|_| round())?;
        assert_eq!(t.context.memory_in_use().dropped_device, spares);
        gate.open();
        Ok(())
    });
}

#[test]
fn threads_that_build_and_drop_graphs_wait_for_cleanup_that_has_fallen_behind() {
    run(|t| {
        t.context.set_memory_budget(BUDGET);
        let build = || {
            let (mut most, state) = (0, t.word(0).unwrap());
            for _ in 0..40 {
                let (mut graph, mut last) = t.graph_of(t.kernels.fold(&state, 1)).unwrap();
                for _ in 0..200 {
                    last = graph.add(t.kernels.fold(&state, 1), &[&last]).unwrap();
                }
                drop(graph.instantiate().unwrap());
                most = most.max(t.context.memory_in_use().dropped_host);
            }
            most
        };
        let most = thread::scope(|scope| [(); 4].map(|()| scope.spawn(build)).map(|it| it.join()));
        t.context.set_memory_budget(512 * MIB);
        assert!(most.into_iter().all(|most| (1..BUDGET).contains(&most.unwrap())));
        Ok(())
    });
}

#[test]
fn an_executable_lets_go_of_superseded_owners_by_itself_and_keeps_every_patch() {
    run(|t| {
        let (mut graph, moving) = t.graph_of(t.kernels.fold(&t.word(0)?, 1))?;
        let patched = graph.add(t.kernels.fold(&t.word(0)?, 1), &[&moving])?;
        let (mut exec, state, (in_use, owner)) = (graph.instantiate()?, t.word(0)?, Probe::new());
        exec.update_node(&patched, t.kernels.fold(&state, 2).keep(owner))?;
        let large = || Owner::with_bytes(Arc::new(()), 32 * MIB);
        for step in 0..100 {
            let fresh = t.word(0)?;
            exec.update_node(&moving, t.kernels.fold(&fresh, step).keep(large()))?;
            assert_eq!(t.after(&exec, &fresh)?, [step]);
            assert!(exec.accumulated_bytes() < 10 * 32 * MIB, "{}", exec.accumulated_bytes());
        }
        in_use.assert_held();
        assert_eq!(state.to_vec()?, [folded(0, [2; 100])]);

        // What a queued launch uses outlives that launch, however far the executable has moved on.
        let ((queued, owner), gate) = (Probe::new(), t.gate()?);
        exec.update_node(&moving, t.kernels.fold(&state, 3).keep(owner))?;
        exec.launch(&t.stream)?;
        for _ in 0..3000 {
            exec.update_node(&moving, t.kernels.fold(&state, 4).keep(Arc::new(())))?;
        }
        assert!(exec.accumulated_owners() < 1100);
        queued.assert_held();
        gate.open();
        queued.assert_cleaned_up();
        assert_eq!(state.to_vec()?, [folded(folded(0, [2; 100]), [3, 2])]);
        Ok(())
    });
}

#[test]
fn the_buffers_that_many_executables_have_superseded_share_one_budget() {
    run(|t| {
        let execs = (0..3).map(|_| t.exec_of(t.kernels.fold(&t.word(0)?, 1)));
        let mut execs = execs.collect::<Result<Vec<_>>>()?;
        stays_level(t, 40, 4 * MIB, |_| {
            let fresh = DeviceBuffer::<u32>::zeroed(&t.context, MIB)?.slice(..1)?;
            for (exec, node) in &mut execs {
                exec.update_node(node, t.kernels.fold(&fresh, 1))?;
                exec.launch(&t.stream)?;
            }
            assert_eq!(fresh.to_vec()?, [folded(0, [1; 3])]);
            Ok(t.stream.synchronize()?)
        })?;
        t.context.trim()?;
        eventually("only the last is left", || t.device_bytes() < 5 * MIB);
        Ok(())
    });
}

#[test]
fn free_blocks_beside_live_ones_count_as_cached() {
    run(|t| {
        let all = (0..128).map(|_| PinnedBuffer::<u8>::zeroed(&t.context, MIB / 16));
        let kept = Vec::from_iter(all.collect::<Result<Vec<_>>>()?.into_iter().step_by(32));
        t.context.trim()?;
        assert!(t.context.memory_cached()?.pinned >= 8 * MIB - kept.len() * MIB / 16);
        Ok(())
    });
}

#[test]
fn new_buffers_wait_for_no_stream() {
    run(|t| {
        let gate = t.gate()?;
        for len in [1, 2, 3, 1023, 1024, 255 << 10, MIB + 1] {
            let bytes = Vec::from_iter((0..len).map(|index| (index % 251) as u8 + 1));
            assert!(DeviceBuffer::from_slice(&t.context, &bytes)?.to_vec()? == bytes, "{len}");
            flush()?;
            assert!(
                DeviceBuffer::<u8>::zeroed(&t.context, len)?.to_vec()? == vec![0; len],
                "{len}"
            );
        }
        gate.open();
        Ok(())
    });
}

/// Queues work from another thread until that waits for room, and uses the context meanwhile.
fn overfill(t: &Rig, count: usize, queue: impl Fn() -> Result<()> + Sync) -> Outcome {
    let (idle, out, gate) = (Stream::non_blocking(&t.context)?, t.word(0)?, t.gate()?);
    thread::scope(|scope| {
        let filler = scope.spawn(|| (0..count).try_for_each(|_| queue()));
        eventually("the stream is full", || !t.stream.has_room().unwrap());
        for value in 0..50 {
            idle.submit(Fill::new(&out, value)?)?;
            idle.synchronize()?;
            assert!(out.to_vec()? == [value] && !t.stream.completion()?.is_done()?);
        }
        assert!(!filler.is_finished());
        gate.open();
        Ok(filler.join().unwrap()?)
    })
}

#[test]
fn a_thread_that_waits_for_room_holds_up_no_other() {
    run(|t| {
        let state = t.word(0)?;
        let (exec, _) = t.exec_of(t.kernels.fold(&state, 1))?;
        overfill(t, 40, || exec.launch(&t.stream))?;
        t.stream.synchronize()?;
        overfill(t, 1500, || t.stream.submit(t.kernels.fold(&state, 1)))?;
        assert_eq!(state.to_vec()?, [folded(0, [1; 1540])]);
        Ok(())
    });
}

#[test]
fn finished_launches_give_back_all_their_room_however_they_were_awaited() {
    run(|t| {
        let state = t.word(0)?;
        let (exec, _) = t.exec_of(t.kernels.fold(&state, 1))?;
        for round in 0..6 {
            for _ in 0..5 * round {
                exec.launch(&t.stream)?;
                match round % 3 {
                    0 => t.stream.synchronize()?,
                    1 => t.stream.completion()?.wait()?,
                    _ => drop(state.to_vec()?),
                }
            }
            let gate = t.gate()?;
            let launched = (0..30).map(|_| exec.try_launch(&t.stream).map(usize::from));
            assert_eq!(launched.sum::<Result<usize>>()?, 28, "round {round}");
            gate.open();
            t.stream.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn a_launch_can_return_instead_of_waiting_for_room() {
    run(|t| {
        let (state, mut plan) = (t.word(0)?, Replay::builder(&t.context));
        let step = t.kernels.fold(&state, 1);
        let (exec, _) = t.exec_of(&step)?;
        plan.add(move |_| Ok(step.clone()), &[]);
        let (mut replay, gate) = (plan.build()?, t.gate()?);
        let launched = (0..30).map(|_| exec.try_launch(&t.stream)).collect::<Result<Vec<_>>>()?;
        assert_eq!(launched, [[true; 28].as_slice(), &[false; 2]].concat());
        assert!(!replay.try_launch(&t.stream)?);
        gate.open();
        assert_eq!(state.to_vec()?, [folded(0, [1; 28])]);
        assert!(t.stream.has_room()? && replay.try_launch(&t.stream)?);
        Ok(())
    });
}

#[test]
fn a_slow_callback_holds_up_no_copy_on_another_stream() {
    run(|t| {
        let ((started, has_started), (finish, may_finish)) =
            (mpsc::channel(), mpsc::channel::<()>());
        let (may_finish, other) = (Mutex::new(may_finish), Stream::non_blocking(&t.context)?);
        let device = DeviceBuffer::<u32>::zeroed(&t.context, MIB)?;
        t.stream.submit(HostCall::new(move |_| {
            started.send(())?;
            Ok(may_finish.lock().unwrap().recv_timeout(Duration::from_secs(20))?)
        }))?;
        has_started.recv()?;
        let ramp = copy(hand_over(&mut Vec::from_iter(0..MIB as u32))?, &device, Some(&other))?;
        let back = copy(&device, hand_over(&mut vec![0; MIB])?, Some(&other))?;
        assert!(back.wait()? == ramp.wait()?);
        finish.send(())?;
        Ok(t.stream.synchronize()?)
    });
}
