//! Scenarios that end or ruin their process, or hold up its cleanup thread. The suite runs each in one of its own.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    env,
    pin::Pin,
    process,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    task::{self, Poll, Waker},
    thread,
    time::Duration,
};

use cuda_graph::*;
use cuda_suite::{
    Gate, OnDrop, Outcome, Probe, Rig, Traffic, eventually, on_sim, refused, test_driver,
};

/// Has a loop, a block, an input and an output, and a launch in flight.
fn launched_replay(rig: &Rig) -> Result<(Replay, Completion<Outputs>)> {
    let (mut plan, word) = (Replay::builder(&rig.context), rig.word(0)?);
    let (input, output) = (plan.input::<u32>("in", 1), plan.output::<u32>("out", 1));
    let fill = Fill::new(&word, 0)?;
    let mut replay = plan.program(|p| {
        p.do_while(&word, |p| p.capture("block", move |c, _| Ok(c.stream().submit(&fill)?)))?;
        p.add(move |v| Transfer::new(v.input(input)?, v.output(output)?))
    })?;
    replay.launch_with_outputs(&rig.stream).map(|completion| (replay, completion))
}

/// It exits without unwinding, with launches in flight, and while other threads have replays.
fn exit_abruptly(rig: Rig) -> Outcome {
    static READY: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static LOCAL: RefCell<Vec<Replay>> = const { RefCell::new(Vec::new()) });

    let kept = [launched_replay(&rig)?, launched_replay(&rig)?];
    for (replay, _) in kept {
        thread::spawn(move || {
            LOCAL.with_borrow_mut(|all| all.push(replay));
            READY.fetch_add(1, SeqCst);
            loop {
                thread::park();
            }
        });
    }
    let (slow, gate) = (OnDrop::new(|| thread::sleep(Duration::from_millis(100))), rig.gate()?);
    rig.stream.submit(HostCall::new(|_| Ok(())).keep(Arc::new(slow)))?;
    let dropped: Vec<_> = (0..5).map(|_| launched_replay(&rig)).collect::<Result<_>>()?;
    drop(dropped);
    eventually("both threads have their replays", || READY.load(SeqCst) == 2);
    gate.open();
    process::exit(0)
}

fn exit_with_cleanup_pending(rig: Rig) -> Outcome {
    static KEPT: OnceLock<Executable> = OnceLock::new();
    thread_local!(static LOCAL: RefCell<Vec<Executable>> = const { RefCell::new(Vec::new()) });

    let launched = || {
        let (exec, _) = rig.exec_of(rig.kernels.fold(&rig.word(0)?, 1))?;
        exec.launch(&rig.stream).map(|()| exec)
    };
    KEPT.set(launched()?).expect("it is set once");
    let local = launched()?;
    LOCAL.with_borrow_mut(|execs| execs.push(local));
    let pending: Vec<_> = (0..200).map(|_| launched()).collect::<Result<_, _>>()?;
    drop(pending);
    let (gate, mut awaited) = (rig.gate()?, Box::new(rig.stream.completion()?));
    assert!(
        Pin::new(&mut *awaited).poll(&mut task::Context::from_waker(Waker::noop())).is_pending()
    );
    Box::leak(awaited);
    gate.open();
    Ok(())
}

/// An exit handler that runs after the library's waits for a copy that needs one of its threads.
fn exit_with_a_copy_queued() -> Outcome {
    static WAITED_FOR: Mutex<Option<(Rig, Gate)>> = Mutex::new(None);
    extern "C" fn wait() {
        let (rig, gate) = WAITED_FOR.lock().unwrap().take().unwrap();
        gate.open();
        let stream = rig.stream.handle().as_raw();
        // SAFETY: the stream is alive.
        rig.raw(|driver| unsafe { driver.cuStreamSynchronize(stream) }).unwrap();
    }
    let driver = test_driver();
    // SAFETY: it is a plain function. Handlers run last to first, so it is between the library's and the driver's.
    assert_eq!(unsafe { libc::atexit(wait) }, 0);
    let rig = Rig::new(&Context::with_driver(&driver, 0)?)?;
    let (device, gate) = (DeviceBuffer::<u32>::zeroed(&rig.context, 1 << 20)?, rig.gate()?);
    drop(transfer::copy(transfer::hand_over(&mut vec![1; 1 << 20])?, &device, Some(&rig.stream))?);
    *WAITED_FOR.lock().unwrap() = Some((rig, gate));
    Ok(())
}

