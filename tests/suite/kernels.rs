//! Typed kernels: signatures, arguments and grids.

use cuda_graph::{
    ConstPtr, DeviceBuffer, DevicePtr, ErrorKind, Graph, Grid, PinnedBuffer, Struct, flush,
};
use cuda_suite::{refused, run};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Affine {
    factor: f32,
    offset: f32,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(16))]
struct Wide([u32; 4]);

type View = Struct<(ConstPtr<f32>, u16)>;
type Job = Struct<(u8, Struct<[View; 2]>, DevicePtr<f32>, u32)>;

#[test]
fn a_kernel_covers_a_buffer_with_many_blocks() {
    run(|t| {
        let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
        let values: Vec<f32> = (0..1001u16).map(f32::from).collect();
        let x = DeviceBuffer::from_slice(&t.context, &values)?;
        // SAFETY: the kernel touches the first 1000 elements.
        t.stream.submit(unsafe { scale.launch(Grid::covering(1000, 128), (&x, 2.0, 1000)) })?;
        let expected = values.iter().map(|&value| if value < 1000.0 { 2.0 * value } else { value });
        assert!(x.to_vec()?.into_iter().eq(expected));
        Ok(())
    });
}

#[test]
fn structs_go_by_value_and_hold_the_buffers_inside_them() {
    run(|t| {
        let kernel = t.kernels.module.kernel::<(u8, Job, i16, Affine, f64)>("structs")?;
        let first = DeviceBuffer::from_slice(&t.context, &[1.0, 2.0, 100.0])?;
        let second = DeviceBuffer::from_slice(&t.context, &[4.0])?;
        let out = PinnedBuffer::zeroed(&t.context, 6)?;
        let launch = |second| {
            let job = (7, [(Some(&first), 2), (second, 1)], &out, 70_000);
            let affine = Affine { factor: 10.0, offset: 0.5 };
            // SAFETY: the views are in bounds or null, and the output has six elements.
            unsafe { kernel.launch(Grid::new(1, 1), (200, job, -3, affine, 0.25)) }
        };
        t.stream.submit(launch(None))?;
        assert_eq!(*out.read()?, [30.5, 200.0, 7.0, 70_000.0, -3.0, 0.25]);

        let (exec, _) = t.exec_of(launch(Some(&second)))?;
        drop((first, second));
        assert_eq!(t.device_bytes(), 16);
        exec.launch(&t.stream)?;
        assert_eq!(*out.read()?, [70.5, 200.0, 7.0, 70_000.0, -3.0, 0.25]);
        Ok(())
    });
}

#[test]
fn a_signature_is_checked_for_count_and_sizes_and_packed_at_the_kernels_offsets() {
    run(|t| {
        let module = &t.kernels.module;
        let phrases = ["kernel `fold`", "it has 2 parameters and the signature has 1"];
        refused(module.kernel::<(DevicePtr<u32>,)>("fold"), INVALID, &phrases);
        refused(module.kernel::<(u32,)>("nothing"), INVALID, &["it has 0 parameters"]);
        let phrases = ["parameter 1 has 4 bytes", "the signature's has 8"];
        refused(module.kernel::<(DevicePtr<u32>, f64)>("fold"), INVALID, &phrases);

        let (aligned, out) = (module.kernel::<(DevicePtr<u32>, Wide)>("aligned")?, t.word(0)?);
        // SAFETY: one thread writes one word.
        t.stream.submit(unsafe { aligned.launch(Grid::new(1, 1), (&out, Wide([1, 2, 3, 4]))) })?;
        assert_eq!(out.to_vec()?, [4]);
        let less_aligned = module.kernel::<(DevicePtr<u32>, [u32; 4])>("aligned")?;
        // SAFETY: as above.
        t.stream.submit(unsafe { less_aligned.launch(Grid::new(1, 1), (&out, [5, 6, 7, 8])) })?;
        assert_eq!(out.to_vec()?, [8]);
        Ok(())
    });
}

