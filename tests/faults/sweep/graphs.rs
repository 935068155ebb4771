//! Graphs and executables.

use cuda_graph::{transfer::copy, *};
use cuda_suite::{Hopper, Rig};

use super::{
    Subject, Words,
    injector::{failing, on_driver},
    scene::Scene,
    sweep,
};

#[test]
fn editing_a_graph() {
    let clustered = |t: &Rig, w: &Words| {
        let grid = Grid::new(2, 1).with_cluster(2);
        Ok::<_, Error>(
            Hopper::load(&t.context)?.report("cluster_size", grid, &w.state)?.priority(Priority(1)),
        )
    };
    sweep! { t, w, s: Scene, Nothing:
        s.graph.add(t.kernels.fold(&w.state, 8), &[&s.nodes.copy]);
        s.graph.add(t.kernels.fold(&w.state, 8).cooperative(), &[&s.nodes.copy]);
        clustered(t, w).and_then(|launch| s.graph.add(launch, &[&s.nodes.copy]));
        s.graph.add(HostCall::new(|_| Ok(())), &[&s.nodes.copy]);
        s.graph.add(EventRecord::new(&s.event), &[&s.nodes.copy]);
        s.graph.embed(&s.child, &[&s.nodes.copy]);
        s.graph.update_node(&s.nodes.kernel, t.kernels.fold(&w.state, 8));
        clustered(t, w).and_then(|launch| s.graph.update_node(&s.nodes.kernel, launch));
        // SAFETY: the kernel folds any value.
        s.graph.change_node(&s.nodes.kernel, unsafe { Change::new().arg::<u32>(1, 8) });
        s.graph.change_node(&s.nodes.copy, Change::new().pageable_source([8u32]));
        s.graph.change_node(&s.nodes.fill, Change::new().value(8u32));
        s.graph.update_child(&s.nodes.child, &s.child);
        s.graph.remove(&s.nodes.copy);
        s.graph.add_edge(&s.nodes.fill, &s.nodes.copy, EdgeKind::Completion);
        s.graph.try_clone().map(|clone| s.graph = clone);
        s.graph.try_clone().and_then(|mut clone| {
            // SAFETY: nothing reads it.
            unsafe { clone.allocate_uninit::<u32>(1, &[]) }.map(|_| s.graph = clone)
        });
    }
}

/// These take several calls, and so work on a graph of their own, which replaces the scene's.
#[test]
fn building_graphs_with_conditions_allocations_and_captures() {
    let branching = |t: &Rig, w: &Words, add: &dyn Fn(&mut Graph, &Condition) -> Result<Node>| {
        let mut graph = Graph::new(&t.context)?;
        let condition = graph.condition("zero", 0)?;
        let body = add(&mut graph, &condition)?;
        graph.add(t.kernels.fold(&w.state, 8), &[&body])?;
        graph.instantiate()?.launch(&t.stream)
    };
    sweep! { t, w, s: Scene, Nothing:
        branching(t, w, &|graph, zero| Ok(graph.add_if(zero, &[])?.1));
        branching(t, w, &|graph, zero| Ok(graph.add_if_else(zero, &[])?.1[1].clone()));
        branching(t, w, &|graph, zero| Ok(graph.add_while(zero, &[])?.1));
        branching(t, w, &|graph, zero| Ok(graph.add_switch(zero, 2, &[])?.1.remove(0)));
        Graph::new(&t.context).and_then(|mut graph| {
            let (scratch, ready) = graph.allocate::<u32>(1, &[])?;
            graph.allocate::<u32>(1, &[])?;
            graph.add(Transfer::new(&scratch, &w.other)?, &[&ready])?;
            graph.free(&scratch, &[])?;
            graph.instantiate()?.launch(&t.stream)
        });
        Graph::capture(&t.context, |capture| {
            let side = capture.fork()?;
            side.submit(Fill::new(&w.other, 3)?)?;
            capture.embed(&s.child)?;
            capture.stream().record(&s.event)?;
            side.stream().wait_for(&s.event)?;
            copy(&[5], &w.pinned, Some(side.stream()))?;
            t.kernels.foreign_fold(capture, &w.state, 1)?;
            Ok(capture.join(&side)?)
        })
        .map(|(graph, ())| s.graph = graph);
        Graph::capture_with(&t.context, CaptureOptions::new().on(&t.stream), |_| {
            Ok(t.stream.submit(t.kernels.fold(&w.state, 8))?)
        })
        .map(|(graph, ())| s.graph = graph);
    }
}

#[test]
fn making_and_changing_an_executable() {
    let changed = |t: &Rig, w: &Words, s: &Scene| {
        let mut twin = s.graph.try_clone()?;
        twin.update_node(&twin.find(&s.nodes.kernel)?, t.kernels.fold(&w.state, 8)).map(|()| twin)
    };
    sweep! { t, w, s: Scene, Nothing:
        s.child.instantiate().map(|exec| s.exec = exec);
        s.child.instantiate_with(InstantiateOptions::new().upload(&t.stream)).map(|exec| s.exec = exec);
        s.exec.launch(&t.stream);
        s.exec.try_launch(&t.stream).map(|is_queued| w.note(is_queued));
        s.exec.upload(&t.stream);
        s.exec.update_node(&s.nodes.kernel, t.kernels.fold(&w.other, 8));
        s.exec.update_node(&s.nodes.copy, Transfer::new(&w.other, &w.pinned)?);
        s.exec.change_node(&s.nodes.fill, Change::new().value(8u32));
        s.exec.set_enabled(&s.nodes.kernel, false);
        s.exec.update_child(&s.nodes.child, &s.child);
        changed(t, w, s).and_then(|twin| s.exec.update(&twin));
        changed(t, w, s).and_then(|twin| s.exec.update_or_rebuild(&twin));
        s.exec.update_or_rebuild(&s.child);
    }
}

#[test]
fn an_edge_that_fails_to_go_stays() {
    on_driver(|t, injector| {
        let attempt = |calls| {
            let Scene { mut graph, nodes, .. } = Scene::new(t, &Words::new(t)?)?;
            graph.add_edge(&nodes.fill, &nodes.copy, EdgeKind::Completion)?;
            graph.add_edge(&nodes.kernel, &nodes.copy, EdgeKind::Completion)?;
            let (removed, has_struck) =
                failing(injector, calls, || graph.remove_edge(&nodes.fill, &nodes.copy));
            assert_eq!(graph.dependencies(&nodes.copy)?.contains(&nodes.fill), removed.is_err());
            assert_eq!(graph.remove_edge(&nodes.fill, &nodes.copy).is_ok(), removed.is_err());
            Ok::<_, Error>(has_struck)
        };
        let mut calls = 0;
        while attempt(calls)? {
            calls += 1;
        }
        assert!(calls > 0);
        Ok(())
    });
}
