//! Operations: values that describe work and own what it uses.

mod action;
mod args;
mod blocks;
mod catalog;
mod change;
mod condition;
mod copy;
mod data;
mod enqueue;
mod event;
mod fill;
mod function;
mod host;
mod idle;
mod kernel;
mod kernel_action;
pub(crate) mod module;
mod node_params;
mod operation;
mod params;
mod pattern;
mod signature;
mod source;
mod stand_in;
mod transfer;
mod twin;
mod uses;

pub(crate) use self::{
    action::{Action, ForeignHost, NodeType, Ptr},
    args::Packer,
    blocks::{Block, MOST_BLOCKS, footprints, lower_blocks},
    catalog::{KnownKernel, Writes},
    copy::{CopyAction, Operand, Pitched, Steps, memory_kind, pointer_attributes},
    data::{NodeLabel, OperationBox, OperationData, Version},
    function::RawFunction,
    kernel_action::{Attributes, KernelAction},
    node_params::attribute_values,
    pattern::{FillAction, Pattern},
    transfer::{CopyUse, lower},
    twin::Ungated,
    uses::{Field, Hold, Uses},
};
pub use self::{
    args::{Arg, Args, ConstPtr, DevicePtr, ParamType, Signature, Struct, TensorMap},
    catalog::{KernelCatalog, KernelKind},
    change::Change,
    condition::{Condition, ConditionalKind},
    copy::OperandKind,
    event::{EventRecord, EventWait},
    fill::{Fill, Rows},
    host::{HostCall, HostScope},
    kernel::{Kernel, Launch},
    kernel_action::Priority,
    operation::Operation,
    params::{CopyOperand, CopyParams, FillParams, KernelParams, NodeParams},
    source::{Compiled, Source},
    transfer::Transfer,
};
