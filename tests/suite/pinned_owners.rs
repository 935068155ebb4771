//! Pinned buffers over a mapped file, any other owner, or another library's block.

use std::{ffi::c_void, ptr, sync::Arc};

use cuda_graph::{
    Custody, DeviceBuffer,
    ErrorKind::InvalidArgument,
    Fill, Graph, HostCall, PinnedBuffer, Result, Transfer,
    sys::{CU_MEMHOSTREGISTER_READ_ONLY, CUresult},
    transfer::{Batch, copy, pin_scope, view},
};
use cuda_suite::{Mapping, Probe, Rig, TempFile, eventually, random_bytes, refused, run};

/// Large enough for huge pages.
fn contents() -> Vec<u8> {
    random_bytes(&mut fastrand::Rng::with_seed(1), 8 << 20)
}

fn uploads_at_once(t: &Rig, mapping: Mapping, expected: &[u8]) -> Result<()> {
    let pinned = PinnedBuffer::pin_read_only(&t.context, mapping)?;
    let device = DeviceBuffer::zeroed(&t.context, pinned.len())?;
    let (exec, _) = t.exec_of(Transfer::new(&pinned, &device)?)?;
    let gate = t.gate()?;
    exec.launch(&t.stream)?;
    // A kernel reads it too.
    copy(view(&pinned.slice(..100)?)?.flip(0)?, &device.slice(..100)?, Some(&t.stream))?;
    assert!(pinned.read()?[..] == *expected);
    drop((pinned, exec));
    gate.open();
    let arrived = device.to_vec()?;
    assert!(arrived[100..] == expected[100..] && arrived[..100].iter().rev().eq(&expected[..100]));
    Ok(())
}

#[test]
fn a_shared_mapping_is_uploaded_at_once() {
    let bytes = contents();
    run(|t| Ok(uploads_at_once(t, Mapping::shared(TempFile::new(&bytes)), &bytes)?));
}

#[test]
fn a_private_mapping_is_uploaded_at_once() {
    let bytes = contents();
    run(|t| Ok(uploads_at_once(t, Mapping::private(TempFile::new(&bytes)), &bytes)?));
}

/// It may have huge pages by then.
#[test]
fn a_private_mapping_that_has_been_read_is_uploaded_at_once() {
    let bytes = contents();
    let mapping = Mapping::private(TempFile::new(&bytes));
    assert!(mapping[..] == bytes);
    run(|t| Ok(uploads_at_once(t, mapping, &bytes)?));
}

#[test]
fn a_scope_pins_part_of_a_mapping() {
    run(|t| {
        let bytes = contents();
        let mapping = Mapping::shared(TempFile::new(&bytes));
        let device = DeviceBuffer::zeroed(&t.context, 5000)?;
        pin_scope(&t.context, |scope| {
            Ok(copy(scope.pin(&mapping[77..5077])?, &device, Some(&t.stream))?)
        })?;
        assert!(device.to_vec()? == bytes[77..5077]);
        Ok(())
    });
}

#[test]
fn a_writable_mapping_takes_downloads() {
    run(|t| {
        let mapping = Mapping::copy_on_write(TempFile::new(&[1, 2, 3, 4]));
        let pinned = PinnedBuffer::pin_writable(&t.context, mapping)?;
        let (device, gate) = (DeviceBuffer::from_slice(&t.context, &[8u8, 9])?, t.gate()?);
        copy(&device, &pinned.slice(1..3)?, Some(&t.stream))?;
        assert_eq!(*gate.open_during(|| pinned.read())?, [1, 8, 9, 4]);
        Ok(())
    });
}

