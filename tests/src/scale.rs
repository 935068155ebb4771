//! Very large graphs and very many owners, in phases. The benchmark times those, and a test runs them on a
//! small stack.

use std::sync::Arc;

use cuda_graph::{Applied, DeviceBuffer, Graph, Node, Operation, Owner, Replay, Result, flush};

use crate::{Library, Outcome, Rig, eventually, folded, mixed, tensor};

/// Is told the name of each phase when that has ended.
pub type Phases<'a> = &'a mut dyn FnMut(&'static str);

/// Work whose size is its second argument.
pub type Scenario = fn(&Rig, u32, Phases<'_>) -> Outcome;

/// Drops `value`, and waits until all that it held has let go of `witness`.
fn release<T>(value: T, witness: &Arc<()>) -> Result<()> {
    drop(value);
    flush()?;
    eventually("the owners are released", || Arc::strong_count(witness) == 1);
    Ok(())
}

/// Kernels that follow each other.
pub fn chain(t: &Rig, nodes: u32, ended: Phases<'_>) -> Outcome {
    let (state, witness) = (t.word(0)?, Arc::new(()));
    let step = |value| t.kernels.fold(&state, value).keep(witness.clone());
    let (mut graph, mut last) = t.graph_of(step(0))?;
    for value in 1..nodes {
        last = graph.add(step(value), &[&last])?;
    }
    ended("build a chain");
    let mut exec = graph.instantiate()?;
    ended("instantiate it");
    assert_eq!(t.after(&exec, &state)?, [folded(0, 0..nodes)]);
    ended("launch it and wait");
    let clone = graph.try_clone()?;
    ended("clone it");
    exec.update(&clone)?;
    ended("update from the clone");
    (0..).zip(graph.nodes()).try_for_each(|(value, node)| exec.update_node(&node, step(!value)))?;
    ended("update each node");
    let expected = folded(0, (0..nodes).chain((0..nodes).map(|value| !value)));
    assert_eq!(t.after(&exec, &state)?, [expected]);
    release((graph, last, clone, exec), &witness)?;
    ended("launch again, and release all three");
    Ok(())
}

/// The same chain, captured, and as a replay all of whose steps use one parameter.
pub fn other_chains(t: &Rig, nodes: u32, ended: Phases<'_>) -> Outcome {
    let (first, second) = (t.word(0)?, t.word(0)?);
    let (captured, ()) = Graph::capture(&t.context, |capture| {
        Ok((0..nodes)
            .try_for_each(|value| capture.stream().submit(t.kernels.fold(&first, value)))?)
    })?;
    assert_eq!(captured.nodes().len(), nodes as usize);
    ended("capture a chain");

    let (mut plan, mut last) = (Replay::builder(&t.context), None);
    let state = plan.parameter("state", first);
    for value in 0..nodes {
        let kernels = t.kernels.clone();
        last = Some(plan.add(move |v| Ok(kernels.fold(v.get(state)?, value)), last.as_slice()));
    }
    let mut replay = plan.build()?;
    ended("build a replay");
    replay.rebind().swap(state, &second).apply()?;
    ended("rebind all its steps");
    replay.launch(&t.stream)?;
    assert_eq!(second.to_vec()?, [folded(0, 0..nodes)]);
    Ok(())
}

/// A program whose edges are inferred. Each row of a cache is written by way of a scratch buffer, and then all rows
/// so far are read.
pub fn program(t: &Rig, nodes: u32, ended: Phases<'_>) -> Outcome {
    let rows = nodes as usize / 4;
    let (mut plan, sum, other) = (Replay::builder(&t.context), t.word(0)?, t.word(0)?);
    let [first, second] = [(); 2].map(|()| DeviceBuffer::<u32>::zeroed(&t.context, rows));
    let (cache, second) = (plan.parameter("cache", first?), second?);
    let mut replay = plan.program(|p| {
        (0..rows).try_for_each(|row| {
            let (key, sum) = (p.scratch_uninit::<u32>("row", 1 + row % 100), sum.clone());
            let [makes, stores, reads] = [(); 3].map(|()| t.kernels.clone());
            let ones = sum.slice(..0)?;
            p.add(move |v| Ok(makes.mix(&v.scratch(key)?, &ones, 0, 4)))?;
            p.add(move |v| {
                Ok(stores.mix(&v.get(cache)?.slice(row..=row)?, &v.scratch(key)?.slice(..1)?, 0, 0))
            })?;
            p.add(move |v| Ok(reads.fold(&sum, 1).reads(&v.get(cache)?.slice(..=row)?)))?;
            p.run(t.kernels.fold(&other, 1))
        })
    })?;
    ended("build a program with scratch buffers");
    assert!(matches!(replay.rebind().swap(cache, &second).apply()?, Applied::Patched(_)));
    ended("rebind half its steps");
    replay.launch(&t.stream)?;
    assert_eq!((sum.to_vec()?, second.to_vec()?), (vec![folded(0, vec![1; rows])], vec![4; rows]));
    Ok(())
}

/// Empty nodes side by side, between two kernels.
pub fn fan(t: &Rig, nodes: u32, ended: Phases<'_>) -> Outcome {
    let (state, witness) = (t.word(0)?, Arc::new(()));
    let (mut graph, root) = t.graph_of(t.kernels.fold(&state, 1))?;
    let add = |_| graph.add(Operation::empty().keep(witness.clone()), &[&root]);
    let all = (0..nodes).map(add).collect::<Result<Vec<Node>>>()?;
    graph.add(t.kernels.fold(&state, 2), &Vec::from_iter(&all))?;
    ended("build a fan");
    assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2])]);
    ended("instantiate and launch it");
    release((graph, root, all), &witness)?;
    ended("release it");
    Ok(())
}

