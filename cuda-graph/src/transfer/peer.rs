//! Copies between the device memory of two contexts.
//!
//! A context knows only the work on its own streams, so these wait for both sides' work and then for their own.
#![allow(unsafe_code)]

use cuda_handles::{Error, ErrorKind, HostAccess, Result};

use super::{
    eager::{self, check},
    linear::{Run, piece_len, temporary},
};
use crate::{
    memory::view::{End, Handover, Mapped, Pair},
    stream::Stream,
    strided::plan::{DESTINATION, SOURCE},
};

/// The same elements as one run of bytes, if they are that.
fn contiguous(run: &Run<'_>) -> Option<End> {
    run.flat().filter(|flat| flat.layout.is_contiguous())
}

fn within_device(ends: Vec<[End; 2]>, pair: &Pair) -> Result<()> {
    ends.into_iter().try_for_each(|ends| {
        // SAFETY: both ends are device memory, so nothing is borrowed or handed over.
        unsafe { eager::run(&Pair::new(ends, pair.overflow)?, None, &mut Handover::default()) }
    })
}

/// `sides` are those of the pair, and are device memory of different contexts.
pub(super) fn run(pair: &Pair, sides: [&Mapped; 2], stream: Option<&Stream>) -> Result<()> {
    let [ours, theirs] = sides.map(|side| side.context.handle());
    if let Some(stream) = stream.filter(|it| ![ours, theirs].contains(&it.context().handle())) {
        let cause = format!("the stream is of {:?}, and neither operand is", stream.context());
        return Err(Error::new(ErrorKind::WrongContext, cause));
    }
    sides.into_iter().try_for_each(|side| check(side, None))?;
    if pair.is_empty() {
        return Ok(());
    }
    stream.map_or(Ok(()), Stream::synchronize)?;
    for (side, context) in [(SOURCE, ours), (DESTINATION, theirs)] {
        let mut access = HostAccess::default();
        pair.declare_side(side, &mut access);
        access.wait(context)?;
    }
    // SAFETY: each run is within an operand or a temporary, which is held, and the work before it has ended.
    let send = |[from, to]: [u64; 2], bytes| unsafe { ours.copy_to_peer(from, theirs, to, bytes) };
    if pair.walk.is_linear() {
        return send(pair.walk.starts, pair.walk.bytes(SOURCE));
    }

    // Only runs of bytes cross. A side that is not one is packed or unpacked by its own device.
    let ([from, to], all) = (&pair.ends, 0..pair.ends[SOURCE].layout.len());
    let len = piece_len(from, all.len());
    let [from, to] = [from, to].map(|end| Run(end, all.clone()));
    // SAFETY: each piece is written and then read.
    let room = |side: usize| unsafe { temporary(&sides[side].context, from.0, len) };
    let packed = contiguous(&from).is_none().then(|| room(SOURCE)).transpose()?;
    let is_unpacked = contiguous(&to).is_none() || pair.walk.conversion.is_some();
    let landed = is_unpacked.then(|| room(DESTINATION)).transpose()?;
    let start = |run: &Run<'_>, temporary: &Option<End>| match temporary {
        Some(temporary) => temporary.store.base(),
        None => run.0.store.base() + (run.0.layout.offset + run.1.start * run.0.layout.size) as u64,
    };
    for (from, to) in from.pieces(len).zip(to.pieces(len)) {
        packed.iter().try_for_each(|line| within_device(from.beside(SOURCE, line)?, pair))?;
        send([start(&from, &packed), start(&to, &landed)], from.1.len() * from.0.layout.size)?;
        landed.iter().try_for_each(|line| within_device(to.beside(DESTINATION, line)?, pair))?;
    }
    Ok(())
}
