//! Each driver call of each public operation fails in turn. The operation then gives that error, leaves
//! everything as it was and can be repeated, or else it has had its whole effect. The rig finds leaks.

use std::{pin::pin, task, time::Duration};

use cuda_graph::{
    sys::{CUdevice_attribute, CUfunction_attribute, CUgraphInstantiate_flags},
    transfer::{Batch, ElementType, PinnedView, convert, copy, safetensors::TensorFile, view},
    *,
};
use cuda_sim::Options;
use cuda_suite::{Hopper, Library, PTX, Rig, TempFile, on_sim, tensor};

use crate::{
    FAILURE, fail_each_call,
    scene::{LABEL, Scene},
};

type Attempt<'a> = &'a dyn Fn(&Rig, &mut Scene) -> Result<()>;

/// What a failed operation leaves.
#[derive(Clone, Copy, PartialEq)]
enum Leaves {
    Nothing,
    /// Its work may have been queued, as its documentation says.
    AllOrNothing,
}

fn sweep(name: &str, leaves: Leaves, operation: Attempt<'_>) {
    on_sim(Options::default(), |t, sim| {
        let mut scene = Scene::new(t)?;
        let before = scene.observe(t)?;
        operation(t, &mut scene).unwrap_or_else(|error| panic!("{name}: {error}"));
        let (after, mut failures) = (scene.observe(t)?, 0);
        fail_each_call(|arm, struck| {
            scene = Scene::new(t)?;
            arm(sim);
            let outcome = operation(t, &mut scene);
            let has_struck = struck(sim);
            assert!(has_struck || outcome.is_ok(), "{name}: {outcome:?}");
            failures += usize::from(has_struck);
            let Err(error) = outcome else {
                assert_eq!(scene.observe(t)?, after, "{name}");
                return Ok(());
            };
            assert_eq!(error.code(), Some(FAILURE), "{name}: {error}");
            let left =
                scene.observe(t).unwrap_or_else(|later| panic!("{name}: {error}, then {later}"));
            if leaves == Leaves::Nothing || left != after {
                assert_eq!(left, before, "{name}: {error}");
            }
            operation(t, &mut scene)
                .unwrap_or_else(|later| panic!("{name}: {error}, then {later}"));
            assert_eq!(scene.observe(t)?, after, "{name}, after {error}");
            Ok(())
        })?;
        assert!(failures > 0, "{name} does not call the driver");
        Ok(())
    });
}

/// Each operation may use the rig and the scene by the names that come first.
macro_rules! sweep {
    ($t:ident, $s:ident, $leaves:ident: $($operation:expr;)+) => {$(
        #[allow(unused_variables)]
        sweep(stringify!($operation), Leaves::$leaves, &|$t, $s| $operation.map(drop));
    )+};
}

#[test]
fn making_and_reading_objects() {
    sweep! { t, s, Nothing:
        t.context.device_name().map(|name| s.note(name));
        t.context.trim();
        Stream::new(&t.context);
        Stream::non_blocking(&t.context);
        Stream::with_priority(&t.context, Priority(1));
        t.context.memory_cached();
        s.other.peek();
        t.fan(8, Operation::empty()).and_then(|(graph, _)| graph.instantiate());
        Event::new(&t.context);
        Event::timed(&t.context);
        Graph::new(&t.context);
        Module::from_ptx(&t.context, PTX);
        // SAFETY: NVIDIA's assembler wrote it.
        unsafe { Module::from_binary(&t.context, include_bytes!("../kernels/sample.sm_90.cubin")) };
        t.kernels.module.kernel::<(DevicePtr<u32>, u32)>("fold");
        DeviceBuffer::<u32>::zeroed(&t.context, 1).map(|new| s.other = new);
        DeviceBuffer::from_slice(&t.context, &[4]).map(|new| s.other = new);
        DeviceBuffer::from_slice(&t.context, &vec![4u8; 1 << 20]).and_then(|large| large.to_vec());
        // SAFETY: nothing reads it.
        unsafe { DeviceBuffer::<u32>::uninit(&t.context, 1) };
        // None of this size is cached.
        t.context.trim().and_then(|()| PinnedBuffer::<u8>::zeroed(&t.context, 1000));
        t.context.trim().and_then(|()| PinnedBuffer::from_slice(&t.context, &[1u8; 1000]));
        t.context.trim().and_then(|()| PinnedView::zeroed(&t.context, ElementType::F16, &[50, 9]));
        PinnedBuffer::pin(&t.context, &mut vec![1u8; 9])
            .and_then(|mut pinned| pinned.unpin())
            .map(|vec| s.note(vec));
        PinnedBuffer::pin_read_only(&t.context, &b"constant"[..])
            .and_then(|pinned| pinned.read().map(|bytes| s.note(&*bytes)));
        PinnedBuffer::pin_writable(&t.context, vec![1u8; 9]);
        {
            let start = std::ptr::with_exposed_provenance_mut(s.pinned.address() as usize);
            // SAFETY: the owner keeps it pinned, and the new buffer is not used.
            unsafe { PinnedBuffer::<u32>::from_raw(&t.context, start, 1, Custody::Borrowed(s.pinned.clone())) }
        };
        s.other.to_vec().map(|words| s.note(words));
        s.graph.params(&s.nodes.kernel);
        s.exec.params(&s.nodes.kernel);
        s.graph.to_dot();
        s.replay.to_dot();
        s.child.as_raw();
    }
}

