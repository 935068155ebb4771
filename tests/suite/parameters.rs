//! Where a kernel's parameters lie, and how the library learns that.

use std::ptr;

use cuda_graph::*;
use cuda_suite::{Hopper, PTX, Rig, folded, run, run_without_failed_calls};

const ONE_THREAD: fn() -> Grid = || Grid::new(1, 1);

/// Sixteen words that count up from `first`, and their map.
fn tensor(t: &Rig, first: u32) -> Result<(DeviceBuffer<u32>, sys::CUtensorMap)> {
    let words = DeviceBuffer::from_slice(&t.context, &Vec::from_iter(first..first + 16))?;
    Hopper::map_of(&words).map(|map| (words, map))
}

fn args_of(params: NodeParams) -> Vec<Vec<u8>> {
    let NodeParams::Kernel(kernel) = params else { panic!("{params} is no kernel") };
    kernel.args
}

#[test]
fn a_kernel_that_takes_a_tensor_map_runs_on_a_stream_and_in_graphs() {
    run(|t| {
        let ((words, map), out) = (tensor(t, 0)?, t.word(0)?);
        for hopper in [Hopper::load(&t.context)?, Hopper::load_cubin(&t.context)?] {
            let kernel = hopper.sum_tile()?;
            let offsets = kernel.handle().params().iter().map(|param| param.offset);
            assert_eq!(Vec::from_iter(offsets), [112, 240, 248]);
            // SAFETY: the map is of `words`, and each tile is within them.
            let sum = |start| unsafe { kernel.launch(ONE_THREAD(), ((&map, &words), start, &out)) };
            t.stream.submit(sum(4))?;
            assert_eq!(out.to_vec()?, [22]);

            let (mut exec, node) = t.exec_of(sum(0))?;
            assert_eq!(t.after(&exec, &out)?, [6]);
            exec.update_node(&node, sum(8))?;
            assert_eq!(t.after(&exec, &out)?, [38]);
            exec.update(&t.graph_of(sum(12))?.0)?;
            assert_eq!(t.after(&exec, &out)?, [54]);
            assert_eq!(t.after(&t.exec_of(sum(4).cooperative())?.0, &out)?, [22]);
        }
        Ok(())
    });
}

#[test]
fn a_tensor_map_holds_its_buffer_until_a_change_replaces_it() {
    run(|t| {
        let (kernel, out) = (Hopper::load(&t.context)?.sum_tile()?, t.word(0)?);
        let (kept, kept_map) = tensor(t, 100)?;
        let before = t.device_bytes();
        let ((words, map), first_out) = (tensor(t, 0)?, t.word(0)?);
        // SAFETY: the map is of `words`, and the tile is within them.
        let launch = unsafe { kernel.launch(ONE_THREAD(), ((&map, &words), 4, &first_out)) };
        let (mut graph, node) = t.graph_of(launch)?;
        drop((words, first_out));
        assert_eq!(t.device_bytes(), before + 64 + 4);

        // SAFETY: the kernel writes one word.
        graph.change_node(&node, unsafe { Change::new().arg::<DevicePtr<u32>>(2, &out) })?;
        t.await_device_bytes(before + 64);
        // SAFETY: the map is of `kept`, which is as long.
        let change =
            unsafe { Change::new().arg::<TensorMap<ConstPtr<u32>>>(0, (&kept_map, &kept)) };
        graph.change_node(&node, change)?;
        t.await_device_bytes(before);

        let args = args_of(graph.params(&node)?);
        assert_eq!(args[0], bytemuck::bytes_of(&kept_map.opaque));
        assert_eq!(args[1], 4u32.to_le_bytes());
        assert_eq!(t.after(&graph.instantiate()?, &out)?, [422]);
        Ok(())
    });
}

#[test]
fn another_librarys_launch_with_a_tensor_map_is_read_and_changed() {
    run_without_failed_calls(|t| {
        let (kernel, out) = (Hopper::load(&t.context)?.sum_tile()?, t.word(0)?);
        let ((words, map), start, address) = (tensor(t, 0)?, 4u32, out.address());
        let mut list =
            [(&raw const map).cast(), (&raw const start).cast(), (&raw const address).cast()]
                .map(<*const std::ffi::c_void>::cast_mut);
        let mut packed = [0u8; 256];
        packed[112..240].copy_from_slice(bytemuck::bytes_of(&map.opaque));
        packed[240..244].copy_from_slice(&start.to_le_bytes());
        packed[248..].copy_from_slice(&address.to_le_bytes());
        let mut size = packed.len();
        let mut extra = [
            sys::CU_LAUNCH_PARAM_BUFFER_POINTER,
            packed.as_mut_ptr().cast(),
            sys::CU_LAUNCH_PARAM_BUFFER_SIZE,
            (&raw mut size).cast(),
            sys::CU_LAUNCH_PARAM_END,
        ];
        let (raw, none) = (kernel.handle().as_raw(), ptr::null_mut());
        for (list, extra) in [(list.as_mut_ptr(), none), (none, extra.as_mut_ptr())] {
            // SAFETY: the kernel and both buffers outlive the work, and each tile is within the words.
            unsafe {
                let (graph, nodes) = t.foreign_graph(|driver, f| {
                    driver.cuLaunchKernel(raw, 1, 1, 1, 1, 1, 1, 0, f.stream(), list, extra)
                })?;
                let args = args_of(graph.params(&nodes[0])?);
                assert_eq!(args, [&packed[112..240], &packed[240..244], &packed[248..]]);
                let mut exec = graph.instantiate()?;
                exec.change_node(&nodes[0], Change::new().arg::<u32>(1, 8))?;
                assert_eq!(t.after(&exec, &out)?, [38]);
            }
        }
        drop(words);
        Ok(())
    });
}

