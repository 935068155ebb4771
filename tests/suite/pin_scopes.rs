//! Borrowed memory that is pinned for a scope. Its end waits for the device, so each gate opens before that or by itself.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    thread,
};

use cuda_graph::{
    DeviceBuffer,
    ErrorKind::{CallbackFailed, Capturing, Guarded, InvalidArgument, Other, WrongThread},
    Graph, HostCall, PinnedBuffer, Stream, Transfer,
    handles::DeviceMemory,
    transfer::{Batch, ElementType, convert, copy, hand_over, pin_scope, view},
};
use cuda_suite::{Outcome, refused, run, run_without_races};
use ndarray::{Array, Array2, ArrayView2, ArrayViewD, ArrayViewMut2, Ix1, Ix2, array, s};

fn ramp(len: u32) -> Vec<u32> {
    (0..len).collect()
}

#[test]
fn uploads_and_downloads_return_at_once() {
    run_without_races(|t| {
        // More than the ring would take ahead.
        let input = ramp(10 << 20);
        let (mut output, mut spread) = (vec![0; input.len()], vec![0u32; 1 << 18]);
        let device = DeviceBuffer::zeroed(&t.context, input.len())?;
        let first = device.slice(..1 << 17)?;
        // The ring is made by the first copy that needs it.
        copy(&first, view(&mut spread)?.step(0, 2)?, None)?;
        pin_scope(&t.context, |scope| {
            let (from, to) = (scope.pin(&input)?, scope.pin(&mut output)?);
            let every_other = scope.pin(view(&mut spread)?.step(0, 2)?)?;
            let gate = t.gate()?;
            copy(&from, &device, Some(&t.stream))?;
            copy(&device, &to, Some(&t.stream))?;
            copy(&first, &every_other, Some(&t.stream))?;
            assert!(to.try_read()?.is_none() && from.try_read()?.is_some());
            gate.open();
            Ok(())
        })?;
        assert!(output == input);
        assert!(spread.chunks(2).zip(0..).all(|(pair, index)| pair == [index, 0]));
        Ok(())
    });
}

#[test]
fn however_a_scope_ends_its_downloads_have_arrived() {
    run(|t| {
        let (word, other) = (t.word(7)?, Stream::non_blocking(&t.context)?);
        for ending in ["value", "error", "panic"] {
            let mut words = [0u32; 3];
            let scoped = || {
                pin_scope(&t.context, |scope| {
                    let (first, rest) = scope.pin(&mut words)?.split_at(0, 1)?;
                    let (second, third) = rest.split_at(0, 1)?;
                    mem::forget(third.write()?);
                    let download = || copy(&word, &second, Some(&other));
                    thread::scope(|threads| threads.spawn(download).join().unwrap())?;
                    copy(&word, &first, Some(&t.stream))?;
                    match ending {
                        "value" => Ok(5),
                        "error" => Err("it gives up".into()),
                        _ => panic::resume_unwind(Box::new(())),
                    }
                })
            };
            let held = || {
                t.gate_on(&other)
                    .unwrap()
                    .open_during(|| panic::catch_unwind(AssertUnwindSafe(scoped)))
            };
            match (ending, t.gate()?.open_during(held)) {
                ("value", Ok(outcome)) => assert_eq!(outcome?, 5),
                ("error", Ok(outcome)) => drop(refused(outcome, Other, &["it gives up"])),
                (_, outcome) => assert!(ending == "panic" && outcome.is_err()),
            }
            assert_eq!(words, [7, 7, 0], "{ending}");
            // They are no longer pinned.
            pin_scope(&t.context, |scope| Ok(scope.pin(&mut words).map(drop)?))?;
        }
        Ok(())
    });
}

#[test]
fn the_host_reaches_pinned_elements_through_guards() {
    run_without_races(|t| {
        let (mut words, log) = ([0u32; 2], DeviceBuffer::<u32>::zeroed(&t.context, 6)?);
        pin_scope(&t.context, |scope| {
            let pinned = scope.pin(&mut words)?;
            for step in 0..3 {
                pinned.write()?.view().into_slice()?.fill(step as u32 + 1);
                copy(&pinned, &log.slice(2 * step..2 * step + 2)?, Some(&t.stream))?;
            }
            let guard = pinned.read()?;
            refused(copy(&log.slice(..2)?, &pinned, Some(&t.stream)), Guarded, &["read guard"]);
            drop(guard);
            let gate = t.gate()?;
            copy(&log.slice(1..3)?, &pinned, Some(&t.stream))?;
            assert_eq!(gate.open_during(|| pinned.read())?.view().into_slice()?, [1, 2]);
            Ok(())
        })?;
        assert_eq!(log.to_vec()?, [1, 1, 2, 2, 3, 3]);
        Ok(())
    });
}

