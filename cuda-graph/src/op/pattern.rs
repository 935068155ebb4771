//! A fill as the driver records it: its value, and its rows.

use std::fmt;

use bytemuck::Pod;
use cuda_handles::Result;

use super::{
    copy::{Operand, VECTOR_BYTES},
    function::RawFunction,
    kernel_action::KernelAction,
};
use crate::base::{error::invalid, grid::Grid};

/// The value of each element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pattern {
    pub(crate) bits: u64,
    /// 1, 2, 4 or 8 bytes.
    pub(crate) size: usize,
}

impl Pattern {
    pub(super) fn of<T: Pod>(value: T) -> Result<Self> {
        let (mut bits, size) = ([0; 8], size_of::<T>());
        if ![1, 2, 4, 8].contains(&size) {
            let cause = format!("its elements have {size} bytes, and must have 1, 2, 4 or 8");
            return Err(invalid(cause));
        }
        bits[..size].copy_from_slice(bytemuck::bytes_of(&value));
        Ok(Self { bits: u64::from_le_bytes(bits), size })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FillAction {
    pub(crate) to: Operand,
    pub(crate) pattern: Pattern,
    /// In one row. With none, the operand is scratch memory, of which one element is filled.
    pub(crate) bytes: usize,
    pub(crate) rows: usize,
    /// The bytes from one row to the next.
    pub(crate) pitch: usize,
    /// What runs it, if the driver does not.
    pub(crate) kernel: Option<RawFunction>,
    /// If so, it is all that keeps a graph allocation from being read uninitialized.
    pub(crate) zeroes_allocation: bool,
}

impl FillAction {
    /// The elements that the driver is to fill in each row.
    pub(super) fn width(&self) -> usize {
        (self.bytes / self.pattern.size).max(1)
    }

    /// How many bytes from its address the operand must have.
    pub(crate) fn extent(&self) -> usize {
        self.rows.saturating_sub(1).saturating_mul(self.pitch).saturating_add(self.bytes)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { to: Operand { address, room, .. }, bytes, rows, pitch, .. } = *self;
        let size = self.pattern.size;
        let cause = if rows > 1 && pitch < bytes {
            format!("its rows of {bytes} bytes would overlap at a pitch of {pitch}")
        } else if self.extent() > room {
            format!("it would span {} bytes, and the destination has {room}", self.extent())
        } else if !(address as usize | bytes | pitch).is_multiple_of(size) {
            format!("its address, row and pitch must be multiples of its elements' {size} bytes")
        } else {
            return Ok(());
        };
        Err(invalid(cause))
    }

    /// Prepares this fill to replace `old` in a node, which keeps its type if that can do the fill.
    /// Where small elements can need the kernel, every fill holds it.
    pub(super) fn succeed(&mut self, old: &Self) {
        if self.pattern.size.max(old.pattern.size) < 8 {
            self.kernel = old.kernel;
        }
    }

    pub(super) fn stand_in(&self) -> Option<KernelAction> {
        let [width, rows, pitch] = [self.width(), self.rows, self.pitch / self.pattern.size];
        let (address, Pattern { bits, size }) = (self.to.address, self.pattern);
        let args = [address, bits, width as u64, rows as u64, pitch as u64, size as u64];
        let grid = Grid::striding(width * rows * size / VECTOR_BYTES);
        Some(KernelAction::builtin(self.kernel?, grid, &args))
    }
}

impl fmt::Display for FillAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes, rows, pitch, .. } = self;
        match (self.kernel, rows) {
            (Some(_), _) => {
                write!(f, "a fill of {}-byte elements, run as a kernel", self.pattern.size)
            }
            (None, 1) => f.write_str("a fill"),
            (None, _) => write!(f, "a fill of {rows} rows of {bytes} bytes at a pitch of {pitch}"),
        }
    }
}