#[test]
fn opening_a_context() {
    fail_each_call(|arm, struck| {
        let sim = cuda_suite::simulator(Options::default());
        arm(&sim);
        let opened = Context::with_driver(sim.driver(), 0);
        assert!(struck(&sim) || opened.is_ok());
        let context = opened.or_else(|_| Context::with_driver(sim.driver(), 0))?;
        let (wide, stream) = (DeviceBuffer::zeroed(&context, 1)?, Stream::new(&context)?);
        stream.submit(Fill::new(&wide, 7u64)?)?;
        assert_eq!(wide.to_vec()?, [7]);
        drop((wide, stream, context));
        cuda_suite::await_nothing_left(&sim);
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_layer_below() {
    use handles::{DeviceMemory, Teardown, UserObject};
    let instantiate = |graph: &handles::GraphEditor<'_>| {
        Ok(handles::Executable::instantiate(graph, CUgraphInstantiate_flags(0), Teardown::AtOnce)?)
    };
    let graph = |t: &Rig| handles::Graph::new(t.context.handle());
    sweep! { t, s, Nothing:
        t.context.handle().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        t.kernels.fold.handle().attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
        DeviceMemory::from_bytes(t.context.handle(), &[1]).and_then(|new| new.copy_to(0, &mut [0]));
        graph(t)?.edit(|graph| graph.attach(s.other.owner()).and_then(|_| graph.try_clone()));
        UserObject::new(t.context.handle(), s.other.owner())
            .and_then(|object| graph(t)?.edit(|graph| graph.retain(&object)));
        graph(t)?.edit(instantiate).and_then(|mut exec| {
            exec.edit(&graph(t)?, |exec| Ok(exec.update()?))?;
            exec.upload(t.stream.handle())?;
            // SAFETY: the graph uses no pinned memory and no callback.
            unsafe { exec.launch(t.stream.handle(), &[]) }
        });
        t.stream.handle().is_capturing();
        t.stream.handle().record(s.events[0].handle());
        t.stream.handle().wait_for(s.events[0].handle());
        t.stream.handle().begin_capture(CaptureMode::Global).and_then(|capture| {
            t.stream.submit(t.kernels.fold(&s.state, 1))?;
            t.stream.handle().at_capture_point(|_| Ok(()))?;
            capture.end()
        });
    }
}

#[test]
fn submitting_and_waiting() {
    let poll = |completion: Completion| loop {
        let mut task = task::Context::from_waker(task::Waker::noop());
        if let task::Poll::Ready(outcome) = pin!(completion.clone()).poll(&mut task) {
            break outcome;
        }
    };
    let queued = |t: &Rig| t.stream.submit(Operation::empty());
    sweep! { t, s, Nothing:
        t.stream.submit(t.kernels.fold(&s.state, 1));
        t.stream.submit(t.kernels.fold(&s.pinned, 1).priority(Priority(1)));
        t.stream.submit(Hopper::load(&t.context)?
            .report("shared_size", Grid::new(1, 1).with_shared_bytes(100_000), &s.state)?);
        t.stream.submit(Fill::new(&s.state, 4)?);
        t.stream.submit(Fill::rows(&s.state, 4, Rows { count: 1, width: 1, stride: 1 })?);
        t.stream.submit(Transfer::new(&s.other, &s.pinned)?);
        t.stream.submit(Transfer::snapshot(&[3], &s.state)?);
        t.stream.submit({
            let pinned = s.pinned.clone();
            HostCall::new(move |host| Ok(host.write(&pinned, &[8])?)).writes(&s.pinned)
        });
        t.stream.record(&s.events[0]);
        t.stream.wait_for(&s.events[0]);
        t.stream.synchronize();
        s.events[0].wait();
        s.events[0].is_done();
        s.events[1].elapsed_since(&s.events[0]);
        queued(t).and_then(|()| t.stream.completion()?.wait());
        queued(t).and_then(|()| t.stream.completion()?.wait_timeout(Duration::MAX));
        queued(t).and_then(|()| poll(t.stream.completion()?));
    }
    let written = |t: &Rig, s: &Scene| t.stream.submit(Fill::new(&s.pinned, 0)?);
    sweep! { t, s, Nothing:
        written(t, s).and_then(|()| s.pinned.read());
        written(t, s).and_then(|()| s.pinned.try_write());
        written(t, s).and_then(|()| view(&s.pinned)?.write().map(drop));
        written(t, s).and_then(|()| view(&s.pinned)?.try_read().map(drop));
    }
}

#[test]
fn editing_a_graph() {
    let clustered = |t: &Rig, s: &Scene| {
        let grid = Grid::new(2, 1).with_cluster(2);
        Ok::<_, Error>(
            Hopper::load(&t.context)?.report("cluster_size", grid, &s.state)?.priority(Priority(1)),
        )
    };
    sweep! { t, s, Nothing:
        s.graph.add(t.kernels.fold(&s.state, 8), &[&s.nodes.copy]);
        s.graph.add(t.kernels.fold(&s.state, 8).cooperative(), &[&s.nodes.copy]);
        clustered(t, s).and_then(|launch| s.graph.add(launch, &[&s.nodes.copy]));
        s.graph.add(HostCall::new(|_| Ok(())), &[&s.nodes.copy]);
        s.graph.add(EventRecord::new(&s.events[0]), &[&s.nodes.copy]);
        s.graph.embed(&s.child, &[&s.nodes.copy]);
        s.graph.update_node(&s.nodes.kernel, t.kernels.fold(&s.state, 8));
        clustered(t, s).and_then(|launch| s.graph.update_node(&s.nodes.kernel, launch));
        // SAFETY: the kernel folds any value.
        s.graph.change_node(&s.nodes.kernel, unsafe { Change::new().arg::<u32>(1, 8) });
        s.graph.change_node(&s.nodes.copy, Change::new().pageable_source([8u32]));
        s.graph.change_node(&s.nodes.fill, Change::new().value(8u32));
        s.graph.update_child(&s.nodes.child, &s.child);
        s.graph.remove(&s.nodes.copy);
        s.graph.add_edge(&s.nodes.fill, &s.nodes.copy, EdgeKind::Completion);
        s.graph.try_clone().map(|clone| s.graph = clone);
        s.graph.try_clone().and_then(|mut clone| {
            // SAFETY: nothing reads it.
            unsafe { clone.allocate_uninit::<u32>(1, &[]) }.map(|_| s.graph = clone)
        });
    }
}

/// These take several calls, and so work on a graph of their own, which replaces the scene's.
#[test]
fn building_graphs_with_conditions_allocations_and_captures() {
    let branching = |t: &Rig, s: &Scene, add: &dyn Fn(&mut Graph, &Condition) -> Result<Node>| {
        let mut graph = Graph::new(&t.context)?;
        let condition = graph.condition("zero", 0)?;
        let body = add(&mut graph, &condition)?;
        graph.add(t.kernels.fold(&s.state, 8), &[&body])?;
        graph.instantiate()?.launch(&t.stream)
    };
    sweep! { t, s, Nothing:
        branching(t, s, &|graph, zero| Ok(graph.add_if(zero, &[])?.1));
        branching(t, s, &|graph, zero| Ok(graph.add_if_else(zero, &[])?.1[1].clone()));
        branching(t, s, &|graph, zero| Ok(graph.add_while(zero, &[])?.1));
        branching(t, s, &|graph, zero| Ok(graph.add_switch(zero, 2, &[])?.1.remove(0)));
        Graph::new(&t.context).and_then(|mut graph| {
            let (scratch, ready) = graph.allocate::<u32>(1, &[])?;
            graph.allocate::<u32>(1, &[])?;
            graph.add(Transfer::new(&scratch, &s.other)?, &[&ready])?;
            graph.free(&scratch, &[])?;
            graph.instantiate()?.launch(&t.stream)
        });
        Graph::capture(&t.context, |capture| {
            let side = capture.fork()?;
            side.submit(Fill::new(&s.other, 3)?)?;
            capture.embed(&s.child)?;
            capture.stream().record(&s.events[0])?;
            side.stream().wait_for(&s.events[0])?;
            copy(&[5], &s.pinned, Some(side.stream()))?;
            t.kernels.foreign_fold(capture, &s.state, 1)?;
            Ok(capture.join(&side)?)
        })
        .map(|(graph, ())| s.graph = graph);
        Graph::capture_with(&t.context, CaptureOptions::new().on(&t.stream), |_| {
            Ok(t.stream.submit(t.kernels.fold(&s.state, 8))?)
        })
        .map(|(graph, ())| s.graph = graph);
    }
}

#[test]
fn an_edge_that_fails_to_go_stays() {
    on_sim(Options::default(), |t, sim| {
        fail_each_call(|arm, struck| {
            let Scene { mut graph, nodes, .. } = Scene::new(t)?;
            graph.add_edge(&nodes.fill, &nodes.copy, EdgeKind::Completion)?;
            graph.add_edge(&nodes.kernel, &nodes.copy, EdgeKind::Completion)?;
            arm(sim);
            let removed = graph.remove_edge(&nodes.fill, &nodes.copy);
            assert!(struck(sim) || removed.is_ok());
            assert_eq!(graph.dependencies(&nodes.copy)?.contains(&nodes.fill), removed.is_err());
            assert_eq!(graph.remove_edge(&nodes.fill, &nodes.copy).is_ok(), removed.is_err());
            Ok(())
        })
    });
}

#[test]
fn making_and_changing_an_executable() {
    let changed = |t: &Rig, s: &Scene| {
        let mut twin = s.graph.try_clone()?;
        twin.update_node(&twin.find(&s.nodes.kernel)?, t.kernels.fold(&s.state, 8)).map(|()| twin)
    };
    sweep! { t, s, Nothing:
        s.child.instantiate().map(|exec| s.exec = exec);
        s.child.instantiate_with(InstantiateOptions::new().upload(&t.stream)).map(|exec| s.exec = exec);
        s.exec.launch(&t.stream);
        s.exec.upload(&t.stream);
        s.exec.update_node(&s.nodes.kernel, t.kernels.fold(&s.other, 8));
        s.exec.update_node(&s.nodes.copy, Transfer::new(&s.other, &s.pinned)?);
        s.exec.change_node(&s.nodes.fill, Change::new().value(8u32));
        s.exec.set_enabled(&s.nodes.kernel, false);
        s.exec.update_child(&s.nodes.child, &s.child);
        changed(t, s).and_then(|twin| s.exec.update(&twin));
        changed(t, s).and_then(|twin| s.exec.update_or_rebuild(&twin));
        s.exec.update_or_rebuild(&s.child);
    }
}

#[test]
fn building_and_changing_a_replay() {
    let set = |s: &mut Scene, parameter, value| {
        // SAFETY: the kernel folds any value.
        unsafe { s.replay.rebind().set(parameter, value) }.apply()
    };
    let budget = CacheBudget { replays: 1, bytes: usize::MAX };
    sweep! { t, s, Nothing:
        s.replay.instance().map(|instance| s.replay = instance);
        set(s, s.keys.value, 8);
        set(s, s.keys.in_block, 8);
        s.replay.rebind().swap(s.keys.source, &s.other.clone().into()).apply();
        s.replay.rebind().swap(s.keys.source, &s.pinned.clone().into()).apply();
        s.replay.write(s.keys.input, &[8]);
        s.replay.launch(&t.stream);
        s.replay.prepare_resume(LABEL);
        ReplayCache::new(budget).get_or_build(&1, || Ok((s.replay.instance()?, ())));
    }
    sweep! { t, s, AllOrNothing:
        s.replay.launch_with_outputs(&t.stream);
        s.replay.write(s.keys.input, &[0]).and_then(|()| s.replay.resume(LABEL, &t.stream));
    }
}

#[test]
fn importing_a_block() {
    sweep! { t, s, Nothing:
        Library::load(&t.context).and_then(|library| {
            let (state, catalog) = (s.state.clone(), Library::ptx());
            // SAFETY: the buffer is declared, and `mix` writes only its first tensor.
            let record = move |capture: &Capture, _: &Values| unsafe {
                library.record(capture, Some(&catalog), |calls, work| {
                    work.writes(&state);
                    let row = calls.mixed(1, tensor(&state), 1)?;
                    Ok(calls.copy(tensor(&state), row).and(calls.free(row))?)
                })
            };
            let replay = Replay::builder(&t.context).program(|p| p.capture("model", record))?;
            replay.check_pointers()
        });
    }
}

#[test]
fn copying() {
    let file = TempFile::with_tensors(&[("a", "U32", &[1], &[8, 0, 0, 0])]);
    let (file, long) = (TensorFile::open(&file).unwrap(), vec![8u32; 40_000]);
    let overlapping = |t: &Rig, s: &Scene, stream| {
        let words = DeviceBuffer::from_slice(&t.context, &[1u32, 2, 3])?;
        copy(&words.slice(..2)?, &words.slice(1..)?, stream)?;
        copy(&words.slice(2..)?, &s.state, stream)
    };
    for has_stream in [false, true] {
        let stream = |t: &Rig| has_stream.then(|| t.stream.clone());
        sweep! { t, s, AllOrNothing:
            copy(&[8], &s.state, stream(t).as_ref());
            copy(&s.other, &mut [0], stream(t).as_ref());
            copy(&s.other, &s.state, stream(t).as_ref());
            copy(convert(&[8.0f32]), &s.state, stream(t).as_ref());
            copy(convert(&s.other), &mut [0.0f32], stream(t).as_ref());
            copy(&s.other, &s.pinned, stream(t).as_ref());
            copy(file.tensor("a")?.view()?.typed::<u32>()?, &s.state, stream(t).as_ref());
            copy(&long, &DeviceBuffer::zeroed(&t.context, long.len())?, stream(t).as_ref());
            {
                let (mut batch, spare) = (Batch::new(), t.word(0)?);
                batch.add(&[8], &s.state)?;
                batch.add(&s.other, &spare)?;
                batch.run_with_progress(stream(t).as_ref(), drop)
            };
            {
                let (mut batch, spare) = (Batch::new(), DeviceBuffer::zeroed(&t.context, 9)?);
                batch.add(&[8], &s.state)?;
                batch.add(&[8], &spare.slice(8..)?)?;
                (0..8).try_for_each(|at| batch.add(&s.other, &spare.slice(at..=at)?))?;
                batch.run(stream(t).as_ref())
            };
            {
                let columns = view(&[7u32, 8, 9, 10])?.reshape(&[2, 2])?.transpose();
                transfer::copy_linear(columns, 2..3, &s.state, 0, transfer::Order::RowMajor, stream(t).as_ref())
            };
        }
    }
    sweep! { t, s, AllOrNothing:
        overlapping(t, s, None);
        transfer::pin_scope(&t.context, |scope| Ok(copy(scope.pin(&long[..1])?, &s.state, Some(&t.stream))?));
        file.load(&t.context);
    }
}

#[test]
fn loading_the_kernels_of_copies() {
    fail_each_call(|arm, struck| {
        on_sim(Options::default(), |t, sim| {
            arm(sim);
            let loaded = transfer::load_kernels(&t.context);
            assert!(struck(sim) || loaded.is_ok());
            let word = t.word(0)?;
            copy(convert(&DeviceBuffer::from_slice(&t.context, &[8u8])?), &word, None)?;
            assert_eq!(word.to_vec()?, [8]);
            Ok(())
        });
        Ok(())
    })
    .unwrap();
}
