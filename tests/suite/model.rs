//! Random programs against a model of who must be alive and what must be computed.
//!
//! Every graph orders its nodes totally, some with needless edges that make it no chain, and every
//! kernel folds its own value into one word. Each version of a node has an owner of its own.

use std::{cell::RefCell, collections::HashSet, rc::Rc};

use cuda_graph::*;
use cuda_suite::{Gate, Outcome, Probe, Rig, folded, run};
use fastrand::Rng;

/// An index of a probe, and the value that is folded.
type Version = usize;

#[derive(Clone)]
enum Kind {
    Kernel(Version),
    Child(Vec<Item>),
}

#[derive(Clone)]
struct Item {
    /// Unique in the whole program.
    key: usize,
    node: Node,
    kind: Kind,
}

/// The key, the node and the version of each kernel, in the order of their running.
fn kernels(items: &[Item]) -> Vec<(usize, Node, Version)> {
    let of = |item: &Item| match &item.kind {
        Kind::Kernel(version) => vec![(item.key, item.node.clone(), *version)],
        Kind::Child(items) => kernels(items),
    };
    items.iter().flat_map(of).collect()
}

struct ModelGraph {
    graph: Graph,
    items: Vec<Item>,
}

/// What an executable holds, and so each launch of it. Node updates add to it for all of them.
type Held = Rc<RefCell<Vec<Version>>>;

struct ModelExec {
    exec: Executable,
    /// The key and the version of each kernel, and whether it is enabled.
    steps: Vec<(usize, Version, bool)>,
    held: Held,
}

struct Program<'a> {
    t: &'a Rig,
    rng: Rng,
    state: DeviceBuffer<u32>,
    expected: u32,
    probes: Vec<Probe>,
    keys: usize,
    graphs: Vec<ModelGraph>,
    execs: Vec<ModelExec>,
    /// The launches that are held, and what holds them.
    in_flight: (Vec<Held>, Option<Gate>),
    /// How often each action had an effect.
    counts: &'a mut [usize; ACTIONS],
}

const ACTIONS: usize = 14;

