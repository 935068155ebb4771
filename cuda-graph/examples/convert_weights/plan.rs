//! Decides each tensor's new type. The output's header comes first and names it, so this reads ahead.

use std::{cmp::Reverse, fmt::Write};

use cuda_graph::{
    Result,
    transfer::{
        Dynamic, ElementType, F8Overflow, InFile, View, convert, copy,
        safetensors::{Tensor, TensorFile},
    },
};

use crate::{
    PART_BYTES,
    common::Outcome,
    options::Options,
    progress::Bar,
    range::{Losses, Range},
};

/// What becomes of one tensor.
pub struct Step<'a> {
    pub tensor: &'a Tensor,
    /// Its floats in one row, so that any rank will do, or its bytes if it has another type.
    elements: View<Dynamic, InFile>,
    pub to: ElementType,
    pub type_name: String,
}

pub struct Plan<'a> {
    /// In the order of the output.
    pub steps: Vec<Step<'a>>,
    pub report: String,
}

impl<'a> Step<'a> {
    fn unchanged(tensor: &'a Tensor) -> Result<Self> {
        let to = tensor.element_type().filter(|it| it.is_float()).unwrap_or(ElementType::U8);
        let elements = tensor.bytes().reinterpret(to, &[tensor.bytes().len() / to.size()])?;
        Ok(Self { tensor, elements, to, type_name: tensor.type_name() })
    }

    pub fn is_converted(&self) -> bool {
        self.to != self.elements.element_type()
    }

    /// What it takes in the output.
    pub fn bytes(&self) -> usize {
        self.elements.len() * self.to.size()
    }

    /// Its elements, `len` at a time.
    pub fn parts(&self, len: usize) -> impl Iterator<Item = Result<View<Dynamic, InFile>>> {
        let all = self.elements.len();
        (0..all).step_by(len).map(move |at| self.elements.clone().slice(0, at..all.min(at + len)))
    }

    fn losses(&self, range: &Range, values: &mut [f64], bar: &mut Bar) -> Outcome<Losses> {
        let mut losses = Losses::default();
        for part in self.parts(values.len()) {
            let part = part?;
            let values = &mut values[..part.len()];
            copy(convert(&part), &mut *values, None)?;
            losses.count(values, range);
            bar.advance(part.len() * part.element_type().size())?;
        }
        Ok(losses)
    }
}

impl<'a> Plan<'a> {
    pub fn new(model: &'a TensorFile, options: &Options) -> Outcome<Self> {
        let (target, range) = (options.target, Range::of(options.target)?);
        let saturates = options.forced == Some(F8Overflow::Saturate) && target.size() == 1;
        let range = if saturates { range.saturating() } else { range };
        let mut at_risk = Vec::new();
        for &float in ElementType::ALL.iter().filter(|element| element.is_float()) {
            at_risk.extend((!range.covers(&Range::of(float)?)).then_some(float));
        }
        let mut steps = model.tensors().iter().map(Step::unchanged).collect::<Result<Vec<_>>>()?;
        let checked = steps.iter().filter(|step| at_risk.contains(&step.to));
        let mut bar = Bar::new("checking", checked.map(Step::bytes).sum());

        let mut values = vec![0.0; PART_BYTES / size_of::<f64>()];
        let (mut report, mut kept, mut zeroed) = (String::new(), 0, 0);
        for step in steps.iter_mut().filter(|step| step.to.is_float()) {
            let mut losses = Losses::default();
            if at_risk.contains(&step.to) {
                losses = step.losses(&range, &mut values, &mut bar)?;
            }
            let name = step.tensor.name();
            match (losses.misfit(), options.forced) {
                (Some(cause), None) => {
                    writeln!(report, "kept `{name}` as {}: in {target}, {cause}", step.to)?;
                    kept += 1;
                    continue;
                }
                (Some(cause), Some(_)) => writeln!(report, "converted `{name}`, though {cause}")?,
                (None, _) => {}
            }
            zeroed += losses.too_small;
            (step.to, step.type_name) = (target, options.target_name.into());
        }
        let converted = steps.iter().filter(|step| step.is_converted()).count();
        write!(report, "converted {converted} of {} tensors to {target}", steps.len())?;
        if zeroed > 0 {
            write!(report, ", in which {zeroed} small values became 0")?;
        }
        if kept > 0 {
            write!(report, "; {kept} kept their type, and --saturate converts them too")?;
        }
        // The widest elements go first, so that each tensor is aligned for readers that map the file.
        steps.sort_by_cached_key(|step| {
            let len =
                step.tensor.shape().iter().fold(1, |all: usize, &len| all.saturating_mul(len));
            Reverse(step.bytes().checked_div(len))
        });
        Ok(Self { steps, report })
    }
}
