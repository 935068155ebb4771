//! Gives each operand a register, and decodes `mov`.

use super::{
    Decoder,
    scopes::Symbol,
    statement::{Operand, Statement},
};
use crate::ptx::{code::*, number::Type};

pub(super) fn copy(to: Register, from: Register) -> Op {
    Op::compute(to, [from], |[value]| value)
}

fn special_with_axis(name: &str, axis: &str) -> Option<Special> {
    let axis = [".x", ".y", ".z"].iter().position(|&it| it == axis)?;
    Some(match name {
        "%tid" => Special::Thread(axis),
        "%ntid" => Special::Threads(axis),
        "%ctaid" => Special::Block(axis),
        "%nctaid" => Special::Blocks(axis),
        "%clusterid" => Special::Cluster(axis),
        "%nclusterid" => Special::Clusters(axis),
        "%cluster_ctaid" => Special::BlockInCluster(axis),
        "%cluster_nctaid" => Special::BlocksInCluster(axis),
        _ => return None,
    })
}

fn special(name: &str) -> Option<Special> {
    Some(match name {
        "%laneid" => Special::Lane,
        "%warpid" => Special::Warp,
        "%smid" => Special::Multiprocessor,
        "%cluster_ctarank" => Special::RankInCluster,
        "%cluster_nctarank" => Special::RanksInCluster,
        "%lanemask_lt" => Special::LaneMask([true, false, false]),
        "%lanemask_le" => Special::LaneMask([true, true, false]),
        "%lanemask_eq" => Special::LaneMask([false, true, false]),
        "%lanemask_ge" => Special::LaneMask([false, true, true]),
        "%lanemask_gt" => Special::LaneMask([false, false, true]),
        "%envreg1" => Special::Workspace(32),
        "%envreg2" => Special::Workspace(0),
        "%dynamic_smem_size" => Special::DynamicSharedBytes,
        "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" => Special::Time(0),
        "%clock_hi" | "%globaltimer_hi" => Special::Time(32),
        _ => return None,
    })
}

impl<'a> Decoder<'a> {
    pub(super) fn emit(&mut self, op: Op) -> Option<()> {
        self.ops.push(op);
        Some(())
    }

    /// Emits what fills a temporary register.
    pub(super) fn temporary(&mut self, fill: impl FnOnce(Register) -> Op) -> Option<Register> {
        let register = self.temporaries.next()?;
        self.emit(fill(register)).map(|()| register)
    }

    pub(super) fn constant(&mut self, value: u64) -> Register {
        let Kernel { constants, registers, .. } = &mut self.kernel;
        *constants.entry(value).or_insert_with(|| {
            *registers += 1;
            *registers - 1
        })
    }

    pub(super) fn register(&mut self, name: &'a str) -> Option<Register> {
        if name == "_" {
            return Some(SINK);
        }
        let Symbol::Register(register) = self.scopes.find(name)? else { return None };
        Some(*register.get_or_insert_with(|| {
            self.kernel.registers += 1;
            self.kernel.registers - 1
        }))
    }

    pub(super) fn destination(&mut self, operand: &Operand<'a>) -> Option<Register> {
        match *operand {
            Operand::Name(name, 0) => self.register(name),
            _ => None,
        }
    }

    /// A result, and the optional second one.
    pub(super) fn destinations(&mut self, operand: &Operand<'a>) -> Option<[Register; 2]> {
        match *operand {
            Operand::Pair(first, second) => Some([self.register(first)?, self.register(second)?]),
            _ => Some([self.destination(operand)?, SINK]),
        }
    }

    /// What a name stands for, as a register and an offset. For a variable that is its address, in the space that
    /// is given too.
    pub(super) fn locate(&mut self, name: &'a str) -> Option<(Register, u64, Option<Space>)> {
        let (address, space) = match self.scopes.find(name).cloned() {
            Some(Symbol::Register(_)) => return Some((self.register(name)?, 0, None)),
            Some(Symbol::Param(at)) => return Some((FRAME, at.start as u64, Some(Space::Local))),
            Some(Symbol::Local(offset)) => {
                return Some((FRAME, SEGMENT_STRIDE + offset as u64, Some(Space::Local)));
            }
            Some(Symbol::Targets(_)) => return None,
            Some(Symbol::Argument(at)) => {
                (ARGUMENTS + segment_address(0) + at.start as u64, Space::Param)
            }
            Some(Symbol::Shared(segment)) => (segment_address(segment), Space::Shared),
            None => match self.variables.address(self.outline, name) {
                Some(address) => (address, Space::Global),
                None => (segment_address(self.module_segment(name)?), Space::Shared),
            },
        };
        Some((self.constant(address), 0, Some(space)))
    }

