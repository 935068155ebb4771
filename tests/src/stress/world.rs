//! Objects whose work is ordered on one stream, and the random things that a thread does with them.

use std::sync::atomic::Ordering::Relaxed;

use cuda_graph::{
    AnyBuffer, Budget, DeviceBuffer, ErrorKind, Event, Executable, Fill, Graph, Node, Operation,
    Output, Parameter, Replay, Result, Stream, Transfer, Values, flush,
    transfer::{convert, copy, hand_over, view},
};
use fastrand::Rng;

use super::{
    Mix,
    churn::{self, Patched},
    counts::Counts,
    optimized::Programs,
    program::Guest,
    work::{Effect, Expected, Kind, Word},
};
use crate::{Kernels, Lanes, Rig, TOPOLOGIES, Topology, topology::WIDEST};

/// How many graphs, executables and replays a world keeps, and how many nodes a graph grows to.
const ROOM: usize = 6;
const MOST_NODES: usize = 12;

/// The name of an operation, unless the world lacked the object for it.
type Done = Option<&'static str>;

/// A chain of steps.
type Steps = Vec<(Node, Kind, Effect)>;

struct Definition {
    graph: Graph,
    steps: Steps,
}

struct Instance {
    exec: Executable,
    /// Of the graph that was instantiated. Without them that can be gone.
    nodes: Vec<(Node, Kind)>,
    effects: Vec<Effect>,
}

/// It folds a value into a word so many times, and gives the word as its output.
struct Folder {
    replay: Replay,
    target: Parameter<AnyBuffer<u32>>,
    output: Output<u32>,
    word: Expected,
    value: u32,
    passes: u32,
}

pub struct World {
    rig: Rig,
    rng: Rng,
    words: [Word; 8],
    graphs: Vec<Definition>,
    execs: Vec<Instance>,
    folders: Vec<Folder>,
    pub programs: Programs,
    lanes: Lanes,
    /// Only one world has it, so that what it may hold counts once in the run's memory.
    patched: Option<Patched>,
    /// The most words in a buffer.
    longest: usize,
    pub operations: Counts,
}

/// Takes one out, for the caller to put back or to drop.
fn take<T>(rng: &mut Rng, all: &mut Vec<T>) -> Option<T> {
    (!all.is_empty()).then(|| all.swap_remove(rng.usize(..all.len())))
}

/// Whether the update was made. The driver refuses some, which then change nothing.
fn is_made(update: Result<()>) -> Result<bool> {
    match update {
        Err(error) if error.kind() == ErrorKind::UpdateRefused => Ok(false),
        update => update.map(|()| true),
    }
}

fn effects(steps: &Steps) -> Vec<Effect> {
    steps.iter().map(|(.., effect)| effect.clone()).collect()
}

impl World {
    pub fn new(
        t: &Rig,
        guest: &Guest,
        seed: u64,
        largest_buffer: usize,
        patches: bool,
    ) -> Result<Self> {
        let (context, mut rng) = (t.context.clone(), Rng::with_seed(seed));
        let rig =
            Rig { stream: Stream::non_blocking(&context)?, context, kernels: t.kernels.clone() };
        let words =
            (0..8).map(|_| Word::new(&rig.context, &mut rng)).collect::<Result<Vec<_>>>()?;
        let words = words.try_into().unwrap_or_else(|_| unreachable!("there are eight"));
        Ok(Self {
            programs: Programs::new(&rig, guest, rng.u64(..))?,
            operations: Counts::default(),
            lanes: Lanes::new(&rig, rng.u64(..))?,
            patched: patches.then(|| Patched::new(&rig)).transpose()?,
            longest: largest_buffer / size_of::<u32>(),
            rig,
            rng,
            words,
            graphs: Vec::new(),
            execs: Vec::new(),
            folders: Vec::new(),
        })
    }

    /// Does one thing, or nothing if it lacks the object for that, and returns which. All threads copy and
    /// launch `shared`, whose work is nobody's result.
    pub fn act(&mut self, mix: Mix, shared: &Graph) -> Result<bool> {
        let name = self.choose(mix, shared)?;
        name.into_iter().for_each(|name| self.operations.add(name, true));
        self.graphs.truncate(ROOM);
        self.folders.truncate(ROOM);
        Ok(name.is_some())
    }

