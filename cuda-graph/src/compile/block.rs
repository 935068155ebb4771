//! The work of a captured block, or of a graph that is a step.

use std::sync::{Arc, Mutex, Weak};

use cuda_handles::{Error, ErrorKind, Result};

use super::{
    Work,
    import::{Import, NotImported, Pointees, Wiring, name_node},
};
use crate::{
    base::sync::lock,
    device::context::Context,
    graph::{Graph, Insertion, fits_in_body},
    memory::buffer::DeviceBuffer,
    op::{Action, NodeLabel, NodeType, OperationData},
};

/// Records a block again: as a new graph, or into another one.
pub(crate) type Record = Box<dyn Fn(Option<Insertion>) -> Result<Graph> + Send + Sync>;

/// What a recording has asked for. It serves for as long as those parameters have the same values.
pub(crate) struct Asked {
    /// Each parameter's index, and its value.
    pub(crate) values: Vec<(usize, Weak<dyn std::any::Any + Send + Sync>)>,
    pub(crate) skips: bool,
}

pub(crate) struct Imported {
    /// `None` if it has asked for a scratch buffer, whose address is part of the recording.
    pub(crate) asked: Option<Arc<Asked>>,
    /// Where its temporaries are.
    pub(crate) room: Option<DeviceBuffer<u8>>,
    /// Empty if it has temporaries that have no place yet.
    pub(crate) parts: Vec<Work>,
    /// It comes after the parts, since its recording hands their owners' last references to the
    /// cleanup thread.
    pub(crate) import: Arc<Import>,
}

/// How a block gets into a graph.
pub(crate) enum Body {
    /// Its nodes become the graph's own.
    Imported(Imported),
    /// It is embedded as a child node, and may be [bare](Graph::bare).
    Child(Arc<Graph>),
    /// It allocates. It is moved into a child node, so each graph needs a recording of its own. The
    /// first is here until a graph takes it.
    Moved(Mutex<Option<Arc<Graph>>>, Record),
    /// It has conditional nodes, which no child can have. So it is recorded into each graph.
    Inserted(Arc<Graph>, Record),
}

pub(crate) struct Block {
    pub(crate) label: NodeLabel,
    pub(crate) body: Body,
    /// `None` also for a graph that is a step.
    pub(crate) not_imported: Option<NotImported>,
    pub(crate) pointees: Arc<Pointees>,
}

/// What a graph knows of a block that it has, to tell whether a later recording can take its place.
pub(crate) struct Outline {
    /// By node, its type and its kernel's handle.
    nodes: Vec<(NodeType, usize)>,
    wiring: Option<Arc<Wiring>>,
}

fn identity(data: &OperationData) -> (NodeType, usize) {
    (data.action.node_type(), data.action.as_kernel().map_or(0, |it| it.function.0.addr()))
}

impl Block {
    pub(crate) fn of_graph(graph: Graph) -> Result<Self> {
        let pointees = Arc::new(Pointees::of(graph.handle.context(), &graph.definition)?);
        let label = graph.label.clone();
        Ok(Self { label, body: Body::Child(Arc::new(graph)), not_imported: None, pointees })
    }

    pub(crate) fn imported(&self) -> Option<&Imported> {
        if let Body::Imported(imported) = &self.body { Some(imported) } else { None }
    }

    /// The recording that it holds, unless that goes into a graph itself.
    pub(crate) fn recording(&self) -> Option<&Arc<Graph>> {
        match &self.body {
            Body::Imported(imported) => Some(&imported.import.recording),
            Body::Child(graph) | Body::Inserted(graph, _) => Some(graph),
            Body::Moved(..) => None,
        }
    }

    /// The work of its nodes, where they are known and each graph has the same.
    pub(crate) fn nodes(&self) -> Option<Vec<&OperationData>> {
        match &self.body {
            Body::Imported(it) => Some(it.parts.iter().filter_map(Work::operation).collect()),
            Body::Child(graph) => {
                Some(graph.definition.versions().flatten().map(|it| &***it).collect())
            }
            Body::Moved(..) | Body::Inserted(..) => None,
        }
    }

    /// Of a block that is moved into its graph.
    pub(super) fn take_recording(&self) -> Option<Result<Arc<Graph>>> {
        let Body::Moved(first, record) = &self.body else { return None };
        let first = lock(first).take();
        Some(first.map_or_else(|| record(None).map(Arc::new), Ok))
    }

