//! Another library's work on the default stream, which this one may never have been given.

use std::{ptr, thread, time::Duration};

use cuda_graph::{
    transfer::{copy, hand_over},
    *,
};
use cuda_suite::{RawMemory, Rig, eventually, run};

fn borrow_default(t: &Rig) -> Result<Stream> {
    // SAFETY: the default stream needs no owner.
    unsafe { Stream::from_raw(&t.context, ptr::null_mut(), Custody::Borrowed(())) }
}

/// Runs `test` with the default stream unknown to the library, and then with it borrowed.
fn unknown_and_borrowed(t: &Rig, mut test: impl FnMut() -> Result<()>) -> Result<()> {
    test()?;
    let _default = borrow_default(t)?;
    test()
}

#[test]
fn a_queued_download_of_lent_memory_follows_it() {
    run(|t| {
        let (theirs, ours) = (RawMemory::new(t, &[0; 4])?, Stream::non_blocking(&t.context)?);
        // SAFETY: the word is within the memory.
        let word = unsafe { theirs.borrow::<u32>(t, 0, 1) }?;
        let (pinned, mut value) = (PinnedBuffer::zeroed(&t.context, 1)?, 0);
        Ok(unknown_and_borrowed(t, || {
            let (gate, _flags) = t.default_gate()?;
            value += 1;
            // SAFETY: the memory outlives the fill, which the downloads wait for.
            t.raw(|driver| unsafe {
                driver.cuMemsetD32Async(theirs.address, value, 1, ptr::null_mut())
            })?;
            copy(&word, &pinned, Some(&ours))?;
            let handed = copy(&word, hand_over(&mut vec![0])?, Some(&ours))?;
            assert_eq!(gate.open_during(|| handed.wait())?, [value]);
            assert_eq!(*pinned.read()?, [value]);
            Ok(())
        })?)
    });
}

#[test]
fn to_follow_it_holds_up_no_blocking_stream_and_spoils_no_capture() {
    run(|t| {
        let (lent, pinned) = (t.word(7)?, PinnedBuffer::zeroed(&t.context, 1)?);
        let (ours, blocking) = (Stream::non_blocking(&t.context)?, Stream::new(&t.context)?);
        let (_, state) = (lent.address(), t.word(0)?);
        let download = || copy(&lent, &pinned, Some(&ours));
        Ok(unknown_and_borrowed(t, || {
            let gate = t.gate_on(&blocking)?;
            download()?;
            t.stream.submit(Fill::new(&state, 0)?)?;
            t.stream.synchronize()?;
            gate.open();

            let (graph, _) =
                Graph::capture_with(&t.context, CaptureOptions::new().on(&blocking), |capture| {
                    thread::scope(|scope| scope.spawn(download).join()).unwrap()?;
                    Ok(capture.submit(t.kernels.fold(&state, 3))?)
                })?;
            assert_eq!(t.after(&graph.instantiate()?, &state)?, [3]);
            assert_eq!(*pinned.read()?, [7]);
            Ok(())
        })?)
    });
}

#[test]
fn a_context_is_not_idle_while_it_has_work() {
    run(|t| {
        let (state, ours) = (t.word(0)?, Stream::non_blocking(&t.context)?);
        let dropped = PinnedBuffer::pin(&t.context, &mut vec![0u8; 1 << 20])?;
        let (gate, _flags) = t.default_gate()?;
        let held = t.context.memory_in_use().pinned;
        drop(dropped);
        // Time for a release to begin.
        thread::sleep(Duration::from_millis(150));
        ours.submit(t.kernels.fold(&state, 5))?;
        assert_eq!(state.to_vec()?, [5]);
        gate.open();
        eventually("it is released", || t.context.memory_in_use().pinned < held);
        Ok(())
    });
}

/// Runs `test` while another thread reads lent memory, which waits for a held blocking stream.
fn beside_a_read(t: &Rig, test: impl FnOnce() -> Result<()>) -> Result<()> {
    let (lent, gate) = (t.word(7)?, t.gate()?);
    lent.address();
    thread::scope(|scope| {
        let reader = scope.spawn(|| lent.to_vec());
        // Time for the read to begin its wait.
        thread::sleep(Duration::from_millis(50));
        let outcome = test();
        gate.open();
        assert_eq!(reader.join().unwrap()?, [7]);
        outcome
    })
}

fn folding(t: &Rig, state: &DeviceBuffer<u32>) -> Result<Executable> {
    let (graph, _) = Graph::capture(&t.context, |it| Ok(it.submit(t.kernels.fold(state, 1))?))?;
    graph.instantiate()
}

#[test]
fn a_read_fails_no_launch_on_it_while_the_executable_or_the_stream_is_kept() {
    run(|t| {
        let state = t.word(0)?;
        let settle = || t.context.handle().trim();
        let mut kept = folding(t, &state)?;
        kept.launch(&borrow_default(t)?)?;
        let (mut other, first) = t.graph_of(Fill::new(&t.word(0)?, 0)?)?;
        other.add(t.kernels.fold(&state, 1), &[&first])?;
        assert!(matches!(kept.update_or_rebuild(&other)?, Applied::Rebuilt(_)));
        state.to_vec()?;
        settle()?;
        beside_a_read(t, || kept.launch(&borrow_default(t)?))?;

        let (default, next) = (borrow_default(t)?, folding(t, &state)?);
        kept.launch(&default).and_then(|()| default.synchronize())?;
        drop(kept);
        settle()?;
        beside_a_read(t, || next.launch(&default))?;
        assert_eq!(state.to_vec()?, [1 + 3 + 9 + 27]);
        Ok(())
    });
}

#[test]
fn past_launches_on_it_do_not_make_a_read_hold_up_the_blocking_streams() {
    run(|t| {
        let (state, other) = (t.word(0)?, Stream::new(&t.context)?);
        folding(t, &state)?.launch(&borrow_default(t)?)?;
        // Such a graph keeps the launches of its last executable, for the next to follow.
        let mut graph = Graph::new(&t.context)?;
        let taken = graph.condition("taken", 1)?;
        let (_, body) = graph.add_if(&taken, &[])?;
        graph.add(t.kernels.fold(&state, 1), &[&body])?;
        graph.instantiate()?.launch(&borrow_default(t)?)?;
        assert_eq!(state.to_vec()?, [1 + 3]);
        let _next = graph.instantiate()?;
        t.context.handle().trim()?;
        let work = || other.submit(Fill::new(&state, 2)?).and_then(|()| other.synchronize());
        Ok(beside_a_read(t, work)?)
    });
}
