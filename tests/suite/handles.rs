//! `cuda-handles` on its own.

use std::panic::{self, AssertUnwindSafe};

use cuda_graph::handles::*;
use cuda_suite::{PTX, Probe, on_sim, refused, run};

#[test]
fn close_destroys_an_object_only_through_its_last_reference() {
    run(|t| {
        let context = t.context.handle();
        macro_rules! check {
            ($($handle:expr),*) => {$(
                let handle = $handle?;
                assert_eq!(handle.clone().close()?, Closed::StillInUse, stringify!($handle));
                assert_eq!(handle.close()?, Closed::Destroyed, stringify!($handle));
            )*};
        }
        check!(
            Stream::new(context),
            Event::new(context),
            Module::from_ptx(context, PTX),
            DeviceMemory::zeroed(context, 16),
            PinnedMemory::zeroed(context, 16),
            UserObject::new(context, ()),
            Graph::new(context),
            Graph::new(context)?.edit(|graph| Ok(Executable::instantiate(
                graph,
                cuda_graph::sys::CUgraphInstantiate_flags(0),
                Teardown::WhenIdle
            )?))
        );
        assert_eq!(context.clone().close()?, Closed::StillInUse);

        let module = Module::from_ptx(context, PTX)?;
        let function = module.function("fold")?;
        assert_eq!(module.close()?, Closed::StillInUse);
        let params = [ParamInfo { offset: 0, size: 8 }, ParamInfo { offset: 8, size: 4 }];
        assert_eq!(function.params(), params);
        Ok(())
    });
}

#[test]
fn closing_what_queued_work_uses_leaves_it_to_that_work() {
    run(|t| {
        let stream = cuda_graph::Stream::new(&t.context)?;
        let (gate, raw) = (t.gate_on(&stream)?, stream.handle().clone());
        let [early, late] = [(); 2].map(|()| DeviceMemory::zeroed(t.context.handle(), 8).unwrap());
        // SAFETY: the copy is on this stream, between the two allocations that it holds.
        unsafe {
            raw.submit([early.owner(), late.owner()], &[], |driver, stream| {
                driver.cuMemcpyAsync(late.address(), early.address(), 8, stream)
            })?;
        }
        drop(stream);
        assert_eq!(early.close()?, Closed::StillInUse);
        gate.open();
        raw.synchronize()?;
        assert_eq!((late.close()?, raw.close()?), (Closed::Destroyed, Closed::Destroyed));
        Ok(())
    });
}

