//! Operations: values that describe work and own what it uses.

mod action;
mod args;
mod blank;
mod fill;
mod host;
mod kernel;
mod operation;
mod parts;
mod transfer;
mod uses;

pub(crate) use self::{
    action::{Action, Shape},
    blank::blank,
    parts::{Label, Parts},
};
pub use self::{
    args::{Arg, Args, ConstPtr, DevicePtr, Param, Signature, Struct},
    fill::Fill,
    host::{HostCall, HostScope},
    kernel::{Kernel, Launch},
    operation::Operation,
    transfer::Transfer,
};
