//! The directives of PTX that the driver checks before it compiles any code.

use std::{ops::Range, sync::Arc};

use cuda_sys::{CUresult, Version};

use super::{Bounds, Entry, Kernels, MAX_THREADS, Rejection, architecture, volume};
use crate::{Options, ptx::Program};

const CONTROL: &str = "griddepcontrol";
const WAIT: &str = "griddepcontrol.wait";

/// A major and a minor number.
type Isa = (u32, u32);

/// The first version of PTX that has each target from Turing on.
const FIRST_WITH_TARGET: [(u32, Isa); 11] = [
    (75, (6, 3)),
    (80, (7, 0)),
    (86, (7, 1)),
    (87, (7, 4)),
    (89, (7, 8)),
    (90, (7, 8)),
    (100, (8, 6)),
    (103, (8, 8)),
    (110, (9, 0)),
    (120, (8, 7)),
    (121, (8, 8)),
];

fn invalid(log: impl Into<String>) -> Rejection {
    (CUresult::CUDA_ERROR_INVALID_PTX, log.into())
}

fn newest_isa(driver: Version) -> Isa {
    let raw = driver.as_raw().unsigned_abs();
    match (raw / 1000, raw % 1000 / 10) {
        // CUDA 12.6 came with no new one.
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major - 4, minor),
    }
}

/// The text without its comments and strings.
fn code_of(mut text: &str) -> String {
    let mut code = String::new();
    while let Some(at) = text.bytes().position(|byte| byte == b'/' || byte == b'"') {
        let marks = [("//", "\n"), ("/*", "*/"), ("\"", "\"")];
        let (open, close) =
            marks.into_iter().find(|(open, _)| text[at..].starts_with(open)).unwrap_or(("/", ""));
        code.extend([&text[..at], " "]);
        text = text[at + open.len()..].split_once(close).map_or("", |(_, rest)| rest);
    }
    code + text
}

/// Checks `.version`, and `.target` unless the text is only an outline that has none.
fn check_header(code: &str, options: &Options) -> Result<Isa, Rejection> {
    let mut words = code.split(|c: char| c == ',' || c.is_whitespace()).filter(|w| !w.is_empty());
    let mut operand = |directive| words.next().filter(|&word| word == directive).and(words.next());
    let parse = |text: &str| {
        let (major, minor) = text.split_once('.')?;
        major.parse().ok().zip(minor.parse().ok())
    };
    let isa @ (major, minor) = (operand(".version").and_then(parse))
        .ok_or_else(|| invalid("missing .version directive at the start"))?;
    let newest = newest_isa(options.version);
    if isa > newest {
        let log = format!(
            "Unsupported .version {major}.{minor}; current version is '{}.{}'",
            newest.0, newest.1
        );
        return Err((CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION, log));
    }
    let Some(target) = operand(".target") else { return Ok(isa) };
    let number = target.trim_end_matches(['a', 'f']).split_once('_');
    let number: u32 = (number.and_then(|(_, number)| number.parse().ok()))
        .ok_or_else(|| invalid(format!("Unsupported .target '{target}'")))?;
    if FIRST_WITH_TARGET.iter().any(|&(known, first)| known == number && isa < first) {
        return Err(invalid(format!(
            "PTX .version {major}.{minor} does not support .target {target}"
        )));
    }
    let ours = architecture(options);
    if code.contains(CONTROL) && (number < 90 || isa < (7, 8)) {
        return Err(invalid("griddepcontrol requires .target sm_90 and .version 7.8 or higher"));
    }
    let is_served = match target.as_bytes().last() {
        Some(b'a') => number == ours,
        Some(b'f') => number <= ours && number / 10 == ours / 10,
        _ => number <= ours,
    };
    is_served
        .then_some(isa)
        .ok_or_else(|| invalid(format!(".target {target} cannot be compiled for sm_{ours}")))
}