    fn choose(&mut self, mix: Mix, shared: &Graph) -> Result<Done> {
        let Self { rig: t, rng, words, longest, .. } = self;
        let (name, outcome) = match rng.u32(..10_000) {
            1300..2200 if mix == Mix::Replays => ("replay: build", self.build_folder(mix)),
            2200.. if mix == Mix::Replays => return self.use_folder(),
            // The old module is dropped with the last graph that uses it.
            0..3 => ("module: load", Kernels::load(&t.context).map(|new| t.kernels = new)),
            3..20 => ("flush", flush()),
            20..60 => ("stream: replace", self.change_stream()),
            60..160 => ("shared graph: launch", shared.instantiate()?.launch(&t.stream)),
            160..360 => ("copy: up and down", self.round_trip()),
            360..700 => ("word: check", words[rng.usize(..8)].check(&t.stream)),
            700..1300 => {
                ("word: replace", Word::new(&t.context, rng).map(|new| words[rng.usize(..8)] = new))
            }
            1300..1600 => ("graph: build", self.build(shared)),
            1600..1850 => ("graph: capture", self.capture()),
            1850..1950 => ("replay: build", self.build_folder(mix)),
            1950..1980 => (
                "pinned buffer: use once",
                churn::pinned_buffer(t, rng.usize(1..=*longest), rng.u32(..)),
            ),
            1980..1990 => (
                "pinned vec: use once",
                churn::pinned_vec(t, rng.usize(1..=*longest / 8), rng.u32(..)),
            ),
            1990..2090 => ("executable with branches: launch", self.branch_out(mix)),
            2090..2290 => {
                let Some(patched) = &mut self.patched else { return Ok(None) };
                ("lasting executable: patch", patched.patch(t, rng.usize(1..=*longest), rng))
            }
            2290..3300 => ("stream: submit", self.submit()),
            3300..4900 => return self.use_graph(),
            4900..7500 => return self.use_exec(),
            7500..8500 => return self.use_folder(),
            _ => return self.programs.act(t, mix).map(Some),
        };
        outcome.map(|()| Some(name))
    }

    pub fn check_all(&self) -> Result<()> {
        self.lanes.check(&self.rig)?;
        self.programs.check(&self.rig)?;
        self.patched.iter().try_for_each(|patched| patched.check(&self.rig))?;
        self.words.iter().try_for_each(|word| word.check(&self.rig.stream))
    }

    fn submit(&mut self) -> Result<()> {
        let kind = Kind::random(&mut self.rng);
        let (operation, effect) = self.operation(kind)?;
        self.rig.stream.submit(operation).map(|()| effect.apply())
    }

    /// Launches an executable with branches or a loop, and drops it in flight or finished. Most have a
    /// topology that comes again and again, and the rest one that hardly ever does.
    fn branch_out(&mut self, mix: Mix) -> Result<()> {
        let widths = [(); 3].map(|()| self.rng.usize(1..=WIDEST));
        let rare = Topology { widths: &widths, passes: self.rng.u32(1..3) };
        let topology = TOPOLOGIES.get(self.rng.usize(..=TOPOLOGIES.len())).unwrap_or(&rare);
        let topology = Topology { passes: mix.passes(topology.passes), ..*topology };
        let _exec = self.lanes.launch(&self.rig, topology)?;
        if self.rng.u8(..4) == 0 { self.lanes.check(&self.rig) } else { Ok(()) }
    }

    fn operation(&mut self, kind: Kind) -> Result<(Operation, Effect)> {
        let first = self.rng.usize(..8);
        let words = [first, (first + self.rng.usize(1..8)) % 8].map(|index| &self.words[index]);
        kind.on(&self.rig.kernels, words, self.rng.u32(..))
    }

