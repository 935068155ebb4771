//! Strided and converting transfers as nodes, as updates and as steps of a replay.

use cuda_graph::{
    Applied, DeviceBuffer, ErrorKind, Fill, Graph, NodeParams, PinnedBuffer, Replay, Transfer,
    transfer::{convert, view},
};
use cuda_suite::{refused, run};

#[test]
fn a_pitched_transfer_is_updated_in_an_executable_to_any_other_layout_and_type() {
    run(|t| {
        let host = PinnedBuffer::from_slice(&t.context, &Vec::from_iter(0..4096u32))?;
        let (rows, device) =
            (view(&host)?.reshape(&[4, 1024])?, DeviceBuffer::<u32>::zeroed(&t.context, 1024)?);
        let block = view(&device)?.reshape(&[4, 256])?;
        let (mut graph, node) =
            t.graph_of(Transfer::new(rows.clone().slice(1, ..256)?, &block)?)?;
        let mut exec = graph.instantiate()?;
        assert_eq!(t.after(&exec, &device)?[255..257], [255, 1024]);

        exec.update_node(&node, Transfer::new(rows.clone().slice(1, 256..512)?, &block)?)?;
        assert_eq!(t.after(&exec, &device)?[255..257], [511, 1280]);
        graph.update_node(&node, Transfer::new(rows.step(1, 4)?.flip(0)?, &block)?)?;
        exec.update(&graph)?;
        assert_eq!(t.after(&exec, &device)?[255..257], [4092, 2048]);

        // The executable owns what nothing else has any more.
        let halves = DeviceBuffer::from_slice(&t.context, &[2.5f32; 1024])?;
        exec.update_node(&node, Transfer::new(convert(&halves), &device)?)?;
        drop((halves, graph));
        assert_eq!(t.after(&exec, &device)?, [2; 1024]);
        Ok(())
    });
}

#[test]
fn a_node_for_rows_of_a_wider_matrix_takes_any_number_of_them() {
    run(|t| {
        let all = DeviceBuffer::from_slice(&t.context, &Vec::from_iter(1..=12u8))?;
        let result = DeviceBuffer::<u8>::zeroed(&t.context, 6)?;
        let rows = |count| {
            let source = view(&all)?.reshape(&[3, 4])?.slice(1, ..2)?.slice(0, ..count)?;
            Transfer::new(source, view(&result)?.reshape(&[3, 2])?.slice(0, ..count)?)
        };
        let (mut exec, node) = t.exec_of(rows(1)?)?;
        for count in [3, 0, 1, 2] {
            t.stream.submit(Fill::new(&result, 0)?)?;
            exec.update_node(&node, rows(count)?)?;
            let mut expected = [1, 2, 5, 6, 9, 10];
            expected[2 * count..].fill(0);
            assert_eq!(t.after(&exec, &result)?, expected);
        }
        Ok(())
    });
}

#[test]
fn a_contiguous_view_of_a_larger_array_is_one_copy_node() {
    run(|t| {
        let host = PinnedBuffer::<f32>::zeroed(&t.context, 60)?;
        let matrix = view(&host)?.reshape(&[3, 4, 5])?.index(0, 1)?;
        let device = view(&DeviceBuffer::<f32>::zeroed(&t.context, 20)?)?.reshape(&[4, 5])?;
        let (graph, node) =
            t.graph_of(Transfer::new(matrix.transpose().flip(1)?, device.transpose().flip(1)?)?)?;
        let NodeParams::Copy(copy) = graph.params(&node)? else { panic!("it is no copy") };
        assert_eq!((copy.source.address, copy.bytes, copy.rows), (host.address() + 80, 80, 1));
        Ok(())
    });
}

#[test]
fn a_snapshot_of_a_view_is_converted_once_and_arrives_at_each_launch() {
    run(|t| {
        let (mut host, device) =
            ([1.5f64, 2.5, 3.5, 4.5], DeviceBuffer::<i8>::zeroed(&t.context, 2)?);
        let (exec, _) =
            t.exec_of(Transfer::snapshot(convert(view(&host)?.flip(0)?.step(0, 2)?), &device)?)?;
        for _ in 0..2 {
            host.fill(0.0);
            t.stream.submit(Fill::new(&device, 0)?)?;
            assert_eq!(t.after(&exec, &device)?, [4, 2]);
        }
        refused(
            Transfer::snapshot(&device, &device),
            ErrorKind::InvalidArgument,
            &["source is on the device"],
        );
        Ok(())
    });
}

#[test]
fn a_graph_allocation_is_transposed_into_and_out_of() {
    run(|t| {
        let (source, result) = (
            DeviceBuffer::from_slice(&t.context, &[1u8, 2, 3, 4])?,
            DeviceBuffer::<u8>::zeroed(&t.context, 4)?,
        );
        let mut graph = Graph::new(&t.context)?;
        let (wide, allocation) = graph.allocate::<f64>(4, &[])?;
        let square = view(&wide)?.reshape(&[2, 2])?.transpose();
        let widen = Transfer::new(convert(view(&source)?.reshape(&[2, 2])?), square)?;
        refused(t.stream.submit(&widen), ErrorKind::WrongGraph, &["graph allocation"]);
        let widen = graph.add(widen, &[&allocation])?;
        graph.add(Transfer::new(convert(&wide), &result)?, &[&widen])?;
        assert_eq!(t.after(&graph.instantiate()?, &result)?, [1, 3, 2, 4]);
        Ok(())
    });
}

#[test]
fn a_view_is_a_parameter_of_a_replay() {
    run(|t| {
        let all = DeviceBuffer::from_slice(&t.context, &Vec::from_iter(0..9u32))?;
        let (matrix, result) =
            (view(&all)?.reshape(&[3, 3])?, DeviceBuffer::<u32>::zeroed(&t.context, 3)?);
        let line = |axis, index| matrix.clone().index(axis, index);
        let (mut plan, theirs) = (Replay::builder(&t.context), result.clone());
        let source = plan.parameter("source", line(1, 0)?);
        plan.add(move |v| Transfer::new(v.get(source)?, &theirs), &[]);
        let mut replay = plan.build()?;

        assert!(matches!(replay.rebind().swap(source, &line(1, 0)?).apply()?, Applied::Unchanged));
        assert!(matches!(replay.rebind().swap(source, &line(1, 2)?).apply()?, Applied::Patched(1)));
        let outcome = replay.rebind().swap(source, &line(0, 1)?).apply();
        refused(outcome, ErrorKind::InvalidArgument, &["strides [3]", "strides [1]", "use `set`"]);
        replay.launch(&t.stream)?;
        assert_eq!(result.to_vec()?, [2, 5, 8]);

        // The stride of an axis with one element is no part of a layout.
        assert_eq!(matrix.clone().slice(0, ..1)?, view(&all)?.slice(0, ..3)?.broadcast(&[1, 3])?);

        // SAFETY: no step is a kernel of ours.
        let applied = unsafe { replay.rebind().set(source, line(0, 1)?) }.apply()?;
        assert!(
            matches!(applied, Applied::Rebuilt(_)),
            "a row is a copy node, and a column a kernel"
        );
        replay.launch(&t.stream)?;
        assert_eq!(result.to_vec()?, [3, 4, 5]);
        Ok(())
    });
}
