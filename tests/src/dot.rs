//! Reads a graph's edges back from its DOT text.

/// Each edge between two nodes of one graph or body: the numbers of its ends, and the reason for it.
pub fn edges_of(dot: &str) -> Vec<(usize, usize, String)> {
    let edge = |line: &str| {
        let (from, rest) = line.trim().strip_prefix('n')?.split_once(" -> n")?;
        let to = rest.split([' ', ';']).next()?;
        let label = rest.split_once("label=").map_or("", |(_, label)| label.trim_end_matches("];"));
        let reason = label.trim_matches('"').trim_start_matches("programmatic, ");
        Some((from.parse().ok()?, to.parse().ok()?, reason.into()))
    };
    dot.lines().filter(|line| !line.ends_with("[style=dotted];")).filter_map(edge).collect()
}
