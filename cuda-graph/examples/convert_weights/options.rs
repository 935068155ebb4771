//! The command line.

use std::{ffi::OsString, path::PathBuf};

use cuda_graph::transfer::{ElementType, F8Overflow};

use crate::common::Outcome;

pub const HELP: &str = "\
usage: convert_weights IN OUT --dtype bf16|f16|f32|f8e4m3|f8e5m2 [--saturate | --no-saturate]

Converts the float tensors of a model, and writes all its tensors to the safetensors file OUT.
IN is a safetensors file, an index of shards, or a model's folder.

By default, a tensor that would overflow or vanish in the new type keeps its own, and is listed.
It overflows if any value is too large, and vanishes if half or more of its nonzero values become 0.

  --dtype TYPE    the new type
  --saturate      convert those tensors too: what is too large becomes the largest value of an
                  8-bit type, and an infinity in a wider one
  --no-saturate   convert those tensors too: what is too large becomes NaN in f8e4m3, and an
                  infinity in the other types
  -h, --help      print this";

/// The types that can be asked for, and how a file spells them.
const TARGETS: [(ElementType, &str); 5] = [
    (ElementType::BF16, "BF16"),
    (ElementType::F16, "F16"),
    (ElementType::F32, "F32"),
    (ElementType::F8E4M3, "F8_E4M3"),
    (ElementType::F8E5M2, "F8_E5M2"),
];

pub struct Options {
    pub input: PathBuf,
    pub output: PathBuf,
    pub target: ElementType,
    pub target_name: &'static str,
    /// How to convert the tensors that do not fit, if they are not to keep their type.
    pub forced: Option<F8Overflow>,
}

impl Options {
    pub fn parse(arguments: impl Iterator<Item = OsString>) -> Outcome<Self> {
        let usage = HELP.lines().next().unwrap_or_default();
        Self::try_parse(arguments).map_err(|cause| format!("{cause}; {usage}").into())
    }

    fn try_parse(mut arguments: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let (mut paths, mut target, mut forced) = (Vec::new(), None, None);
        let mut force = |overflow| match forced.replace(overflow) {
            Some(other) if other != overflow => Err("give --saturate or --no-saturate, not both"),
            _ => Ok(()),
        };
        while let Some(argument) = arguments.next() {
            match argument.to_str() {
                Some("--saturate") => force(F8Overflow::Saturate)?,
                Some("--no-saturate") => force(F8Overflow::NonFinite)?,
                Some("--dtype") => {
                    let name = arguments.next().ok_or("--dtype needs a type")?;
                    let known =
                        TARGETS.into_iter().find(|(element, _)| name == *element.to_string());
                    target = Some(known.ok_or(format!("there is no type {name:?}"))?);
                }
                Some(flag) if flag.starts_with("--") => Err(format!("there is no option {flag}"))?,
                _ => paths.push(PathBuf::from(argument)),
            }
        }
        let [input, output] = paths.try_into().map_err(|_| "give one input and one output")?;
        let (target, target_name) = target.ok_or("give the new type with --dtype")?;
        Ok(Self { input, output, target, target_name, forced })
    }
}
