//! The cleanup thread: what runs on it, and what it survives.

use std::sync::{Arc, mpsc};

use cuda_graph::{ErrorKind, Owner, PinnedBuffer, flush, handles};
use cuda_suite::{Kernels, Probe, refused, run};

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn on_drop(action: impl FnMut() + Send + Sync + 'static) -> Owner {
    Owner::new(Arc::new(OnDrop(action)))
}

#[test]
fn a_destructor_inside_a_driver_call_leaves_the_release_to_the_cleanup_thread() {
    run(|t| {
        let (graph, (probe, owner)) = (handles::Graph::new(t.context.handle())?, Probe::new());
        // Its release calls the driver, which a destructor must not.
        let buffer = t.word(0)?;
        graph.edit(|graph| graph.attach((owner, buffer)))?;
        // The driver runs the destructor on this thread, inside `cuGraphDestroy`.
        assert_eq!(graph.close()?, handles::Closed::Destroyed);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_flush_waits_for_what_is_released_in_turn() {
    run(|t| {
        let mut nested = Owner::new(Arc::new(t.word(0)?));
        for _ in 0..100 {
            let graph = t.graph_of(t.kernels.fold(&t.word(0)?, 1).keep(nested))?;
            nested = Owner::new(Arc::new(graph));
        }
        assert_eq!(t.device_bytes(), 101 * 4);
        drop(nested);
        flush()?;
        assert_eq!(t.context.memory_in_use().device, 0);
        Ok(())
    });
}

#[test]
fn owners_whose_drops_panic_cost_the_others_nothing() {
    run(|t| {
        let (probe, owner) = Probe::new();
        let bomb = || on_drop(|| std::panic::resume_unwind(Box::new("a drop panics")));
        drop(t.graph_of(t.kernels.fold(&t.word(0)?, 1).keep(bomb()).keep(bomb()).keep(owner))?);
        probe.assert_cleaned_up();

        let payload = OnDrop(|| std::panic::resume_unwind(Box::new("a payload panics")));
        drop(handles::UserObject::new(t.context.handle(), payload)?);
        let (probe, owner) = Probe::new();
        drop(handles::UserObject::new(t.context.handle(), owner)?);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn an_owners_drop_can_use_the_library_but_not_block() {
    run(|t| {
        let (sender, results) = mpsc::channel();
        let (stream, kernels, state) = (t.stream.clone(), t.kernels.clone(), t.word(0)?);
        let (theirs, pinned) = (state.clone(), PinnedBuffer::zeroed(&t.context, 1)?);
        let owner = on_drop(move || {
            stream.submit(kernels.fold(&theirs, 7)).unwrap();
            stream.submit(kernels.fold(&pinned, 1)).unwrap();
            let waits = [
                stream.synchronize(),
                stream.completion().unwrap().wait(),
                theirs.to_vec().map(drop),
                pinned.read().map(drop),
                flush(),
            ];
            sender.send(waits).unwrap();
        });
        let gate = t.gate()?;
        drop(t.graph_of(t.kernels.fold(&state, 1).keep(owner))?);
        for result in results.recv()? {
            refused(result, ErrorKind::WrongThread, &["cleanup thread"]);
        }
        gate.open();
        assert_eq!(state.to_vec()?, [7]);
        Ok(())
    });
}

#[test]
fn no_drop_waits_for_the_device_or_stalls_a_launch() {
    run(|t| {
        let (kernels, other) =
            (Kernels::load(&t.context)?, cuda_graph::Stream::non_blocking(&t.context)?);
        let idle_module = Kernels::load(&t.context)?;
        // More than an idle context keeps.
        let pinned = PinnedBuffer::<u8>::zeroed(&t.context, 257 << 20)?;
        let (exec, node) = t.exec_of(kernels.fold(&t.word(0)?, 1))?;
        let result = PinnedBuffer::zeroed(&t.context, 1)?;
        let gate = t.gate()?;
        exec.launch(&t.stream)?;
        drop((exec, node, kernels, pinned, idle_module, t.word(0)?));
        flush()?;
        other.submit(t.kernels.fold(&result, 4))?;
        assert_eq!(*result.read()?, [4]);
        gate.open();
        Ok(())
    });
}

#[test]
fn allocating_and_dropping_leave_a_global_capture_valid() {
    run(|t| {
        use cuda_graph::sys::CUstreamCaptureMode;

        let captured = cuda_graph::Stream::non_blocking(&t.context)?;
        let (context, raw) = (t.context.handle(), captured.handle().as_raw());
        let doomed =
            (t.exec_of(t.kernels.fold(&t.word(0)?, 1))?, cuda_graph::Event::new(&t.context)?);
        let closed = handles::PinnedMemory::zeroed(context, 64)?;
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is alive, and nothing is submitted to it.
        context.enter(|driver| Ok(unsafe { driver.cuStreamBeginCapture(raw, mode) }?))?;

        // No module goes here: compute-sanitizer waits for the context when one is unloaded.
        drop(doomed);
        assert_eq!(closed.close()?, handles::Closed::Destroyed);
        let made = (t.word(9)?, PinnedBuffer::<u8>::zeroed(&t.context, 1 << 20)?);
        flush()?;

        context.enter(|driver| {
            let mut graph = std::ptr::null_mut();
            // SAFETY: the stream is capturing, and the graph is ours.
            unsafe {
                driver.cuStreamEndCapture(raw, &mut graph)?;
                Ok(driver.cuGraphDestroy(graph)?)
            }
        })?;
        assert_eq!(made.0.to_vec()?, [9]);
        Ok(())
    });
}
