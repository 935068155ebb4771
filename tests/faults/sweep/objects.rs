//! Contexts, streams, events, modules and buffers.

use std::{pin::pin, ptr, task, time::Duration};

use cuda_graph::{
    sys::{CUdevice_attribute, CUfunction_attribute, CUgraphInstantiate_flags},
    transfer::{ElementType, PinnedView, view},
    *,
};
use cuda_suite::{Hopper, PTX, Rig};

use super::{Subject, Words, scene::Scene, sweep};

/// Timed, recorded and done.
type Events = [Event; 2];

impl Subject for Events {
    fn new(t: &Rig, _: &Words) -> Result<Self> {
        let events = [Event::timed(&t.context)?, Event::timed(&t.context)?];
        events.iter().try_for_each(|event| t.stream.record(event))?;
        t.stream.synchronize().map(|()| events)
    }
}

#[test]
fn making_and_reading_objects() {
    sweep! { t, w, s: (), Nothing:
        t.context.device_name().map(|name| w.note(name));
        t.context.trim();
        Stream::new(&t.context);
        Stream::non_blocking(&t.context);
        Stream::with_priority(&t.context, Priority(1));
        t.context.memory_cached();
        w.other.peek().map(|words| w.note(words));
        t.fan(8, Operation::empty()).and_then(|(graph, _)| graph.instantiate());
        Event::new(&t.context);
        Event::timed(&t.context);
        Graph::new(&t.context);
        Module::from_ptx(&t.context, PTX);
        Module::from_ptx_unchanged(&t.context, PTX);
        // SAFETY: NVIDIA's assembler wrote it.
        unsafe { Module::from_binary(&t.context, include_bytes!("../../kernels/sample.sm_90.cubin")) };
        t.kernels.module.kernel::<(DevicePtr<u32>, u32)>("fold");
        DeviceBuffer::<u32>::zeroed(&t.context, 1).map(|new| w.other = new);
        DeviceBuffer::from_slice(&t.context, &[4]).map(|new| w.other = new);
        DeviceBuffer::from_slice(&t.context, &vec![4u8; 1 << 20]).and_then(|large| large.to_vec());
        // SAFETY: nothing reads it.
        unsafe { DeviceBuffer::<u32>::uninit(&t.context, 1) };
        // None of this size is cached.
        t.context.trim().and_then(|()| PinnedBuffer::<u8>::zeroed(&t.context, 1000));
        t.context.trim().and_then(|()| PinnedBuffer::from_slice(&t.context, &[1u8; 1000]));
        t.context.trim().and_then(|()| PinnedView::zeroed(&t.context, ElementType::F16, &[50, 9]));
        PinnedBuffer::pin(&t.context, &mut vec![1u8; 9])
            .and_then(|mut pinned| pinned.unpin())
            .map(|vec| w.note(vec));
        PinnedBuffer::pin_read_only(&t.context, &b"constant"[..])
            .and_then(|pinned| pinned.read().map(|bytes| w.note(&*bytes)));
        PinnedBuffer::pin_writable(&t.context, vec![1u8; 9]);
        {
            let start = ptr::with_exposed_provenance_mut(w.pinned.address() as usize);
            // SAFETY: the owner keeps it pinned, and the new buffer is not used.
            unsafe { PinnedBuffer::<u32>::from_raw(&t.context, start, 1, Custody::Borrowed(w.pinned.clone())) }
        };
        w.other.to_vec().map(|words| w.note(words));
    }
    sweep! { t, w, s: Scene, Nothing:
        s.graph.params(&s.nodes.kernel);
        s.exec.params(&s.nodes.kernel);
        s.graph.to_dot();
        s.replay.to_dot();
        s.child.as_raw();
    }
}