/// Reads `.param [.align N] .TYPE NAME[[COUNT]]` as an alignment and a size. An alignment after `.ptr`
/// is that of what the parameter points to.
///
/// The interpreter has a reader of its own, which knows only the types that it can run. A module with
/// another, such as `.b128`, must still load, since its kernel can be given a body.
fn param(text: &str) -> Option<(usize, usize)> {
    let words: Vec<_> = text.split_whitespace().collect();
    let bits = |word: &&str| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok();
    let size = words.iter().find_map(bits)? / 8;
    let align = match words[..] {
        [".param", ".align", align, ..] => align.parse().ok()?,
        [".param", ..] => size,
        _ => return None,
    };
    let count = match text.split_once('[') {
        Some((_, count)) => count.strip_suffix(']')?.trim().parse().ok()?,
        None => 1,
    };
    Some((align, size.checked_mul(count)?))
        .filter(|&(align, size)| align.is_power_of_two() && size > 0)
}

/// A parameter is aligned within the constant bank, where the first does not lie at the start.
fn layout(list: &str, isa: Isa, options: &Options) -> Result<Vec<Range<usize>>, Rejection> {
    let params = list.split(',').map(str::trim).filter(|text| !text.is_empty());
    let params = params
        .map(|text| param(text).ok_or_else(|| invalid(format!("parsing error near '{text}'"))));
    let params: Vec<_> = params.collect::<Result<_, _>>()?;
    let from = |base: usize| {
        let mut end = 0usize;
        let place = |&(align, size): &(usize, usize)| {
            let start = (base + end).next_multiple_of(align) - base;
            end = start + size;
            start..end
        };
        (params.iter().map(place).collect(), end)
    };
    const SMALL: usize = 0x1100;
    let (ranges, end) = from(match architecture(options) {
        ..90 if from(0x160).1 > SMALL => 0x1a80,
        ..90 => 0x160,
        90..100 => 0x210,
        100.. => 0x380,
    });
    let limit = if isa >= (8, 1) { 0x7ffc } else { SMALL };
    (end <= limit).then_some(ranges).ok_or_else(|| {
        invalid(format!("a kernel uses too much parameter space ({end:#x} bytes, {limit:#x} max)"))
    })
}

/// Reads the directives between an entry's parameters and its body.
fn bounds(directives: &str, options: &Options) -> Bounds {
    let mut bounds = Bounds::none(options);
    for directive in directives.split('.') {
        let (name, numbers) = directive.split_once(char::is_whitespace).unwrap_or((directive, ""));
        let mut numbers = numbers.split(',').map_while(|number| number.trim().parse().ok());
        let shape = [(); 3].map(|()| numbers.next().unwrap_or(1));
        match name {
            "maxntid" => bounds.max_threads = volume(shape).min(MAX_THREADS),
            "reqntid" => bounds.block = shape,
            "reqnctapercluster" => bounds.cluster = shape,
            "maxclusterrank" => bounds.max_cluster_blocks = shape[0],
            "explicitcluster" => bounds.needs_cluster = true,
            _ => {}
        }
    }
    bounds
}

fn until<'a>(text: &'a str, end: &str) -> &'a str {
    text.split_once(end).map_or(text, |(start, _)| start)
}

pub(super) fn read(text: &str, options: &Options) -> Result<Kernels, Rejection> {
    let code = code_of(text);
    let isa = check_header(&code, options)?;
    // An outline has no code, and a wait in any device function may be that of any kernel.
    let is_unknown = !code.contains(".target")
        || code.split(".func").skip(1).any(|text| until(text, ".entry").contains(WAIT));
    let program = Arc::new(Program::new(text, options));
    let entry = |text: &str| {
        let header = text.split(['{', ';']).next().unwrap_or_default().trim_start();
        let (name, rest) = header.split_at(header.find(['(', '.']).unwrap_or(header.len()));
        let (list, directives) = match rest.strip_prefix('(') {
            Some(rest) => rest.split_once(')').ok_or_else(|| invalid("parameters do not end"))?,
            None => ("", rest),
        };
        let (params, mut bounds) = (layout(list, isa, options)?, bounds(directives, options));
        bounds.may_start_early = is_unknown || text.contains(WAIT);
        Ok((name.trim().into(), Entry { params, bounds, program: Some(program.clone()) }))
    };
    code.split(".entry").skip(1).map(entry).collect()
}
