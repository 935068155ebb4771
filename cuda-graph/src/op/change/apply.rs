//! Makes a whole operation of a node's parts and a partial update.
#![allow(unsafe_code)]

use cuda_handles::{Context, Error, ErrorKind, Result};

use super::{Change, DESTINATION, SOURCE};
use crate::{
    base::error::invalid,
    memory::buffer::MemoryKind,
    op::{
        action::Action,
        copy::{CopyAction, Operand, Pitched, memory_kind},
        data::{OperationBox, OperationData},
        function::RawFunction,
        kernel_action::KernelAction,
        pattern::FillAction,
        uses::{Field, Uses},
    },
};

const SIDES: [(Field, &str); 2] = [(Field::Source, "source"), (Field::Destination, "destination")];

fn expect_work(counts: &[usize]) -> Result<()> {
    if counts.contains(&0) {
        return Err(invalid("the driver takes no node of zero bytes; disable the node instead"));
    }
    Ok(())
}

impl Change {
    /// `old` are the parts of a node in `context`.
    pub(crate) fn applied_to(
        &self,
        old: &OperationData,
        context: &Context,
    ) -> Result<OperationBox> {
        let mut new = old.clone();
        let (is_kernel, is_copy, is_fill) = match &old.action {
            Action::Kernel(kernel) => (!kernel.is_builtin, false, false),
            Action::Copy(_) => (false, true, false),
            Action::Fill(_) => (false, false, true),
            _ => (false, false, false),
        };
        if old.action.as_kernel().is_some() && !is_kernel {
            let cause = "it is a copy that runs as a kernel, and has no fields to change";
            return Err(invalid(cause).advising("give `update_node` another transfer"));
        }
        let fields = [
            ("source", self.operands[SOURCE].is_some() || self.pitches[SOURCE].is_some(), is_copy),
            ("destination", self.operands[DESTINATION].is_some(), is_copy || is_fill),
            ("pitch", self.pitches[DESTINATION].is_some(), is_copy || is_fill),
            ("size", self.bytes.or(self.rows).is_some(), is_copy || is_fill),
            ("layers", self.layers.is_some(), is_copy),
            ("value", self.value.is_some(), is_fill),
            ("kernel", self.function.is_some(), is_kernel),
            ("grid", self.grid.is_some(), is_kernel),
            ("priority", self.priority.is_some(), is_kernel),
            ("arguments", !self.args.is_empty(), is_kernel),
        ];
        if let Some((name, ..)) = fields.iter().find(|&&(_, is_named, has)| is_named && !has) {
            return Err(invalid(format!("it is {}, which has no {name}", old.action)));
        }
        match &mut new.action {
            Action::Kernel(kernel) => self.change_kernel(kernel, &mut new.uses, context)?,
            Action::Copy(copy) => self.change_copy(copy, &mut new.uses, context)?,
            Action::Fill(fill) => self.change_fill(fill, &mut new.uses, context)?,
            other => return Err(invalid(format!("it is {other}, which has no fields to change"))),
        }
        new.settle_grid(context).map(|()| new.into())
    }

    fn expect_pitch_only_if(&self, has_rows: bool) -> Result<()> {
        if has_rows || self.pitches == [None; 2] {
            return Ok(());
        }
        Err(invalid("one row has no pitch; set the rows in the same change"))
    }

    /// Replaces one side's operand if it is named, and returns whether it was.
    fn rebind(
        &self,
        side: usize,
        operand: &mut Operand,
        uses: &mut Uses,
        context: &Context,
    ) -> Result<bool> {
        let Some(target) = &self.operands[side] else { return Ok(false) };
        let memory = target.memory.map_or_else(|| memory_kind(context, target.address), Ok)?;
        *operand = Operand::new(memory, target.address, target.room);
        uses.forget(|field| field == SIDES[side].0);
        uses.merge(&target.uses, |_| SIDES[side].0);
        Ok(true)
    }

