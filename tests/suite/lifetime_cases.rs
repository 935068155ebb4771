//! Lifetime faults that users of other CUDA libraries have met.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    thread,
};

use cuda_graph::{
    DeviceBuffer, ErrorKind, Fill, Graph, HostCall, PinnedBuffer, Stream, Transfer, flush,
};
use cuda_suite::{Kernels, Probe, refused, run};

#[test]
fn a_replaced_workspace_serves_the_older_graphs_and_goes_with_the_last() {
    run(|t| {
        let log = t.log()?;
        let record = |workspace: &DeviceBuffer<u32>, value| {
            let (mut graph, fill) = t.graph_of(Fill::new(workspace, value)?)?;
            graph
                .add(t.kernels.append(&log, &workspace.slice(workspace.len() - 1..)?), &[&fill])?;
            graph.instantiate()
        };
        let mut workspace = DeviceBuffer::zeroed(&t.context, 1000)?;
        let (first, second) = (record(&workspace, 1)?, record(&workspace, 2)?);
        workspace = DeviceBuffer::zeroed(&t.context, 5000)?;
        let third = record(&workspace, 3)?;
        // This would take the old workspace's place, were that free.
        flush()?;
        let bystander = DeviceBuffer::<u32>::zeroed(&t.context, 1000)?;

        [&first, &third, &second, &first].iter().try_for_each(|exec| exec.launch(&t.stream))?;
        assert_eq!(t.entries(&log)?, [1, 3, 2, 1]);
        assert_eq!(bystander.to_vec()?, [0; 1000]);
        let all = t.device_bytes();
        drop(first);
        assert_eq!(t.device_bytes(), all);
        drop(second);
        t.await_device_bytes(all - 4000);
        Ok(())
    });
}

#[test]
fn a_struct_of_a_graph_and_its_buffers_drops_in_any_order_on_another_thread() {
    run(|t| {
        let mut rng = fastrand::Rng::with_seed(2);
        for round in 0..24 {
            let (kernels, stream) = (Kernels::load(&t.context)?, Stream::new(&t.context)?);
            let (input, scratch) = (PinnedBuffer::from_slice(&t.context, &[round])?, t.word(0)?);
            let output = PinnedBuffer::zeroed(&t.context, 1)?;
            let (mut graph, upload) = t.graph_of(Transfer::new(&input, &scratch)?)?;
            let step = graph.add(kernels.fold(&scratch, 1), &[&upload])?;
            graph.add(Transfer::new(&scratch, &output)?, &[&step])?;
            let exec = graph.instantiate()?;
            let gate = t.gate_on(&stream)?;
            exec.launch(&stream)?;

            let mut fields: [Box<dyn Send>; 7] = [
                Box::new(kernels),
                Box::new(stream),
                Box::new(input),
                Box::new(scratch),
                Box::new(graph),
                Box::new((upload, step)),
                Box::new(exec),
            ];
            rng.shuffle(&mut fields);
            let drop_each = |field| flush().map(|()| drop(field));
            thread::spawn(move || fields.into_iter().try_for_each(drop_each)).join().unwrap()?;
            flush()?;
            gate.open();
            assert_eq!(*output.read()?, [3 * round + 1]);
            // Under compute-sanitizer, an unload that met the next gate would block everything.
            t.await_device_bytes(0);
            t.context.trim()?;
        }
        Ok(())
    });
}

#[test]
fn an_upload_from_a_temporary_vec_arrives_at_every_replay() {
    run(|t| {
        let buffer = DeviceBuffer::<u32>::zeroed(&t.context, 10_000)?;
        let mut temporary: Vec<u32> = (0..10_000).collect();
        let (exec, _) = t.exec_of(Transfer::snapshot(&temporary, &buffer)?)?;
        temporary.fill(u32::MAX);
        drop(temporary);
        for _ in 0..3 {
            flush()?;
            let _bystander = PinnedBuffer::<u32>::zeroed(&t.context, 10_000)?;
            t.stream.submit(Fill::new(&buffer, 0)?)?;
            exec.launch(&t.stream)?;
            assert!(buffer.to_vec()?.into_iter().eq(0..10_000));
        }
        Ok(())
    });
}

