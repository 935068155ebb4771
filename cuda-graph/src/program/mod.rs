//! The one description of work: nested regions of nodes. Nothing here calls the driver.
//!
//! A builder writes a [`Program`], and the [passes](crate::passes) rewrite it until each node is
//! one of a graph. Steps, words and scratch buffers are only numbers here, so a program does not
//! change with the parameters' values. Only its edges do.

mod access;
mod helper;
mod print;
mod status;
pub(crate) mod verify;

use std::{
    borrow::Cow,
    cmp::Reverse,
    ops::{Index, IndexMut},
};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

pub use self::status::{Label, Status, TestPoint};
pub(crate) use self::{
    access::{Access, Accesses, Conflict, Resource},
    helper::{Flag, Helper, MAX_SETTERS, MAX_TESTS, Rule, Setter, Test},
    status::{AT_END, AT_START},
};
use crate::{base::id::ConditionIndex, op::ConditionalKind};

/// A node's place in the table of its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub(crate) usize);

/// How many steps the builder was given before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StepId(pub(crate) usize);

/// How many conditions and flags the builder was given before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WordId(pub(crate) usize);

/// How many scratch buffers the builder was given before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ScratchId(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub(crate) label: Label,
    pub(crate) flag: WordId,
    /// Where a resume at its label starts, if not at its entry.
    pub(crate) resume_point: Option<Label>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Loop {
    pub(crate) word: WordId,
    /// Whether its helpers count its passes.
    pub(crate) is_counted: bool,
    /// Whether it has a cap that stops the launch.
    pub(crate) can_stop: bool,
}

/// Nodes whose result is that of running them in this order.
pub(crate) type Region = Vec<NodeId>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Step(StepId),
    /// Its bodies have no edges between them, and no labels. Once it is lowered, they have no
    /// conditional node.
    Parallel,
    /// Its one body has steps with the edges that the caller gave, and gets no others.
    Wired,

    // Lowering takes these away.
    /// The buffer can be used from here to the end of the region.
    Declare(ScratchId),
    IfElse(WordId),
    Switch(WordId),
    While(Loop),
    DoWhile(Loop),
    /// The rest of a loop, whose entry is the end of a pass.
    Continue(Loop),
    Checkpoint(Checkpoint),
    /// The rest of a checkpoint, whose entry lies behind.
    Inside(Checkpoint),
    ResumePoint(Label),

    // And adds these.
    Helper(Helper),
    Conditional(ConditionalKind, ConditionIndex),

    /// Only just before a graph is emitted: a step whose one body has the nodes of its block.
    Imported(StepId),
    /// Only then too: a kernel of the library's that times or checks the steps around it.
    Probe,
}

impl Op {
    /// Whether it is, or is made of, nodes of a graph.
    pub(crate) fn is_lowered(&self) -> bool {
        use Op::*;
        matches!(self, Step(_) | Parallel | Wired | Helper(_) | Conditional(..))
    }

    pub(crate) fn label(&self) -> Option<Label> {
        match *self {
            Self::Checkpoint(Checkpoint { label, .. }) | Self::ResumePoint(label) => Some(label),
            _ => None,
        }
    }
}

/// Why a node waits for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The caller has listed it.
    Given,
    /// Their accesses conflict, or did with earlier values.
    Accesses,
    /// The region has as many branches as it may.
    Width,
    /// Its region is not optimized.
    InOrder,
    /// In an unrolled loop, it starts the pass that follows the other's.
    NextPass,
    /// In its block, another library has let it start beside the other.
    Programmatic,
}

