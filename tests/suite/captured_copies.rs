//! Updates of the copies that another library has captured.

use std::{ptr, sync::Arc};

use cuda_graph::{Error, Result};
use cuda_graph::{sys::*, *};
use cuda_suite::{RawMemory, Rig, refused, run};

fn bytes(t: &Rig, values: [u8; 4]) -> DeviceBuffer<u8> {
    DeviceBuffer::from_slice(&t.context, &values).unwrap()
}

fn kinds(params: NodeParams) -> String {
    let NodeParams::Copy(copy) = params else { panic!("{params}") };
    format!("{}{}", copy.source.kind, copy.destination.kind)
}

/// Clears `out`, launches, and returns what `out` then holds.
fn copied(t: &Rig, exec: &Executable, out: &DeviceBuffer<u8>) -> Result<Vec<u8>> {
    t.stream.submit(Fill::new(out, 0)?)?;
    t.after(exec, out)
}

#[test]
fn size_source_and_destination_each_change_by_every_way() {
    run(|t| {
        let [from, to, other_from, other_to] =
            [[1, 2, 3, 4], [0; 4], [5, 6, 7, 8], [0; 4]].map(|b| bytes(t, b));
        let cases = [
            (Change::new().bytes(1), &to, [1, 0, 0, 0]),
            (Change::new().bytes(4), &to, [1, 2, 3, 4]),
            (Change::new().source(&other_from), &to, [5, 6, 0, 0]),
            (Change::new().destination(&other_to), &other_to, [1, 2, 0, 0]),
        ];
        for (change, out, expected) in cases {
            let (mut graph, node) = t.captured_copy(&from, &to, 2)?;
            let (mut whole, mut single) = (graph.instantiate()?, graph.instantiate()?);
            single.change_node(&node, change.clone())?;
            graph.change_node(&node, change)?;
            whole.update(&graph)?;
            for exec in [&graph.instantiate()?, &whole, &single] {
                assert_eq!(
                    (copied(t, exec, out)?, kinds(exec.params(&node)?)),
                    (expected.to_vec(), "UU".into())
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_transfer_replaces_a_captured_copy_and_its_operands_stay_unified() {
    run(|t| {
        let (to, before) = (bytes(t, [0; 4]), t.device_bytes());
        let (mut graph, node) =
            t.captured_copy(&DeviceBuffer::zeroed(&t.context, 1000)?, &to, 4)?;
        let (mut whole, mut single) = (graph.instantiate()?, graph.instantiate()?);
        let transfer = Transfer::new(&bytes(t, [5; 4]), &to)?;
        single.update_node(&node, &transfer)?;
        graph.update_node(&node, transfer)?;
        whole.update(&graph)?;
        assert_eq!((copied(t, &single, &to)?, copied(t, &whole, &to)?), (vec![5; 4], vec![5; 4]));
        assert_eq!(kinds(graph.params(&node)?), "UU");
        drop(single);
        t.await_device_bytes(before + 4);
        Ok(())
    });
}

#[test]
fn a_replaced_operand_is_released_and_the_other_is_kept() {
    run(|t| {
        let [from, to] =
            [1000, 100].map(|len| DeviceBuffer::<u8>::zeroed(&t.context, len).unwrap());
        let (mut graph, node) = t.captured_copy(&from, &to, 4)?;
        drop((from, to));
        graph.change_node(&node, Change::new().source(&bytes(t, [1; 4])))?;
        t.await_device_bytes(104);
        Ok(graph.instantiate()?.launch(&t.stream)?)
    });
}

#[test]
fn host_and_device_operands_are_classified_and_an_executable_keeps_its_own() {
    run(|t| {
        let (from, to) = (bytes(t, [1; 4]), bytes(t, [0; 4]));
        let pinned = PinnedBuffer::pin(&t.context, &mut vec![2u8; 4])?;
        // SAFETY: the copies fit the buffers that are declared.
        let (mut graph, nodes) = unsafe {
            t.foreign_graph(|driver, work| {
                let stream = work.reads(&from).reads(&pinned).writes(&to).stream();
                driver.cuMemcpyDtoDAsync(to.address(), from.address(), 2, stream)?;
                driver.cuMemcpyHtoDAsync(
                    to.address() + 2,
                    ptr::with_exposed_provenance(pinned.address() as usize),
                    2,
                    stream,
                )
            })
        }?;
        let mut exec = graph.instantiate()?;
        assert_eq!(
            [kinds(graph.params(&nodes[0])?), kinds(graph.params(&nodes[1])?)],
            ["DD", "HD"]
        );
        graph.change_node(&nodes[0], Change::new().source(&pinned))?;
        graph.change_node(&nodes[1], Change::new().source(&from))?;
        assert_eq!(
            [kinds(graph.params(&nodes[0])?), kinds(graph.params(&nodes[1])?)],
            ["HD", "DD"]
        );
        assert_eq!(copied(t, &graph.instantiate()?, &to)?, [2, 2, 1, 1]);

        exec.change_node(&nodes[0], Change::new().bytes(1))?;
        exec.change_node(&nodes[1], Change::new().pageable_source([3u8, 4]))?;
        assert_eq!([kinds(exec.params(&nodes[0])?), kinds(exec.params(&nodes[1])?)], ["DD", "HD"]);
        assert_eq!(copied(t, &exec, &to)?, [1, 0, 3, 4]);
        Ok(())
    });
}

/// The driver itself takes the changes between pageable and unpooled or pinned memory, and the next
/// launch then faults.
#[test]
fn a_unified_source_changes_its_kind_of_memory_in_a_graph_always_and_in_an_executable_sometimes() {
    run(|t| {
        let (to, raw) = (bytes(t, [0; 4]), RawMemory::new(t, &[2; 4])?);
        let pinned = PinnedBuffer::pin(&t.context, &mut vec![3u8; 4])?;
        let allocated = PinnedBuffer::from_slice(&t.context, &[5u8; 4])?;
        let sources = [
            ("device pool memory", Change::new().source(&bytes(t, [1; 4])), 1),
            (
                "unpooled device memory",
                // SAFETY: the owner keeps four bytes, which nothing writes.
                unsafe { Change::new().raw_source(raw.address, 4, raw.owner()) },
                2,
            ),
            ("pinned memory", Change::new().source(&pinned), 3),
            ("pageable memory", Change::new().pageable_source(vec![4u8; 4]), 4),
            ("pinned memory", Change::new().source(&allocated), 5),
        ];
        for ((was, old, a), (is, new, b)) in
            sources.iter().flat_map(|a| sources.iter().map(move |b| (a, b)))
        {
            let (mut graph, node) = t.captured_copy(&bytes(t, [0; 4]), &to, 4)?;
            graph.change_node(&node, old.clone())?;
            let (mut whole, mut single) = (graph.instantiate()?, graph.instantiate()?);
            graph.change_node(&node, new.clone())?;
            assert_eq!(
                (copied(t, &graph.instantiate()?, &to)?, kinds(graph.params(&node)?)),
                (vec![*b; 4], "UU".into())
            );

            let is_allowed = a == b || a * b == 6;
            for (outcome, exec) in
                [(whole.update(&graph), &whole), (single.change_node(&node, new.clone()), &single)]
            {
                if is_allowed {
                    outcome?;
                } else {
                    let cause = match was == is {
                        true => "another kind of memory".into(),
                        false => format!("its source was {was} (U) and is now {is} (U)"),
                    };
                    let phrases = ["node `copy`", &cause, "instantiate the graph again"];
                    assert_eq!(
                        refused(outcome, ErrorKind::UpdateRefused, &phrases).label(),
                        Some("copy")
                    );
                }
                assert_eq!(
                    copied(t, exec, &to)?,
                    [if is_allowed { *b } else { *a }; 4],
                    "{was} to {is}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_device_destination_becomes_pinned_or_pageable_after_a_fresh_instantiation() {
    run(|t| {
        let (to, pinned) = (bytes(t, [0; 4]), PinnedBuffer::<u8>::zeroed(&t.context, 4)?);
        let (mut graph, node) = t.captured_copy(&bytes(t, [1; 4]), &to, 4)?;
        let mut exec = graph.instantiate()?;
        let phrase = "its destination was device pool memory (U) and is now pinned memory (U)";
        refused(
            exec.change_node(&node, Change::new().destination(&pinned)),
            ErrorKind::UpdateRefused,
            &[phrase],
        );
        assert_eq!((copied(t, &exec, &to)?, pinned.read()?.to_vec()), (vec![1; 4], vec![0; 4]));
        graph.change_node(&node, Change::new().destination(&pinned))?;
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(*pinned.read()?, [1; 4]);

        let word = Arc::new(std::sync::atomic::AtomicU32::new(0));
        // SAFETY: the owner keeps the word, which is read only after the wait.
        graph.change_node(&node, unsafe {
            Change::new().raw_destination(
                word.as_ptr().expose_provenance() as u64,
                4,
                Owner::new(word.clone()),
            )
        })?;
        graph.instantiate()?.launch(&t.stream)?;
        t.stream.synchronize()?;
        assert_eq!(word.load(std::sync::atomic::Ordering::SeqCst), 0x0101_0101);
        Ok(())
    });
}

#[test]
fn memory_is_never_both_a_pageable_source_and_pinned() {
    run(|t| {
        let (to, elements) = (bytes(t, [0; 4]), Arc::<[u8]>::from([9; 4]));
        let (mut graph, node) = t.captured_copy(&bytes(t, [1; 4]), &to, 4)?;
        let (invalid, change) =
            (ErrorKind::InvalidArgument, || Change::new().pageable_source(elements.clone()));
        cuda_graph::transfer::pin_scope(&t.context, |scope| {
            let _pinned = scope.pin(&elements[1..])?;
            refused(graph.change_node(&node, change()), invalid, &["is pinned"]);
            // SAFETY: the copy fits what is declared.
            let captured = unsafe {
                t.foreign_graph(|driver, work| {
                    let stream = work.writes(&to).reads_pageable(&elements).stream();
                    driver.cuMemcpyHtoDAsync(to.address(), elements[1..].as_ptr().cast(), 3, stream)
                })
            };
            refused(captured, invalid, &["is pinned"]);
            Ok(())
        })?;

        graph.change_node(&node, change())?;
        let (exec, pin) =
            (graph.instantiate()?, || PinnedBuffer::pin_read_only(&t.context, elements.clone()));
        drop((graph, node));
        refused(pin(), invalid, &["reads some of it as pageable"]);
        assert_eq!(copied(t, &exec, &to)?, [9; 4]);
        drop(exec);
        cuda_suite::eventually("it can be pinned", || pin().is_ok());
        Ok(())
    });
}

#[test]
fn a_pageable_source_lives_as_long_as_its_launches() {
    run(|t| {
        let (to, elements) = (bytes(t, [0; 4]), Arc::<[u8]>::from([9; 4]));
        let (mut graph, node) = t.captured_copy(&bytes(t, [1; 4]), &to, 4)?;
        let watched = Arc::downgrade(&elements);
        graph.change_node(&node, Change::new().pageable_source(elements))?;
        let (exec, gate) = (graph.instantiate()?, t.gate()?);
        exec.launch(&t.stream)?;
        drop((graph, node, exec));
        flush()?;
        assert_eq!(watched.strong_count(), 1);
        gate.open();
        assert_eq!(to.to_vec()?, [9; 4]);
        cuda_suite::eventually("it is released", || watched.strong_count() == 0);
        Ok(())
    });
}

#[test]
fn an_operand_that_was_not_declared_has_only_the_room_that_was_recorded() {
    run(|t| {
        let (from, to) = (bytes(t, [1; 4]), bytes(t, [0; 4]));
        // SAFETY: the copy fits the buffers, which are kept.
        let (mut graph, nodes) = unsafe {
            t.foreign_graph(|driver, work| {
                work.keep(from.owner()).writes(&to);
                driver.cuMemcpyAsync(to.address(), from.address(), 2, work.stream())
            })
        }?;
        drop(from);
        refused(
            graph.change_node(&nodes[0], Change::new().bytes(3)),
            ErrorKind::InvalidArgument,
            &["the source has 2"],
        );
        graph.change_node(&nodes[0], Change::new().destination(&to.slice(2..)?))?;
        assert_eq!(
            (t.device_bytes(), copied(t, &graph.instantiate()?, &to)?),
            (8, vec![0, 0, 1, 1])
        );
        Ok(())
    });
}

/// Two bytes of `rows` rows and `layers` layers, from byte 1 of rows of 4 and layers of 2 rows, to
/// rows that touch.
fn pitched(
    from: &DeviceBuffer<u8>,
    to: &DeviceBuffer<u8>,
    rows: usize,
    layers: usize,
) -> CUDA_MEMCPY3D {
    let (mut copy, device) = (CUDA_MEMCPY3D::default(), CUmemorytype::CU_MEMORYTYPE_DEVICE);
    (copy.srcMemoryType, copy.srcDevice, copy.srcXInBytes) = (device, from.address(), 1);
    (copy.dstMemoryType, copy.dstDevice) = (device, to.address());
    (copy.srcPitch, copy.srcHeight, copy.dstPitch, copy.dstHeight) = (4, 2, 2, 2);
    (copy.WidthInBytes, copy.Height, copy.Depth) = (2, rows, layers);
    copy
}

fn capture_3d(
    t: &Rig,
    from: &DeviceBuffer<u8>,
    to: &DeviceBuffer<u8>,
    copy: CUDA_MEMCPY3D,
) -> Result<(Graph, Node), Error> {
    // SAFETY: each test's copy fits the buffers that are declared, or an array that outlives it.
    let (graph, mut nodes) = unsafe {
        t.foreign_graph(|driver, work| {
            driver.cuMemcpy3DAsync(&copy, work.reads(from).writes(to).stream())
        })
    }?;
    Ok((graph, nodes.remove(0)))
}

#[test]
fn pitched_and_3d_copies_are_read_and_changed_in_a_graph_and_described_by_an_executable() {
    run(|t| {
        let [from, other] = [0, 100].map(|first| {
            DeviceBuffer::from_slice(&t.context, &Vec::from_iter(first..first + 16u8)).unwrap()
        });
        let to = DeviceBuffer::zeroed(&t.context, 8)?;
        let cases = [
            (
                1,
                "a pitched copy of 2 rows of 2 bytes",
                [1, 2, 5, 6, 0, 0, 0, 0],
                [100, 0, 104, 0, 0, 0, 0, 0],
            ),
            (
                2,
                "a 3D copy of 2 layers of 2 rows of 2 bytes",
                [1, 2, 5, 6, 9, 10, 13, 14],
                [100, 0, 104, 0, 108, 0, 112, 0],
            ),
        ];
        for (layers, phrase, before, after) in cases {
            let (mut graph, node) = capture_3d(t, &from, &to, pitched(&from, &to, 2, layers))?;
            let NodeParams::Copy(copy) = graph.params(&node)? else { panic!() };
            assert_eq!((copy.bytes, copy.rows, copy.layers), (2, 2, layers));
            assert_eq!(
                (copy.source.address, copy.source.pitch, copy.destination.pitch),
                (from.address() + 1, 4, 2)
            );
            let mut exec = graph.instantiate()?;
            exec.update(&graph)?;
            let change = Change::new().source(&other).bytes(1);
            refused(exec.change_node(&node, change.clone()), ErrorKind::UpdateRefused, &[phrase]);
            refused(
                exec.update_node(&node, Transfer::new(&from.slice(..8)?, &to)?),
                ErrorKind::UpdateRefused,
                &[phrase],
            );
            refused(
                graph.change_node(&node, Change::new().source(&other.slice(12..)?)),
                ErrorKind::InvalidArgument,
                &["the source has 4"],
            );
            refused(
                graph.change_node(&node, Change::new().bytes(3)),
                ErrorKind::InvalidArgument,
                &["destination's pitch of 2"],
            );
            graph.change_node(&node, change)?;
            refused(exec.update(&graph), ErrorKind::UpdateRefused, &[phrase]);
            assert_eq!(
                (copied(t, &exec, &to)?, copied(t, &graph.instantiate()?, &to)?),
                (before.to_vec(), after.to_vec())
            );
        }

        let (mut graph, node) = capture_3d(t, &from, &to, pitched(&from, &to, 2, 1))?;
        graph.change_node(&node, Change::new().rows(3).source_pitch(5))?;
        assert_eq!(copied(t, &graph.instantiate()?, &to)?, [1, 2, 6, 7, 11, 12, 0, 0]);
        Ok(())
    });
}

#[test]
fn a_copy_to_an_array_is_printed_and_refused_as_what_it_is() {
    run(|t| {
        let (from, to, context) =
            (DeviceBuffer::zeroed(&t.context, 16)?, bytes(t, [0; 4]), t.context.handle());
        let (mut array, format) = (ptr::null_mut(), CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8);
        let shape = CUDA_ARRAY_DESCRIPTOR { Width: 2, Height: 2, Format: format, NumChannels: 1 };
        // SAFETY: `array` is a valid place.
        context.enter(|driver| Ok(unsafe { driver.cuArrayCreate(&mut array, &shape) }?))?;
        let mut copy = pitched(&from, &to, 2, 1);
        (copy.dstMemoryType, copy.dstArray, copy.dstDevice) =
            (CUmemorytype::CU_MEMORYTYPE_ARRAY, array, 0);
        let (mut graph, node) = capture_3d(t, &from, &to, copy)?;
        assert_eq!(
            graph.params(&node)?.to_string(),
            format!("copy 2 x 2 B from D {:#x} to A", from.address() + 1)
        );

        let (mut exec, transfer) = (graph.instantiate()?, Transfer::new(&from.slice(..4)?, &to)?);
        let outcomes = [
            graph.change_node(&node, Change::new().source(&from)),
            graph.update_node(&node, &transfer),
            exec.change_node(&node, Change::new().bytes(1)),
            exec.update_node(&node, transfer),
        ];
        for outcome in outcomes {
            refused(
                outcome,
                ErrorKind::UpdateRefused,
                &["2 rows of 2 bytes from device pool memory (D) to a CUDA array (A)"],
            );
        }
        exec.launch(&t.stream)?;
        t.stream.synchronize()?;
        // SAFETY: nothing launches the copy again.
        Ok(context.enter(|driver| Ok(unsafe { driver.cuArrayDestroy(array) }?))?)
    });
}