    fn change_copy(&self, copy: &mut CopyAction, uses: &mut Uses, context: &Context) -> Result<()> {
        copy.expect_no_array()?;
        let old = copy.layout();
        let (rows, layers) = (self.rows.unwrap_or(old.rows), self.layers.unwrap_or(old.layers));
        let mut steps = old.steps;
        copy.bytes = self.bytes.unwrap_or(copy.bytes);
        expect_work(&[copy.bytes, rows, layers])?;
        let is_pitched = (rows, layers) != (1, 1);
        self.expect_pitch_only_if(is_pitched)?;

        for (side, (operand, steps)) in copy.operands.iter_mut().zip(&mut steps).enumerate() {
            // From here on the address is that of the first byte, whatever the pitch becomes.
            if !self.rebind(side, operand, uses, context)? {
                let skipped = steps.offset([0; 3]);
                operand.address += skipped as u64;
                operand.room = operand.room.saturating_sub(skipped);
            }
            (steps.origin, steps.pitch) = ([0; 3], self.pitches[side].unwrap_or(steps.pitch));
            let (name, bytes, pitch) = (SIDES[side].1, copy.bytes, steps.pitch);
            if is_pitched && pitch < bytes {
                let cause =
                    format!("rows of {bytes} bytes do not fit the {name}'s pitch of {pitch}");
                return Err(invalid(cause));
            }
            if layers == 1 && steps.layer_rows > 0 {
                // The driver checks even what one layer does not use.
                steps.layer_rows = steps.layer_rows.max(rows);
            }
            if layers > 1 && steps.layer_rows < rows {
                let room = steps.layer_rows;
                return Err(invalid(format!(
                    "{rows} rows do not fit the {name}'s layers of {room}"
                )));
            }
        }
        copy.pitched = is_pitched.then(|| Box::new(Pitched { rows, layers, steps }));

        for ((operand, extent), (_, name)) in copy.operands.iter().zip(copy.extents()).zip(SIDES) {
            if extent > operand.room {
                let room = operand.room;
                return Err(invalid(format!(
                    "it would span {extent} bytes, and the {name} has {room}"
                )));
            }
        }
        let has_pageable = copy.operands.iter().any(|o| o.memory == MemoryKind::Pageable);
        if copy.kernel.is_some() && (is_pitched || has_pageable) {
            let cause = "it runs as a kernel, which copies neither rows nor pageable memory; build \
                a new graph";
            return Err(Error::new(ErrorKind::UpdateRefused, cause));
        }
        copy.check_overlap()
    }

    fn change_fill(&self, fill: &mut FillAction, uses: &mut Uses, context: &Context) -> Result<()> {
        self.rebind(DESTINATION, &mut fill.to, uses, context)?;
        if fill.to.memory == MemoryKind::Pageable {
            return Err(invalid("the device cannot fill pageable memory"));
        }
        if let Some(pattern) = self.value.clone().transpose()? {
            let (given, size) = (pattern.size, fill.pattern.size);
            if given != size {
                return Err(invalid(format!(
                    "its elements have {size} bytes and the value {given}"
                )));
            }
            fill.pattern = pattern;
        }
        (fill.bytes, fill.rows) =
            (self.bytes.unwrap_or(fill.bytes), self.rows.unwrap_or(fill.rows));
        fill.pitch =
            if fill.rows > 1 { self.pitches[DESTINATION].unwrap_or(fill.pitch) } else { 0 };
        expect_work(&[fill.bytes, fill.rows])?;
        self.expect_pitch_only_if(fill.rows > 1)?;
        fill.check()
    }

    fn change_kernel(
        &self,
        kernel: &mut KernelAction,
        uses: &mut Uses,
        context: &Context,
    ) -> Result<()> {
        // SAFETY: the node's parts hold its kernel.
        let params = unsafe { kernel.function.params(context, kernel.args.len()) }?;
        if let Some(function) = &self.function {
            context.expect_same(function.module().context().id(), "the kernel")?;
            if function.params() != params {
                let name = cuda_handles::readable_name(function.name());
                return Err(invalid(format!(
                    "the parameters of `{name}` are laid out differently"
                )));
            }
            kernel.function = RawFunction::of(function);
            uses.forget(|field| field == Field::Function);
            uses.keep(Field::Function, function.module().owner());
            for (param, _) in params.iter().zip(&self.writes).filter(|(_, writes)| **writes) {
                let place = param.offset..param.offset + param.size;
                uses.assume_written(|field| field.is_within(&place));
            }
        }
        for arg in &self.args {
            let (index, given) = (arg.index, arg.bytes.len());
            let param = params.get(index).ok_or_else(|| {
                invalid(format!("it has {} parameters, and so none at {index}", params.len()))
            })?;
            if param.size != given {
                let size = param.size;
                return Err(invalid(format!(
                    "its parameter {index} has {size} bytes, not {given}"
                )));
            }
            let place = param.offset..param.offset + param.size;
            kernel.args[place.clone()].copy_from_slice(&arg.bytes);
            uses.forget(|field| field.is_within(&place));
            uses.merge(&arg.uses, |field| match field {
                Field::Arg(at) => Field::arg(place.start + usize::from(at)),
                other => other,
            });
        }
        kernel.attributes.priority = self.priority.unwrap_or(kernel.attributes.priority);
        if self.grid.is_some() || self.function.is_some() {
            let grid = self.grid.unwrap_or(kernel.grid);
            // SAFETY: `uses` holds the kernel, which is of this context.
            let limits = unsafe {
                match kernel.function.limits(context)? {
                    limits if grid.shared_bytes <= limits.shared_bytes => limits,
                    _ => kernel.function.raise_limits(context)?,
                }
            };
            kernel.grid = grid.or_cluster(kernel.grid.cluster).or_cluster(limits.cluster);
            kernel.grid.check(&limits).map_err(invalid)?;
            if kernel.grid.has_large_clusters() {
                // SAFETY: `uses` holds the kernel, which is of this context.
                unsafe { kernel.function.allow_large_clusters(context) }?;
            }
        }
        Ok(())
    }
}