#[test]
fn arrays_are_pinned_in_their_own_layouts() {
    run_without_races(|t| {
        let source = Array::from_shape_fn((4, 6), |(row, column)| (10 * row + column) as f32);
        let mut destination = Array2::from_elem((5, 4), -1i16);
        let device = view(&DeviceBuffer::<f32>::zeroed(&t.context, 12)?)?.reshape(&[4, 3])?;
        pin_scope(&t.context, |scope| {
            let from = scope.pin(source.slice(s![..;-1, 1..;2]))?;
            let to = scope.pin(destination.slice_mut(s![1..4;-1, ..]).reversed_axes())?;
            assert_eq!((from.strides(), to.strides()), (&[-6, 2][..], &[1, -4][..]));
            copy(&from, &device, Some(&t.stream))?;
            Ok(copy(convert(&device), &to, Some(&t.stream))?)
        })?;
        let expected = array![[-1; 4], [35, 25, 15, 5], [33, 23, 13, 3], [31, 21, 11, 1], [-1; 4]];
        assert_eq!(destination, expected);
        Ok(())
    });
}

#[test]
fn pinned_views_go_in_batches_snapshots_and_copies_with_the_host() {
    run_without_races(|t| {
        let (input, mut output, mut plain) = (ramp(100), [0u32; 100], [0u32; 100]);
        let device = DeviceBuffer::<u32>::zeroed(&t.context, 100)?;
        let (handed, snapshot) = pin_scope(&t.context, |scope| {
            let (from, to) = (scope.pin(&input)?, scope.pin(&mut output)?);
            let mut batch = Batch::new();
            batch.add(&from, &device)?;
            batch.add(&from, &mut plain)?;
            batch.run(Some(&t.stream))?;
            copy(&from, &to, Some(&t.stream))?;
            copy(to.clone().flip(0)?, &to, Some(&t.stream))?;
            let handed = copy(&to, hand_over(&mut vec![0; 100])?, Some(&t.stream))?;
            Ok((handed, Transfer::snapshot(&to, &device)?))
        })?;
        assert!(device.to_vec()? == input && plain[..] == input);
        assert!(output.iter().rev().eq(&input));
        let reversed = mem::replace(&mut output, [0; 100]);
        assert_eq!(handed.wait()?, reversed);
        t.stream.submit(snapshot)?;
        assert_eq!((&device.to_vec()?[..], output), (&reversed[..], [0; 100]));
        Ok(())
    });
}

#[test]
fn a_capture_gets_no_pinned_view_and_no_scope() {
    run(|t| {
        let (word, mut host) = (t.word(7)?, [1u32]);
        pin_scope(&t.context, |scope| {
            let pinned = scope.pin(&mut host)?;
            for is_upload in [false, true] {
                let captured = Graph::capture(&t.context, |capture| match is_upload {
                    true => Ok(copy(&pinned, &word, Some(capture.stream()))?),
                    false => Ok(copy(&word, &pinned, Some(capture.stream()))?),
                });
                refused(captured, Capturing, &["outlast the scope", "use a pinned buffer"]);
            }
            Ok(())
        })?;
        let within = Graph::capture(&t.context, |_| Ok(pin_scope(&t.context, |_| Ok(()))?));
        refused(within, Capturing, &["pin memory for a scope", "is capturing"]);
        assert_eq!((word.to_vec()?[0], host[0]), (7, 1));
        Ok(())
    });
}

#[test]
fn a_host_callback_gets_no_scope() {
    run(|t| {
        let context = t.context.clone();
        t.stream.submit(HostCall::new(move |_| {
            refused(pin_scope(&context, |_| Ok(())), WrongThread, &["host callback"]);
            Ok(())
        }))?;
        Ok(t.stream.synchronize()?)
    });
}

#[test]
fn the_end_reports_a_failure_that_came_before_a_download() {
    run(|t| {
        let (word, mut host) = (t.word(7)?, [0u32]);
        let outcome = pin_scope(&t.context, |scope| {
            let pinned = scope.pin(&mut host)?;
            t.stream.submit(HostCall::new(|_| Err("no input".into())))?;
            Ok(copy(&word, pinned, Some(&t.stream))?)
        });
        refused(outcome, CallbackFailed, &["end a scope", "no input"]);
        Ok(())
    });
}

#[test]
fn what_cannot_be_pinned_is_refused_and_the_scope_goes_on() {
    run(|t| {
        let (shared, mut flags) = (ramp(8), [true; 4]);
        let (buffer, device) = (PinnedBuffer::<u32>::zeroed(&t.context, 4)?, t.word(0)?);
        let guard = buffer.read()?;
        pin_scope(&t.context, |scope| {
            let middle = scope.pin(&shared[2..6])?;
            for overlapping in [&shared[..], &shared[..3], &shared[5..], &shared[3..4]] {
                refused(
                    scope.pin(overlapping),
                    InvalidArgument,
                    &["pinned already", "views of that"],
                );
            }
            let nested = pin_scope(&t.context, |inner| Ok(inner.pin(&shared).map(drop)?));
            refused(nested, InvalidArgument, &["pinned already"]);
            refused(scope.pin(&guard[..]), InvalidArgument, &["pinned already"]);
            refused(scope.pin(&mut flags), InvalidArgument, &["`bool`s", "pin `u8`s"]);
            // Neighbours on the same page are apart.
            let _neighbours = (scope.pin(&shared[..2])?, scope.pin(&shared[6..])?);
            Ok(copy(middle.slice(0, 3..)?, &device, Some(&t.stream))?)
        })?;
        assert_eq!(device.to_vec()?, [5]);
        Ok(())
    });
}

