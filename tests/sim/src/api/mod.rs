//! The driver's functions. Each takes the pointers that `cuda.h` describes, and is `unsafe` where
//! it follows them: the caller of the entry vouches for them as it would to the real driver.
#![allow(non_snake_case, clippy::too_many_arguments)]

mod capture;
mod conditional;
mod copy;
mod device;
mod exec;
mod graph;
mod mapping;
mod memory;
mod module;
mod node;
mod peer;
mod record;
mod registration;
mod stream;
mod tensor_map;
mod update;
mod user_object;

pub(crate) use self::{
    capture::*, conditional::*, copy::*, device::*, exec::*, graph::*, mapping::*, memory::*,
    module::*, node::*, peer::*, registration::*, stream::*, tensor_map::*, update::*,
    user_object::*,
};
use crate::objects::{INVALID_VALUE, Outcome};

/// A pointer to where a result goes.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(&self, value: T) -> Outcome {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: an `Out` is only made from an argument of a driver call, for that call.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

/// Turns an entry's argument into what its function takes.
pub(crate) trait FromArg<A> {
    /// # Safety
    /// A pointer is null or valid, as the function's manual says, until the call returns.
    unsafe fn from_arg(arg: A) -> Self;
}

impl<A> FromArg<A> for A {
    unsafe fn from_arg(arg: A) -> Self {
        arg
    }
}

impl<T> FromArg<*mut T> for Out<T> {
    unsafe fn from_arg(place: *mut T) -> Self {
        Self(place)
    }
}

impl<T> FromArg<*const T> for Option<&T> {
    unsafe fn from_arg(input: *const T) -> Self {
        // SAFETY: the caller's promise.
        unsafe { input.as_ref() }
    }
}

impl<T> FromArg<*mut T> for Option<&mut T> {
    unsafe fn from_arg(place: *mut T) -> Self {
        // SAFETY: the caller's promise.
        unsafe { place.as_mut() }
    }
}
