//! A graph in Graphviz's DOT language.

use cuda_handles::Result;

use super::{Graph, topology::EdgeKind};
use crate::id::Slot;

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Graph {
    /// The graph for Graphviz: each node with its label and [parameters](Self::params), and each
    /// child node's graph in a box beside it.
    pub fn to_dot(&self) -> Result<String> {
        let name = quoted(self.label.as_deref().unwrap_or("graph"));
        let mut lines = vec![format!("digraph {name} {{"), "  node [shape=box];".into()];
        self.write_members(None, "  ", &mut lines)
            .map_err(|error| error.attempting("print a graph"))?;
        Ok(lines.join("\n") + "\n}\n")
    }

    /// Its recursion is as deep as child nodes nest.
    fn write_members(
        &self,
        parent: Option<Slot>,
        indent: &str,
        lines: &mut Vec<String>,
    ) -> Result<()> {
        let topology = &self.definition.topology;
        for slot in topology.members(parent) {
            let (version, number) = (self.definition.version(slot), topology[slot].serial.0);
            let name = version.label.as_ref().map_or(format!("node {number}"), |l| l.to_string());
            let text = quoted(&format!("{name}\n{}", version.describe(self.handle.context())?));
            lines.push(format!("{indent}n{number} [label={text}];"));
            for link in &topology[slot].after {
                let style = match link.kind() {
                    EdgeKind::Completion => "",
                    EdgeKind::Programmatic => " [style=dashed, label=programmatic]",
                    EdgeKind::Started => " [style=dashed, label=started]",
                };
                lines.push(format!(
                    "{indent}n{} -> n{number}{style};",
                    topology[link.from].serial.0
                ));
            }
            if topology.body(slot).is_some() {
                lines.push(format!("{indent}subgraph cluster_{number} {{"));
                lines.push(format!("{indent}  label={};", quoted(&name)));
                self.write_members(Some(slot), &format!("{indent}  "), lines)?;
                lines.push(format!("{indent}}}"));
            }
        }
        Ok(())
    }
}
