//! The copies of kernels that a replay runs: when it does, and that they do all that their originals do.

use cuda_graph::{
    sys::{CUfunction_attribute as Attribute, Version},
    *,
};
use cuda_suite::{Hopper, PTX, Rig, assert_says, refused, run};

/// Has `describe` give the one step of a branch that is taken, which can stand behind a gate only as a twin.
fn gated(
    t: &Rig,
    plan: ReplayBuilder,
    describe: impl Fn(&Values<'_>) -> Result<Launch> + Send + Sync + 'static,
) -> Result<Replay> {
    let taken = t.word(1)?;
    let replay = plan.program(|p| p.if_then(&taken, |p| p.add(describe).map(drop)))?;
    let has_gates = t.has_cuda(Version::new(13, 0));
    assert_says(&replay, &[if has_gates { "gate: 1 gate" } else { "gate: none" }]);
    Ok(replay)
}

fn run_gated(t: &Rig, launch: Launch) -> Result<()> {
    gated(t, Replay::builder(&t.context), move |_| Ok(launch.clone()))?.launch(&t.stream)
}

#[test]
fn only_a_small_grid_in_a_replays_own_graph_releases_early() {
    cuda_suite::on_sim(Default::default(), |t, sim| {
        sim.define_kernel("dimensions", |call| {
            call.write(call.arg(0), &[u32::from(call.releases_early())])
        });
        let kernel = t.kernels.module.kernel::<(DevicePtr<u32>,)>("dimensions")?;
        let (out, mut plan) = (t.word(9)?, Replay::builder(&t.context));
        let (blocks, word) = (plan.parameter("blocks", 1u32), out.clone());
        // SAFETY: on the simulator it writes one element.
        let launch = move |blocks| unsafe { kernel.launch(Grid::new(blocks, 1), (&word,)) };
        t.stream.submit(launch(1))?;
        assert_eq!(out.to_vec()?, [0]);

        let mut replay = plan.program(|p| p.add(move |v| Ok(launch(*v.get(blocks)?))))?;
        replay.allow_rebuilds(false);
        for (count, releases) in [(1, 1), (10_000, 0), (2, 1)] {
            // SAFETY: as above.
            unsafe { replay.rebind().set(blocks, count) }.apply()?;
            replay.launch(&t.stream)?;
            assert_eq!(out.to_vec()?, [releases]);
        }
        let (graph, ()) = Graph::capture(&t.context, |it| Ok(replay.capture_into(it.stream())?))?;
        assert_eq!(t.after(&graph.instantiate()?, &out)?, [0]);
        Ok(())
    });
}

#[test]
fn a_twin_of_which_fewer_blocks_would_fit_on_the_device_is_not_used() {
    cuda_suite::on_sim(Default::default(), |t, _| {
        // On the simulator they have 30, 32 and 33 registers, and their twins two more.
        for (params, is_used) in [(14, true), (16, false), (17, true)] {
            let list = Vec::from_iter((0..params).map(|it| format!(".param .u32 p{it}"))).join(",");
            let module =
                Module::from_ptx(&t.context, &format!("{PTX}.entry k({list}) {{ ret; }}"))?;
            let (kernel, owner) = (module.handle().function("k")?, module.handle().owner());
            let twin = handles::Module::twin_of(&owner, kernel.as_raw(), kernel.twin_id().unwrap());
            assert_eq!(twin.is_some(), is_used, "{params}");
        }
        Ok(())
    });
}

#[test]
fn a_twin_has_its_kernels_clusters_blocks_and_shared_memory() {
    run(|t| {
        let (hopper, plain) = (Hopper::load_rewritten(&t.context)?, Grid::new(32, 1));
        for (name, grid, expected) in [
            ("cluster_size", plain, 1),
            ("cluster_size", plain.with_cluster(4), 4),
            ("cluster_size", plain.with_cluster(16), 16),
            ("in_pairs", plain, 2),
            ("in_sixteens", plain, 16),
            ("in_warps", Grid::new(1, (32, 2)), 1),
            ("shared_size", plain.with_shared_bytes(64), 64),
            ("shared_size", plain.with_shared_bytes(200 << 10), 200 << 10),
        ] {
            let out = t.word(0)?;
            run_gated(t, hopper.report(name, grid, &out)?)?;
            assert_eq!(out.to_vec()?, [expected], "{name}");
        }
        Ok(())
    });
}

#[test]
fn a_kernel_with_a_tensor_map_runs_in_a_branch_and_in_a_chain() {
    run(|t| {
        let words = DeviceBuffer::from_slice(&t.context, &Vec::from_iter(0..16u32))?;
        let (kernel, map) =
            (Hopper::load_rewritten(&t.context)?.sum_tile()?, Hopper::map_of(&words)?);
        let (taken, last) = (t.word(1)?, t.word(0)?);
        // SAFETY: one thread reads four of the words, and writes the first element of `out`.
        let sum =
            |start, out| unsafe { kernel.launch(Grid::new(1, 1), ((&map, &words), start, out)) };
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.run(sum(4, &words))?;
            p.if_then(&taken, |p| p.run(sum(0, &last)))
        })?;
        replay.launch(&t.stream)?;
        assert_eq!(last.to_vec()?, [(4 + 5 + 6 + 7) + 1 + 2 + 3]);
        Ok(())
    });
}

