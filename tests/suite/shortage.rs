//! A device that is full, or that has no memory pools.

use std::{thread, time::Duration};

use cuda_graph::{transfer::copy, *};
use cuda_suite::{OnDrop, folded, refused, run, run_without_pools};

#[test]
fn an_allocation_waits_for_the_work_that_holds_dropped_memory() {
    run(|t| {
        for is_graph in [false, true] {
            let (fill, gate) = (Fill::new(&t.fifths(3)?.slice(..1)?, 1)?, t.gate()?);
            match is_graph {
                true => t.exec_of(fill)?.0.launch(&t.stream)?,
                false => t.exec_of(&fill).and_then(|_| t.stream.submit(fill))?,
            }
            assert!(!gate.open_during(|| t.fifths(3))?.is_empty());
        }
        Ok(())
    });
}

#[test]
fn an_allocation_takes_back_what_an_executable_has_superseded() {
    run(|t| {
        let (mut exec, node) = t.exec_of(Fill::new(&t.word(0)?, 0)?)?;
        for step in 0..8 {
            let word = t.fifths(2)?.slice(..1)?;
            exec.update_node(&node, Fill::new(&word, step)?)?;
            assert_eq!(t.after(&exec, &word)?, [step]);
        }
        Ok(())
    });
}

#[test]
fn an_allocation_that_nothing_can_help_fails_without_waiting_for_other_work() {
    run(|t| {
        let (_held, state, gate) = (t.fifths(3)?, t.word(0)?, t.gate()?);
        t.stream.submit(t.kernels.fold(&state, 1))?;
        refused(t.fifths(3), ErrorKind::OutOfMemory, &["MiB free", "MiB held", "MiB cached"]);
        gate.open();
        Ok(())
    });
}

#[test]
fn an_allocation_waits_for_a_slow_drop_that_holds_memory() {
    run(|t| {
        let held = t.fifths(3)?;
        drop(t.context.foreign_owner(OnDrop::new(move || {
            thread::sleep(Duration::from_millis(200));
            drop(held);
        })));
        assert!(!t.fifths(3)?.is_empty());
        Ok(())
    });
}

#[test]
fn a_device_without_pools_runs_all_but_graph_allocations() {
    run_without_pools(|t| {
        let (state, pinned) = (t.word(0)?, PinnedBuffer::zeroed(&t.context, 1)?);
        let ramp = Vec::from_iter(0..1u32 << 19);
        assert!(DeviceBuffer::from_slice(&t.context, &ramp)?.to_vec()? == ramp);
        let (mut graph, fold) = t.graph_of(t.kernels.fold(&state, 1))?;
        graph.add(Transfer::new(&state, &pinned)?, &[&fold])?;
        let (exec, temporary, gate) = (graph.instantiate()?, t.word(0)?, t.gate()?);
        exec.launch(&t.stream)?;
        exec.launch(&t.stream)?;
        drop(temporary);
        flush()?;
        gate.open();
        assert_eq!(*pinned.read()?, [folded(0, [1, 1])]);
        copy(&[9], &state, None)?;
        assert_eq!(state.to_vec()?, [9]);
        refused(graph.allocate::<u32>(1, &[]), ErrorKind::Unsupported, &["pools"]);

        (0..3).try_for_each(|_| t.fifths(3).map(drop))?;
        Ok(())
    });
}
