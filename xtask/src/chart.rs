//! `cargo xtask chart`: draws the ratios and targets in the tables of `docs/reference/performance.md`.

use std::fs;

use anyhow::{Result, ensure};

use crate::workspace::{self, Mode};

/// In pixels: a row's height, where the bars start, and the length of a ratio of 1.
const ROW: usize = 18;
const LEFT: f64 = 160.0;
const UNIT: f64 = 160.0;
const MET: &str = "#3b7dd8";
const MISSED: &str = "#d9822b";

struct Row<'a> {
    name: &'a str,
    ratio: f64,
    target: f64,
}

/// Those that have a target.
fn rows(page: &str) -> Vec<Row<'_>> {
    let (mut rows, mut columns) = (Vec::new(), None);
    for line in page.lines() {
        let cells = Vec::from_iter(line.split('|').map(|cell| cell.trim_matches([' ', '`', '*'])));
        let find = |title| cells.iter().position(|&cell| cell == title);
        columns = find("Ratio").zip(find("Target")).or(columns).filter(|_| line.starts_with('|'));
        let number = |column: usize| cells.get(column)?.parse().ok();
        if let Some((ratio, target)) = columns.and_then(|(a, b)| number(a).zip(number(b))) {
            rows.push(Row { name: cells[1], ratio, target });
        }
    }
    rows
}

pub fn run(mode: Mode) -> Result<()> {
    let docs = workspace::root().join("docs/reference");
    let page = fs::read_to_string(docs.join("performance.md"))?;
    let rows = rows(&page);
    ensure!(!rows.is_empty(), "no table has the columns `Ratio` and `Target`");

    let (height, baseline) = (ROW * (rows.len() + 3), LEFT + UNIT);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" font-family="sans-serif" font-size="12">
<rect width="700" height="{height}" fill="#fff"/>
<text x="10" y="20">Our time over the baseline's: lower is better. The dashed line is 1, and each black mark a target.</text>
"##
    );
    for (index, Row { name, ratio, target }) in rows.iter().enumerate() {
        let (y, length, mark) = (ROW * (index + 2), UNIT * ratio, LEFT + UNIT * target);
        let (text, label, colour) =
            (y + 11, LEFT - 6.0, if ratio <= target { MET } else { MISSED });
        svg += &format!(
            r##"<text x="{label}" y="{text}" text-anchor="end">{name}</text>
<rect x="{LEFT}" y="{y}" width="{length:.0}" height="14" fill="{colour}"/>
<text x="{}" y="{text}" fill="#fff">{ratio:.2}</text>
<rect x="{mark:.0}" y="{y}" width="2" height="14"/>
"##,
            LEFT + 4.0
        );
    }
    svg += &format!(
        "<path d=\"M{baseline} 30V{}\" stroke=\"#555\" stroke-dasharray=\"3\"/>\n</svg>\n",
        height - ROW
    );
    mode.emit(&docs.join("performance.svg"), svg.as_bytes())
}
