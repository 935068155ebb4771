//! Transfers and fills, each on a stream, as a node, and as an update.

use std::fmt::Debug;

use cuda_graph::{
    Allocate, Buffer, DeviceBuffer, ErrorKind, Fill, Operation, PinnedBuffer, Pod, Result,
    Transfer,
    handles::{DeviceMemory, PinnedMemory},
};
use cuda_suite::{Outcome, Rig, refused, run};

/// Runs `operation` on each kind of target, with `check` after each. For an update, the node
/// starts out as `other`.
fn on_every_target(
    t: &Rig,
    operation: Operation,
    other: Operation,
    mut check: impl FnMut(&str) -> Outcome,
) -> Outcome {
    t.stream.submit(&operation)?;
    check("stream")?;
    t.exec_of(&operation)?.0.launch(&t.stream)?;
    check("node")?;

    let (mut graph, node) = t.graph_of(other)?;
    let (mut by_node, mut as_whole) = (graph.instantiate()?, graph.instantiate()?);
    by_node.update_node(&node, &operation)?;
    by_node.launch(&t.stream)?;
    check("executable's node")?;
    graph.update_node(&node, operation)?;
    graph.instantiate()?.launch(&t.stream)?;
    check("graph's node")?;
    as_whole.update(&graph)?;
    as_whole.launch(&t.stream)?;
    check("whole update")
}

/// Reads a buffer of either kind, and restores it to `before`.
fn take<T: Pod>(t: &Rig, buffer: &Buffer<T, impl Allocate>, before: &[T]) -> Result<Vec<T>> {
    let copy = DeviceBuffer::zeroed(&t.context, buffer.len())?;
    t.stream.submit(Transfer::new(buffer, &copy)?)?;
    t.stream.submit(Transfer::snapshot(before, buffer)?)?;
    copy.to_vec()
}

pub(crate) fn check_copies<A: Allocate, B: Allocate>(t: &Rig) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(1);
    for (len, from, to) in [(0, 3, 5), (1, 0, 0), (4099, 16, 32), (70_001, 1, 6), (1 << 20, 0, 0)] {
        let mut random = |len| (0..len).map(|_| rng.u8(..)).collect::<Vec<_>>();
        let (data, before) = (random(from + len + 1), random(to + len + 9));
        let source = Buffer::<u8, A>::from_slice(&t.context, &data)?;
        let destination = Buffer::<u8, B>::from_slice(&t.context, &before)?;
        let mut expected = before.clone();
        expected[to..to + len].copy_from_slice(&data[from..from + len]);

        let copy =
            Transfer::new(&source.slice(from..from + len)?, &destination.slice(to..to + len)?)?;
        let other = Transfer::new(&source.slice(..1)?, &destination.slice(to + len + 8..)?)?;
        on_every_target(t, copy.into(), other.into(), |target| {
            assert!(take(t, &destination, &before)? == expected, "{len} bytes, {target}");
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn check_fills<T: Pod + PartialEq + Debug, M: Allocate>(t: &Rig, value: T) -> Outcome {
    for len in [0, 1, 1027, 600_000] {
        let before = vec![T::zeroed(); len + 2];
        let buffer = Buffer::<T, M>::from_slice(&t.context, &before)?;
        let mut expected = before.clone();
        expected[1..=len].fill(value);
        let (fill, other) =
            (Fill::new(&buffer.slice(1..len + 1)?, value)?, Fill::new(&buffer, value)?);
        on_every_target(t, fill.into(), other.into(), |target| {
            assert!(take(t, &buffer, &before)? == expected, "{len} of {value:?}, {target}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn uploads_copy_exactly_their_range() {
    run(check_copies::<PinnedMemory, DeviceMemory>);
}

#[test]
fn downloads_copy_exactly_their_range() {
    run(check_copies::<DeviceMemory, PinnedMemory>);
}

#[test]
fn copies_on_the_device_copy_exactly_their_range() {
    run(check_copies::<DeviceMemory, DeviceMemory>);
}

#[test]
fn fills_set_exactly_their_range() {
    run(|t| {
        check_fills::<u8, DeviceMemory>(t, 0xA5)?;
        check_fills::<i16, PinnedMemory>(t, -1234)?;
        check_fills::<f32, DeviceMemory>(t, 1.5)
    });
}

#[test]
fn bad_transfers_and_fills_are_refused_with_the_cause() {
    run(|t| {
        let invalid = ErrorKind::InvalidArgument;
        let buffer = DeviceBuffer::from_slice(&t.context, &[1u32, 2, 3, 4])?;
        let short = PinnedBuffer::zeroed(&t.context, 3)?;
        refused(Transfer::new(&short, &buffer), invalid, &["source has 3", "destination 4"]);
        refused(Transfer::snapshot(&[0; 5], &buffer), invalid, &["source has 5", "destination 4"]);
        refused(Transfer::new(&buffer.slice(..2)?, &buffer.slice(1..3)?), invalid, &["overlap"]);
        refused(Transfer::new(&buffer, &buffer), invalid, &["overlap"]);
        let triples = DeviceBuffer::<[f32; 3]>::zeroed(&t.context, 2)?;
        refused(Fill::new(&triples, [1.0; 3]), invalid, &["12 bytes", "1, 2, 4 or 8"]);

        t.stream.submit(Transfer::new(&buffer.slice(..2)?, &buffer.slice(2..)?)?)?;
        assert_eq!(buffer.to_vec()?, [1, 2, 1, 2]);
        Ok(())
    });
}
