//! What each pass has done to a replay's program, and why it has left a step alone.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, hash_map::Entry},
    ops::Range,
};

use cuda_handles::{AccessMode, Context, Module, Result, Span, readable_name};
use rustc_hash::FxHashMap;

use super::{Replay, assembly::Assembly};
use crate::{
    compile::{Expanded, Overlap, Task, Work, may_use_variable},
    graph::EdgeKind,
    op::{Action, Field, KernelAction, RawFunction, Uses},
    passes::{Form, Hindrance},
    program::{NodeId, Op, Resource},
};

/// The most steps that a line names.
const NAMED: usize = 8;

/// Each remark with the steps that it is made of.
#[derive(Default)]
struct Remarks(BTreeMap<String, Vec<String>>);

impl Remarks {
    fn add(&mut self, step: &str, remark: impl ToString) {
        self.0.entry(remark.to_string()).or_default().push(step.into());
    }

    fn lines(self) -> String {
        let line = |(remark, steps): (String, Vec<String>)| {
            let runs = steps.chunk_by(String::eq).map(|run| match run.len() {
                1 => run[0].clone(),
                count => format!("{count} nodes of {}", run[0]),
            });
            let mut steps = Vec::from_iter(runs);
            let more = steps.len().saturating_sub(NAMED);
            steps.truncate(NAMED);
            steps.extend((more > 0).then(|| format!("and {more} more")));
            format!("  {}: {remark}\n", steps.join(", "))
        };
        self.0.into_iter().map(line).collect()
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Why a step that is a barrier is one.
fn unknown_work(work: &Work) -> String {
    let Task::Operation(operation) = &work.task else {
        return "it is a block, and not all that it touches is known".into();
    };
    match &operation.0.action {
        _ if may_use_variable(&operation.0) => {
            "it uses borrowed memory that is not from a pool, and so could be a module's variable"
                .into()
        }
        Action::Kernel(_) if operation.0.uses.spans().any(|it| it == Span::UNKNOWN) => {
            "it keeps something or is another library's, and so may touch anything".into()
        }
        Action::Kernel(_) => "it declares no write".into(),
        action => format!("it is {action}"),
    }
}

/// A parameter that its kernel never writes through: its place among the arguments, and a remark
/// that says so.
type Unwritten = (Range<usize>, String);

/// `uses` are those of the launch.
fn unwritten(context: &Context, launch: &KernelAction, uses: &Uses) -> Result<Vec<Unwritten>> {
    let Some(module) = uses.owners_for(Field::Function).next() else { return Ok(Vec::new()) };
    let KernelAction { function, args, .. } = launch;
    // SAFETY: `uses` holds the kernel's module. The launch is a node of the replay's graph, which
    // takes only kernels of its own context.
    let (name, params) =
        unsafe { (function.name(context)?, function.params(context, args.len())?) };
    let describe = |index: usize| {
        let param = params.get(index)?;
        let remark = format!(
            "kernel `{}` never writes through parameter {index}, which could be a `ConstPtr`",
            readable_name(&name)
        );
        Some((param.offset..param.offset + param.size, remark))
    };
    Ok(Module::unwritten_params_of(module, &name).into_iter().filter_map(describe).collect())
}

impl Expanded<'_> {
    /// Its number and its label.
    fn name_of(&self, step: NodeId) -> String {
        let label = self.label_of(step).map(|label| format!(" {label:?}"));
        format!("{}{}", self.program[step].op, label.unwrap_or_default())
    }

    /// The nodes of steps, each with its name. An imported block has many of one name.
    fn named_steps(&self) -> impl Iterator<Item = (NodeId, String)> {
        let steps = self.program.ids().filter(|&id| matches!(self.program[id].op, Op::Step(_)));
        steps.map(|id| (id, self.name_of(id)))
    }
}

impl Replay {
    /// Says what the [optimizer](crate::ReplayBuilder::optimize) has done to the program, and why
    /// it has left a step alone. The text is for people to read, and `s3` in it is step 3, as in
    /// [`to_text`](Self::to_text).
    ///
    /// ```text
    /// lower: 4 steps, 0 conditional nodes and 0 helpers
    /// order: 3 edges, in at most 1 chain
    ///   s1 "scale": kernel `scale` never writes through parameter 0, which could be a `ConstPtr`
    /// place: 0 B for 0 scratch buffers of 0 B in all
    /// overlap: 2 of 3 edges programmatic, and 1 kernel in the place of copies and fills
    ///   s3 "gemm": its kernel is machine code or another library's
    /// ```
    ///
    /// | Line | Tells |
    /// |---|---|
    /// | `lower` | how many nodes of each kind the program has become |
    /// | `import` | which [blocks](crate::blocks) were not imported and why, if there are blocks |
    /// | `order` | how many edges there are, and why a step is a [barrier](crate::flow#barriers) or has more edges than it needs |
    /// | `place` | how much memory the scratch buffers take |
    /// | `gate` | why a conditional node stays, if there are loops or branches |
    /// | `overlap` | why a step does not start early |
    pub fn explain(&self) -> Result<String> {
        let nodes = &self.running.ordered.program.nodes;
        let count = |test: fn(&Op) -> bool| nodes.iter().filter(|node| test(&node.op)).count();
        let lower = format!(
            "lower: {}, {} and {}\n",
            counted(count(|op| matches!(op, Op::Step(_))), "step"),
            counted(count(|op| matches!(op, Op::Conditional(..))), "conditional node"),
            counted(count(|op| matches!(op, Op::Helper(_))), "helper")
        );
        let (lower, all) = (lower + &self.explain_imports(), &self.expanded());
        if !self.description.optimizes {
            return Ok(lower + "the other passes are turned off by `optimize(false)`\n");
        }
        Ok([
            lower,
            self.explain_order(all)?,
            self.explain_place(),
            self.explain_gates(all),
            self.explain_overlap(all),
        ]
        .concat())
    }

