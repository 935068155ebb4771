//! A graph in Graphviz's DOT language.

use cuda_handles::Result;
use rustc_hash::FxHashMap;

use super::{Graph, topology::EdgeKind};
use crate::{base::id::Slot, op::Action};

/// What a replay adds to the drawing of its graph.
#[derive(Default)]
pub(crate) struct Annotations {
    /// Why each edge is there, by its ends.
    pub(crate) reasons: FxHashMap<[Slot; 2], String>,
    pub(crate) highlights: FxHashMap<Slot, Highlight>,
}

#[derive(Clone)]
pub(crate) struct Highlight {
    /// The node's last line.
    pub(crate) text: String,
    /// From 0 for white to 1 for red.
    pub(crate) heat: f64,
    pub(crate) is_bold: bool,
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Graph {
    /// The graph for Graphviz: each node with its label and [parameters](Self::params), and each
    /// child node's graph and each body in a box beside its node.
    pub fn to_dot(&self) -> Result<String> {
        self.to_dot_with(&Annotations::default())
    }

    pub(crate) fn to_dot_with(&self, annotations: &Annotations) -> Result<String> {
        let name = quoted(self.label.as_deref().unwrap_or("graph"));
        let mut lines = vec![format!("digraph {name} {{"), "  node [shape=box];".into()];
        self.write_members(None, "  ", annotations, &mut lines)
            .map_err(|error| error.reporting("print a graph"))?;
        Ok(lines.join("\n") + "\n}\n")
    }

    /// Its recursion is as deep as child nodes and bodies nest.
    fn write_members(
        &self,
        parent: Option<Slot>,
        indent: &str,
        annotations: &Annotations,
        lines: &mut Vec<String>,
    ) -> Result<()> {
        let topology = &self.definition.topology;
        for slot in topology.members(parent) {
            let (version, number) = (self.definition.version(slot), topology[slot].serial.0);
            let name = version.label.as_ref().map_or(format!("node {number}"), |l| l.to_string());
            if let Some(conditional) = parent.filter(|_| topology[slot].is_body()) {
                let from = topology[conditional].serial.0;
                self.write_cluster(slot, &name, indent, annotations, lines)?;
                let starts = topology.members(Some(slot)).into_iter().map(|slot| &topology[slot]);
                for to in starts.filter(|entry| entry.after.is_empty()) {
                    lines.push(format!("{indent}n{from} -> n{} [style=dotted];", to.serial.0));
                }
                continue;
            }
            let text = format!("{name}\n{}", version.describe(self.handle.context())?);
            let attributes = annotations.highlights.get(&slot).map_or(quoted(&text), |it| {
                let (text, pale) =
                    (quoted(&format!("{text}\n{}", it.text)), (255.0 - 175.0 * it.heat) as u8);
                let width = if it.is_bold { 3 } else { 1 };
                format!(
                    "{text}, style=filled, fillcolor=\"#ff{pale:02x}{pale:02x}\", penwidth={width}"
                )
            });
            lines.push(format!("{indent}n{number} [label={attributes}];"));
            for link in &topology[slot].after {
                let reason = annotations.reasons.get(&[link.from, slot]);
                let dashed = |kind: &str| match reason {
                    Some(reason) => {
                        format!(" [style=dashed, label={}]", quoted(&format!("{kind}, {reason}")))
                    }
                    None => format!(" [style=dashed, label={kind}]"),
                };
                let style = match link.kind() {
                    EdgeKind::Completion => {
                        reason.map(|it| format!(" [label={}]", quoted(it))).unwrap_or_default()
                    }
                    EdgeKind::Programmatic => dashed("programmatic"),
                    EdgeKind::Started => dashed("started"),
                };
                lines.push(format!(
                    "{indent}n{} -> n{number}{style};",
                    topology[link.from].serial.0
                ));
            }
            match version.action {
                Action::Child => self.write_cluster(slot, &name, indent, annotations, lines)?,
                Action::Conditional(..) => {
                    self.write_members(Some(slot), indent, annotations, lines)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn write_cluster(
        &self,
        slot: Slot,
        name: &str,
        indent: &str,
        annotations: &Annotations,
        lines: &mut Vec<String>,
    ) -> Result<()> {
        let number = self.definition.topology[slot].serial.0;
        lines.push(format!("{indent}subgraph cluster_{number} {{"));
        lines.push(format!("{indent}  label={};", quoted(name)));
        self.write_members(Some(slot), &format!("{indent}  "), annotations, lines)?;
        lines.push(format!("{indent}}}"));
        Ok(())
    }
}