    /// The old one is dropped with its work in flight.
    fn change_stream(&mut self) -> Result<()> {
        let (event, next) =
            (Event::new(&self.rig.context)?, Stream::non_blocking(&self.rig.context)?);
        self.rig.stream.record(&event)?;
        next.wait_for(&event)?;
        self.rig.stream = next;
        Ok(())
    }

    /// Up by one route and down by another, now and then through the staging ring.
    fn round_trip(&mut self) -> Result<()> {
        let most = if self.rng.u8(..16) == 0 { 300 } else { 30 };
        let (shape, start) = ([(); 2].map(|()| self.rng.usize(1..most)), self.rng.u16(..));
        let elements = (0..shape[0] * shape[1]).map(|index| start.wrapping_add(index as u16));
        let (sent, stream) = (Vec::from_iter(elements), Some(&self.rig.stream));
        let wide = view(&DeviceBuffer::<u32>::zeroed(&self.rig.context, sent.len())?)?;
        let wide = wide.reshape(&[shape[1], shape[0]])?.transpose();
        copy(convert(view(&sent)?.reshape(&shape)?), &wide, stream)?;
        let mut back = vec![0u16; sent.len()];
        if self.rng.bool() {
            copy(convert(wide), view(&mut back)?.reshape(&shape)?, stream)?;
        } else {
            back = copy(convert(wide), hand_over(&mut back)?.reshape(&shape)?, stream)?.wait()?;
        }
        assert!(back == sent, "a copy of {shape:?} came back wrong");
        Ok(())
    }

    fn add(&mut self, Definition { graph, steps }: &mut Definition) -> Result<()> {
        let kind = Kind::random(&mut self.rng);
        let (operation, effect) = self.operation(kind)?;
        let node = graph.add(operation, &Vec::from_iter(steps.last().map(|(node, ..)| node)))?;
        steps.push((node, kind, effect));
        Ok(())
    }

    fn build(&mut self, shared: &Graph) -> Result<()> {
        let mut new = Definition { graph: Graph::new(&self.rig.context)?, steps: Vec::new() };
        (0..self.rng.u8(1..5)).try_for_each(|_| self.add(&mut new))?;
        // With a second branch, its executables are no chains.
        if self.rng.u8(..4) == 0 {
            new.graph.embed(shared, &[])?;
        }
        self.graphs.insert(0, new);
        Ok(())
    }

    fn capture(&mut self) -> Result<()> {
        let (graph, steps) = Graph::capture(&self.rig.context.clone(), |capture| {
            let mut steps = Steps::new();
            for _ in 0..self.rng.u8(1..5) {
                let kind = Kind::random(&mut self.rng);
                let (operation, effect) = self.operation(kind)?;
                steps.push((capture.submit(operation)?, kind, effect));
            }
            // Allocating and dropping must not disturb it.
            self.words[self.rng.usize(..8)] = Word::new(&self.rig.context, &mut self.rng)?;
            drop(take(&mut self.rng, &mut self.graphs));
            Ok(steps)
        })?;
        self.graphs.insert(0, Definition { graph, steps });
        Ok(())
    }

    fn use_graph(&mut self) -> Result<Done> {
        let Some(mut it) = take(&mut self.rng, &mut self.graphs) else { return Ok(None) };
        let name = match self.rng.u8(..20) {
            0 => return Ok(Some("graph: drop")),
            1 => {
                let graph = it.graph.try_clone()?;
                for (node, ..) in &mut it.steps {
                    *node = graph.find(node)?;
                }
                it.graph = graph;
                "graph: clone"
            }
            2..6 => {
                let nodes = it.steps.iter().map(|(node, kind, _)| (node.clone(), *kind));
                let nodes = if self.rng.bool() { nodes.collect() } else { Vec::new() };
                let (exec, effects) = (it.graph.instantiate()?, effects(&it.steps));
                self.execs.insert(0, Instance { exec, nodes, effects });
                self.execs.truncate(ROOM);
                "graph: instantiate"
            }
            6..10 if it.steps.len() < MOST_NODES => {
                self.add(&mut it).map(|()| "graph: add a node")?
            }
            _ => {
                let index = self.rng.usize(..it.steps.len());
                let (node, kind, effect) = &mut it.steps[index];
                let (operation, new) = self.operation(*kind)?;
                if is_made(it.graph.update_node(node, operation))? {
                    *effect = new;
                }
                "graph: update a node"
            }
        };
        self.graphs.push(it);
        Ok(Some(name))
    }