/// The driver would take the update, and keep the old size.
#[test]
fn a_rebind_to_a_twin_with_other_clusters_gets_those() {
    run(|t| {
        let (hopper, out) = (Hopper::load_rewritten(&t.context)?, t.word(0)?);
        let (mut plan, word) = (Replay::builder(&t.context), out.clone());
        let (choice, names) =
            (plan.parameter("choice", 0), ["in_pairs", "in_fours", "cluster_size"]);
        let mut replay = gated(t, plan, move |v| {
            hopper.report(names[*v.get::<usize>(choice)?], Grid::new(32, 1), &word)
        })?;
        for (value, expected) in [(0, 2), (1, 4), (2, 1), (0, 2)] {
            // SAFETY: every choice is sound.
            unsafe { replay.rebind().set(choice, value) }.apply()?;
            replay.launch(&t.stream)?;
            assert_eq!(out.to_vec()?, [expected]);
        }
        Ok(())
    });
}

#[test]
fn a_rebind_of_a_twin_to_a_cluster_of_too_many_blocks_to_count_is_refused() {
    run(|t| {
        let (hopper, out) = (Hopper::load_rewritten(&t.context)?, t.word(0)?);
        let mut plan = Replay::builder(&t.context);
        let side = plan.parameter("side", 1u32);
        let mut replay = gated(t, plan, move |v| {
            let side = *v.get(side)?;
            hopper.report("cluster_size", Grid::new(1, 1).with_cluster((side, side)), &out)
        })?;
        // SAFETY: every size is sound or refused.
        let rebound = unsafe { replay.rebind().set(side, 1 << 16) }.apply();
        refused(rebound, ErrorKind::InvalidArgument, &["1 to 16 blocks"]);
        Ok(())
    });
}

#[test]
fn a_twin_takes_what_was_set_through_its_kernels_raw_handle() {
    const CARVE_OUT: Attribute = Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    run(|t| {
        let (hopper, out) = (Hopper::load_rewritten(&t.context)?, t.word(0)?);
        let function = |name| hopper.module().handle().function(name);
        let raw = function("cluster_size")?.as_raw();
        for (attribute, value) in [
            (CARVE_OUT, 50),
            (Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, 4),
            (Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT, 1),
            (Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH, 1),
        ] {
            // SAFETY: the module is alive, and the kernel is right in any cluster.
            t.raw(|driver| unsafe { driver.cuFuncSetAttribute(raw, attribute, value) })?;
        }
        let report = hopper.report("cluster_size", Grid::new(32, 1), &out)?;
        t.stream.submit(report.clone())?;
        assert_eq!(out.to_vec()?, [4]);
        t.stream.submit(Fill::new(&out, 0)?)?;
        run_gated(t, report)?;
        assert_eq!(out.to_vec()?, [4]);
        if t.has_cuda(Version::new(13, 0)) {
            assert_eq!(function("cluster_size$twin")?.attribute(CARVE_OUT)?, 50);
        }
        Ok(())
    });
}