    fn explain_imports(&self) -> String {
        let (blocks, mut remarks) = (self.blocks(), Remarks::default());
        if blocks.is_empty() {
            return String::new();
        }
        for block in &blocks {
            if let Some(why) = &block.not_imported {
                remarks.add(&format!("s{} {:?}", block.step, block.label), why);
            }
        }
        let all = Vec::from_iter(self.running.work.iter().filter_map(Work::imported));
        format!(
            "import: {} of {}, with {} and {}\n{}",
            all.len(),
            counted(blocks.len(), "block"),
            counted(all.iter().map(|it| it.parts.len()).sum(), "node"),
            counted(all.iter().map(|it| it.import.allocations).sum(), "allocation"),
            remarks.lines()
        )
    }

    fn explain_order(&self, all: &Expanded<'_>) -> Result<String> {
        let (mut remarks, mut known) = (Remarks::default(), FxHashMap::<RawFunction, _>::default());
        for (id, step) in all.named_steps() {
            let work = all.work[id.0];
            if work.accesses.is_barrier {
                remarks.add(&step, format!("a barrier, because {}", unknown_work(work)));
                continue;
            }
            if work.accesses.iter().any(|it| matches!(it.resource, Resource::Globals(_))) {
                remarks.add(
                    &step,
                    "its module may have variables, so that module's kernels stay in order",
                );
            }
            if let Task::Operation(operation) = &work.task
                && let Some(launch) = operation.0.action.as_kernel().filter(|it| !it.is_builtin)
            {
                let (context, uses) = (self.description.context.handle(), &operation.0.uses);
                let params = match known.entry(launch.function) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(unwritten(context, launch, uses)?),
                };
                let loose = params.iter().filter(|(place, _)| uses.has(place, AccessMode::Write));
                loose.for_each(|(_, remark)| remarks.add(&step, remark));
            }
        }
        let nodes = all.program.nodes.iter();
        let edges = counted(nodes.clone().map(|node| node.after.len()).sum(), "edge");
        let lanes = nodes.filter_map(|node| node.lane).max().map_or(0, |last| last + 1);
        Ok(format!(
            "order: {edges}, in at most {}\n{}",
            counted(lanes.into(), "chain"),
            remarks.lines()
        ))
    }