fn fault(rig: Rig) -> Outcome {
    let trap = rig.kernels.module.kernel::<()>("fault")?;
    let (output, (probe, owner)) = (PinnedBuffer::zeroed(&rig.context, 1)?, Probe::new());
    // SAFETY: the kernel touches no memory.
    let (exec, node) = rig.exec_of(unsafe { trap.launch(Grid::new(1, 1), ()) })?;
    let (mut replay, _) = launched_replay(&rig)?;
    let gate = rig.gate()?;
    exec.launch(&rig.stream)?;
    let outputs = replay.launch_with_outputs(&rig.stream)?;
    rig.stream.submit(Operation::empty().keep(owner))?;
    rig.stream.submit(rig.kernels.fold(&output, 1))?;
    rig.stream.submit(HostCall::new(|_| Ok(())))?;
    let completion = rig.stream.completion()?;
    // The future is pending when the fault comes.
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let (awaited, ()) =
        runtime.block_on(async { tokio::join!(biased; completion.clone(), async { gate.open() }) });

    refused(awaited, ErrorKind::DeviceFault, &[]);
    refused(completion.wait_timeout(Duration::MAX), ErrorKind::DeviceFault, &[]);
    refused(completion.wait(), ErrorKind::DeviceFault, &[]);
    refused(rig.stream.synchronize(), ErrorKind::DeviceFault, &["CUDA_GRAPH_CHECK=faults"]);
    refused(outputs.wait(), ErrorKind::DeviceFault, &[]);
    refused(rig.word(0), ErrorKind::DeviceFault, &[]);
    probe.assert_cleaned_up();
    drop((exec, node, replay, rig));
    flush()?;
    refused(output.read(), ErrorKind::DeviceFault, &[]);
    drop(output);
    Ok(flush()?)
}

/// The environment has turned the checking mode on.
fn checked_fault(rig: Rig, traps: bool) -> Outcome {
    let (module, state) = (&rig.kernels.module, rig.word(0)?);
    let (trap, store) = (module.kernel::<()>("fault")?, module.kernel::<(u64, u32)>("store")?);
    // SAFETY: the first touches no memory, and the second none that is mapped.
    let (trap, store) =
        unsafe { (trap.launch(Grid::new(1, 1), ()), store.launch(Grid::new(2, 32), (64, 5))) };
    let mut replay = Replay::builder(&rig.context).program(|p| {
        p.repeat(9, |p| {
            let is_due = flow::Predicate::equal(p.pass()?, 6);
            p.run(rig.kernels.fold(&state, 1))?;
            p.if_then(is_due, |p| p.run(if traps { trap } else { store }.label("culprit")))?;
            p.run(rig.kernels.fold(&state, 2))
        })
    })?;
    let error = replay.launch(&rig.stream).unwrap_err();
    assert_eq!(error.label(), Some("culprit"));
    let work = if traps {
        "kernel `fault` on"
    } else {
        "kernel `store` on (2, 1, 1) blocks of (32, 1, 1) threads, with (64, 5)"
    };
    refused::<()>(
        Err(error),
        ErrorKind::DeviceFault,
        &["step 2 `culprit`, in pass 6 of its loop", work],
    );
    Ok(())
}

/// Has the cleanup thread run `action`, before all that is dropped later.
fn hold_up_cleanup(rig: &Rig, action: impl FnOnce() + Send + Sync + 'static) -> Result<()> {
    let (begun, has_begun) = mpsc::channel();
    let owner = OnDrop::new(move || {
        begun.send(()).unwrap();
        action();
    });
    drop(rig.graph_of(Operation::empty().keep(Arc::new(owner)))?);
    has_begun.recv_timeout(Duration::from_secs(20)).unwrap();
    Ok(())
}

/// Cleanup is further behind than a call waits for it before it has failed.
fn slow_cleanup(rig: Rig) -> Outcome {
    let pause = || thread::sleep(Duration::from_secs(3));
    let dropped = rig.fifths(3)?;
    hold_up_cleanup(&rig, pause)?;
    drop(dropped);
    assert!(!rig.fifths(3)?.is_empty());

    let mut graph = Graph::new(&rig.context)?;
    let (word, ready) = graph.allocate::<u32>(1, &[])?;
    graph.free(&word, &[&ready])?;
    let dropped = graph.instantiate()?;
    hold_up_cleanup(&rig, pause)?;
    drop(dropped);
    graph.instantiate()?.launch(&rig.stream)?;
    Ok(rig.stream.synchronize()?)
}

