//! Graphs, their nodes, and the copies of them that executables hold.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::c_void,
    iter,
    sync::Arc,
};

use cuda_sys::*;

use crate::{
    conditional::Conditional,
    id::Id,
    kernel::Teams,
    memory::Allocation,
    objects::Mark,
    work::{HostFn, KernelWork, Work},
};

/// Parameters as they were given. Their pointers are never followed.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Given<T>(pub(crate) T);

// SAFETY: they are only compared and handed back.
unsafe impl<T> Send for Given<T> {}

/// What a node does, or a stream is asked to.
#[derive(Clone)]
pub(crate) enum Op {
    Kernel(Arc<KernelWork>),
    Copy(Work, Box<Given<CUDA_MEMCPY3D>>),
    Fill(Work, CUDA_MEMSET_NODE_PARAMS),
    Host(HostFn),
    Record(Id),
    Wait(Id),
    Empty,
    /// An embedded graph.
    Child(Id),
    /// With the list of its bodies that the caller is shown.
    Conditional(Conditional, Arc<[Id]>),
    Allocate(Arc<Allocation>),
    Free(Arc<Allocation>),
}

impl Op {
    pub(crate) fn node_type(&self) -> CUgraphNodeType {
        match self {
            Self::Kernel(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL,
            Self::Copy(..) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY,
            Self::Fill(..) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET,
            Self::Host(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST,
            Self::Record(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Self::Wait(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Self::Empty => CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY,
            Self::Child(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH,
            Self::Conditional(..) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL,
            Self::Allocate(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            Self::Free(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE,
        }
    }

    /// The graphs that it owns.
    pub(crate) fn graphs(&self) -> &[Id] {
        match self {
            Self::Child(graph) => std::slice::from_ref(graph),
            Self::Conditional(_, bodies) => bodies,
            _ => &[],
        }
    }

    /// `None` for what does nothing, or needs more than its stream's thread.
    pub(crate) fn work(&self, attributes: Attributes) -> Option<Work> {
        match self {
            Self::Kernel(kernel) => {
                let cluster = if attributes.cluster == [0; 3] {
                    kernel.required_cluster
                } else {
                    attributes.cluster
                };
                let teams = Teams {
                    cluster: cluster.map(|size| size.max(1)),
                    is_cooperative: attributes.is_cooperative,
                };
                Some(Work::Kernel(kernel.clone(), teams))
            }
            Self::Copy(work, _) | Self::Fill(work, _) => Some(work.clone()),
            Self::Host(function) => Some(Work::Host(*function)),
            Self::Allocate(allocation) => Some(Work::Map(allocation.clone(), true)),
            Self::Free(allocation) => Some(Work::Map(allocation.clone(), false)),
            Self::Record(_) | Self::Wait(_) | Self::Empty => None,
            Self::Child(_) | Self::Conditional(..) => None,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Attributes {
    /// Zeros for none.
    pub(crate) cluster: [u32; 3],
    pub(crate) is_cooperative: bool,
    pub(crate) priority: i32,
    pub(crate) sync_domain: u32,
}

/// An edge's port and type.
pub(crate) type EdgeData = [u8; 2];

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) graph: Id,
    /// How many nodes its graph had before it, removed ones included.
    pub(crate) number: usize,
    pub(crate) op: Op,
    pub(crate) attributes: Attributes,
    pub(crate) after: Vec<(Id, EdgeData)>,
    /// Each node that follows it, with the position of that edge in its `after`.
    pub(crate) before: BTreeMap<Id, usize>,
    /// What `cuGraphKernelNodeGetParams` last pointed to.
    pub(crate) lent_args: Vec<Given<*mut c_void>>,
}

#[derive(Clone, Default)]
pub(crate) struct Graph {
    /// In the order of their adding.
    pub(crate) nodes: BTreeSet<Id>,
    /// How many nodes it has ever had, counting those of its original.
    pub(crate) added: usize,
    /// Of a clone: its node for each of the original's.
    pub(crate) copies: HashMap<Id, Id>,
    /// With the number of its references to each.
    pub(crate) user_objects: BTreeMap<Id, usize>,
    pub(crate) has_allocations: bool,
    /// The initial value of each conditional handle.
    pub(crate) conditions: Vec<u32>,
    /// By handle, the first body of the last conditional node that took it.
    pub(crate) takers: HashMap<CUgraphConditionalHandle, Id>,
    /// Of a body: the graph that has the handles.
    pub(crate) outermost: Option<Id>,
    /// The graph that it was cloned from.
    pub(crate) original: Option<Id>,
    /// Whether a node or a capture owns it.
    pub(crate) is_borrowed: bool,
    /// Its last executable.
    pub(crate) exec: Option<Id>,
}

impl Graph {
    /// One entry for each reference.
    pub(crate) fn references(&self) -> Vec<Id> {
        self.user_objects.iter().flat_map(|(&id, &count)| iter::repeat_n(id, count)).collect()
    }

    /// If so, it has one executable at a time, and no copies.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.has_allocations || !self.conditions.is_empty()
    }
}

#[derive(Clone)]
pub(crate) struct FrozenNode {
    pub(crate) id: Id,
    pub(crate) number: usize,
    pub(crate) op: Op,
    pub(crate) attributes: Attributes,
    /// With positions of other nodes.
    pub(crate) after: Vec<(usize, EdgeData)>,
    pub(crate) is_enabled: bool,
    /// A child node has one.
    pub(crate) bodies: Vec<Frozen>,
}

/// A graph as it was at one moment.
#[derive(Clone)]
pub(crate) struct Frozen {
    pub(crate) nodes: Vec<FrozenNode>,
    pub(crate) added: usize,
    /// For each node within those: the position of the one that has it, and of that one's body.
    pub(crate) within: Arc<HashMap<Id, (usize, usize)>>,
    pub(crate) conditions: Vec<u32>,
    pub(crate) user_objects: Vec<Id>,
}

impl Frozen {
    /// This graph and those within it.
    pub(crate) fn graphs(&self) -> Vec<&Frozen> {
        let (mut all, mut next) = (vec![self], 0);
        while let Some(&graph) = all.get(next) {
            all.extend(graph.nodes.iter().flat_map(|node| &node.bodies));
            next += 1;
        }
        all
    }

    pub(crate) fn all_user_objects(&self) -> Vec<Id> {
        self.graphs().into_iter().flat_map(|graph| &graph.user_objects).copied().collect()
    }

    pub(crate) fn find(&mut self, id: Id) -> Option<&mut FrozenNode> {
        if let Some(&(position, body)) = self.within.get(&id) {
            return self.nodes[position].bodies[body].find(id);
        }
        let position = self.nodes.binary_search_by_key(&id, |node| node.id).ok()?;
        Some(&mut self.nodes[position])
    }

    /// At every depth.
    pub(crate) fn all_nodes(&self) -> impl Iterator<Item = &FrozenNode> {
        self.graphs().into_iter().flat_map(|graph| &graph.nodes)
    }

    /// A kernel that a programmatic edge leads to, and that does not wait.
    pub(crate) fn starting_too_early(&self) -> Option<&str> {
        let starts_early = |node: &&FrozenNode| node.after.iter().any(|&(_, data)| data != [0; 2]);
        self.all_nodes().filter(starts_early).find_map(|node| match &node.op {
            Op::Kernel(kernel) if !kernel.launch.bounds.may_start_early => {
                Some(&*kernel.launch.name)
            }
            _ => None,
        })
    }

    /// The handle of each conditional node.
    pub(crate) fn handles(&self) -> impl Iterator<Item = CUgraphConditionalHandle> {
        self.all_nodes().filter_map(|node| match &node.op {
            Op::Conditional(conditional, _) => Some(conditional.handle),
            _ => None,
        })
    }

    /// The positions of the nodes that nothing depends on.
    pub(crate) fn sinks(&self) -> Vec<usize> {
        let mut is_sink = vec![true; self.nodes.len()];
        self.nodes.iter().flat_map(|node| &node.after).for_each(|&(from, _)| is_sink[from] = false);
        (0..self.nodes.len()).filter(|&position| is_sink[position]).collect()
    }
}

pub(crate) struct Exec {
    /// Its nodes have the ids of those that were instantiated.
    pub(crate) graph: Frozen,
    pub(crate) source: Id,
    pub(crate) flags: u64,
    pub(crate) last_launch: Option<Mark>,
    /// Draws the order of each launch. It is its own, so that other threads' launches do not change that.
    pub(crate) rng: fastrand::Rng,
}

impl Exec {
    pub(crate) fn has(&self, flag: CUgraphInstantiate_flags) -> bool {
        self.flags & u64::from(flag.0) != 0
    }
}