#[test]
fn every_write_to_read_only_memory_is_refused() {
    run(|t| {
        let words: Arc<[u32]> = [1].into();
        let (pinned, word) = (PinnedBuffer::pin_read_only(&t.context, words.clone())?, t.word(2)?);
        let mut batch = Batch::new();
        batch.add(&word, &pinned)?;
        for outcome in [
            pinned.write().map(drop),
            view(&pinned)?.try_write().map(drop),
            copy(&word, &pinned, None),
            copy(&word, &pinned, Some(&t.stream)),
            copy(&[2], &pinned, None),
            batch.run(None),
            Fill::new(&pinned, 2).and_then(|fill| t.stream.submit(fill)),
            t.stream.submit(t.kernels.fold(&pinned, 2)),
            t.stream.submit(HostCall::new(|_| Ok(())).writes(&pinned)),
            Transfer::new(&word, &pinned)
                .and_then(|copy| Graph::new(&t.context)?.add(copy, &[]))
                .map(drop),
        ] {
            refused(outcome, InvalidArgument, &["pinned read-only", "`pin_writable`"]);
        }
        t.stream.synchronize()?;
        assert_eq!(*words, [1]);
        Ok(())
    });
}

#[test]
fn an_owner_is_held_until_its_memory_is_unpinned() {
    run(|t| {
        let words: Arc<[u32]> = [1, 2].into();
        let pin = || PinnedBuffer::pin_read_only(&t.context, words.clone());
        let (pinned, device) = (pin()?, DeviceBuffer::zeroed(&t.context, 2)?);
        refused(pin(), InvalidArgument, &["pin 8 bytes", "pinned already"]);
        let gate = t.gate()?;
        copy(&pinned, &device, Some(&t.stream))?;
        drop(pinned);
        eventually("the refused owner is dropped", || Arc::strong_count(&words) == 2);
        gate.open();
        assert_eq!(device.to_vec()?, [1, 2]);
        eventually("the owner is dropped", || Arc::strong_count(&words) == 1);
        // A buffer that was dropped just now is not in the way.
        (0..3).try_for_each(|_| pin().map(drop))?;
        assert!(PinnedBuffer::<u32>::pin_writable(&t.context, Vec::new())?.write()?.is_empty());
        refused(
            PinnedBuffer::pin_read_only(&t.context, vec![(); 3]),
            InvalidArgument,
            &["no size"],
        );
        refused(
            PinnedBuffer::pin_writable(&t.context, vec![1u8])?.unpin(),
            InvalidArgument,
            &["not pinned from a `Vec`"],
        );
        Ok(())
    });
}

/// Four words of `cuMemHostAlloc`, which count from 1.
fn block(t: &Rig) -> Result<*mut u32> {
    let mut start = ptr::null_mut();
    // SAFETY: the place is valid, and the new block has room for the words.
    unsafe {
        t.raw(|driver| driver.cuMemHostAlloc(&mut start, 16, 0))?;
        start.cast::<[u32; 4]>().write([1, 2, 3, 4]);
    }
    Ok(start.cast())
}

#[test]
fn another_librarys_block_is_borrowed_or_adopted() {
    run(|t| {
        let (start, (probe, owner), word) = (block(t)?, Probe::new(), t.word(9)?);
        // SAFETY: the block is freed only once it has been adopted, and the host uses only the guards.
        let part = unsafe {
            PinnedBuffer::from_raw(&t.context, start.add(1), 2, Custody::Borrowed(owner))
        }?;
        let gate = t.gate()?;
        copy(&word, &part.slice(1..)?, Some(&t.stream))?;
        drop(part);
        probe.assert_held();
        gate.open();
        probe.assert_cleaned_up();

        // SAFETY: nothing else has the block now.
        let whole = unsafe { PinnedBuffer::from_raw(&t.context, start, 4, Custody::Adopted(())) }?;
        // Its guards follow work that has not declared it.
        let (gate, _flags) = t.default_gate()?;
        assert_eq!(*gate.open_during(|| whole.read())?, [1, 2, 9, 4]);
        Ok(())
    });
}

