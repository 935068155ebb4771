//! Contexts and threads.

use std::{ptr, thread};

use cuda_graph::{
    nvrtc::{Compiled, Source},
    sys::CUcontext,
    *,
};
use cuda_suite::{Rig, refused, run};

fn current(context: &Context) -> CUcontext {
    let mut current = ptr::null_mut();
    // SAFETY: `current` is a valid place.
    unsafe { context.handle().driver().cuCtxGetCurrent(&mut current) }.unwrap();
    current
}

#[test]
fn calls_work_on_any_thread_and_leave_its_context_as_it_was() {
    run(|t| {
        let work = || -> Result<usize> {
            let state = t.word(0)?;
            let (mut exec, node) = t.exec_of(t.kernels.fold(&state, 1))?;
            exec.update_node(&node, t.kernels.fold(&state, 2))?;
            exec.launch(&t.stream)?;
            assert_eq!(state.to_vec()?, [2]);
            assert!(Module::from_ptx(&t.context, ".version of nothing .entry").is_err());
            Ok(current(&t.context).addr())
        };
        assert_eq!(thread::scope(|scope| scope.spawn(work).join().unwrap())?, 0);
        assert_eq!(t.context.handle().enter(|_| work())?, t.context.handle().as_raw().addr());
        assert!(current(&t.context).is_null());
        Ok(())
    });
}

#[test]
fn opening_a_device_twice_gives_the_same_context() {
    run(|t| {
        let driver = t.context.handle().driver();
        let again = Context::with_driver(driver, 0)?;
        assert_eq!(again, t.context);
        let state = DeviceBuffer::zeroed(&again, 1)?;
        t.stream.submit(t.kernels.fold(&state, 3))?;
        assert_eq!(state.to_vec()?, [3]);
        for ordinal in [1000, usize::MAX] {
            let phrases = [&format!("open device {ordinal}")[..], "only devices 0 to"];
            refused(Context::with_driver(driver, ordinal), ErrorKind::InvalidArgument, &phrases);
        }
        Ok(())
    });
}

#[test]
fn an_operand_of_another_context_is_refused_everywhere() {
    run(|t| {
        let wrong = |result, phrase| drop(refused(result, ErrorKind::WrongContext, &[phrase]));
        let foreign = Rig::foreign()?;
        let (ours, theirs) = (t.word(0)?, foreign.word(0)?);
        let (mut graph, node) = t.graph_of(t.kernels.fold(&ours, 1))?;
        let mut exec = graph.instantiate()?;

        for (launch, phrase) in [
            (t.kernels.fold(&theirs, 2), "its operands belong to different contexts"),
            (t.kernels.fold(&ours, 2).reads(&theirs), "its operands belong to different contexts"),
            (foreign.kernels.fold(&theirs, 2), "an operand belongs to another context"),
        ] {
            wrong(t.stream.submit(&launch), phrase);
            wrong(graph.add(&launch, &[]).map(drop), phrase);
            wrong(graph.update_node(&node, &launch), phrase);
            wrong(exec.update_node(&node, &launch), phrase);
        }
        wrong(Transfer::new(&ours, &theirs).map(drop), "the destination");
        wrong(t.stream.submit(Fill::new(&theirs, 1)?), "an operand");
        let pinned = PinnedBuffer::<u8>::zeroed(&foreign.context, 1)?;
        wrong(t.stream.submit(HostCall::new(|_| Ok(())).reads(&pinned)), "an operand");
        wrong(exec.launch(&foreign.stream), "the stream");
        wrong(exec.update(&foreign.graph_of(foreign.kernels.fold(&theirs, 1))?.0), "the graph");
        let event = Event::timed(&foreign.context)?;
        wrong(t.stream.record(&event), "an event");
        wrong(t.stream.wait_for(&event), "an event");
        wrong(Event::timed(&t.context)?.elapsed_since(&event).map(drop), "the earlier event");

        exec.launch(&t.stream)?;
        assert_eq!((ours.to_vec()?, theirs.to_vec()?), (vec![1], vec![0]));
        Ok(())
    });
}

/// The compiler makes this check.
const _: () = {
    const fn send_and_sync<T: Send + Sync>() {}
    send_and_sync::<(Context, Stream, Event, Completion, Module, Kernel<(DevicePtr<f32>,)>)>();
    send_and_sync::<(DeviceBuffer<u8>, PinnedBuffer<u8>, ReadGuard<u8>, WriteGuard<u8>)>();
    send_and_sync::<(Operation, Launch, Transfer, Fill, HostCall, Graph, Node, Executable)>();
    send_and_sync::<(AnyBuffer<u8>, GraphBuffer<u8>, EventRecord, EventWait, Change, NodeParams)>();
    send_and_sync::<(Capture, CaptureOptions, InstantiateOptions, Edge, Applied, ReplayBuilder)>();
    send_and_sync::<(Replay, Parameter<f32>, Input<u8>, Output<u8>, Step, Completion<Outputs>)>();
    send_and_sync::<(Condition, flow::Word, flow::Sequence, flow::Branches, flow::Status)>();
    send_and_sync::<(ReplayCache<u32>, CacheBudget, CacheStats, Custody<()>, Foreign<()>)>();
    send_and_sync::<(Source, Compiled)>();
    send_and_sync::<(transfer::PinScope, transfer::View<u8, transfer::Pinned>)>();
    send_and_sync::<(transfer::View<u8, transfer::PinnedMut>, transfer::ViewGuardMut<u8>)>();
    send_and_sync::<(Owner, Error, sys::Driver, sys::Error, cuda_sim::Sim)>();
    send_and_sync::<(handles::Graph, handles::Executable, handles::UserObject, handles::Attachment)>(
    );
    send_and_sync::<(handles::Function, handles::Callback, handles::HostEffects, handles::Access)>(
    );
};
