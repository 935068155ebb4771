//! A replay with inputs and outputs.

use cuda_graph::*;

use super::{
    scene::{LABEL, Scene},
    sweep,
};

#[test]
fn building_and_changing_a_replay() {
    let set = |s: &mut Scene, parameter, value| {
        // SAFETY: the kernel folds any value.
        unsafe { s.replay.rebind().set(parameter, value) }.apply()
    };
    let budget = CacheBudget { replays: 1, bytes: usize::MAX };
    sweep! { t, w, s: Scene, Nothing:
        s.replay.instance().map(|instance| s.replay = instance);
        set(s, s.keys.value, 8);
        set(s, s.keys.in_block, 8);
        s.replay.rebind().swap(s.keys.source, &w.other.clone().into()).apply();
        s.replay.rebind().swap(s.keys.source, &w.pinned.clone().into()).apply();
        s.replay.write(s.keys.input, &[8]);
        s.replay.launch(&t.stream);
        s.replay.try_launch(&t.stream).map(|is_queued| w.note(is_queued));
        s.replay.prepare_resume(LABEL);
        ReplayCache::new(budget).get_or_build(&1, || Ok((s.replay.instance()?, ())));
    }
    sweep! { t, w, s: Scene, AllOrNothing:
        s.replay.launch_with_outputs(&t.stream);
        s.replay.write(s.keys.input, &[0]).and_then(|()| s.replay.resume(LABEL, &t.stream));
    }
}
