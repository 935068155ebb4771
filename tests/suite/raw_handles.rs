//! Other libraries' contexts, streams, events, kernels and memory.

use std::{ptr, thread};

use cuda_graph::{
    Custody::{Adopted, Borrowed},
    sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUstream},
    transfer::{Batch, copy, hand_over},
    *,
};
use cuda_suite::{OnDrop, PTX, Probe, RawMemory, Rig, eventually, folded, refused, run};

fn implicit(t: &Rig, raw: CUstream) -> Result<Stream> {
    // SAFETY: these streams always exist.
    unsafe { Stream::from_raw(&t.context, raw, Borrowed(())) }
}

#[test]
fn a_borrowed_or_adopted_stream_keeps_its_owner_until_its_work_has_ended() {
    run(|t| {
        for is_adopted in [false, true] {
            let (state, (probe, owner)) = (t.word(0)?, Probe::new());
            // SAFETY: the place is valid.
            let raw = t.raw_handle(|driver, raw| unsafe { driver.cuStreamCreate(raw, 0) })?;
            let custody = if is_adopted { Adopted(owner) } else { Borrowed(owner) };
            // SAFETY: it is destroyed here only if it is borrowed, and then after the owner.
            let stream = unsafe { Stream::from_raw(&t.context, raw, custody) }?;
            assert_eq!(stream.handle().as_raw(), raw);
            let gate = t.gate_on(&stream)?;
            stream.submit(t.kernels.fold(&state, 4))?;
            drop(stream);
            probe.assert_held();
            gate.open();
            assert_eq!(state.to_vec()?, [4]);
            probe.assert_cleaned_up();
            if !is_adopted {
                // SAFETY: it is still the test's.
                t.raw(|driver| unsafe { driver.cuStreamDestroy(raw) })?;
            }
        }
        Ok(())
    });
}

#[test]
fn the_default_and_per_thread_streams_own_their_work_and_launch_graphs() {
    run(|t| {
        for raw in [ptr::null_mut(), CU_STREAM_LEGACY, CU_STREAM_PER_THREAD] {
            let (stream, state, (probe, owner)) = (implicit(t, raw)?, t.word(0)?, Probe::new());
            let (exec, _) = t.exec_of(t.kernels.fold(&state, 2))?;
            let gate = t.gate_on(&stream)?;
            stream.submit(t.kernels.fold(&state, 1).keep(owner))?;
            exec.launch(&stream)?;
            let completion = stream.completion()?;
            drop(stream);
            probe.assert_held();
            assert!(!completion.is_done()?);
            gate.open();
            probe.assert_cleaned_up();
            thread::spawn(|| completion.wait()).join().unwrap()?;
            assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);

            // SAFETY: as in `implicit`.
            let adopted = unsafe { Stream::from_raw(&t.context, raw, Adopted(())) };
            refused(adopted, ErrorKind::InvalidArgument, &["cannot be adopted"]);
        }
        Ok(())
    });
}

#[test]
fn a_per_thread_stream_refuses_other_threads_and_can_be_captured() {
    run(|t| {
        let (stream, state) = (implicit(t, CU_STREAM_PER_THREAD)?, t.word(0)?);
        let on = |stream| CaptureOptions::new().on(stream);
        let record = |capture: &Capture| Ok(t.kernels.foreign_fold(capture, &state, 5)?);
        let exec = Graph::capture_with(&t.context, on(&stream), record)?.0.instantiate()?;
        thread::scope(|scope| {
            scope.spawn(|| {
                let outcomes = [
                    stream.submit(t.kernels.fold(&state, 1)),
                    exec.launch(&stream),
                    exec.upload(&stream),
                    stream.synchronize(),
                    stream.completion().map(drop),
                    copy(&[1u32], &state, Some(&stream)),
                    Graph::capture_with(&t.context, on(&stream), record).map(drop),
                ];
                for outcome in outcomes {
                    refused(outcome, ErrorKind::WrongThread, &["of another thread"]);
                }
            });
        });
        exec.launch(&stream)?;
        assert_eq!(state.to_vec()?, [5]);

        let default = implicit(t, ptr::null_mut())?;
        let captured = Graph::capture_with(&t.context, on(&default), record);
        refused(captured, ErrorKind::Unsupported, &["default stream cannot be captured"]);
        Ok(())
    });
}

