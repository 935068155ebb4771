//! Launches of a program behind one that yields.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use cuda_graph::{
    flow::{Label, Sequence, Status},
    *,
};
use cuda_suite::{Rig, eventually, refused, run};

const FULL: Label = Label(7);

/// Each launch logs 1, copies the number of launches to its output, and logs 2 in a checkpoint.
struct Stepper {
    replay: Replay,
    log: DeviceBuffer<u32>,
    flag: DeviceBuffer<u32>,
    launches: Output<u32>,
}

impl Stepper {
    /// The launch with the number `yields_in`, counted from 1, raises the flag.
    fn new(t: &Rig, yields_in: u32) -> Result<Self> {
        Self::behind(t, yields_in, |_| Ok(()))
    }

    fn behind(
        t: &Rig,
        yields_in: u32,
        first: impl FnOnce(&mut Sequence) -> Result<()>,
    ) -> Result<Self> {
        let (mut plan, log, flag) = (Replay::builder(&t.context), t.log()?, t.word(0)?);
        let (launches, runs) = (plan.output::<u32>("launches", 1), t.word(0)?);
        let replay = plan.program(|p| {
            first(p)?;
            p.run(t.kernels.mark((&log, 1), (&runs, yields_in), &flag))?;
            p.add(move |v| Transfer::new(&runs, v.output(launches)?))?;
            p.checkpoint(FULL, &flag, |p| p.run(t.kernels.append(&log, &t.word(2)?)))
        })?;
        Ok(Self { replay, log, flag, launches })
    }

    fn resume(&mut self, t: &Rig) -> Result<Outputs> {
        t.stream.submit(Fill::new(&self.flag, 0)?)?;
        self.replay.resume(FULL, &t.stream)?.wait()
    }
}