/// Owners of queued work: side by side, and each holding the next.
pub fn owners(t: &Rig, count: u32, ended: Phases<'_>) -> Outcome {
    let witness = Arc::new(());
    let distinct = || Owner::new(Arc::new(witness.clone()));
    (0..count).try_for_each(|_| t.stream.submit(Operation::empty().keep(distinct())))?;
    t.stream.synchronize()?;
    release((), &witness)?;
    ended("queue and release owners");

    let nested = (0..count).fold(distinct(), |inner, _| Owner::new(Arc::new(inner)));
    t.stream.submit(Operation::empty().keep(nested))?;
    t.stream.synchronize()?;
    release((), &witness)?;
    ended("the same, each holding the next");
    Ok(())
}

/// A tensor library's kernels, of which each allocates its result. Every tenth result lasts until the end.
pub fn block(t: &Rig, nodes: u32, ended: Phases<'_>) -> Outcome {
    let (library, catalog, out) = (Library::load(&t.context)?, Library::ptx(), t.word(0)?);
    let (mut plan, target) = (Replay::builder(&t.context), out.clone());
    let seed = plan.parameter("seed", 0u32);
    let record = move |capture: &cuda_graph::Capture, v: &cuda_graph::Values| {
        // SAFETY: the closure holds the buffer, and `mix` writes only its first tensor.
        unsafe {
            library.record(capture, Some(&catalog), |calls, _| {
                let (mut last, mut kept) = (calls.mixed(1, (0, 0), *v.get(seed)?)?, Vec::new());
                for number in 1..nodes / 3 {
                    let input = last;
                    last = calls.mixed(1, input, 0)?;
                    if number % 10 == 0 { kept.push(input) } else { calls.free(input)? }
                }
                calls.mix(tensor(&target), last, 0, 4)?;
                Ok(kept.into_iter().chain([last]).try_for_each(|it| calls.free(it))?)
            })
        }
    };
    plan.capture("model", record, &[]);
    let mut replay = plan.build()?;
    ended("import a block with temporaries");
    // SAFETY: any seed does.
    assert!(matches!(unsafe { replay.rebind().set(seed, 8) }.apply()?, Applied::Patched(1)));
    ended("record it again");
    replay.launch(&t.stream)?;
    assert_eq!(out.to_vec()?, mixed(&[0], &[8], 0, 4));
    Ok(())
}