    fn module_segment(&mut self, name: &'a str) -> Option<usize> {
        if !self.module_shared.contains_key(name) {
            let segment = self.shared_segment(name, *self.outline.shared.get(name)?)?;
            self.module_shared.insert(name, segment);
        }
        self.module_shared.get(name).copied()
    }

    pub(super) fn displaced(&mut self, base: Register, offset: u64) -> Option<Register> {
        if offset == 0 {
            return Some(base);
        }
        self.temporary(|to| Op::compute(to, [base], move |[base]| base.wrapping_add(offset)))
    }

    /// The type says how to read a literal with a fraction.
    pub(super) fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Option<Register> {
        match *operand {
            Operand::Literal(literal) => Some(self.constant(literal.bits(ty)?)),
            Operand::Name("WARP_SZ", 0) => Some(self.constant(WARP as u64)),
            Operand::Name("%nwarpid", 0) => Some(self.constant(64)),
            Operand::Name("%nsmid", 0) => Some(self.constant(crate::MULTIPROCESSORS.into())),
            Operand::Name(name, 0) if special(name).is_some() => {
                special(name).and_then(|it| self.temporary(|to| Op::Special(to, it)))
            }
            Operand::Name(name, displacement) => {
                let (base, offset, _) = self.locate(name)?;
                self.displaced(base, offset.wrapping_add(displacement))
            }
            Operand::Component(name, axis) => special_with_axis(name, axis)
                .and_then(|it| self.temporary(|to| Op::Special(to, it))),
            Operand::Not(name) => {
                let from = self.register(name)?;
                self.temporary(|to| Op::compute(to, [from], |[value]| !value))
            }
            _ => None,
        }
    }

    pub(super) fn sources<const N: usize>(
        &mut self,
        operands: &[Operand<'a>],
        ty: Type,
    ) -> Option<[Register; N]> {
        let all: Option<Vec<_>> = operands.iter().map(|it| self.source(it, ty)).collect();
        all?.try_into().ok()
    }

    /// Those of a statement that has one result and `N` inputs.
    pub(super) fn operands<const N: usize>(
        &mut self,
        s: &Statement<'a>,
        ty: Type,
    ) -> Option<(Register, [Register; N])> {
        let (to, from) = s.operands.split_first()?;
        Some((self.destination(to)?, self.sources(from, ty)?))
    }

    /// Decodes a statement whose result is `f` of its inputs, with a loop over the lanes that is compiled for it.
    pub(super) fn apply<const N: usize>(
        &mut self,
        s: &Statement<'a>,
        ty: Type,
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Option<()> {
        let (to, from) = self.operands(s, ty)?;
        self.emit(Op::compute(to, from, f))
    }

    /// The same with a loop that all rare statements share, which builds faster.
    pub(super) fn apply_rare<const N: usize>(
        &mut self,
        s: &Statement<'a>,
        ty: Type,
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Option<()> {
        self.apply(s, ty, Box::new(f) as Scalar<N>)
    }

    pub(super) fn mov(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let ty = s.modifiers.ty()?;
        let [to, from] = &s.operands[..] else { return None };
        let count = to.elements().len().checked_mul(from.elements().len())?;
        let part =
            [1, 2, 4].contains(&count).then(|| ty.bits / count as u32).filter(|&it| it > 0)?;
        let (part, shift) = (if count == 1 { ty } else { Type::unsigned(part) }, part);
        match (to.elements(), from.elements()) {
            ([to], [from]) => {
                let (to, from) = (self.destination(to)?, self.source(from, ty)?);
                self.emit(copy(to, from))
            }
            (parts, [whole]) => {
                let whole = self.source(whole, ty)?;
                (0..).zip(parts).try_for_each(|(index, to)| {
                    let to = self.destination(to)?;
                    self.emit(Op::compute(to, [whole], move |[whole]| whole >> (index * shift)))
                })
            }
            ([whole], parts) => {
                let (to, mask) = (self.destination(whole)?, part.mask());
                let join = move |[low, high]: [u64; 2]| low & mask | high << shift;
                let mut high = self.source(parts.last()?, part)?;
                for low in parts[1..count - 1].iter().rev() {
                    let low = self.source(low, part)?;
                    high = self.temporary(|to| Op::compute(to, [low, high], join))?;
                }
                let low = self.source(&parts[0], part)?;
                self.emit(Op::compute(to, [low, high], join))
            }
            _ => None,
        }
    }
}