/// From an earlier node of the same region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dependency {
    pub(crate) from: NodeId,
    pub(crate) cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ProgramNode {
    pub(crate) op: Op,
    pub(crate) bodies: Vec<Region>,
    pub(crate) after: SmallVec<[Dependency; 1]>,
    /// Once it has been ordered: the chain of its region that it belongs to.
    pub(crate) lane: Option<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Program {
    /// A node comes after those of its bodies. Once it is lowered, each is in one region.
    pub(crate) nodes: Vec<ProgramNode>,
    pub(crate) root: Region,
    /// The label and the initial value of each.
    pub(crate) conditions: Vec<(String, u32)>,
}

impl Program {
    /// Makes a node that is in no region yet.
    pub(crate) fn add(&mut self, op: Op, bodies: Vec<Region>) -> NodeId {
        self.nodes.push(ProgramNode { op, bodies, after: SmallVec::new(), lane: None });
        NodeId(self.nodes.len() - 1)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = NodeId> + Clone + use<> {
        (0..self.nodes.len()).map(NodeId)
    }

    /// Whether it is the condition of a do-while that no helper starts.
    pub(crate) fn starts_itself(&self, condition: ConditionIndex) -> bool {
        self.conditions[condition.0].1 != 0
    }

    /// By step, a node that runs it.
    pub(crate) fn step_nodes(&self, steps: usize) -> Vec<Option<NodeId>> {
        let mut nodes = vec![None; steps];
        for id in self.ids() {
            if let Op::Step(step) = self[id].op {
                nodes[step.0] = Some(id);
            }
        }
        nodes
    }

    /// The nodes of an ordered region, from that with the longest path behind it to that with the
    /// shortest, so that edges still go forwards. The driver runs a graph faster if the longest of
    /// some branches was added first.
    pub(crate) fn longest_first<'a>(&self, region: &'a [NodeId]) -> Cow<'a, [NodeId]> {
        if region.iter().all(|&id| self[id].lane.is_none_or(|lane| lane == 0)) {
            return Cow::Borrowed(region);
        }
        let mut lengths = FxHashMap::<NodeId, usize>::default();
        for id in region.iter().rev() {
            let length = lengths.get(id).map_or(1, |length| length + 1);
            for dependency in &self[*id].after {
                let longest = lengths.entry(dependency.from).or_default();
                *longest = length.max(*longest);
            }
        }
        let mut nodes = region.to_vec();
        nodes.sort_by_cached_key(|id| Reverse(lengths.get(id).copied()));
        Cow::Owned(nodes)
    }

    /// The nodes of `region` that no other follows.
    pub(crate) fn ends<'a>(&self, region: &'a [NodeId]) -> impl Iterator<Item = NodeId> + use<'a> {
        let edges = region.iter().flat_map(|&id| &self[id].after);
        let followed = FxHashSet::from_iter(edges.map(|it| it.from));
        region.iter().copied().filter(move |id| !followed.contains(id))
    }

    /// Whether each other node of its `region` either comes before `node` or follows it, by their
    /// edges.
    pub(crate) fn runs_alone(&self, region: &[NodeId], node: NodeId) -> bool {
        let (mut ordered, at) =
            (FxHashSet::from_iter([node]), region.iter().take_while(|&&it| it != node).count());
        let after = |id: NodeId| self[id].after.iter().map(|it| it.from);
        for &later in &region[at..] {
            if after(later).any(|it| ordered.contains(&it)) {
                ordered.insert(later);
            }
        }
        for &earlier in region[..=at].iter().rev() {
            if ordered.contains(&earlier) {
                ordered.extend(after(earlier));
            }
        }
        ordered.len() == region.len()
    }

    /// Whether `test` holds for `node` or for one within it.
    pub(crate) fn any_within(&self, node: NodeId, test: &mut impl FnMut(NodeId) -> bool) -> bool {
        test(node) || self[node].bodies.iter().flatten().any(|&inner| self.any_within(inner, test))
    }
}

impl Index<NodeId> for Program {
    type Output = ProgramNode;

    #[inline]
    fn index(&self, node: NodeId) -> &ProgramNode {
        &self.nodes[node.0]
    }
}

impl IndexMut<NodeId> for Program {
    fn index_mut(&mut self, node: NodeId) -> &mut ProgramNode {
        &mut self.nodes[node.0]
    }
}
