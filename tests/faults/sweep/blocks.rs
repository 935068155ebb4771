//! Another library's blocks, and a cache whose replays share an arena.

use cuda_graph::{blocks::KernelCatalog, *};
use cuda_suite::{Library, Rig, tensor};

use super::{Subject, Words, sweep};

/// A library, and the catalog that keeps the copy of its kernel.
#[derive(Clone)]
struct Model(Library, KernelCatalog);

impl Subject for Model {
    fn new(t: &Rig, _: &Words) -> Result<Self> {
        Ok(Self(Library::load(&t.context)?, Library::ptx()))
    }

    fn renew(&self, _: &Rig, _: &Words) -> Result<Self> {
        Ok(self.clone())
    }
}

#[derive(Clone, Copy)]
struct Keys {
    /// Of the block's temporary.
    len: Parameter<u32>,
    /// How many kernels add that to the state.
    depth: Parameter<u32>,
}

impl Model {
    /// A replay of one block that allocates.
    fn replay(&self, t: &Rig, w: &Words, len: u32) -> Result<(Replay, Keys)> {
        let (Self(library, catalog), mut plan) = (self.clone(), Replay::builder(&t.context));
        let keys = Keys { len: plan.parameter("len", len), depth: plan.parameter("depth", 1) };
        let (state, other) = (w.state.clone(), w.other.clone());
        let record = move |capture: &Capture, v: &Values| {
            let (&len, &depth) = (v.get(keys.len)?, v.get(keys.depth)?);
            // SAFETY: both buffers are declared, and `mix` writes only its first tensor.
            unsafe {
                library.record(capture, Some(&catalog), |calls, work| {
                    work.reads(&other).writes(&state);
                    let row = calls.mixed(len, tensor(&other), 1)?;
                    (0..depth).try_for_each(|seed| calls.mix(tensor(&state), row, 3, seed))?;
                    Ok(calls.free(row)?)
                })
            }
        };
        Ok((plan.program(|p| p.capture("model", record))?, keys))
    }

    /// A replay of one block that is not imported, because only its first recording has a fill.
    fn unsteady(&self, t: &Rig, w: &Words) -> Result<Replay> {
        let (library, state, first) = (self.0.clone(), w.state.clone(), std::sync::Once::new());
        // SAFETY: the buffer is declared.
        let record = move |capture: &Capture, _: &Values| unsafe {
            library.record(capture, None, |calls, work| {
                let (row, mut filled) = (calls.allocate(1)?, Ok(()));
                first.call_once(|| filled = calls.fill(row, 1));
                work.writes(&state);
                Ok(filled.and(calls.fill(tensor(&state), 2)).and(calls.free(row))?)
            })
        };
        Replay::builder(&t.context).program(|p| p.capture("model", record))
    }
}

fn set(replay: &mut Replay, parameter: Parameter<u32>, value: u32) -> Result<Applied> {
    // SAFETY: each kernel is told the lengths of its tensors.
    unsafe { replay.rebind().set(parameter, value) }.apply()
}

/// Whether its block is imported, and what it computes.
fn observe(t: &Rig, w: &Words, replay: &mut Replay) -> Result<String> {
    replay.check_pointers().and_then(|()| replay.launch(&t.stream))?;
    Ok(format!("{:?} {:?}", replay.blocks()[0].not_imported.is_none(), w.take(t)?))
}

#[test]
fn importing_a_block() {
    sweep! { on_wrapper: t, w, s: Model, Nothing:
        // A new catalog loads its copy of the kernel.
        Model(s.0.clone(), Library::ptx()).replay(t, w, 2).and_then(|(mut replay, _)| {
            assert!(replay.blocks()[0].not_imported.is_none());
            replay.check_pointers().and_then(|()| replay.launch(&t.stream))
        });
        s.unsteady(t, w).and_then(|mut replay| {
            assert!(replay.blocks()[0].not_imported.is_some());
            replay.launch(&t.stream)
        });
    }
}

struct Imported {
    model: Model,
    replay: Replay,
    keys: Keys,
}