#[test]
fn a_kernel_without_parameters_runs_and_can_be_replaced_by_one_with() {
    run(|t| {
        let (nothing, state) = (t.kernels.module.kernel::<()>("nothing")?, t.word(0)?);
        // SAFETY: the kernel does nothing.
        let launch = unsafe { nothing.launch(Grid::new(1, 1), ()) };
        t.stream.submit(&launch)?;
        let (mut exec, node) = t.exec_of(launch)?;
        exec.launch(&t.stream)?;
        exec.update_node(&node, t.kernels.fold(&state, 5))?;
        exec.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [5]);
        Ok(())
    });
}

#[test]
fn a_grid_has_three_dimensions_that_an_update_can_change() {
    run(|t| {
        let kernel = t.kernels.module.kernel::<(DevicePtr<u32>,)>("dimensions")?;
        let out = DeviceBuffer::zeroed(&t.context, 6)?;
        // SAFETY: every thread writes the same six words.
        let launch = |grid| unsafe { kernel.launch(grid, (&out,)) };
        t.stream.submit(launch(Grid::new((2, 3, 4), (5, 6, 7)).with_shared_bytes(1024)))?;
        assert_eq!(out.to_vec()?, [2, 3, 4, 5, 6, 7]);
        let (mut exec, node) = t.exec_of(launch(Grid::covering(0, 32)))?;
        exec.update_node(&node, launch(Grid::new((7, 6, 5), (4, 3, 2))))?;
        exec.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [7, 6, 5, 4, 3, 2]);
        Ok(())
    });
}

#[test]
fn a_grid_past_the_limits_is_refused_by_every_target() {
    run(|t| {
        let (kernel, state) = (&t.kernels.fold, t.word(0)?);
        let (mut graph, node): (Graph, _) = t.graph_of(t.kernels.fold(&state, 1))?;
        let mut exec = graph.instantiate()?;
        for (grid, cause) in [
            (Grid::new((1, 65_536), 1), "(1, 65536, 1) blocks"),
            (Grid::covering(usize::MAX, 1), "blocks are outside"),
            (Grid::covering(10, 0), "(0, 1, 1) threads"),
            (Grid::new(1, (u32::MAX, u32::MAX)), "threads are outside"),
            (Grid::new(1, (64, 32)), "more than the 1024"),
            (Grid::new(1, 1).with_shared_bytes(1 << 20), "1048576 bytes of dynamic shared"),
        ] {
            // SAFETY: it never runs.
            let launch = unsafe { kernel.launch(grid, (&state, 2)) };
            let phrases = ["kernel `fold`", cause];
            refused(t.stream.submit(&launch), INVALID, &phrases);
            refused(graph.add(&launch, &[]), INVALID, &phrases);
            refused(graph.update_node(&node, &launch), INVALID, &phrases);
            refused(exec.update_node(&node, &launch), INVALID, &phrases);
        }
        exec.launch(&t.stream)?;
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [4]);
        Ok(())
    });
}

#[test]
fn a_buffer_that_is_reached_through_a_table_is_held_and_guarded_once_declared() {
    run(|t| {
        let follow = t.kernels.module.kernel::<(ConstPtr<u64>, DevicePtr<u32>)>("follow")?;
        let (hidden, out) = (PinnedBuffer::from_slice(&t.context, &[42u32])?, t.word(0)?);
        let table = DeviceBuffer::from_slice(&t.context, &[hidden.address()])?;
        let gate = t.gate()?;
        // SAFETY: the table's one entry points to a word that is declared.
        let launch = unsafe { follow.launch(Grid::new(1, 1), (&table, &out)) };
        t.stream.submit(launch.reads(&hidden))?;
        assert!(hidden.try_write()?.is_none());
        drop(hidden);
        flush()?;
        let _bystander = PinnedBuffer::from_slice(&t.context, &[0u32])?;
        gate.open();
        assert_eq!(out.to_vec()?, [42]);
        Ok(())
    });
}