    fn use_exec(&mut self) -> Result<Done> {
        let Some(mut it) = take(&mut self.rng, &mut self.execs) else { return Ok(None) };
        let name = match self.rng.u8(..30) {
            0 => return Ok(Some("executable: drop")),
            1..3 if !self.graphs.is_empty() => {
                let from = &self.graphs[self.rng.usize(..self.graphs.len())];
                it.exec.update_or_rebuild(&from.graph)?;
                (it.nodes, it.effects) = (Vec::new(), effects(&from.steps));
                "executable: update or rebuild"
            }
            3..18 if !it.nodes.is_empty() => {
                let index = self.rng.usize(..it.nodes.len());
                let (operation, effect) = self.operation(it.nodes[index].1)?;
                if is_made(it.exec.update_node(&it.nodes[index].0, operation))? {
                    it.effects[index] = effect;
                }
                "executable: update a node"
            }
            _ => {
                it.exec.launch(&self.rig.stream)?;
                it.effects.iter().for_each(Effect::apply);
                "executable: launch"
            }
        };
        self.execs.push(it);
        Ok(Some(name))
    }

    fn build_folder(&mut self, mix: Mix) -> Result<()> {
        let (word, t) = (&self.words[self.rng.usize(..8)], &self.rig);
        let (mut plan, value, passes) =
            (Replay::builder(&t.context), self.rng.u32(..), mix.passes(self.rng.u32(1..4)));
        let (target, output) =
            (plan.parameter("target", word.buffer.clone()), plan.output("word", 1));
        plan = plan.budget(Budget { owners: 4, bytes: 1 << 20 });
        let (count, kernels) = (t.word(0)?, t.kernels.clone());
        let replay = plan.program(|p| {
            let fold = move |v: &Values<'_>| Ok(kernels.fold(v.get(target)?, value));
            if passes == 1 {
                p.add(fold)?;
            } else {
                p.run(Fill::new(&count, passes)?)?;
                p.do_while(&count, |p| {
                    // The steps of each body have no edge between them.
                    if passes == 3 {
                        let unrelated = [t.word(0)?, t.word(0)?].map(|it| t.kernels.fold(&it, 1));
                        p.if_then(&count, |p| unrelated.into_iter().try_for_each(|it| p.run(it)))?;
                    }
                    p.add(fold).and(p.run(t.kernels.count_down(&count)))
                })?;
            }
            p.add(move |v| Transfer::new(v.get(target)?, v.output(output)?))
        })?;
        let word = word.expected.clone();
        self.folders.insert(0, Folder { replay, target, output, word, value, passes });
        Ok(())
    }

    fn use_folder(&mut self) -> Result<Done> {
        let Some(mut it) = take(&mut self.rng, &mut self.folders) else { return Ok(None) };
        let fold = Effect::Fold(it.word.clone(), it.value);
        let name = match self.rng.u8(..30) {
            0 => return Ok(Some("replay: drop")),
            1..12 => {
                let word = &self.words[self.rng.usize(..8)];
                it.replay.rebind().swap(it.target, &word.buffer).apply()?;
                it.word = word.expected.clone();
                "replay: rebind"
            }
            12..16 => {
                let outputs = it.replay.launch_with_outputs(&self.rig.stream)?.wait()?;
                (0..it.passes).for_each(|_| fold.apply());
                let expected = it.word.load(Relaxed);
                assert_eq!(outputs.read(it.output)?[0], expected, "a replay's output is wrong");
                "replay: launch and read"
            }
            _ => {
                it.replay.launch(&self.rig.stream)?;
                (0..it.passes).for_each(|_| fold.apply());
                "replay: launch"
            }
        };
        self.folders.push(it);
        Ok(Some(name))
    }
}
