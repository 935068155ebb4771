//! Reads a graph's edges back from its DOT text.

use std::collections::HashMap;

use crate::Result;

/// For each node, in the order of the text, the earlier nodes that it follows. An edge's kind is left out.
pub fn edges(dot: &str) -> Result<Vec<Vec<usize>>> {
    let (mut nodes, mut pairs) = (HashMap::new(), Vec::new());
    for line in dot.lines() {
        let mut words = line.trim_end_matches(';').split_whitespace();
        match (words.next(), words.next(), words.next()) {
            (Some(from), Some("->"), Some(to)) => pairs.push((from, to)),
            (Some(node), Some(label), _) if label.starts_with("[label=") => {
                nodes.insert(node, nodes.len());
            }
            _ => {}
        }
    }
    let mut edges = vec![Vec::new(); nodes.len()];
    for (from, to) in pairs {
        match (nodes.get(from), nodes.get(to)) {
            (Some(&from), Some(&to)) if from < to => edges[to].push(from),
            _ => return Err(format!("`{from} -> {to}` does not lead to a later node").into()),
        }
    }
    Ok(edges)
}