    pub(super) fn fits_in_body(&self) -> bool {
        self.nodes().is_some_and(|all| all.iter().all(|it| fits_in_body(&it.action)))
    }

    /// Such as ``block `mlp` ``.
    pub(crate) fn name(&self) -> String {
        self.label.as_ref().map_or("a graph".into(), |label| format!("block `{label}`"))
    }

    /// Refuses what only an imported block can do. `cause` follows the block's name.
    #[cold]
    pub(crate) fn refuse(&self, kind: ErrorKind, cause: &str) -> Error {
        let error = Error::new(kind, format!("{} {cause}", self.name()));
        self.with_reason(error).with_label(self.label.as_deref())
    }

    /// Adds why it was not imported.
    pub(crate) fn with_reason(&self, error: Error) -> Error {
        match &self.not_imported {
            Some(why) => error.explained(format_args!("it is not imported, because {why}")),
            None => error,
        }
    }

    /// The same nodes, doing nothing.
    pub(super) fn skipped(&self, context: &Context) -> Result<Self> {
        let body = match &self.body {
            Body::Imported(Imported { import, asked, room, parts }) => Body::Imported(Imported {
                import: import.clone(),
                asked: asked.clone(),
                room: room.clone(),
                parts: parts.iter().map(|it| it.clone().skipped(context)).collect::<Result<_>>()?,
            }),
            Body::Child(graph) => {
                let mut idle = graph.try_clone()?;
                // A clone has the user objects of its original, and so none if that has none.
                idle.definition.is_bare = graph.definition.is_bare;
                for slot in idle.definition.topology.descendants(None) {
                    let (node, version) =
                        (idle.definition.node(slot), idle.definition.version(slot).clone());
                    if version.action != Action::Child {
                        idle.update_node(&node, version.skipped(context)?)?;
                    }
                }
                Body::Child(Arc::new(idle))
            }
            Body::Moved(..) | Body::Inserted(..) => {
                return Err(self.refuse(ErrorKind::Unsupported, "cannot be skipped"));
            }
        };
        let (label, not_imported) = (self.label.clone(), self.not_imported.clone());
        // It uses none of them now.
        Ok(Self { label, body, not_imported, pointees: Arc::default() })
    }

    /// A block does the same only if it is the very same recording, in the same place.
    pub(super) fn is_same(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        let both = self.imported().zip(other.imported());
        Arc::ptr_eq(self, other)
            || both.is_some_and(|(a, b)| Arc::ptr_eq(&a.import, &b.import) && a.room == b.room)
    }

    pub(crate) fn outline(&self) -> Outline {
        Outline {
            nodes: self.nodes().into_iter().flatten().map(identity).collect(),
            wiring: self.imported().map(|it| it.import.wiring.clone()),
        }
    }

    /// Refuses a recording that needs other nodes or edges than those of `old`, and names the
    /// first.
    pub(crate) fn expect_outline(&self, context: &Context, old: &Outline) -> Result<()> {
        let (nodes, wiring) =
            (self.nodes().unwrap_or_default(), self.imported().map(|it| &it.import.wiring));
        let name = |at: usize| name_node(context.handle(), at, nodes[at]);
        let pairs = || nodes.iter().zip(&old.nodes);
        let cause = if wiring.is_some() != old.wiring.is_some() {
            format!("is {} imported", if wiring.is_some() { "now" } else { "no longer" })
        } else if nodes.len() != old.nodes.len() {
            let first = pairs().position(|(new, &old)| identity(new) != old);
            let first = match first.unwrap_or(old.nodes.len().min(nodes.len())) {
                at if at == nodes.len() => format!("ends before node {at}"),
                at => format!("the first that differs is {}", name(at)),
            };
            format!("has {} nodes where it had {}, and {first}", nodes.len(), old.nodes.len())
        } else if let Some((new, old)) =
            wiring.zip(old.wiring.as_ref()).filter(|(new, old)| new != old)
        {
            let differs = |&at: &usize| {
                new.program.nodes[at] != old.program.nodes[at]
                    || new.attributes[at] != old.attributes[at]
                    || new.computes_results[at] != old.computes_results[at]
            };
            let first = (0..nodes.len()).find(differs).unwrap_or_default();
            format!("has other edges or attributes at {}", name(first))
        } else {
            return Ok(());
        };
        Err(self.refuse(ErrorKind::UpdateRefused, &cause))
    }
}