#[test]
fn copies_that_take_several_threads_work_on_the_default_and_per_thread_streams() {
    run(|t| {
        for (raw, len) in [
            (CU_STREAM_PER_THREAD, 2 << 20),
            (CU_STREAM_PER_THREAD, 20 << 20),
            (CU_STREAM_LEGACY, 2 << 20),
        ] {
            let (stream, device) =
                (implicit(t, raw)?, DeviceBuffer::<u32>::zeroed(&t.context, len)?);
            let (mut host, mut back) = (vec![7u32; len], vec![0; len]);
            host[len - 1] = 8;
            copy(&host, &device, Some(&stream))?;
            stream.submit(t.kernels.fold(&device, 1))?;
            copy(&device, &mut back, Some(&stream))?;
            assert!(back[0] == 22 && back[1..] == host[1..]);

            let mut batch = Batch::new();
            batch.add(&host, &device)?;
            batch.run(Some(&stream))?;
            assert!(copy(&device, hand_over(&mut back)?, Some(&stream))?.wait()? == host);
        }
        Ok(())
    });
}

#[test]
fn work_in_flight_on_the_default_stream_does_not_spoil_a_capture() {
    run(|t| {
        let (default, state, (probe, owner)) =
            (implicit(t, ptr::null_mut())?, t.word(0)?, Probe::new());
        let gate = t.gate_on(&default)?;
        default.submit(t.kernels.fold(&state, 1).keep(owner))?;
        let (graph, _) =
            Graph::capture_with(&t.context, CaptureOptions::new().on(&t.stream), |c| {
                gate.open();
                probe.assert_cleaned_up();
                Ok(c.submit(t.kernels.fold(&state, 2))?)
            })?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2])]);
        Ok(())
    });
}

#[test]
fn a_completion_covers_what_another_library_has_queued() {
    run(|t| {
        // SAFETY: the clone keeps the stream alive.
        let same = unsafe {
            Stream::from_raw(&t.context, t.stream.handle().as_raw(), Borrowed(t.stream.clone()))
        }?;
        let gate = t.gate()?;
        let completion = same.completion()?;
        assert!(!completion.is_done()?);
        gate.open();
        Ok(completion.wait()?)
    });
}

