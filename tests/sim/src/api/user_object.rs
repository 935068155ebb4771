//! User objects, and the references that graphs have to them.

use std::ffi::{c_uint, c_void};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    id::Id,
    objects::{INVALID_VALUE, Outcome, UserObject},
};

/// The references that `count` stands for.
fn references(object: CUuserObject, count: c_uint) -> Outcome<Vec<Id>> {
    if count == 0 { Err(INVALID_VALUE) } else { Ok(vec![object.into(); count as usize]) }
}

pub(crate) fn cuUserObjectCreate(
    call: &mut Call<'_>,
    out: Out<CUuserObject>,
    data: *mut c_void,
    destructor: CUhostFn,
    count: c_uint,
    flags: c_uint,
) -> Outcome {
    if count == 0 || flags != CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0 {
        return Err(INVALID_VALUE);
    }
    let object = UserObject {
        references: count as usize,
        destructor: record::host(destructor, data)?,
        launches: Default::default(),
    };
    let device = call.device;
    out.set(call.state().user_objects.insert(device, object).handle())
}

pub(crate) fn cuUserObjectRelease(
    call: &mut Call<'_>,
    object: CUuserObject,
    count: c_uint,
) -> Outcome {
    call.release(&references(object, count)?)
}

pub(crate) fn cuGraphRetainUserObject(
    call: &mut Call<'_>,
    graph: CUgraph,
    object: CUuserObject,
    count: c_uint,
    flags: c_uint,
) -> Outcome {
    let (state, references) = (call.state(), references(object, count)?);
    state.user_objects.get(object)?;
    *state.graphs.get(graph)?.user_objects.entry(object.into()).or_default() += references.len();
    let is_moved = flags & CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0 != 0;
    if is_moved { Ok(()) } else { state.retain(&references) }
}

pub(crate) fn cuGraphReleaseUserObject(
    call: &mut Call<'_>,
    graph: CUgraph,
    object: CUuserObject,
    count: c_uint,
) -> Outcome {
    for id in references(object, count)? {
        let held = &mut call.state().graphs.get(graph)?.user_objects;
        let left = held.remove(&id).ok_or(INVALID_VALUE)? - 1;
        held.extend((left > 0).then_some((id, left)));
        call.release(&[id])?;
    }
    Ok(())
}
