//! User objects: the driver's refcount, with a Rust value as its payload.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use cuda_sys::{CUuserObject, CUuserObject_flags, CUuserObject_st, Driver};

use crate::{
    base::error::Result,
    cleanup::{self, Job},
    context::Context,
    ownership::handle::{Closed, Handle, Raw, Resource},
};

/// A value that lives until this handle, and every graph, executable and launch that retains it,
/// are gone. It is then dropped on the cleanup thread.
#[derive(Clone, Debug)]
pub struct UserObject(Handle<Inner>);

struct Inner {
    raw: Raw<CUuserObject_st>,
    context: Context,
}

/// The driver calls this on any thread, its own or inside one of its calls, where nothing may call
/// it back or wait. So this only hands the payload on.
unsafe extern "C" fn destructor(job: *mut c_void) {
    // SAFETY: `create_for` gave the driver this job, and the driver gives it back once.
    cleanup::push(unsafe { Job::from_raw(job) });
}

/// Makes a user object with one reference, which is the caller's. A context must be current.
#[inline]
pub(crate) fn create(driver: &Driver, payload: impl Send + 'static) -> Result<CUuserObject> {
    create_for(driver, Job::new(move |_| drop(payload)))
}

/// As [`create`]. The job is queued when the object dies, or if this fails.
#[inline]
pub(crate) fn create_for(driver: &Driver, job: Job) -> Result<CUuserObject> {
    let job = job.into_raw();
    let flags = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0;
    let mut raw = ptr::null_mut();
    // SAFETY: `raw` is a valid place. If the call fails, the driver has not taken the job.
    unsafe {
        if let Err(error) = driver.cuUserObjectCreate(&mut raw, job, Some(destructor), 1, flags) {
            destructor(job);
            return Err(error.into());
        }
    }
    Ok(raw)
}

impl Resource for Inner {
    const NAME: &'static str = "user object";

    fn destroy(self) -> Result<()> {
        // SAFETY: this is the reference from `create`.
        self.context.destroy_child(|driver| unsafe { driver.cuUserObjectRelease(self.raw.0, 1) })
    }
}

impl UserObject {
    /// Hands `payload` to the driver's refcount.
    pub fn new(context: &Context, payload: impl Send + 'static) -> Result<Self> {
        let raw = context
            .enter(|driver| create(driver, payload))
            .map_err(|error| error.reporting("create a user object"))?;
        Ok(Self(Handle::new(Inner { raw: Raw(raw), context: context.clone() })))
    }

    /// The context that this was made in.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The driver's handle, valid while this one exists.
    pub fn as_raw(&self) -> CUuserObject {
        self.0.raw.0
    }

    /// Gives up this handle's reference now, and reports the driver's error. Graphs keep theirs.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}
