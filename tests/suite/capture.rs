//! Capturing our operations and those of other libraries.

use std::thread;

use cuda_graph::{sys::CUstreamCaptureMode, *};
use cuda_suite::{Probe, folded, refused, run};

pub(crate) const MODES: [CaptureMode; 3] =
    [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];

#[test]
fn captured_operations_are_as_if_added_in_every_mode() {
    run(|t| {
        for mode in MODES {
            let (state, (probe, owner)) = (t.word(0)?, Probe::new());
            let out = PinnedBuffer::zeroed(&t.context, 1)?;
            let operations: [Operation; 4] = [
                Fill::new(&state, 1)?.into(),
                t.kernels.fold(&state, 2).label("step").into(),
                Transfer::new(&state, &out)?.into(),
                HostCall::new(|_| Ok(())).into(),
            ];
            let (graph, nodes) =
                Graph::capture_with(&t.context, CaptureOptions::new().mode(mode), |capture| {
                    Ok(operations
                        .iter()
                        .map(|operation| capture.submit(operation))
                        .collect::<Result<Vec<_>>>()?)
                })?;
            let (mut added, mut last) = t.graph_of(&operations[0])?;
            for operation in &operations[1..] {
                last = added.add(operation, &[&last])?;
            }
            assert_eq!(
                (graph.to_dot()?, graph.nodes(), state.to_vec()?),
                (added.to_dot()?, nodes.clone(), vec![0])
            );

            let mut exec = graph.instantiate()?;
            exec.update(&added)?;
            exec.update_node(&nodes[1], t.kernels.fold(&state, 4).keep(owner))?;
            drop((graph, nodes, added, last, operations, state));
            probe.assert_held();
            exec.launch(&t.stream)?;
            assert_eq!(*out.read()?, [folded(1, [4])]);
        }
        Ok(())
    });
}

#[test]
fn forks_become_branches_and_the_result_can_be_embedded() {
    run(|t| {
        let (left, right, log) = (t.word(0)?, t.word(0)?, t.log()?);
        let (child, _) = t.graph_of(t.kernels.fold(&right, 3))?;
        let (captured, [root, a, b, join]) = Graph::capture(&t.context, |capture| {
            let root = capture.submit(t.kernels.fold(&left, 1))?;
            let side = capture.fork()?;
            let (a, b) = (capture.submit(t.kernels.fold(&left, 2))?, side.embed(&child)?);
            capture.join(&side)?;
            Ok([root, a, b, capture.submit(t.kernels.append(&log, &right))?])
        })?;
        assert_eq!(
            (captured.dependents(&root)?, captured.dependencies(&join)?.len()),
            (vec![a, b], 2)
        );

        let (mut graph, first) = t.graph_of(Fill::new(&right, 1)?)?;
        let node = graph.embed(&captured, &[&first])?;
        graph.instantiate()?.launch(&t.stream)?;
        graph.update_node(&graph.find_in(&node, &join)?, t.kernels.append(&log, &left))?;
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(t.entries(&log)?, [folded(1, [3]), folded(0, [1, 2, 1, 2])]);
        Ok(())
    });
}

#[test]
fn code_that_takes_streams_and_events_is_captured_unchanged_while_their_work_goes_on() {
    run(|t| {
        let (state, side, pinned) =
            (t.word(0)?, Stream::new(&t.context)?, PinnedBuffer::zeroed(&t.context, 1)?);
        let [forked, joined, outside] = [(); 3].map(|()| Event::new(&t.context).unwrap());
        let step = |main: &Stream| -> Result<()> {
            main.wait_for(&outside)?;
            main.submit(t.kernels.fold(&state, 1))?;
            main.record(&forked)?;
            side.wait_for(&forked)?;
            // Any thread can submit.
            thread::scope(|scope| {
                scope.spawn(|| side.submit(t.kernels.fold(&state, 2))).join().unwrap()
            })?;
            side.record(&joined)?;
            main.submit(EventWait::new(&joined))?;
            main.submit(Transfer::new(&state, &pinned)?)
        };
        let ((probe, owner), gate) = (Probe::new(), t.gate()?);
        step(&t.stream)?;
        t.stream.submit(Operation::empty().keep(owner))?;
        let (graph, ()) =
            Graph::capture_with(&t.context, CaptureOptions::new().on(&t.stream), |capture| {
                step(capture.stream())?;
                // The cleanup thread looks at both streams meanwhile.
                probe.assert_held();
                gate.open();
                let earlier = thread::scope(|scope| {
                    scope.spawn(|| pinned.read().map(|p| p[0])).join().unwrap()
                });
                assert_eq!(earlier?, folded(0, [1, 2]));
                Ok(())
            })?;
        probe.assert_cleaned_up();
        assert_eq!((graph.nodes().len(), graph.edges().len()), (7, 7));
        graph.instantiate()?.launch(&t.stream)?;
        joined.wait()?;
        step(&t.stream)?;
        assert_eq!(*pinned.read()?, [folded(0, [1, 2, 1, 2, 1, 2])]);
        Ok(())
    });
}

