//! Whole graphs and executables that are taken from other libraries, or lent to them.

use cuda_graph::{
    Custody::{Adopted, Borrowed},
    sys::{CUgraph, CUgraphExec},
    *,
};
use cuda_suite::{Probe, Rig, refused, run};

/// Fills the first word with 7, and copies it to the second.
fn raw_pair(t: &Rig, words: &DeviceBuffer<u32>) -> Result<CUgraph> {
    // SAFETY: the callers' buffers have two words, and outlive the launches.
    unsafe {
        t.raw_graph(|driver, stream| {
            driver.cuMemsetD32Async(words.address(), 7, 1, stream)?;
            driver.cuMemcpyDtoDAsync(words.address() + 4, words.address(), 4, stream)
        })
    }
}

/// # Safety
/// The graph is alive, and no other thread uses it.
unsafe fn raw_exec(t: &Rig, graph: CUgraph) -> Result<CUgraphExec> {
    // SAFETY: the caller's promise, and the places are valid.
    t.raw_handle(|driver, raw| unsafe {
        driver.cuGraphInstantiateWithParams(raw, graph, &mut Default::default())
    })
}

#[test]
fn a_foreign_graph_can_be_changed_and_its_owner_goes_after_the_last_launch() {
    run(|t| {
        for is_adopted in [false, true] {
            let (words, (probe, owner)) = (DeviceBuffer::zeroed(&t.context, 2)?, Probe::new());
            let (raw, other) = (raw_pair(t, &words)?, t.word(0)?);
            let custody = if is_adopted { Adopted(owner) } else { Borrowed(owner) };
            // SAFETY: the buffer is declared, and a borrowed graph is destroyed after the owner.
            let mut graph = unsafe {
                Graph::from_raw(&t.context, raw, custody, |uses| _ = uses.writes(&words))
            }?;
            let nodes = graph.nodes();
            assert_eq!(graph.edges().len(), 1);
            graph.change_node(&nodes[1], Change::new().destination(&other))?;
            let (exec, gate) = (graph.instantiate()?, t.gate()?);
            exec.launch(&t.stream)?;
            drop((graph, nodes, exec));
            probe.assert_held();
            gate.open();
            assert_eq!((words.to_vec()?, other.to_vec()?), (vec![7, 0], vec![7]));
            probe.assert_cleaned_up();
            if !is_adopted {
                // SAFETY: the graph is still the test's, and nothing else has the executable.
                let exec = unsafe {
                    Executable::from_raw(&t.context, raw_exec(t, raw)?, Adopted(words.clone()))
                }?;
                // SAFETY: as above.
                t.raw(|driver| unsafe { driver.cuGraphDestroy(raw) })?;
                assert_eq!(t.after(&exec, &words)?, [7, 7]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_graph_that_is_refused_stays_the_callers() {
    run(|t| {
        let (word, table) = (t.word(0)?, std::sync::Arc::<[u32]>::from([6]));
        // SAFETY: the copies fit their operands, which are declared or allocated.
        unsafe {
            let raw = t.raw_graph(|driver, stream| {
                let mut temporary = 0;
                driver.cuMemAllocAsync(&mut temporary, 4, stream)?;
                driver.cuMemcpyHtoDAsync(temporary, table.as_ptr().cast(), 4, stream)?;
                driver.cuMemcpyDtoDAsync(word.address(), temporary, 4, stream)?;
                driver.cuMemFreeAsync(temporary, stream)
            })?;
            let borrowed = Graph::from_raw(&t.context, raw, Borrowed(()), |_| ());
            refused(borrowed, ErrorKind::Unsupported, &["allocations", "adopt it"]);
            let unowned =
                Graph::from_raw(&t.context, raw, Adopted(()), |uses| _ = uses.writes(&word));
            refused(unowned, ErrorKind::Unowned, &["take a raw graph", "node 1"]);
            for (probe, owner) in [(); 50].map(|()| Probe::new()) {
                let copied = t.raw_graph(|d, stream| {
                    d.cuMemcpyHtoDAsync(word.address(), table.as_ptr().cast(), 4, stream)
                })?;
                let unowned =
                    Graph::from_raw(&t.context, copied, Borrowed(()), |uses| _ = uses.keep(owner));
                refused(unowned, ErrorKind::Unowned, &["node 0"]);
                probe.assert_cleaned_up();
                t.raw(|driver| driver.cuGraphDestroy(copied))?;
            }

            let graph = Graph::from_raw(&t.context, raw, Adopted(()), |uses| {
                uses.writes(&word).reads_pageable(&table);
            })?;
            drop(table);
            let exec = graph.instantiate()?;
            exec.launch(&t.stream)?;
            assert_eq!(t.after(&exec, &word)?, [6]);
        }
        Ok(())
    });
}

#[test]
fn each_launch_of_a_foreign_executable_holds_its_owner() {
    run(|t| {
        for is_adopted in [false, true] {
            let (words, (probe, owner)) = (DeviceBuffer::zeroed(&t.context, 2)?, Probe::new());
            let graph = raw_pair(t, &words)?;
            let custody = if is_adopted { Adopted(owner) } else { Borrowed(owner) };
            // SAFETY: the buffer outlives the launch, and a borrowed one is destroyed after the owner.
            let (raw, mut exec) = unsafe {
                let raw = raw_exec(t, graph)?;
                t.raw(|driver| driver.cuGraphDestroy(graph))?;
                (raw, Executable::from_raw(&t.context, raw, custody)?)
            };
            let (ours, node) = t.graph_of(t.kernels.fold(&words, 1))?;
            refused(
                exec.update(&Graph::new(&t.context)?),
                ErrorKind::UpdateRefused,
                &["another library's"],
            );
            refused(exec.set_enabled(&node, false), ErrorKind::WrongGraph, &[]);

            let gate = t.gate()?;
            exec.launch(&t.stream)?;
            assert!(matches!(exec.update_or_rebuild(&ours)?, Applied::Rebuilt(_)));
            probe.assert_held();
            gate.open();
            assert_eq!(t.after(&exec, &words)?, [22, 7]);
            probe.assert_cleaned_up();
            if !is_adopted {
                // SAFETY: it is still the test's.
                t.raw(|driver| unsafe { driver.cuGraphExecDestroy(raw) })?;
            }
        }
        Ok(())
    });
}

#[test]
fn what_another_library_makes_of_a_lent_graph_or_executable_holds_our_owners() {
    run(|t| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let (graph, node) = t.graph_of(t.kernels.fold(&state, 1).keep(owner))?;
        // SAFETY: the graph is alive.
        let (theirs, ours) = (unsafe { raw_exec(t, graph.as_raw()?) }?, graph.instantiate()?);
        let (stream, gate) = (t.stream.handle().as_raw(), t.gate()?);
        // SAFETY: all three are alive.
        t.raw(|driver| unsafe { driver.cuGraphLaunch(ours.as_raw(), stream) })?;
        drop((graph, node, ours));
        probe.assert_held();
        gate.open();
        t.stream.synchronize()?;
        probe.assert_held();
        // SAFETY: the executable is the test's.
        t.raw(|driver| unsafe {
            driver.cuGraphLaunch(theirs, stream).and(driver.cuGraphExecDestroy(theirs))
        })?;
        assert_eq!(state.to_vec()?, [4]);
        probe.assert_cleaned_up();

        let pinned = PinnedBuffer::zeroed(&t.context, 1)?;
        let (guarded, _) = t.graph_of(t.kernels.fold(&pinned, 1).label("tally"))?;
        refused(guarded.as_raw(), ErrorKind::Unsupported, &["lend a graph", "`tally`", "pinned"]);
        Ok(())
    });
}

#[test]
fn a_foreign_graph_with_a_conditional_node_is_instantiated_again_at_once() {
    run(|t| {
        let (state, theirs) = (t.word(0)?, handles::Graph::new(t.context.handle())?);
        let (step, _) = t.graph_of(t.kernels.fold(&state, 1))?;
        let child = step.as_raw()?;
        let kind = sys::CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_IF;
        // SAFETY: both graphs are alive, and the adopted one is told what its node uses.
        let graph = unsafe {
            let raw = theirs.edit(|root| {
                let handle = cuda_suite::raw_handle(root, 1)?;
                let (_, body) =
                    cuda_suite::raw_conditional(root, (root.as_raw(), &[]), kind, handle)?;
                let (mut node, none) = (std::ptr::null_mut(), std::ptr::null::<sys::CUgraphNode>());
                let type_ = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH;
                let mut params = sys::CUgraphNodeParams { type_, ..Default::default() };
                params.__bindgen_anon_1.graph.graph = child;
                root.driver().cuGraphAddNode(&mut node, body, none, none.cast(), 0, &mut params)?;
                Ok(root.as_raw())
            })?;
            theirs.disown();
            Graph::from_raw(&t.context, raw, Custody::Adopted(()), |work| {
                work.writes(&state).keep(t.kernels.module.handle().owner());
            })?
        };
        for _ in 0..5 {
            graph.instantiate()?.launch(&t.stream)?;
        }
        assert_eq!(state.to_vec()?, [cuda_suite::folded(0, [1; 5])]);
        let _first = graph.instantiate()?;
        refused(graph.instantiate(), ErrorKind::Unsupported, &["one executable at a time"]);
        Ok(())
    });
}

#[test]
fn a_read_of_what_a_borrowed_executable_wrote_does_not_wait_for_a_kernel_behind_it() {
    run(|t| {
        let (word, stream) = (t.word(0)?, Stream::non_blocking(&t.context)?);
        // SAFETY: the fill fits the word, which the executable holds, and nothing else has either handle.
        let exec = unsafe {
            let graph =
                t.raw_graph(|driver, raw| driver.cuMemsetD32Async(word.address(), 7, 1, raw))?;
            let raw = raw_exec(t, graph)?;
            t.raw(|driver| driver.cuGraphDestroy(graph))?;
            Executable::from_raw(&t.context, raw, Adopted(word.clone()))?
        };
        let (flags, other) =
            (DeviceBuffer::zeroed(&t.context, 2)?, Stream::non_blocking(&t.context)?);
        let hold = t.kernels.module.kernel::<(DevicePtr<u32>,)>("hold")?;
        exec.launch(&stream)?;
        // SAFETY: the kernel uses two words.
        stream.submit(unsafe { hold.launch(Grid::new(1, 1), (&flags,)) })?;
        assert_eq!(word.to_vec()?, [7]);
        other.submit(Fill::new(&flags.slice(..1)?, 1)?)?;
        assert_eq!(flags.to_vec()?, [1, 0], "the kernel gave up waiting");
        Ok(())
    });
}