#[test]
fn the_layer_below() {
    use handles::{DeviceMemory, Teardown, UserObject};
    let instantiate = |graph: &handles::GraphEditor<'_>| {
        Ok(handles::Executable::instantiate(graph, CUgraphInstantiate_flags(0), Teardown::AtOnce)?)
    };
    let graph = |t: &Rig| handles::Graph::new(t.context.handle());
    sweep! { t, w, s: Events, Nothing:
        t.context.handle().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        t.kernels.fold.handle().attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
        DeviceMemory::from_bytes(t.context.handle(), &[1]).and_then(|new| new.copy_to(0, &mut [0]));
        graph(t)?.edit(|graph| graph.attach(w.other.owner()).and_then(|_| graph.try_clone()));
        UserObject::new(t.context.handle(), w.other.owner())
            .and_then(|object| graph(t)?.edit(|graph| graph.retain(&object)));
        graph(t)?.edit(instantiate).and_then(|mut exec| {
            exec.edit(&graph(t)?, |exec| Ok(exec.update()?))?;
            exec.upload(t.stream.handle())?;
            // SAFETY: the graph uses no pinned memory and no callback.
            unsafe { exec.launch(t.stream.handle(), &[]) }
        });
        t.stream.handle().is_capturing();
        t.stream.handle().record(s[0].handle());
        t.stream.handle().wait_for(s[0].handle());
        t.stream.handle().begin_capture(CaptureMode::Global).and_then(|capture| {
            t.stream.submit(t.kernels.fold(&w.state, 1))?;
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
    sweep! { t, w, s: Events, Nothing:
        t.stream.submit(t.kernels.fold(&w.state, 1));
        t.stream.submit(t.kernels.fold(&w.pinned, 1).priority(Priority(1)));
        t.stream.submit(Hopper::load(&t.context)?
            .report("shared_size", Grid::new(1, 1).with_shared_bytes(100_000), &w.state)?);
        t.stream.submit(Fill::new(&w.state, 4)?);
        t.stream.submit(Fill::rows(&w.state, 4, Rows { count: 1, width: 1, stride: 1 })?);
        t.stream.submit(Transfer::new(&w.other, &w.pinned)?);
        t.stream.submit(Transfer::snapshot(&[3], &w.state)?);
        t.stream.submit({
            let pinned = w.pinned.clone();
            HostCall::new(move |host| Ok(host.write(&pinned, &[8])?)).writes(&w.pinned)
        });
        t.stream.record(&s[0]);
        t.stream.wait_for(&s[0]);
        t.stream.synchronize();
        s[0].wait();
        s[0].is_done();
        s[1].elapsed_since(&s[0]);
        queued(t).and_then(|()| t.stream.completion()?.wait());
        queued(t).and_then(|()| t.stream.completion()?.wait_timeout(Duration::MAX));
        queued(t).and_then(|()| poll(t.stream.completion()?));
    }
    let written = |t: &Rig, w: &Words| t.stream.submit(Fill::new(&w.pinned, 0)?);
    sweep! { t, w, s: (), Nothing:
        written(t, w).and_then(|()| w.pinned.read());
        written(t, w).and_then(|()| w.pinned.try_write());
        written(t, w).and_then(|()| view(&w.pinned)?.write().map(drop));
        written(t, w).and_then(|()| view(&w.pinned)?.try_read().map(drop));
    }
}

#[test]
fn compiling_a_module() {
    const TEXT: &str = "__global__ void store(unsigned *word) { *word = 8; }";
    sweep! { t, w, s: (), Nothing:
        Module::compile(&t.context, TEXT)?.kernel::<(DevicePtr<u32>,)>("store").and_then(|store| {
            // SAFETY: one thread touches the first element.
            t.stream.submit(unsafe { store.launch(Grid::new(1, 1), (&w.state,)) })
        });
    }
}

/// A block from `cuMemHostAlloc`, until it is adopted.
struct Block(Option<*mut u32>, Context);

impl Subject for Block {
    fn new(t: &Rig, _: &Words) -> Result<Self> {
        // SAFETY: the place is valid, and the new block has room for the word.
        let start = t.raw_handle(|driver, start| unsafe {
            driver.cuMemHostAlloc(start, 4, 0).map(|()| start.cast::<u32>().write(8))
        })?;
        Ok(Self(Some(start.cast()), t.context.clone()))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(start) = self.0 {
            // SAFETY: nothing has adopted it.
            self.1
                .handle()
                .enter(|driver| Ok(unsafe { driver.cuMemFreeHost(start.cast()) }?))
                .unwrap();
        }
    }
}

#[test]
fn adopting_and_releasing_memory() {
    sweep! { t, w, s: Block, Nothing:
        // SAFETY: the block is the buffer's alone once that exists.
        unsafe { PinnedBuffer::from_raw(&t.context, s.0.unwrap(), 1, Custody::Adopted(())) }
            .map(|adopted| (s.0, w.pinned) = (None, adopted));
    }
    sweep! { t, w, s: (), Nothing:
        {
            let pinned = PinnedBuffer::pin(&t.context, &mut vec![1u8; 9])?;
            drop((pinned, t.word(0)?, t.fan(8, Operation::empty())?.0.instantiate()?));
            t.context.trim()
        };
        {
            t.context.set_memory_budget(0);
            let made = PinnedBuffer::<u8>::zeroed(&t.context, 1000).and_then(|_| t.word(4));
            t.context.set_memory_budget(512 << 20);
            made.map(|new| w.other = new)
        };
    }
}