#[test]
fn launches_that_are_queued_behind_a_yield_run_nothing_and_the_next_wait_and_launch_fail() {
    run(|t| {
        let (mut program, gate) = (Stepper::new(t, 1)?, t.gate()?);
        (0..5).try_for_each(|_| program.replay.launch(&t.stream))?;
        gate.open();
        let phrases = ["yielded at label 7", "`resume` or `restart`"];
        refused(t.stream.synchronize(), ErrorKind::Yielded, &phrases);
        t.stream.synchronize()?;
        refused(program.replay.launch(&t.stream), ErrorKind::Yielded, &phrases);
        refused(program.replay.launch_with_outputs(&t.stream), ErrorKind::Yielded, &phrases);
        assert_eq!(t.entries(&program.log)?, [1]);

        assert_eq!(program.resume(t)?.status()?, Status::Done);
        program.replay.launch(&t.stream)?;
        assert_eq!(t.entries(&program.log)?, [1, 2, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_launch_that_is_the_first_to_learn_of_a_yield_names_only_that() {
    run(|t| {
        let mut program = Stepper::new(t, 1)?;
        let (stream, driver) = (t.stream.handle().as_raw(), t.context.handle().driver());
        program.replay.launch(&t.stream)?;
        // SAFETY: the stream is alive. This wait tells the library nothing.
        t.context.handle().enter(|_| Ok(unsafe { driver.cuStreamSynchronize(stream) }?))?;
        let phrases = ["cannot launch a replay: a program has yielded at label 7"];
        refused(program.replay.launch(&t.stream), ErrorKind::Yielded, &phrases);
        t.stream.synchronize()?;
        Ok(())
    });
}

#[test]
fn a_yield_is_told_to_a_host_that_is_always_ahead_and_then_fails_no_wait() {
    run(|t| {
        let mut program = Stepper::new(t, 3)?;
        eventually("a launch is refused", || {
            let launched = (0..10).try_for_each(|_| program.replay.launch(&t.stream));
            launched.is_err_and(|error| error.kind() == ErrorKind::Yielded)
        });
        t.stream.synchronize()?;
        assert_eq!(t.entries(&program.log)?, [1, 2, 1, 2, 1]);
        Ok(())
    });
}

#[test]
fn of_launches_with_outputs_one_gives_the_yield_and_later_ones_an_error_on_any_streams() {
    run(|t| {
        let (mut program, other) = (Stepper::new(t, 3)?, Stream::non_blocking(&t.context)?);
        let gate = t.gate()?;
        program.replay.launch(&t.stream)?;
        let streams = [&other, &t.stream, &other, &t.stream];
        let launches = streams.map(|stream| program.replay.launch_with_outputs(stream));
        gate.open();
        let [done, yielded, skipped @ ..] = launches.map(|launch| launch?.wait());
        let (done, yielded) = (done?, yielded?);
        assert_eq!((done.status()?, done.read(program.launches)?[0]), (Status::Done, 2));
        assert_eq!(yielded.status()?, Status::Yielded(FULL));
        for outputs in skipped {
            let (outputs, phrases) = (outputs?, ["ran nothing", "label 7"]);
            refused(outputs.status(), ErrorKind::Yielded, &phrases);
            refused(outputs.read(program.launches), ErrorKind::Yielded, &phrases);
        }
        let resumed = program.resume(t)?;
        assert_eq!((resumed.status()?, resumed.read(program.launches)?[0]), (Status::Done, 3));
        assert_eq!(t.entries(&program.log)?, [1, 2, 1, 2, 1, 2]);
        Ok(())
    });
}

#[test]
fn launches_that_do_not_yield_are_queued_without_waiting_and_follow_their_parameters() {
    run(|t| {
        let (mut plan, log, flag) = (Replay::builder(&t.context), t.log()?, t.word(0)?);
        let words = [t.word(1)?, t.word(2)?, t.word(3)?];
        let (x, kernels, to) = (plan.parameter("x", t.word(0)?), t.kernels.clone(), log.clone());
        let mut replay = plan.program(|p| {
            p.add(move |v| Ok(kernels.append(&to, v.get(x)?)))?;
            p.checkpoint(FULL, &flag, |_| Ok(()))
        })?;
        let gate = t.gate()?;
        for word in &words {
            replay.rebind().swap(x, word).apply()?;
            (0..2).try_for_each(|_| replay.launch(&t.stream))?;
        }
        gate.open();
        t.stream.synchronize()?;
        assert_eq!(t.entries(&log)?, [1, 1, 2, 2, 3, 3]);
        Ok(())
    });
}

#[test]
fn a_program_starts_over_at_a_restart_or_at_a_launch_after_its_yield_was_read() {
    run(|t| {
        let (mut program, gate) = (Stepper::new(t, 1)?, t.gate()?);
        program.replay.launch(&t.stream)?;
        let restarted = program.replay.restart(&t.stream)?;
        gate.open();
        let outputs = restarted.wait()?;
        refused(program.replay.launch(&t.stream), ErrorKind::Yielded, &[]);
        assert_eq!(outputs.status()?, Status::Yielded(FULL));
        t.stream.submit(Fill::new(&program.flag, 0)?)?;
        program.replay.launch(&t.stream)?;
        assert_eq!(t.entries(&program.log)?, [1, 1, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_launch_that_is_queued_behind_a_resume_runs_only_if_that_ends() {
    run(|t| {
        let mut program = Stepper::new(t, 1)?;
        let yielded = program.replay.launch_with_outputs(&t.stream)?.wait()?;
        for flag in [1, 0] {
            let gate = t.gate()?;
            t.stream.submit(Fill::new(&program.flag, flag)?)?;
            drop(program.replay.resume(FULL, &t.stream)?);
            assert_eq!(yielded.status()?, Status::Yielded(FULL));
            let next = program.replay.launch_with_outputs(&t.stream)?;
            gate.open();
            assert_eq!(next.wait()?.status().ok(), (flag == 0).then_some(Status::Done));
        }
        assert_eq!(t.entries(&program.log)?, [1, 2, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_program_with_a_host_callback_does_not_run_that_again_behind_a_yield() {
    run(|t| {
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let count = HostCall::new(move |_| {
            counted.fetch_add(1, SeqCst);
            Ok(())
        });
        let mut program = Stepper::behind(t, 2, |p| p.run(count))?;
        let launched = [(); 5].map(|()| program.replay.launch(&t.stream).map_err(|e| e.kind()));
        assert_eq!(launched[..2], [Ok(()); 2]);
        assert_eq!(launched[2..], [Err(ErrorKind::Yielded); 3]);
        assert_eq!((t.entries(&program.log)?, calls.load(SeqCst)), (vec![1, 2, 1], 2));
        Ok(())
    });
}