#[test]
fn memory_that_another_library_has_registered_is_borrowed() {
    run(|t| {
        let theirs = PinnedBuffer::pin(&t.context, &mut vec![1u32, 2, 3])?;
        let start = ptr::with_exposed_provenance_mut(theirs.address() as usize);
        // SAFETY: the owner keeps it pinned, and is not used otherwise.
        let ours = unsafe {
            PinnedBuffer::<u32>::from_raw(&t.context, start, 3, Custody::Borrowed(theirs))
        }?;
        let device = DeviceBuffer::zeroed(&t.context, 3)?;
        copy(&ours, &device, Some(&t.stream))?;
        assert_eq!(device.to_vec()?, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn what_is_no_pinned_block_is_refused() {
    run(|t| {
        let (start, mut pageable, word) = (block(t)?, [0u32], t.word(0)?);
        let on_device = ptr::without_provenance_mut(word.address() as usize);
        for (start, len, custody, cause) in [
            (pageable.as_mut_ptr(), 1, Custody::Borrowed as fn(_) -> _, "pin it first"),
            (on_device, 1, Custody::Borrowed, "pin it first"),
            (ptr::null_mut(), 1, Custody::Adopted, "pin it first"),
            (start, 1 << 28, Custody::Borrowed, "the memory ends after"),
            (start.wrapping_add(1), 1, Custody::Adopted, "only the start"),
            (start.wrapping_byte_add(1), 1, Custody::Borrowed, "not a multiple of 4"),
        ] {
            let (probe, owner) = Probe::new();
            // SAFETY: the library can tell that each is wrong.
            let taken = unsafe { PinnedBuffer::from_raw(&t.context, start, len, custody(owner)) };
            refused(taken, InvalidArgument, &[cause]);
            probe.assert_cleaned_up();
        }
        // SAFETY: no refusal has freed the block, and there are no elements at null.
        unsafe {
            assert!(
                PinnedBuffer::<u32>::from_raw(
                    &t.context,
                    ptr::null_mut(),
                    0,
                    Custody::Adopted(())
                )?
                .read()?
                .is_empty()
            );
            Ok(t.raw(|driver| driver.cuMemFreeHost(start.cast()))?)
        }
    });
}

#[test]
fn the_driver_refuses_what_the_library_works_around() {
    #[repr(align(4096))]
    struct Page([u8; 4096]);
    run(|t| {
        let (mut page, block) = (Box::new(Page([0; 4096])), block(t)?);
        let mapping = Mapping::shared(TempFile::new(&[0; 4096]));
        let (start, read_only) =
            (page.0.as_mut_ptr().cast::<c_void>(), mapping.as_ptr().cast_mut().cast());
        let (device, stream) =
            (DeviceBuffer::<u8>::zeroed(&t.context, 256)?, t.stream.handle().as_raw());
        let at = |offset| start.wrapping_byte_add(offset);
        let [invalid, taken] = [
            CUresult::CUDA_ERROR_INVALID_VALUE,
            CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
        ]
        .map(Some);
        // SAFETY: all ranges are in bounds, and are unregistered before they are freed.
        unsafe {
            let register = |start, len, flags| {
                t.raw(|d| d.cuMemHostRegister(start, len, flags)).err().and_then(|e| e.code())
            };
            assert_eq!(register(at(128), 128, 0), None);
            assert_eq!([register(at(0), 129, 0), register(at(255), 9, 0)], [taken; 2]);
            assert_eq!(register(at(0), 128, 0), None);
            assert_eq!(register(at(512), 128, CU_MEMHOSTREGISTER_READ_ONLY), invalid);
            assert_eq!([register(block.cast(), 16, 0), register(read_only, 4096, 0)], [invalid; 2]);
            assert_eq!(register(read_only, 4096, CU_MEMHOSTREGISTER_READ_ONLY), None);
            let past_the_end =
                t.raw(|d| d.cuMemcpyHtoDAsync(device.address(), at(128), 256, stream));
            assert_eq!(past_the_end.err().and_then(|error| error.code()), invalid);
            t.raw(|d| {
                [at(0), at(128), read_only].into_iter().try_for_each(|it| d.cuMemHostUnregister(it))
            })?;
            Ok(t.raw(|d| d.cuMemFreeHost(block.cast()))?)
        }
    });
}
