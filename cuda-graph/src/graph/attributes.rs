//! The attributes of a kernel's node that only other libraries set, and that an imported node
//! keeps.
#![allow(unsafe_code)]

use std::mem;

use cuda_handles::{
    GraphEditor, Result,
    sys::{CUlaunchAttributeID as Id, CUlaunchAttributeValue as Value, Version},
};

use super::{Definition, Graph};
use crate::base::id::Slot;

type Words = [u64; size_of::<Value>() / 8];

/// Each with the first driver that has it, and the first word of its value in a node that was not
/// given it. A preferred size of cluster is left out, since the driver fails the question for a
/// node that has none.
const RARE: [(Id, Version, u64); 6] = [
    (Id::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, Version::new(12, 4), 0),
    (Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE, Version::new(12, 4), 1),
    (Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP, Version::new(12, 4), 0x100),
    (Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, Version::new(12, 4), 0),
    (Id::CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, Version::new(12, 4), 0),
    (Id::CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, Version::new(12, 8), 0),
];

/// Those that a node was given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RareAttributes(Vec<(Id, Words)>);

impl RareAttributes {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether kernels have a handle to this very node.
    pub(crate) fn is_updatable(&self) -> bool {
        self.0.iter().any(|&(id, _)| id == Id::CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
    }
}

impl Graph {
    /// The node is a kernel.
    pub(crate) fn rare_attributes(&self, slot: Slot) -> Result<RareAttributes> {
        self.handle.edit(|root| {
            let (driver, node) = (root.driver(), self.definition.topology[slot].raw.0);
            let mut given = Vec::new();
            for (id, _, unset) in RARE.into_iter().filter(|it| it.1 <= driver.version()) {
                let mut words = Words::default();
                // SAFETY: the node is of the locked graph, and the words have the size and the
                // alignment of a value.
                unsafe {
                    driver.cuGraphKernelNodeGetAttribute(node, id, words.as_mut_ptr().cast())
                }?;
                given.extend((![0, unset].contains(&words[0])).then_some((id, words)));
            }
            Ok(RareAttributes(given))
        })
    }
}

impl Definition {
    /// The node is a kernel, and `root` the editor of this graph.
    pub(crate) fn set_rare_attributes(
        &self,
        root: &GraphEditor<'_>,
        slot: Slot,
        attributes: &RareAttributes,
    ) -> Result<()> {
        attributes.0.iter().try_for_each(|&(id, words)| {
            // SAFETY: the node is of the locked graph, and the driver has written the words as a
            // value of this attribute.
            Ok(unsafe {
                let value = mem::transmute::<Words, Value>(words);
                root.driver().cuGraphKernelNodeSetAttribute(self.topology[slot].raw.0, id, &value)
            }?)
        })
    }
}