#[test]
fn a_foreign_event_orders_streams_and_is_held_by_a_graph() {
    run(|t| {
        let (state, other, (probe, owner)) = (t.word(0)?, Stream::new(&t.context)?, Probe::new());
        // SAFETY: the place is valid, and nothing else has the event.
        let event = unsafe {
            Event::from_raw(
                &t.context,
                t.raw_handle(|d, raw| d.cuEventCreate(raw, 0))?,
                Adopted(owner),
            )
        }?;
        // SAFETY: the clone keeps the event alive.
        let same = unsafe {
            Event::from_raw(&t.context, event.handle().as_raw(), Borrowed(event.clone()))
        }?;
        let (exec, node) = t.exec_of(EventRecord::new(&same))?;
        let gate = t.gate()?;
        t.stream.submit(t.kernels.fold(&state, 1))?;
        exec.launch(&t.stream)?;
        other.wait_for(&event)?;
        other.submit(t.kernels.fold(&state, 2))?;
        assert!(!same.is_done()?);
        drop((event, same, node));
        gate.open();
        assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
        probe.assert_held();
        drop(exec);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_foreign_kernel_is_checked_and_holds_its_module() {
    type Fold = Kernel<(DevicePtr<u32>, u32)>;
    run(|t| {
        let ptx = format!("{PTX}\0");
        let load = || {
            let (image, none) = (ptx.as_ptr().cast(), ptr::null_mut());
            // SAFETY: the places are valid, and the texts are terminated.
            unsafe {
                let module =
                    t.raw_handle(|d, raw| d.cuModuleLoadDataEx(raw, image, 0, none, none.cast()))?;
                t.raw_handle(|d, raw| d.cuModuleGetFunction(raw, module, c"fold".as_ptr()))
            }
        };
        let (raw, state, (probe, owner)) = (load()?, t.word(0)?, Probe::new());
        // SAFETY: nothing else has the module, and a refusal leaves it as it is.
        let (wrong, adopted) = unsafe {
            let wrong = Kernel::<(u32,)>::from_raw(&t.context, raw, Adopted(()));
            (wrong, Fold::from_raw(&t.context, raw, Adopted(owner))?)
        };
        refused(wrong, ErrorKind::InvalidArgument, &["`fold`", "2 parameters"]);
        // SAFETY: the owner keeps the kernel alive.
        let fold = unsafe { Fold::from_raw(&t.context, raw, Borrowed(adopted)) }?;
        // SAFETY: one thread touches the first element.
        let (exec, node) = t.exec_of(unsafe { fold.launch(Grid::new(1, 1), (&state, 7)) })?;
        assert_eq!(fold.name(), "fold");
        drop((fold, node));
        t.context.trim()?;
        probe.assert_held();
        assert_eq!(t.after(&exec, &state)?, [7]);
        drop(exec);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn borrowed_memory_is_a_buffer_like_any_other() {
    run(|t| {
        let (memory, pooled) = (RawMemory::new(t, &[0; 16])?, t.word(5)?);
        let alive = std::sync::Arc::downgrade(&memory);
        // SAFETY: it has four words.
        let (word, source) =
            unsafe { (memory.borrow::<u32>(t, 4, 1)?, memory.borrow::<u32>(t, 8, 1)?) };
        drop(memory);
        assert_eq!(t.device_bytes(), 4);
        copy(&[9u32], &source, None)?;

        // The driver does not let a captured copy change between pooled and unpooled memory.
        let (graph, node) = t.captured_copy(&source, &word, 4)?;
        let mut exec = graph.instantiate()?;
        let change = exec.change_node(&node, Change::new().source(&pooled));
        refused(change, ErrorKind::UpdateRefused, &["unpooled device memory"]);

        let gate = t.gate()?;
        exec.launch(&t.stream)?;
        t.stream.submit(t.kernels.fold(&word, 1))?;
        t.stream.submit(Transfer::new(&word, &pooled)?)?;
        drop((graph, node, exec, word, source));
        flush()?;
        assert_eq!(alive.strong_count(), 2);
        gate.open();
        assert_eq!(pooled.to_vec()?, [folded(9, [1])]);
        eventually("the memory is freed", || alive.strong_count() == 0);
        Ok(())
    });
}

#[test]
fn two_loans_of_one_allocation_are_known_to_overlap() {
    run(|t| {
        let memory = RawMemory::new(t, &[1, 2, 3, 4, 5, 6])?;
        // SAFETY: it has six bytes.
        let [all, front, back] =
            [(0, 6), (0, 4), (2, 4)].map(|(at, len)| unsafe { memory.borrow::<u8>(t, at, len) });
        let (all, front, back) = (all?, front?, back?);
        refused(Transfer::new(&front, &back), ErrorKind::InvalidArgument, &["overlap"]);
        let mut batch = Batch::new();
        batch.add(&[0u8; 4], &front)?;
        batch.add(&[0u8; 4], &back)?;
        refused(batch.run(None), ErrorKind::InvalidArgument, &["overlaps"]);

        t.stream.submit(Transfer::new(&front.slice(..2)?, &back.slice(..2)?)?)?;
        copy(&front, &back, Some(&t.stream))?;
        assert_eq!(all.to_vec()?, [1, 2, 1, 2, 1, 2]);
        Ok(())
    });
}

#[test]
fn adopted_memory_is_freed_without_waiting_and_a_wrong_range_is_refused() {
    run(|t| {
        let (mut address, pinned, host) = (0, PinnedBuffer::<u32>::zeroed(&t.context, 1)?, [0u32]);
        // SAFETY: the place is valid.
        t.raw(|driver| unsafe { driver.cuMemAlloc(&mut address, 64) })?;
        // SAFETY: all that is wrong is refused, and the memory is filled before it is read.
        let adopt = |address, len, owner| unsafe {
            DeviceBuffer::<u32>::from_raw(&t.context, address, len, Adopted(owner))
        };
        let wrong = [
            (address + 1, 1, "not a multiple of 4"),
            (address + 4, 1, "only the start"),
            (address, 17, "ends after 64 bytes"),
            (address, usize::MAX, "overflows"),
            (0, 1, "none at all"),
            (pinned.address(), 1, "host"),
            (host.as_ptr().addr() as u64, 1, "host"),
        ];
        for (address, len, phrase) in wrong {
            let (probe, owner) = Probe::new();
            refused(adopt(address, len, owner), ErrorKind::InvalidArgument, &[phrase]);
            probe.assert_cleaned_up();
        }
        assert!(adopt(0, 0, Probe::new().1)?.is_empty());

        let (probe, owner) = Probe::new();
        let buffer = adopt(address, 16, owner)?;
        t.stream.submit(Fill::new(&buffer, 3)?)?;
        assert_eq!(buffer.to_vec()?, [3; 16]);
        flush()?;
        let gate = t.gate()?;
        drop(buffer);
        probe.assert_cleaned_up();
        gate.open();
        Ok(())
    });
}

#[test]
fn a_context_that_is_not_primary_runs_graphs_and_goes_after_all_in_it() {
    run(|t| {
        let driver = t.context.handle().driver();
        for is_adopted in [false, true] {
            let (raw, (probe, owner), theirs) = (t.new_context()?, Probe::new(), driver.clone());
            let address = raw.expose_provenance();
            let destroy = move || {
                // SAFETY: this is the context's owner.
                unsafe { theirs.cuCtxDestroy(ptr::with_exposed_provenance_mut(address)) }.unwrap();
            };
            let custody = match is_adopted {
                true => Adopted((None, owner)),
                false => Borrowed((Some(OnDrop::new(destroy)), owner)),
            };
            // SAFETY: only the custody destroys it, and that outlasts the second loan.
            let (context, again) = unsafe {
                (
                    Context::from_raw(driver, raw, custody)?,
                    Context::from_raw(driver, raw, Borrowed(()))?,
                )
            };
            assert!(context == again && context != t.context);
            let rig = Rig::new(&context)?;
            let state = rig.word(0)?;
            assert_eq!(rig.after(&rig.exec_of(rig.kernels.fold(&state, 3))?.0, &state)?, [3]);
            // SAFETY: the stream outlives the call.
            let strayed =
                unsafe { Stream::from_raw(&t.context, rig.stream.handle().as_raw(), Borrowed(())) };
            refused(strayed, ErrorKind::WrongContext, &["take a raw stream"]);
            drop((context, again, rig));
            probe.assert_held();
            drop(state);
            probe.assert_cleaned_up();
        }
        Ok(())
    });
}

#[test]
fn a_raw_primary_context_is_the_open_one_and_a_null_handle_is_refused() {
    run(|t| {
        let (handle, context) = (t.context.handle(), &t.context);
        // SAFETY: the place is valid, and the adoption takes over that retain. Null is refused.
        let outcomes = unsafe {
            let raw =
                t.raw_handle(|driver, raw| driver.cuDevicePrimaryCtxRetain(raw, handle.device()))?;
            assert_eq!(Context::from_raw(handle.driver(), raw, Adopted(()))?, t.context);
            [
                Context::from_raw(handle.driver(), ptr::null_mut(), Adopted(())).map(drop),
                Event::from_raw(context, ptr::null_mut(), Adopted(())).map(drop),
                Kernel::<()>::from_raw(context, ptr::null_mut(), Adopted(())).map(drop),
                Graph::from_raw(context, ptr::null_mut(), Adopted(()), |_| ()).map(drop),
                Executable::from_raw(context, ptr::null_mut(), Adopted(())).map(drop),
            ]
        };
        for outcome in outcomes {
            refused(outcome, ErrorKind::InvalidArgument, &["take a raw", "null"]);
        }
        Ok(())
    });
}
