//! Damaged PTX, which must end in a result or a report.

use std::{ffi::CString, time::Duration};

use fastrand::Rng;

use super::tokens::Tokens;
use crate::{
    Options, image,
    kernel::{Abort, Launch, Teams},
    memory::{Heap, Place},
};

const SOURCES: [&str; 2] = [
    include_str!("../../../kernels/algorithms.ptx"),
    include_str!("../../../kernels/mistakes.ptx"),
];
const ODD_TOKENS: [&str; 16] = [
    "{",
    "}",
    ";",
    "(",
    "[",
    "\"",
    "/*",
    "é",
    "-1",
    "0",
    "4294967296",
    "18446744073709551615",
    ".pred",
    ".v4",
    ".b8",
    "_",
];

fn damaged(text: &str, rng: &mut Rng) -> String {
    let tokens = Vec::from_iter(Tokens::new(text, 0..text.len()));
    let (mut new, mut end, rarity) = (String::new(), 0, rng.usize(20..2000));
    for token in &tokens {
        if rng.usize(..rarity) > 0 {
            continue;
        }
        let mut alike = (0..50).map(|_| tokens[rng.usize(..tokens.len())]);
        let alike = alike.find(|other| other.chars().next() == token.chars().next()).unwrap_or("");
        let start = token.as_ptr().addr() - text.as_ptr().addr();
        new.extend([
            &text[end..start],
            if rng.u8(..4) == 0 { ODD_TOKENS[rng.usize(..16)] } else { alike },
        ]);
        end = start + token.len();
    }
    new + &text[end..]
}

/// Runs each kernel that loads, with a buffer for each argument of eight bytes and a 5 for each other.
fn run_all(text: String) -> Vec<Result<(), Abort>> {
    let options = Options {
        kernel_timeout: Duration::from_millis(5),
        device_memory: 1 << 20,
        ..Options::default()
    };
    let text = CString::new(text).unwrap();
    // SAFETY: it is a C string.
    let kernels = unsafe { image::read(text.as_ptr().cast(), &options) }.unwrap_or_default();
    let mut heap = Heap::default();
    let run = |(name, entry): (String, image::Entry)| {
        let kernel = entry.program?.kernel((&name, &name), &entry.params, &mut heap, 0)?;
        let mut args = vec![0; entry.params.last().map_or(0, |last| last.end)];
        for param in &entry.params {
            let value = if param.len() == 8 { heap.allocate(Place::Device, 0, 4096)? } else { 5 };
            args[param.clone()]
                .iter_mut()
                .zip(value.to_le_bytes())
                .for_each(|(to, byte)| *to = byte);
        }
        let launch = Launch {
            name: name.into(),
            is_twin: false,
            body: None,
            bounds: entry.bounds,
            shape: [[2, 1, 1], [40, 1, 1]],
            shared_bytes: 512,
            params: entry.params.into(),
            args,
        };
        let teams = Teams { cluster: [1; 3], is_cooperative: true };
        Some(super::run(&kernel, &launch, teams, &[], &|_, _, address, len| {
            heap.find(address, len)
        }))
    };
    kernels.into_iter().filter_map(run).collect()
}

#[test]
fn damaged_text_neither_panics_nor_hangs() {
    let cases = std::env::var("PTX_FUZZ_CASES").map_or(5000, |it| it.parse().unwrap()) / 25;
    let case = |seed: u64| run_all(damaged(SOURCES[seed as usize % 2], &mut Rng::with_seed(seed)));
    let (ended, reported): (Vec<_>, Vec<_>) = (0..cases).flat_map(case).partition(Result::is_ok);
    assert!(!ended.is_empty() && !reported.is_empty());
}