#[test]
fn a_callback_runs_at_each_replay_and_is_dropped_once_after_the_last() {
    run(|t| {
        let (runs, (probe, owner)) = (Arc::new(AtomicU32::new(0)), Probe::new());
        let theirs = runs.clone();
        let (exec, _) = t.exec_of(HostCall::new(move |_| {
            let _captured = &owner;
            theirs.fetch_add(1, SeqCst);
            Ok(())
        }))?;
        (0..99).try_for_each(|_| exec.launch(&t.stream))?;
        t.stream.synchronize()?;
        let gate = t.gate()?;
        exec.launch(&t.stream)?;
        drop(exec);
        probe.assert_held();
        assert_eq!(runs.load(SeqCst), 99);

        gate.open();
        probe.assert_cleaned_up();
        assert_eq!(runs.load(SeqCst), 100);
        Ok(())
    });
}

#[test]
fn a_callbacks_panic_is_an_error_from_the_next_wait() {
    run(|t| {
        let (runs, state) = (AtomicU32::new(0), t.word(0)?);
        let callback = HostCall::new(move |_| match runs.fetch_add(1, SeqCst) {
            1 => std::panic::resume_unwind(Box::new("the second run")),
            _ => Ok(()),
        });
        let mut graph = Graph::new(&t.context)?;
        let first = graph.add(callback.label("report"), &[])?;
        graph.add(t.kernels.fold(&state, 1), &[&first])?;
        let exec = graph.instantiate()?;
        let replay = || exec.launch(&t.stream).and_then(|()| t.stream.synchronize());

        replay()?;
        let phrase = "host callback `report` panicked: the second run";
        assert_eq!(refused(replay(), ErrorKind::CallbackFailed, &[phrase]).label(), Some("report"));
        replay()?;
        assert_eq!(state.to_vec()?, [cuda_suite::folded(0, [1, 1, 1])]);
        Ok(())
    });
}

#[test]
fn a_completion_that_is_dropped_or_forgotten_frees_nothing_early() {
    // A forgotten completion keeps its stream and context for good, so the rig cannot check for
    // leaks. The memory is checked here.
    let context = cuda_graph::Context::with_driver(&cuda_suite::test_driver(), 0).unwrap();
    let test = |get_rid_of: fn(_)| -> cuda_suite::Outcome {
        let t = cuda_suite::Rig::new(&context)?;
        let device = DeviceBuffer::<u32>::zeroed(&context, 4096)?;
        let pinned = PinnedBuffer::<u32>::zeroed(&context, 4096)?;
        let gate = t.gate()?;
        t.stream.submit(Fill::new(&device, 0xBAD)?)?;
        t.stream.submit(Transfer::new(&device, &pinned)?)?;
        get_rid_of(t.stream.completion()?);
        drop((device, pinned));
        assert_eq!(t.device_bytes(), 4 * 4096);

        let later_device = DeviceBuffer::<u32>::zeroed(&context, 4096)?;
        let later_pinned = PinnedBuffer::<u32>::zeroed(&context, 4096)?;
        gate.open();
        t.stream.synchronize()?;
        assert_eq!(later_device.to_vec()?, [0; 4096]);
        assert_eq!(*later_pinned.read()?, [0; 4096]);
        drop((later_device, later_pinned));
        t.await_device_bytes(0);
        Ok(())
    };
    test(drop).unwrap();
    // Under compute-sanitizer, an unload that met the next gate would block everything.
    context.trim().unwrap();
    test(mem::forget).unwrap();
}

#[test]
fn one_pinned_input_refilled_while_the_stream_lags_is_seen_in_order() {
    run(|t| {
        let (input, staged, log) = (PinnedBuffer::zeroed(&t.context, 1)?, t.word(0)?, t.log()?);
        let (mut graph, upload) = t.graph_of(Transfer::new(&input, &staged)?)?;
        graph.add(t.kernels.append(&log, &staged), &[&upload])?;
        let exec = graph.instantiate()?;

        input.write()?[0] = 1;
        for step in 2..=8 {
            let gate = t.gate()?;
            exec.launch(&t.stream)?;
            assert!(input.try_write()?.is_none());
            // The refill races with the end of the lag.
            thread::scope(|scope| {
                scope.spawn(|| gate.open());
                input.write().map(|mut input| input[0] = step)
            })?;
        }
        exec.launch(&t.stream)?;
        assert_eq!(t.entries(&log)?, [1, 2, 3, 4, 5, 6, 7, 8]);
        Ok(())
    });
}