#[test]
fn foreign_nodes_hold_their_owners_and_can_be_found_changed_and_replaced() {
    run(|t| {
        let (pinned, other, kernels) = (
            PinnedBuffer::zeroed(&t.context, 1)?,
            t.word(0)?,
            cuda_suite::Kernels::load(&t.context)?,
        );
        let (mut graph, ours) = Graph::capture(&t.context, |capture| {
            kernels.foreign_fold(capture, &pinned, 1)?;
            let ours = capture.submit(t.kernels.fold(&pinned, 2))?;
            kernels.foreign_fold(capture, &pinned, 3)?;
            Ok(ours)
        })?;
        drop(kernels);
        t.context.trim()?;
        let [first, middle, last] = &graph.nodes()[..] else { panic!() };
        let NodeParams::Kernel(params) = graph.params(last)? else { panic!() };
        assert_eq!(
            (middle, &*params.name, &params.args[1][..]),
            (&ours, "fold", &3u32.to_ne_bytes()[..])
        );

        let mut exec = graph.instantiate()?;
        exec.update_node(&ours, t.kernels.fold(&other, 2))?;
        let guard = pinned.read()?;
        refused(exec.launch(&t.stream), ErrorKind::Guarded, &[]);
        drop(guard);
        // SAFETY: the kernel folds any value into one word.
        exec.change_node(last, unsafe { Change::new().arg::<u32>(1, 4) })?;
        exec.launch(&t.stream)?;
        // SAFETY: as above.
        graph.change_node(first, unsafe { Change::new().arg::<DevicePtr<u32>>(0, &other) })?;
        graph.update_node(last, t.kernels.fold(&other, 5))?;
        assert_eq!(t.after(&graph.instantiate()?, &other)?, [folded(0, [2, 1, 5])]);
        assert_eq!(*pinned.read()?, [folded(0, [1, 4, 2])]);
        Ok(())
    });
}

