//! Operations: values that describe work and own what it uses.

mod action;
mod args;
mod change;
mod condition;
mod copy;
mod enqueue;
mod event;
mod fill;
mod function;
mod host;
mod kernel;
mod kernel_action;
pub(crate) mod module;
mod node_params;
mod operation;
mod params;
mod parts;
mod pattern;
mod transfer;
mod uses;

pub(crate) use self::{
    action::{Action, ForeignHost, NodeType, Ptr},
    args::Packer,
    copy::{CopyAction, Operand, Pitched, Steps, memory_kind},
    function::RawFunction,
    kernel_action::{Attributes, KernelAction},
    node_params::attribute_values,
    parts::{BoxedParts, Label, Parts, Version},
    pattern::{FillAction, Pattern},
    transfer::{Target, lower},
    uses::{Field, Hold, Uses},
};
pub use self::{
    args::{Arg, Args, ConstPtr, DevicePtr, ParamType, Signature, Struct, TensorMap},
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
    transfer::Transfer,
};