impl Program<'_> {
    fn version(&mut self) -> (Version, Launch) {
        let ((probe, owner), version) = (Probe::new(), self.probes.len());
        self.probes.push(probe);
        (version, self.t.kernels.fold(&self.state, version as u32).keep(owner))
    }

    fn item(&mut self, node: Node, kind: Kind) -> Item {
        self.keys += 1;
        Item { key: self.keys, node, kind }
    }

    /// The items of a copy, whose nodes `find` gives.
    fn copied(&mut self, items: &[Item], find: &dyn Fn(&Node) -> Node) -> Vec<Item> {
        let copy = |item: &Item| {
            let kind = match &item.kind {
                Kind::Child(items) => Kind::Child(self.copied(items, find)),
                kernel => kernel.clone(),
            };
            self.item(find(&item.node), kind)
        };
        items.iter().map(copy).collect()
    }

    /// The outermost list, or one at some depth within it that is not empty.
    fn some_list<'a>(&mut self, items: &'a mut Vec<Item>) -> &'a mut Vec<Item> {
        let has_nodes = |item: &Item| matches!(&item.kind, Kind::Child(items) if !items.is_empty());
        match items.iter().position(has_nodes).filter(|_| self.rng.bool()) {
            Some(index) => match &mut items[index].kind {
                Kind::Child(items) => self.some_list(items),
                Kind::Kernel(_) => unreachable!(),
            },
            None => items,
        }
    }

    /// Returns whether it had an effect.
    fn edit(
        &mut self,
        action: usize,
        ModelGraph { graph, items }: &mut ModelGraph,
    ) -> Result<bool> {
        let (size, list) = (kernels(items).len(), self.some_list(items));
        let (tail, index) =
            (list.len().saturating_sub(self.rng.usize(1..3)), self.rng.usize(..list.len().max(1)));
        let after = Vec::from_iter(list[tail..].iter().map(|item| item.node.clone()));
        let after = Vec::from_iter(&after);
        match action {
            0 => {
                let (version, launch) = self.version();
                list.push(self.item(graph.add(launch, &after)?, Kind::Kernel(version)));
            }
            1 => {
                let Some(Item { node, kind: Kind::Kernel(old), .. }) = list.get_mut(index) else {
                    return Ok(false);
                };
                let launch;
                (*old, launch) = self.version();
                graph.update_node(node, launch)?;
            }
            2 if !list.is_empty() => {
                graph.remove(&list.remove(index).node)?;
                if let Some([before, next]) =
                    index.checked_sub(1).and_then(|first| list.get(first..=index))
                    && !graph.dependencies(&next.node)?.contains(&before.node)
                {
                    graph.add_edge(&before.node, &next.node, EdgeKind::Completion)?;
                }
            }
            3 if size < 12 && !self.graphs.is_empty() => {
                let child = &self.graphs[self.rng.usize(..self.graphs.len())];
                let (node, theirs) = (graph.embed(&child.graph, &after)?, child.items.clone());
                let copies =
                    self.copied(&theirs, &|original| graph.find_in(&node, original).unwrap());
                list.push(self.item(node, Kind::Child(copies)));
            }
            4 if self.graphs.len() < 3 => {
                let graph = graph.try_clone()?;
                let items = self.copied(items, &|original| graph.find(original).unwrap());
                self.graphs.push(ModelGraph { graph, items });
            }
            5 if self.execs.len() < 3 => {
                let steps = Vec::from_iter(
                    kernels(items).into_iter().map(|(key, _, version)| (key, version, true)),
                );
                let held = Rc::new(RefCell::new(steps.iter().map(|step| step.1).collect()));
                self.execs.push(ModelExec { exec: graph.instantiate()?, steps, held });
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn change(
        &mut self,
        action: usize,
        ModelExec { exec, steps, held }: &mut ModelExec,
    ) -> Result<bool> {
        let (graph, index) =
            (self.rng.usize(..self.graphs.len()), self.rng.usize(..steps.len().max(1)));
        let nodes = self.graphs.iter().flat_map(|graph| kernels(&graph.items));
        let node =
            nodes.into_iter().find(|(key, ..)| Some(*key) == steps.get(index).map(|step| step.0));
        match (action, node) {
            (6, Some((_, node, _))) => {
                let (version, launch) = self.version();
                exec.update_node(&node, launch)?;
                steps[index].1 = version;
                held.borrow_mut().push(version);
            }
            (7, Some((_, node, _))) => {
                steps[index].2 ^= true;
                exec.set_enabled(&node, steps[index].2)?;
            }
            (8, _) => {
                if let Err(error) = exec.update(&self.graphs[graph].graph) {
                    assert_eq!(error.kind(), ErrorKind::UpdateRefused, "{error}");
                    return Ok(false);
                }
                let versions = Vec::from_iter(
                    kernels(&self.graphs[graph].items).into_iter().map(|kernel| kernel.2),
                );
                assert_eq!(versions.len(), steps.len());
                steps.iter_mut().zip(&versions).for_each(|(step, &version)| step.1 = version);
                *held = Rc::new(RefCell::new(versions));
            }
            (9, _) if self.in_flight.0.len() < 10 => {
                if self.in_flight.1.is_none() {
                    self.in_flight.1 = Some(self.t.gate()?);
                }
                exec.launch(&self.t.stream)?;
                self.in_flight.0.push(held.clone());
                self.expected = folded(
                    self.expected,
                    steps.iter().filter(|step| step.2).map(|step| step.1 as u32),
                );
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn finish_launches(&mut self) -> Result<()> {
        self.in_flight.1.take().into_iter().for_each(Gate::open);
        self.in_flight.0.clear();
        assert_eq!(self.state.to_vec()?, [self.expected]);
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        if self.graphs.is_empty() {
            self.graphs.push(ModelGraph { graph: Graph::new(&self.t.context)?, items: Vec::new() });
        }
        let action =
            [0, 0, 0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 8, 9, 9, 9, 10, 11, 12, 13][self.rng.usize(..20)];
        let (graph, exec) =
            (self.rng.usize(..self.graphs.len()), self.rng.usize(..self.execs.len().max(1)));
        let had_effect = match action {
            0..=5 => {
                let mut graph = self.graphs.swap_remove(graph);
                let had_effect = self.edit(action, &mut graph)?;
                self.graphs.push(graph);
                had_effect
            }
            6..=9 | 13 if exec < self.execs.len() => {
                let mut exec = self.execs.swap_remove(exec);
                let had_effect = action == 13 || self.change(action, &mut exec)?;
                self.execs.extend((action != 13).then_some(exec));
                had_effect
            }
            10 => self.finish_launches().map(|()| true)?,
            11 if self.graphs.len() > 1 => {
                self.graphs.swap_remove(graph);
                true
            }
            12 if self.graphs.len() < 3 => {
                let (version, launch) = self.version();
                let (graph, node) =
                    Graph::capture(&self.t.context, |capture| Ok(capture.submit(launch)?))?;
                let items = vec![self.item(node, Kind::Kernel(version))];
                self.graphs.push(ModelGraph { graph, items });
                true
            }
            _ => false,
        };
        self.counts[action] += usize::from(had_effect);
        Ok(())
    }

    fn check_owners(&self) -> Result<()> {
        let mut alive = HashSet::<Version>::new();
        alive.extend(
            self.graphs.iter().flat_map(|graph| kernels(&graph.items)).map(|kernel| kernel.2),
        );
        for held in self.execs.iter().map(|exec| &exec.held).chain(&self.in_flight.0) {
            alive.extend(&*held.borrow());
        }
        let dead = self.probes.iter().enumerate().filter(|(version, _)| !alive.contains(version));
        dead.for_each(|(_, probe)| probe.assert_cleaned_up());
        flush()?;
        let released = alive.into_iter().find(|&version| self.probes[version].is_released());
        self.in_flight.1.iter().for_each(Gate::assert_holds);
        assert_eq!(released, None);
        Ok(())
    }
}

fn run_program(t: &Rig, seed: u64, counts: &mut [usize; ACTIONS]) -> Outcome {
    let (rng, state, (probes, graphs, execs, in_flight)) =
        (Rng::with_seed(seed), t.word(0)?, Default::default());
    let mut program =
        Program { t, rng, state, expected: 0, probes, keys: 0, graphs, execs, in_flight, counts };
    for _ in 0..120 {
        program.step()?;
        program.check_owners()?;
    }
    (program.graphs, program.execs) = Default::default();
    program.check_owners()?;
    program.finish_launches()?;
    Ok(program.check_owners()?)
}

#[test]
fn random_programs_keep_exactly_the_right_owners_and_compute_the_right_word() {
    let mut counts = [0; ACTIONS];
    for seed in 0..25 {
        println!("seed {seed}");
        run(|t| run_program(t, seed, &mut counts));
    }
    assert!(counts.iter().all(|&count| count >= 20), "some action hardly ran: {counts:?}");
}