#[test]
fn no_call_fails_while_kernels_of_any_image_are_loaded_read_and_changed() {
    run_without_failed_calls(|t| {
        let binaries: [&[u8]; 3] = [
            include_bytes!("../kernels/sample.sm_90.cubin"),
            include_bytes!("../kernels/sample.zstd.fatbin"),
            include_bytes!("../kernels/sample.lz4.fatbin"),
        ];
        // SAFETY: they are as the compiler wrote them.
        let binaries = binaries.map(|image| unsafe { Module::from_binary(&t.context, image) });
        let ptx = Module::from_ptx(&t.context, include_str!("../kernels/sample.ptx"));
        for module in binaries.into_iter().chain([ptx]) {
            let (sample, out) = (module?.kernel::<(DevicePtr<u32>, u32)>("sample")?, t.word(0)?);
            // SAFETY: one thread writes one word.
            unsafe {
                let launch = sample.launch(ONE_THREAD(), (&out, 1)).cooperative();
                let (mut graph, node) = t.graph_of(launch)?;
                graph.change_node(&node, Change::new().arg::<u32>(1, 2))?;
                assert_eq!(args_of(graph.params(&node)?).len(), 2);
                assert_eq!(t.after(&graph.instantiate()?, &out)?, [2]);
            }
        }
        for hopper in [Hopper::load(&t.context)?, Hopper::load_cubin(&t.context)?] {
            hopper.kernel("in_warps")?;
        }
        Ok(())
    });
}

#[test]
fn no_call_fails_while_a_raw_kernel_is_taken() {
    fn take<S: Signature>(t: &Rig, kernel: Kernel<S>) -> Result<Kernel<S>> {
        let (raw, params) = (kernel.handle().as_raw(), kernel.handle().params().to_vec());
        let owner = Custody::Borrowed(kernel.handle().clone());
        // SAFETY: the owner keeps it alive.
        let taken = unsafe { Kernel::from_raw(&t.context, raw, owner) }?;
        assert_eq!(taken.handle().params(), params);
        Ok(taken)
    }
    run_without_failed_calls(|t| {
        let (module, hopper) = (Module::from_ptx(&t.context, PTX)?, Hopper::load(&t.context)?);
        take(t, module.kernel::<()>("nothing")?)?;
        take(t, hopper.sum_tile()?)?;
        take(t, hopper.kernel("in_sixteens")?)?;
        if t.has_cuda(sys::Version::new(13, 0)) {
            // The driver takes a node of one thread for it, which is how its parameters are found.
            let (in_warps, out) = (take(t, hopper.kernel("in_warps")?)?, t.word(0)?);
            // SAFETY: it never runs.
            t.graph_of(unsafe { in_warps.launch(ONE_THREAD(), (&out,)) })?;
        }
        let (fold, state) = (take(t, t.kernels.fold.clone())?, t.word(1)?);
        // SAFETY: one thread touches the first element.
        t.stream.submit(unsafe { fold.launch(ONE_THREAD(), (&state, 5)) })?;
        assert_eq!(state.to_vec()?, [folded(1, [5])]);
        Ok(())
    });
}

#[test]
fn a_raw_kernel_for_one_shape_of_block_is_taken_and_says_why_another_is_refused() {
    run(|t| {
        let (ours, out) = (Hopper::load(&t.context)?.kernel("in_warps")?, t.word(0)?);
        let (raw, owner) = (ours.handle().as_raw(), Custody::Borrowed(ours));
        // SAFETY: the owner keeps it alive, and every thread writes the same value to the one word.
        unsafe {
            let kernel = Kernel::<(DevicePtr<u32>,)>::from_raw(&t.context, raw, owner)?;
            let misshapen = t.stream.submit(kernel.launch(Grid::new(1, 16), (&out,)));
            cuda_suite::refused(misshapen, ErrorKind::InvalidArgument, &["one shape of block"]);
            t.stream.submit(kernel.launch(Grid::new(1, (32, 2)), (&out,)))?;
        }
        assert_eq!(out.to_vec()?, [1]);
        Ok(())
    });
}
