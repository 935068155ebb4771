//! Runs each stream's work on a thread of its own, which lasts while there is any.

use std::{
    cell::RefCell,
    collections::{VecDeque, hash_map::Entry},
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use cuda_sys::{CUresult, CUstream};

use crate::{
    id::Id,
    kernel::Abort,
    objects::{Backlog, Failure, Item, Mark, Outcome},
    races::Tracker,
    state::{Device, Shared, State},
    work::{HostFn, Step, Work},
};

/// As in the driver, a wait for a launch returns before its user objects are destroyed.
const DESTRUCTOR_LAG: Duration = Duration::from_micros(200);

/// Returns the point in the stream just after the item.
pub(crate) fn enqueue(
    shared: &Arc<Shared>,
    state: &mut State,
    stream: CUstream,
    mut item: Item,
) -> Outcome<Mark> {
    let id = Id::from(stream);
    if state.capture_of(id).is_some() {
        return Err(Failure::Misuse("capturing that call is not simulated".into()));
    }
    let device = state.streams.device_of(id)?;
    let is_work = !item.steps.is_empty() || !item.after.is_empty();
    item.queued_after = state.races.host.clone();
    if state.streams.get(id)?.is_blocking {
        // The default stream takes turns with every other that is blocking.
        let is_default = state.is_default_stream(id);
        let others = state.backlogs.iter().filter(|&(&other, backlog)| {
            backlog.device == device
                && backlog.is_blocking
                && (is_default || state.is_default_stream(other))
        });
        item.after.extend(others.map(|(_, backlog)| backlog.end.clone()));
        let Device { blocking_work, default_work, .. } = &state.devices[device];
        item.queued_after.join(if is_default { blocking_work } else { default_work });
    }
    let stream = state.streams.get(id)?;
    item.after.push(stream.end(id));
    let backlog = match state.backlogs.entry(id) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let shared = shared.clone();
            (thread::Builder::new().name("cuda-sim".into()))
                .spawn(move || while run_next(&shared, id, device) {})
                .map_err(|_| Failure::Code(CUresult::CUDA_ERROR_OPERATING_SYSTEM))?;
            let (is_blocking, finished) = (stream.is_blocking, stream.submitted);
            entry.insert(Backlog {
                device,
                is_blocking,
                items: VecDeque::new(),
                end: stream.end(id),
                finished,
                work_end: finished,
            })
        }
    };
    (stream.submitted, stream.stamp) = (stream.submitted + 1, item.stamp.clone());
    backlog.items.push_back(item);
    backlog.end = stream.end(id);
    if is_work {
        backlog.work_end = stream.submitted;
    }
    Ok(stream.end(id))
}

/// Returns whether the stream has more work. If not, it has no backlog any more.
fn run_next(shared: &Shared, stream: Id, device: usize) -> bool {
    let next =
        shared.lock().backlogs.get_mut(&stream).and_then(|backlog| backlog.items.pop_front());
    let Some(item) = next else { return false };
    drop(shared.lock_when(|state| item.after.iter().all(|mark| state.has_reached(mark))));

    let tracker = RefCell::new(Tracker::new(stream, &item));
    item.steps.iter().for_each(|step| _ = run_step(shared, device, &tracker, step));
    item.stamp.get_or_init(|| tracker.into_inner().into_clock());
    if let Some(time) = &item.finished_at {
        time.get_or_init(Instant::now);
    }

    let mut due = Vec::new();
    let has_more = finish(&mut shared.lock(), stream, &item, &mut due);
    shared.progress.notify_all();
    if !due.is_empty() {
        thread::sleep(DESTRUCTOR_LAG);
    }
    due.into_iter().for_each(HostFn::call);
    has_more
}

/// Returns false if the device has faulted.
fn run_step(shared: &Shared, device: usize, tracker: &RefCell<Tracker<'_>>, step: &Step) -> bool {
    let work = &step.work;
    if let Work::Conditional(conditional, bodies) = work {
        let run_pass = |body: &Vec<Step>| {
            let is_sound = body.iter().all(|step| run_step(shared, device, tracker, step));
            tracker.borrow_mut().end_pass();
            is_sound
        };
        let was_sound = shared.lock().devices[device].fault.is_none();
        tracker.borrow_mut().enter_conditional();
        let is_sound = was_sound && conditional.run(bodies, run_pass);
        tracker.borrow_mut().leave_conditional();
        return is_sound;
    }
    if let Work::Await(word, value) = work {
        let is_early = || word.as_word().load(SeqCst).wrapping_sub(*value).cast_signed() < 0;
        while is_early() && shared.lock().devices[device].fault.is_none() {
            thread::sleep(Duration::from_micros(20));
        }
    }
    let _turn = matches!(work, Work::Host(_)).then(|| shared.host_thread.lock());
    // An injected fault waits for running work, but a hold may be waiting for its thread.
    let running = usize::from(!matches!(work, Work::Gate(_)));
    let mut state = shared.lock();
    match &mut state.devices[device] {
        Device { fault: Some(_), .. } => return false,
        device => device.running += running,
    }
    tracker.borrow_mut().begin(&mut state, step);
    drop(state);
    let outcome = work.run(&|actor, mode, address, len| {
        let state = &mut *shared.lock();
        let span = state.heap.find(address, len)?;
        tracker.borrow_mut().access(state, actor, mode, span.addresses());
        Ok(span)
    });
    let state = &mut *shared.lock();
    tracker.borrow_mut().end(state, step);
    state.devices[device].running -= running;
    let code = match outcome {
        Ok(()) => return true,
        Err(Abort::Trap) => CUresult::CUDA_ERROR_LAUNCH_FAILED,
        Err(Abort::Fault(code, what)) => {
            state.violations.push(what);
            code
        }
        Err(Abort::Misuse(what)) => {
            state.violations.push(what);
            CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        }
    };
    state.devices[device].fault.get_or_insert(code);
    false
}

fn finish(state: &mut State, stream: Id, item: &Item, due: &mut Vec<HostFn>) -> bool {
    if item.frees.as_ref().is_some_and(|allocation| !state.heap.free(allocation)) {
        state.violations.push("device memory is freed twice".into());
    }
    let (clock, is_default) = (item.stamp.wait(), state.is_default_stream(stream));
    for &id in &item.user_objects {
        if let Ok(object) = state.user_objects.get(id) {
            object.launches.join(clock);
        }
    }
    if state.release(&item.user_objects, due).is_err() {
        state.violations.push("a user object died under a launch that retained it".into());
    }
    let Entry::Occupied(mut backlog) = state.backlogs.entry(stream) else { return false };
    backlog.get_mut().finished += 1;
    let has_more = !backlog.get().items.is_empty();
    if !has_more {
        let Backlog { device, is_blocking, .. } = backlog.remove();
        if is_blocking {
            state.devices[device].blocking_work.join(clock);
        }
        if is_default {
            state.devices[device].default_work.join(clock);
        }
    }
    has_more
}