    fn explain_place(&self) -> String {
        let (sizes, ranges) = (&self.scratch.sizes, &self.scratch.placement.ranges);
        let arena = ranges.iter().flatten().map(|range| range.end).max().unwrap_or(0);
        let apart = sizes.iter().zip(ranges).filter(|(_, range)| range.is_none());
        let taken = arena + apart.map(|(&size, _)| size as u64).sum::<u64>();
        let declared = self.description.declared_scratch().len();
        let count = declared + sizes[declared..].iter().filter(|&&size| size > 0).count();
        let (buffers, total) = (counted(count, "scratch buffer"), sizes.iter().sum::<usize>());
        format!("place: {taken} B for {buffers} of {total} B in all\n")
    }

    fn hindrance(all: &Expanded<'_>, hindrance: Hindrance, overlap: &Overlap) -> String {
        match hindrance {
            Hindrance::Switch => "a switch keeps its node".into(),
            Hindrance::Long => "its body has too many kernels, or too large ones".into(),
            Hindrance::SelfStarting => "it holds a `do_while` that no helper starts".into(),
            Hindrance::Nested => "its body holds a conditional node".into(),
            Hindrance::Step(step) => match all.work[step.0].gated_cost(overlap) {
                Err(why) => format!("{} keeps the node, since {why}", all.name_of(step)),
                Ok(_) => format!(
                    "{} keeps the node, since it had other work when the graph was built",
                    all.name_of(step)
                ),
            },
        }
    }

    fn explain_gates(&self, all: &Expanded<'_>) -> String {
        let (program, emitted) = (&all.program, &self.running.assembly.emitted);
        let (gates, overlap) = match emitted.gates.as_ref().zip(emitted.overlap.as_ref()) {
            Some(both) => both,
            None if program.conditions.is_empty() => return String::new(),
            None => return "gate: none, without compute capability 9.0 and CUDA 13.0\n".into(),
        };
        let mut remarks = Remarks::default();
        for node in &program.nodes {
            if let Op::Conditional(_, condition) = node.op
                && let Form::Node(hindrance) = gates.forms[condition.0]
            {
                remarks.add(&node.op.to_string(), Self::hindrance(all, hindrance, overlap));
            }
        }
        let count = |test: fn(&&Form) -> bool| gates.forms.iter().filter(test).count();
        format!(
            "gate: {} in the place of conditional nodes, and {} with several passes to a body\n{}",
            counted(count(|form| **form == Form::Gate), "gate"),
            counted(count(|form| matches!(form, Form::Unrolled(_))), "loop"),
            remarks.lines()
        )
    }

    fn explain_overlap(&self, all: &Expanded<'_>) -> String {
        let (Assembly { emitted, graph, .. }, mut remarks) =
            (&self.running.assembly, Remarks::default());
        if emitted.overlap.is_none() {
            return "overlap: none, on a GPU before compute capability 9.0\n".into();
        }
        for (id, step) in all.named_steps() {
            emitted.nodes[id.0].obstacle.inspect(|obstacle| remarks.add(&step, obstacle));
        }
        let edges = graph.edges();
        let early = edges.iter().filter(|edge| edge.kind != EdgeKind::Completion).count();
        let kernels = emitted.nodes.iter().filter(|node| node.is_made_kernel).count();
        format!(
            "overlap: {early} of {} programmatic, and {} in the place of copies and fills\n{}",
            counted(edges.len(), "edge"),
            counted(kernels, "kernel"),
            remarks.lines()
        )
    }
}
