//! The allocations that another library's nodes point into, and whether those are still there.

use std::ops::Range;

use cuda_handles::{
    Context, Result, Span,
    sys::{CUdeviceptr, CUmemorytype, CUpointer_attribute as Attribute, Driver},
};
use rustc_hash::FxHashMap;

use crate::{
    graph::Definition,
    op::{Action, OperationData, pointer_attributes},
};

/// No allocation lies outside these addresses, which spares most scalars a question to the driver.
const ADDRESSES: Range<u64> = 1 << 16..1 << 57;

/// An allocation, as the driver knew it when a block was recorded.
#[derive(Clone, Debug)]
pub(crate) struct Pointee {
    pub(crate) addresses: Range<CUdeviceptr>,
    /// No other allocation of the process ever has it.
    id: u64,
    /// The first node that points into it, and where.
    pub(crate) node: usize,
    pointer: CUdeviceptr,
    /// The ordinal of its device, unless it is memory that the host can write.
    pub(super) device: Option<u32>,
}

/// Sorted by address.
#[derive(Debug, Default)]
pub(crate) struct Pointees(Vec<Pointee>);

/// Whether the library does not know all that it touches.
pub(super) fn is_foreign(data: &OperationData) -> bool {
    data.uses.spans().any(|span| span == Span::UNKNOWN)
}

/// Each aligned word of a kernel's arguments, with its offset.
pub(super) fn words(args: &[u8]) -> impl Iterator<Item = (usize, u64)> {
    let whole = args.as_chunks::<8>().0.iter().enumerate();
    whole.map(|(index, word)| (8 * index, u64::from_ne_bytes(*word)))
}

/// All that could be a pointer of the work.
pub(super) fn candidates(action: &Action) -> Vec<u64> {
    match action {
        Action::Kernel(kernel) => words(&kernel.args).map(|(_, word)| word).collect(),
        Action::Copy(copy) => copy.operands.iter().map(|operand| operand.address).collect(),
        Action::Fill(fill) => vec![fill.to.address],
        _ => Vec::new(),
    }
}

impl Pointees {
    pub(crate) fn of(context: &Context, graph: &Definition) -> Result<Self> {
        let attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        let mut first_nodes = FxHashMap::default();
        for (node, data) in graph.versions().flatten().enumerate().filter(|it| is_foreign(it.1)) {
            let words = candidates(&data.action)
                .into_iter()
                .filter(|it| ADDRESSES.contains(it) && !graph.allocations.contains(*it));
            words.for_each(|word| _ = first_nodes.entry(word).or_insert(node));
        }
        let mut all = Vec::new();
        context.enter(|driver| {
            for (pointer, node) in first_nodes {
                let [start, len, id, memory_type, is_managed, ordinal] =
                    pointer_attributes(driver, attributes, pointer)?;
                let is_on_device = memory_type == u64::from(CUmemorytype::CU_MEMORYTYPE_DEVICE.0)
                    && is_managed == 0;
                let (addresses, device) =
                    (start..start + len, is_on_device.then_some(ordinal as u32));
                all.extend((id != 0).then_some(Pointee { addresses, id, node, pointer, device }));
            }
            Ok(())
        })?;
        all.sort_unstable_by_key(|it| (it.addresses.start, it.id, it.node));
        all.dedup_by_key(|it| it.id);
        Ok(Self(all))
    }

    pub(super) fn around(&self, address: CUdeviceptr) -> Option<&Pointee> {
        let before = &self.0[..self.0.partition_point(|it| it.addresses.start <= address)];
        before.last().filter(|it| it.addresses.contains(&address))
    }

    /// One that has been freed since, even if another has its addresses now.
    pub(crate) fn find_freed(&self, driver: &Driver) -> Result<Option<&Pointee>> {
        for pointee in &self.0 {
            let attributes = [Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID];
            if pointer_attributes(driver, attributes, pointee.pointer)? != [pointee.id] {
                return Ok(Some(pointee));
            }
        }
        Ok(None)
    }
}
