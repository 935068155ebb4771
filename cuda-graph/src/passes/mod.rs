//! Pure functions from one [`Program`](crate::program::Program) to the next. None calls the driver,
//! and [`compile`](crate::compile) lists them.

mod gate;
mod history;
mod lifetimes;
mod lower;
mod order;
mod place;
mod resume;
mod schedule;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    gate::{Form, Hindrance, MAX_GUARD_COST, gate},
    lifetimes::{Lifetime, Misuse, User, lifetimes},
    lower::{Target, lower},
    order::{order, summary},
    place::{Placement, place},
    resume::rest,
    schedule::Schedule,
};
