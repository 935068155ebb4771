//! What the nodes of a recording read and write.
//!
//! A group of temporaries is a scratch buffer here, and all other memory goes by its address.

use std::ops::Range;

use cuda_handles::AccessMode::{self, Read, Write};
use smallvec::SmallVec;

use super::{
    nodes::Captured,
    pointees::{Pointees, is_foreign, words},
    temporaries::{Groups, Temporary},
};
use crate::{
    compile::work::{Named, accesses_of},
    memory::buffer::MemoryKind,
    op::{Action, Field, Operand, Writes},
    program::{Access, Accesses, Resource, ScratchId},
};

struct Reader<'a> {
    temporaries: &'a [Temporary],
    groups: &'a Groups,
    pointees: &'a Pointees,
    scratch: &'a Named,
    /// By temporary, whether a kernel whose PTX is known may have written it.
    is_settled: Vec<bool>,
}

fn access(resource: Resource, Range { start, end }: Range<u64>, mode: AccessMode) -> Access {
    Access { resource, start, end: end.max(start + 1), mode, is_nominal: false }
}

impl Reader<'_> {
    fn of_temporary(&self, temporary: usize, bytes: Range<u64>, mode: AccessMode) -> Access {
        let (group, start) = self.groups.members[temporary];
        access(Resource::Scratch(ScratchId(group)), start + bytes.start..start + bytes.end, mode)
    }

    fn of_kernel(&mut self, node: &Captured<'_>, writes: &Writes, args: &[u8]) -> Accesses {
        let is_written_at = |at: usize| match writes {
            Writes::Parameters(all) => {
                all.iter().all(|(place, is_written)| *is_written || !place.contains(&at))
            }
            _ => true,
        };
        let mode = |is_written| if is_written { Write } else { Read };
        let mut list = SmallVec::new();
        for (at, word) in words(args) {
            if let Some(pointer) = node.pointers.iter().find(|it| it.field == Field::arg(at)) {
                let is_settled = &mut self.is_settled[pointer.temporary];
                let is_written =
                    is_written_at(at) && !(matches!(writes, Writes::Results) && *is_settled);
                *is_settled |= is_written && matches!(writes, Writes::Parameters(_));
                let whole = 0..self.temporaries[pointer.temporary].bytes;
                list.push(self.of_temporary(pointer.temporary, whole, mode(is_written)));
            } else if let Some((_, declared)) = &node.known {
                let undeclared = || {
                    let own = self.scratch.iter().map(|it| &it.1).find(|it| it.contains(&word));
                    let bytes = own.or_else(|| Some(&self.pointees.around(word)?.addresses))?;
                    Some((bytes.clone(), mode(!matches!(writes, Writes::Results))))
                };
                let found = declared.around(word).or_else(undeclared);
                list.extend(found.map(|(bytes, most)| {
                    access(Resource::Memory, bytes, mode(most == Write && is_written_at(at)))
                }));
            }
        }
        Accesses::new(list, matches!(writes, Writes::Anything))
    }

    /// Of a copy or a fill. Each operand has its field, how many bytes it spans, and how it is
    /// used.
    fn of_operands(
        &self,
        node: &Captured<'_>,
        operands: &[(Operand, Field, usize, AccessMode)],
    ) -> Accesses {
        let of_operand = |&(operand, field, len, mode): &(Operand, Field, usize, AccessMode)| {
            let found = match node.pointers.iter().find(|it| it.field == field) {
                Some(it) => {
                    self.of_temporary(it.temporary, it.offset..it.offset + len as u64, mode)
                }
                None => {
                    access(Resource::Memory, operand.address..operand.address + len as u64, mode)
                }
            };
            Access { is_nominal: mode == Write && node.data.action.leaves_gaps(), ..found }
        };
        // Kernels do not declare the variables of their modules.
        let may_be_variable = operands.iter().any(|it| it.0.memory == MemoryKind::Device);
        Accesses::new(operands.iter().map(of_operand).collect(), may_be_variable)
    }

    fn of_node(&mut self, node: &Captured<'_>) -> Accesses {
        let is_undeclared = is_foreign(node.data) || !node.pointers.is_empty();
        match (&node.data.action, node.writes()) {
            (Action::Kernel(kernel), writes) if is_undeclared => {
                self.of_kernel(node, writes.unwrap_or(&Writes::Anything), &kernel.args)
            }
            (Action::Copy(copy), _) if is_undeclared => {
                let ([from, to], [read, written]) = (copy.operands, copy.extents());
                self.of_operands(
                    node,
                    &[(from, Field::Source, read, Read), (to, Field::Destination, written, Write)],
                )
            }
            (Action::Fill(fill), _) if is_undeclared => {
                self.of_operands(node, &[(fill.to, Field::Destination, fill.extent(), Write)])
            }
            (Action::Empty | Action::Allocation { .. } | Action::Free { .. }, _) => {
                Accesses::default()
            }
            _ => accesses_of(node.data),
        }
    }
}

/// By node. `scratch` has the replay's buffers that the block has asked for.
pub(super) fn find(
    nodes: &[Captured<'_>],
    (temporaries, groups): (&[Temporary], &Groups),
    (pointees, scratch): (&Pointees, &Named),
) -> Vec<Accesses> {
    let mut reader = Reader {
        temporaries,
        groups,
        pointees,
        scratch,
        is_settled: vec![false; temporaries.len()],
    };
    nodes.iter().map(|node| reader.of_node(node)).collect()
}