#[test]
fn empty_slices_and_constants_are_pinned() {
    static TABLE: [u32; 3] = [4, 5, 6];
    run(|t| {
        let (device, mut none) = (DeviceBuffer::<u32>::zeroed(&t.context, 3)?, Vec::<u32>::new());
        pin_scope(&t.context, |scope| {
            let (empty, nothing) = (scope.pin(&mut none)?, device.slice(..0)?);
            copy(scope.pin(&TABLE[1..1])?, &nothing, Some(&t.stream))?;
            copy(&nothing, &empty, Some(&t.stream))?;
            assert_eq!(empty.write()?.view().into_slice()?, [0u32; 0]);
            Ok(copy(scope.pin(&TABLE)?, &device, Some(&t.stream))?)
        })?;
        assert_eq!(device.to_vec()?, TABLE);
        Ok(())
    });
}

#[test]
fn memory_that_is_pinned_in_part_is_still_copied_whole() {
    run(|t| {
        for len in [100, 700_000] {
            let shared = ramp(len);
            pin_scope(&t.context, |scope| {
                let _first = scope.pin(&shared[..10])?;
                assert!(DeviceBuffer::from_slice(&t.context, &shared)?.to_vec()? == shared);
                let bytes = bytemuck::cast_slice(&shared);
                let (below, mut back) =
                    (DeviceMemory::from_bytes(t.context.handle(), bytes)?, vec![0; bytes.len()]);
                below.copy_to(0, &mut back)?;
                assert!(back == bytes);
                for stream in [None, Some(&t.stream)] {
                    let device = DeviceBuffer::zeroed(&t.context, shared.len())?;
                    copy(&shared, &device, stream)?;
                    assert!(device.to_vec()? == shared);
                }
                Ok(())
            })?;
        }
        // A gap of a pinned view is another's to write.
        let mut words = [0u32; 8];
        let (left, right) = view(&mut words)?.reshape(&[2, 4])?.split_at_mut(1, 2)?;
        let device = DeviceBuffer::from_slice(&t.context, &[1u32, 2])?;
        pin_scope(&t.context, |scope| {
            let _left = scope.pin(left)?;
            Ok(copy(&device, right.index(0, 0)?, None)?)
        })?;
        assert_eq!(words, [0, 0, 1, 2, 0, 0, 0, 0]);
        Ok(())
    });
}

#[test]
fn a_pinned_view_is_read_and_written_as_an_array() {
    run(|t| {
        let buffer = PinnedBuffer::from_slice(&t.context, &ramp(12))?;
        let corners = view(&buffer)?.reshape(&[3, 4])?.step(0, 2)?.step(1, 3)?.flip(1)?.transpose();
        let guard = corners.read()?;
        let array: ArrayView2<u32> = guard.view().into_array()?;
        assert_eq!((array, array.strides()), (array![[3, 11], [0, 8]].view(), corners.strides()));
        drop(guard);
        let mut guard = corners.write()?;
        let mut array: ArrayViewMut2<u32> = guard.view().into_array()?;
        array.row_mut(0).fill(99);
        drop(guard);
        assert_eq!(*buffer.read()?, [0, 1, 2, 99, 4, 5, 6, 7, 8, 9, 10, 99]);
        Ok(())
    });
}

#[test]
fn views_become_arrays_in_any_layout_that_ndarray_has() -> Outcome {
    let mut words = ramp(12);
    let repeated: ArrayViewD<u32> = view(&words[..2])?.broadcast(&[2, 2])?.into_array()?;
    assert_eq!(repeated, array![[0, 1], [0, 1]].into_dyn());
    let one = view(&words)?.strided(5, &[1], &[isize::MIN])?;
    assert_eq!(one.clone().into_array::<Ix1>()?, array![5]);
    refused(one.into_array::<Ix2>(), InvalidArgument, &["shape [1]", "2 axes"]);
    let empty = view(&mut words)?.strided(99, &[5, 0], &[isize::MIN; 2])?;
    assert_eq!(empty.into_array::<Ix2>()?.shape(), [5, 0]);
    let interleaved = view(&mut words)?.strided(0, &[3, 2], &[2, 3])?;
    refused(interleaved.into_array::<Ix2>(), InvalidArgument, &["interleave"]);
    let odd = view(bytemuck::cast_slice::<_, u8>(&words))?.slice(0, 1..5)?;
    let odd = odd.reinterpret(ElementType::U32, &[1])?.typed::<u32>()?;
    refused(odd.into_array::<Ix1>(), InvalidArgument, &["not aligned for u32"]);
    Ok(())
}