#[test]
fn a_user_object_lives_until_its_handle_and_every_graph_let_go() {
    run(|t| {
        let (context, (probe, owner)) = (t.context.handle(), Probe::new());
        let (object, first, second) =
            (UserObject::new(context, owner)?, Graph::new(context)?, Graph::new(context)?);
        first.edit(|graph| graph.retain(&object))?;
        let attachment = second.edit(|graph| graph.retain(&object))?;
        let foreign = Graph::new(cuda_suite::Rig::foreign()?.context.handle())?;
        refused(
            foreign.edit(|graph| graph.retain(&object)),
            ErrorKind::WrongContext,
            &["user object"],
        );
        drop((object, first));
        probe.assert_held();
        // SAFETY: the attachment is of this graph, which has no nodes.
        second.edit(|graph| unsafe { graph.detach(attachment) })?;
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn byte_ranges_are_checked_for_bounds_and_alignment() {
    run(|t| {
        let (context, invalid) = (t.context.handle(), ErrorKind::InvalidArgument);
        let pinned = PinnedMemory::from_bytes(context, &[1; 16])?;
        assert!(pinned.address().is_multiple_of(ALIGNMENT as u64));
        assert_eq!(*pinned.read::<u16>(2..6)?, [0x0101; 2]);
        refused(pinned.read::<u8>(8..17), invalid, &["9 bytes at offset 8", "16"]);
        refused(pinned.read::<u8>(8..4), invalid, &["backwards"]);
        refused(pinned.write::<u32>(2..6), invalid, &["aligned elements of `u32`"]);
        refused(pinned.write::<u32>(0..6), invalid, &["whole"]);
        refused(pinned.read::<()>(0..0), invalid, &[]);
        let device = DeviceMemory::zeroed(context, 16)?;
        refused(device.copy_to(usize::MAX, &mut [0; 2]), invalid, &["outside"]);
        Ok(())
    });
}

#[test]
fn a_closure_that_holds_a_lock_is_refused_the_calls_that_would_wait_for_it() {
    run(|t| {
        let (context, stream) = (t.context.handle(), t.stream.handle());
        let (graph, flags) = (Graph::new(context)?, cuda_graph::sys::CUgraphInstantiate_flags(0));
        let exec =
            graph.edit(|root| Ok(Executable::instantiate(root, flags, Teardown::AtOnce)?))?;
        let reentered = |outcome: Result<()>| {
            drop(cuda_suite::refused(outcome, ErrorKind::WrongThread, &["before or after"]));
        };
        graph.edit(|_| {
            [graph.edit(|_| Ok(())), flush(), context.trim()].into_iter().for_each(reentered);
            Ok(())
        })?;
        exec.clone().edit(&graph, |_| {
            [graph.edit(|_| Ok(())), exec.clone().edit(&graph, |_| Ok(()))]
                .into_iter()
                .for_each(reentered);
            Ok(())
        })?;
        // SAFETY: nothing is queued, and the executable has no nodes.
        unsafe {
            stream.submit([], &[], |_, _| {
                let calls = [stream.submit([], &[], |_, _| Ok(())), exec.launch(stream, &[])];
                calls.into_iter().chain([stream.synchronize()]).for_each(reentered);
                Ok(())
            })?;
        }
        Ok(stream.synchronize()?)
    });
}

#[test]
fn a_capture_that_is_given_up_at_a_capture_point_ends_behind_that_closure() {
    run(|t| {
        let (context, stream) = (t.context.handle(), t.stream.handle());
        let (other, word) = (Stream::new(context)?, t.word(0)?);
        let ways: [&dyn Fn(ActiveCapture); 3] = [
            &drop,
            &|capture| drop(refused(capture.end(), ErrorKind::WrongThread, &["before or after"])),
            &|_capture| panic::resume_unwind(Box::new(())),
        ];
        for (give_up, visited) in ways.iter().flat_map(|way| [(way, stream), (way, &other)]) {
            let (probe, owner) = Probe::new();
            let beside = other.begin_capture(CaptureMode::Relaxed)?;
            let capture = stream.begin_capture(CaptureMode::Relaxed)?;
            // SAFETY: nothing is queued.
            unsafe { stream.submit([owner], &[], |_, _| Ok(())) }?;
            let visit = |_: &CapturePoint| {
                give_up(capture);
                Ok(())
            };
            let _ = panic::catch_unwind(AssertUnwindSafe(|| visited.at_capture_point(visit)));
            assert!(!stream.is_capturing()? && other.is_capturing()?);
            drop(beside);
            probe.assert_cleaned_up();
        }
        // A submission to a capturing stream is a capture point too.
        let capture = stream.begin_capture(CaptureMode::Relaxed)?;
        let enqueue = |_: &_, _| {
            drop(capture);
            Ok(())
        };
        // SAFETY: nothing is queued.
        unsafe { stream.submit([], &[], enqueue) }?;
        t.stream.submit(cuda_graph::Fill::new(&word, 7)?)?;
        assert_eq!(word.to_vec()?, [7]);
        Ok(())
    });
}

#[test]
fn work_on_a_side_stream_is_waited_for_even_if_its_closure_panics() {
    on_sim(Default::default(), |t, sim| {
        let context = t.context.handle();
        let (device, mut bytes) = (DeviceMemory::from_bytes(context, &[7; 16])?, [0u8; 16]);
        let (to, waits) = (bytes.as_mut_ptr().cast(), sim.calls("cuStreamSynchronize"));
        let download = || {
            context.on_side_stream(|driver, stream| {
                // SAFETY: both sides have 16 bytes, and the copy is waited for.
                unsafe { driver.cuMemcpyDtoHAsync(to, device.start(), 16, stream) }?;
                panic::resume_unwind(Box::new(()))
            })
        };
        assert!(panic::catch_unwind(AssertUnwindSafe(download)).is_err());
        assert!(sim.calls("cuStreamSynchronize") > waits);
        assert_eq!(bytes, [7; 16]);
        Ok(())
    });
}