#[test]
fn what_is_kept_for_foreign_work_outlasts_its_nodes_and_goes_with_the_graph() {
    run(|t| {
        let (words, (probe, owner)) = (DeviceBuffer::<u32>::zeroed(&t.context, 2)?, Probe::new());
        // SAFETY: the fills fit the buffer, which is kept.
        let (mut graph, nodes) = unsafe {
            t.foreign_graph(|driver, work| {
                let stream = work.keep(words.owner()).keep(owner).label("init").stream();
                driver.cuMemsetD32Async(words.address(), 1, 1, stream)?;
                driver.cuMemsetD8Async(words.address() + 4, 2, 4, stream)
            })
        }?;
        assert_eq!(nodes.iter().map(Node::label).collect::<Vec<_>>(), [Some("init"); 2]);
        graph.remove(&nodes[0])?;
        graph.change_node(&nodes[1], Change::new().bytes(1))?;
        probe.assert_held();
        assert_eq!(t.after(&graph.instantiate()?, &words)?, [0, 2]);
        graph.remove(&nodes[1])?;
        probe.assert_held();
        drop((graph, nodes));
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn our_work_inside_a_foreign_block_and_a_fork_that_outlives_its_capture_are_refused() {
    run(|t| {
        let state = t.word(0)?;
        let nested = Graph::capture(&t.context, |capture| {
            // SAFETY: it puts nothing on the stream.
            Ok(unsafe {
                capture.foreign(|_| Ok(capture.submit(t.kernels.fold(&state, 1)).map(drop)?))
            }?)
        });
        refused(nested, ErrorKind::Capturing, &["before or after `foreign`"]);
        let (_, fork) = Graph::capture_with(
            &t.context,
            CaptureOptions::new().allow_empty(),
            |c| Ok(c.fork()?),
        )?;
        refused(fork.submit(t.kernels.fold(&state, 1)), ErrorKind::CaptureFailed, &["has ended"]);
        refused(t.kernels.foreign_fold(&fork, &state, 1), ErrorKind::CaptureFailed, &["has ended"]);
        refused(
            Graph::capture(&t.context, |capture| Ok(capture.join(&fork)?)),
            ErrorKind::WrongGraph,
            &["another capture"],
        );
        assert_eq!(state.to_vec()?, [0]);
        Ok(())
    });
}

#[test]
fn captures_nest_and_run_on_several_threads() {
    run(|t| {
        let record = |state: &DeviceBuffer<u32>| {
            Graph::capture(&t.context, |outer| {
                outer.submit(t.kernels.fold(state, 1))?;
                let (inner, _) = Graph::capture(&t.context, |inner| {
                    Ok(t.kernels.foreign_fold(inner, state, 2)?)
                })?;
                Ok(outer.embed(&inner)?)
            })
        };
        let states = [(); 4].map(|()| t.word(0).unwrap());
        let graphs = thread::scope(|scope| {
            states.each_ref().map(|s| scope.spawn(|| record(s))).map(|t| t.join().unwrap())
        });
        for (graph, state) in graphs.into_iter().zip(&states) {
            assert_eq!(t.after(&graph?.0.instantiate()?, state)?, [folded(0, [1, 2])]);
        }
        Ok(())
    });
}

#[test]
fn a_capture_that_another_library_began_takes_our_owners_and_refuses_what_it_could_not_guard() {
    run(|t| {
        let (state, stream, (probe, owner)) =
            (t.word(0)?, Stream::non_blocking(&t.context)?, Probe::new());
        let (context, raw, pinned) =
            (t.context.handle(), stream.handle().as_raw(), PinnedBuffer::zeroed(&t.context, 1)?);
        let (mut graph, mut exec) = (std::ptr::null_mut(), std::ptr::null_mut());
        // Unfenced work, which the cleanup thread wants to ask about during the capture.
        stream.submit(t.kernels.fold(&t.word(0)?, 1))?;
        // SAFETY: the stream is alive, and the graph and the executable are ours.
        context.enter(|driver| unsafe {
            driver.cuStreamBeginCapture(raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            // The second stream's raw handle is never given out.
            let (side, event) = (Stream::non_blocking(&t.context)?, Event::new(&t.context)?);
            stream.record(&event)?;
            side.wait_for(&event)?;
            side.submit(t.kernels.fold(&state, 7).keep(owner))?;
            side.record(&event)?;
            stream.wait_for(&event)?;
            refused(
                stream.submit(t.kernels.fold(&pinned, 1)),
                ErrorKind::Capturing,
                &["pinned memory"],
            );
            refused(stream.synchronize(), ErrorKind::Capturing, &[]);
            probe.assert_held();
            driver.cuStreamEndCapture(raw, &mut graph)?;
            driver.cuGraphInstantiateWithParams(&mut exec, graph, &mut Default::default())?;
            driver.cuGraphDestroy(graph)?;
            stream.synchronize()?;
            probe.assert_held();
            driver.cuGraphLaunch(exec, t.stream.handle().as_raw())?;
            Ok(driver.cuGraphExecDestroy(exec)?)
        })?;
        probe.assert_cleaned_up();
        assert_eq!(state.to_vec()?, [7]);
        Ok(())
    });
}

#[test]
fn the_owners_of_work_that_an_invalidated_capture_refuses_go_to_the_cleanup_thread() {
    run(|t| {
        let (stream, (probe, owner)) = (Stream::non_blocking(&t.context)?, Probe::new());
        let capture = stream.handle().begin_capture(CaptureMode::ThreadLocal)?;
        // SAFETY: the stream is alive.
        let waited = t
            .context
            .handle()
            .enter(|driver| Ok(unsafe { driver.cuStreamSynchronize(stream.handle().as_raw()) }))?;
        // SAFETY: it queues nothing.
        let submitted = unsafe { stream.handle().submit([owner], &[], |_, _| Ok(())) };
        assert!(waited.is_err());
        refused(submitted, ErrorKind::CaptureFailed, &["invalidated"]);
        probe.assert_cleaned_up();
        refused(capture.end(), ErrorKind::CaptureFailed, &["invalidated"]);
        Ok(())
    });
}

#[test]
fn raw_work_outside_a_foreign_block_and_a_kernel_that_cannot_run_fail_the_capture() {
    type Next<'a> = &'a dyn Fn(&Capture, &Capture) -> Result<()>;
    run(|t| {
        let (state, driver) = (t.word(0)?, t.context.handle().driver());
        let nexts: [Next; 4] = [
            &|_, _| Ok(()),
            &|_, side| t.kernels.foreign_fold(side, &state, 1).map(drop),
            &|_, side| side.submit(Operation::empty()).map(drop),
            &|main, _| {
                main.submit(Operation::empty())
                    .and_then(|_| t.kernels.foreign_fold(main, &state, 1))
                    .map(drop)
            },
        ];
        for next in nexts {
            let outcome = Graph::capture(&t.context, |main| {
                let side = main.fork()?;
                let raw = side.stream().handle().as_raw();
                t.context.handle().enter(|_| {
                    // SAFETY: the word outlives the capture, which is never launched.
                    Ok(unsafe { driver.cuMemsetD32Async(state.address(), 1, 1, raw) }?)
                })?;
                next(main, &side)?;
                Ok(main.join(&side)?)
            });
            refused(outcome, ErrorKind::CaptureFailed, &["outside `Capture::foreign`"]);
        }
        let huge = cuda_suite::Hopper::load(&t.context)?.report(
            "cluster_size",
            Grid::new(1 << 20, 1),
            &state,
        )?;
        refused(
            Graph::capture(&t.context, |c| Ok(c.submit(huge.cooperative())?)),
            ErrorKind::InvalidArgument,
            &["must all fit"],
        );
        Ok(())
    });
}

#[test]
fn another_librarys_nodes_are_found_in_order_however_long_the_capture_is() {
    run(|t| {
        let state = t.word(0)?;
        let (mut graph, nodes) = Graph::capture(&t.context, |capture| {
            let fold = |value| t.kernels.foreign_fold(capture, &state, value);
            Ok((0..200).map(fold).collect::<Result<Vec<_>>>()?)
        })?;
        assert_eq!(graph.nodes(), nodes);
        graph.update_node(&nodes[198], t.kernels.fold(&state, 0))?;
        let values = (0..198).chain([0, 199]);
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, values)]);
        Ok(())
    });
}