impl Imported {
    fn of(model: Model, t: &Rig, w: &Words) -> Result<Self> {
        model.replay(t, w, 2).map(|(replay, keys)| Self { model, replay, keys })
    }
}

impl Subject for Imported {
    fn new(t: &Rig, w: &Words) -> Result<Self> {
        Self::of(Model::new(t, w)?, t, w)
    }

    fn renew(&self, t: &Rig, w: &Words) -> Result<Self> {
        Self::of(self.model.clone(), t, w)
    }

    fn observe(&mut self, t: &Rig, w: &Words) -> Result<String> {
        observe(t, w, &mut self.replay)
    }
}

#[test]
fn changing_and_nesting_an_imported_block() {
    sweep! { on_wrapper: t, w, s: Imported, Nothing:
        set(&mut s.replay, s.keys.len, 300);
        set(&mut s.replay, s.keys.depth, 2).map(|it| assert!(matches!(it, Applied::Rebuilt(_))));
        s.replay.instance().map(|instance| s.replay = instance);
        Graph::capture(&t.context, |it| Ok(s.replay.capture_into(it.stream())?))?.0.instantiate()?.launch(&t.stream);
    }
}

/// It has room for one replay more than its first. Each is known by the first length of its temporary.
struct Cached {
    model: Model,
    cache: ReplayCache<u32, Keys>,
}

const SHORT: u32 = 2;
const LONG: u32 = 300;

impl Cached {
    fn of(model: Model, t: &Rig, w: &Words) -> Result<Self> {
        let cache = ReplayCache::new(CacheBudget { replays: 2, bytes: usize::MAX });
        let mut new = Self { model, cache };
        new.get(t, w, SHORT).map(drop).map(|()| new)
    }

    fn get(&mut self, t: &Rig, w: &Words, len: u32) -> Result<(&mut Replay, &Keys)> {
        self.cache.get_or_build(&len, || self.model.replay(t, w, len))
    }
}

impl Subject for Cached {
    fn new(t: &Rig, w: &Words) -> Result<Self> {
        Self::of(Model::new(t, w)?, t, w)
    }

    fn renew(&self, t: &Rig, w: &Words) -> Result<Self> {
        Self::of(self.model.clone(), t, w)
    }

    /// Which replays it has, and what they compute.
    fn observe(&mut self, t: &Rig, w: &Words) -> Result<String> {
        let mut seen = String::new();
        for len in [LONG, SHORT] {
            let absent = || Err(Error::new(ErrorKind::NotFound, "the cache lacks it"));
            if let Ok((replay, _)) = self.cache.get_or_build(&len, absent) {
                seen += &observe(t, w, replay)?;
            }
        }
        Ok(seen)
    }
}

#[test]
fn moving_the_replays_of_a_cache() {
    sweep! { on_wrapper: t, w, s: Cached, Nothing:
        // The arena grows.
        s.get(t, w, LONG);
        s.get(t, w, SHORT)?.0.launch(&t.stream);
        // The replay outgrows the arena, and moves to a larger one when it is next asked for.
        s.get(t, w, SHORT)
            .and_then(|(replay, keys)| set(replay, keys.len, LONG))
            .and_then(|_| s.get(t, w, SHORT));
    }
}

#[test]
fn a_block_that_a_capture_refuses_only_the_second_time_is_unsteady() {
    super::injector::on_driver(|t, _| {
        let (library, first) = (Library::load(&t.context)?, std::sync::Once::new());
        let record = move |capture: &Capture, _: &Values| -> CallbackResult {
            if first.is_completed() {
                let code = sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
                return Err(sys::Error::Call { function: "cuStreamSynchronize", code }.into());
            }
            first.call_once(|| ());
            // SAFETY: it uses only its own temporary.
            unsafe {
                library.record(capture, None, |calls, _| {
                    Ok(calls.free(calls.mixed(1, (0, 0), 1)?)?)
                })
            }
        };
        let replay = Replay::builder(&t.context).program(|p| p.capture("model", record))?;
        assert!(matches!(replay.blocks()[0].not_imported, Some(blocks::NotImported::Unsteady(_))));
        Ok(())
    });
}
