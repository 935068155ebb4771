//! Recording an event and waiting for one, as operations.

use super::{
    action::{Action, Ptr},
    operation::{Operation, operation_type},
    uses::Field,
};
use crate::device::event::Event;

macro_rules! event_operation {
    ($(#[$doc:meta])* $type:ident, $action:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use = "an operation does nothing until it is submitted or put in a graph"]
        pub struct $type {
            operation: Operation,
        }
        operation_type!($type);

        impl $type {
            /// The operation holds `event`.
            pub fn new(event: &Event) -> Self {
                let event = event.handle();
                let mut operation = Operation::new(|| Action::$action(Ptr(event.as_raw())));
                operation.0.uses.operand(Field::Function, event.context().id(), event.owner());
                Self { operation }
            }
        }
    };
}

event_operation! {
    /// Makes an event stand for the work before this. As a node, it does so at each launch, so the
    /// host and other streams can wait for a point inside a graph, or time a part of one.
    EventRecord, Record
}

event_operation! {
    /// Makes the work behind this wait for an event: for what the event stands for when this is
    /// submitted, or when its graph is launched.
    EventWait, Wait
}