fn blocked_cleanup(rig: Rig) -> Outcome {
    let (mutex, _held) = (Arc::new(Mutex::new(())), rig.fifths(3)?);
    let (_guard, theirs) = (mutex.lock().unwrap(), mutex.clone());
    hold_up_cleanup(&rig, move || drop(theirs.lock()))?;
    refused(rig.fifths(3), ErrorKind::OutOfMemory, &["MiB free", "release the lock"]);
    Ok(())
}

/// Leftovers have a thread of their own, so they are taken back all the same.
fn leftovers_beside_blocked_cleanup() -> Outcome {
    let mut options = cuda_sim::Options::default();
    options.memory_pools = false;
    on_sim(options, |rig, _| {
        rig.context.set_memory_budget(usize::MAX);
        let (mutex, dropped) = (Arc::new(Mutex::new(())), rig.fifths(3)?);
        let traffic = Traffic { streams: 1, milliseconds: 50, limit: Duration::from_secs(40) };
        traffic.beside(rig, || {
            drop(dropped);
            flush()?;
            let (_guard, theirs) = (mutex.lock().unwrap(), mutex.clone());
            hold_up_cleanup(rig, move || drop(theirs.lock()))?;
            assert!(!rig.fifths(3)?.is_empty());
            Ok(())
        })?;
        Ok(())
    });
    Ok(())
}

#[cfg(unix)]
fn fork(rig: Rig) -> Outcome {
    let (state, pinned) = (rig.word(0)?, PinnedBuffer::<u32>::zeroed(&rig.context, 1)?);
    let (mut graph, node) = rig.graph_of(rig.kernels.fold(&state, 5))?;
    let (exec, (mut replay, outputs)) = (graph.instantiate()?, launched_replay(&rig)?);
    let (gate, mut awaited) = (rig.gate()?, rig.stream.completion()?);
    let mut poll = || Pin::new(&mut awaited).poll(&mut task::Context::from_waker(Waker::noop()));
    assert!(poll().is_pending());
    gate.open();
    let (probe, owner) = Probe::new();
    let foreign = rig.context.foreign_owner(owner);
    // SAFETY: the child calls only the library, whose behaviour there is what is tested.
    let child = unsafe { libc::fork() };
    if child == 0 {
        refused(exec.launch(&rig.stream), ErrorKind::Forked, &["forked child"]);
        refused(rig.stream.synchronize(), ErrorKind::Forked, &[]);
        refused(rig.word(0), ErrorKind::Forked, &[]);
        refused(pinned.read(), ErrorKind::Forked, &[]);
        refused(flush(), ErrorKind::Forked, &[]);
        refused(graph.remove(&node), ErrorKind::Forked, &[]);
        refused(graph.instantiate(), ErrorKind::Forked, &[]);
        refused(replay.launch(&rig.stream), ErrorKind::Forked, &[]);
        refused(transfer::copy(&[1], &state, None), ErrorKind::Forked, &[]);
        refused(Context::with_driver(rig.context.handle().driver(), 0), ErrorKind::Forked, &[]);
        assert!(matches!(poll(), Poll::Ready(Err(error)) if error.kind() == ErrorKind::Forked));
        drop((exec, graph, node, replay, outputs, state, pinned, rig, foreign));
        assert!(!probe.is_released());
        // SAFETY: this skips the driver's exit handlers, which are the parent's business.
        unsafe { libc::_exit(0) };
    }
    let mut status = -1;
    // SAFETY: `status` is a valid place.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    exec.launch(&rig.stream)?;
    assert_eq!(state.to_vec()?, [5]);
    Ok(())
}

fn main() -> Outcome {
    let rig = || Rig::new(&Context::with_driver(&test_driver(), 0)?);
    match env::args().nth(1).as_deref() {
        Some("exit") => exit_with_cleanup_pending(rig()?),
        Some("abrupt") => exit_abruptly(rig()?),
        Some("copy") => exit_with_a_copy_queued(),
        Some("fault") => fault(rig()?),
        Some("trap") => checked_fault(rig()?, true),
        Some("address") => checked_fault(rig()?, false),
        Some("misspelt") => {
            refused(rig()?.program_of([]), ErrorKind::InvalidArgument, &["CUDA_GRAPH_CHECK is \"yes\"", "`faults`"]);
            Ok(())
        }
        Some("slow") => slow_cleanup(rig()?),
        Some("blocked") => blocked_cleanup(rig()?),
        Some("leftovers") => leftovers_beside_blocked_cleanup(),
        #[cfg(unix)]
        Some("fork") => fork(rig()?),
        _ => Err("usage: teardown exit|abrupt|copy|fault|trap|address|misspelt|slow|blocked|leftovers|fork".into()),
    }
}
