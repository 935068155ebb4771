//! Eager work, completions and events.

use std::thread;

use cuda_graph::{ErrorKind, Event, EventWait, Fill, PinnedBuffer, Stream, flush};
use cuda_suite::{Probe, folded, refused, run};

#[test]
fn eager_work_holds_its_owners_until_it_ends_though_nobody_waits() {
    run(|t| {
        let (stream, state, (probe, owner)) = (Stream::new(&t.context)?, t.word(0)?, Probe::new());
        let gate = t.gate_on(&stream)?;
        stream.submit(t.kernels.fold(&state, 6).keep(owner))?;
        drop(stream);
        probe.assert_held();
        gate.open();
        probe.assert_cleaned_up();
        assert_eq!(state.to_vec()?, [6]);
        Ok(())
    });
}

#[test]
fn a_wait_and_a_flush_release_finished_work_while_later_work_is_held() {
    run(|t| {
        let first = t.gate()?;
        t.stream.submit(t.kernels.fold(&t.word(0)?, 1))?;
        let (completion, second) = (t.stream.completion()?, t.gate()?);
        t.stream.submit(t.kernels.fold(&t.word(0)?, 1))?;
        assert!(!completion.is_done()?);
        assert_eq!(t.device_bytes(), 8);
        first.open();
        completion.clone().wait()?;
        assert!(completion.is_done()?);
        assert_eq!(t.device_bytes(), 4);
        second.open();
        t.stream.synchronize()?;
        assert_eq!(t.device_bytes(), 0);
        Ok(())
    });
}

#[test]
fn a_long_run_of_eager_work_keeps_its_order() {
    run(|t| {
        let state = t.word(1)?;
        (0..3000).try_for_each(|value| t.stream.submit(t.kernels.fold(&state, value)))?;
        assert_eq!(state.to_vec()?, [folded(1, 0..3000)]);
        Ok(())
    });
}

#[test]
fn threads_share_a_stream_and_an_executable() {
    run(|t| {
        let state = t.word(0)?;
        let (exec, _) = t.exec_of(t.kernels.fold(&state, 1))?;
        let work = || -> cuda_graph::Result<()> {
            for _ in 0..50 {
                exec.launch(&t.stream)?;
                t.stream.submit(t.kernels.fold(&state, 1))?;
                t.stream.completion()?.wait()?;
                t.stream.synchronize()?;
                flush()?;
            }
            Ok(())
        };
        thread::scope(|scope| [(); 4].map(|()| scope.spawn(|| work().unwrap())).map(drop));
        assert_eq!(state.to_vec()?, [folded(0, [1; 400])]);
        Ok(())
    });
}

#[test]
fn an_event_orders_two_streams_even_if_it_is_dropped() {
    run(|t| {
        let (other, event) = (Stream::non_blocking(&t.context)?, Event::new(&t.context)?);
        let (state, gate) = (PinnedBuffer::zeroed(&t.context, 1)?, t.gate()?);
        assert!(event.is_done()?);
        t.stream.submit(t.kernels.fold(&state, 1))?;
        t.stream.record(&event)?;
        other.wait_for(&event)?;
        other.submit(t.kernels.fold(&state, 2))?;
        assert!(!event.is_done()? && !other.completion()?.is_done()?);
        drop(event);
        flush()?;
        gate.open();
        assert_eq!(*state.read()?, [folded(0, [1, 2])]);
        Ok(())
    });
}

#[test]
fn timed_events_measure_once_both_are_done() {
    run(|t| {
        let (start, end) = (Event::timed(&t.context)?, Event::timed(&t.context)?);
        refused(end.elapsed_since(&start), ErrorKind::Driver, &["recorded and done"]);
        t.stream.record(&start)?;
        let gate = t.gate()?;
        t.stream.record(&end)?;
        refused(end.elapsed_since(&start), ErrorKind::Driver, &["recorded and done"]);
        gate.open();
        end.wait()?;
        assert!(!end.elapsed_since(&start)?.is_zero() && start.elapsed_since(&end)?.is_zero());
        let untimed = Event::new(&t.context)?;
        refused(end.elapsed_since(&untimed), ErrorKind::InvalidArgument, &["Event::timed"]);
        Ok(())
    });
}

#[test]
fn an_owner_that_many_submissions_share_goes_once_after_the_last() {
    run(|t| {
        let (state, (probe, owner)) = (t.word(0)?, Probe::new());
        let step = t.kernels.fold(&state, 1).keep(owner.clone()).keep(owner);
        (0..600).try_for_each(|_| t.stream.submit(&step))?;
        t.stream.synchronize()?;
        let gate = t.gate()?;
        t.stream.submit(&step)?;
        t.stream.submit(step)?;
        probe.assert_held();
        gate.open();
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_read_does_not_wait_for_a_launch_behind_its_write() {
    run(|t| {
        let (word, apart) = (t.word(0)?, Stream::non_blocking(&t.context)?);
        let (opened, gate) = (Event::new(&t.context)?, t.gate_on(&apart)?);
        apart.record(&opened)?;
        let (endless, _) = t.exec_of(EventWait::new(&opened))?;
        t.stream.submit(Fill::new(&word, 7)?)?;
        endless.launch(&t.stream)?;
        assert_eq!(word.to_vec()?, [7]);
        gate.open();
        Ok(apart.synchronize()?)
    });
}

#[test]
fn a_read_follows_each_of_many_launches_between_updates() {
    run(|t| {
        let (words, apart) =
            ([t.word(0)?, t.word(0)?, t.word(0)?], Stream::non_blocking(&t.context)?);
        let (mut exec, node) = t.exec_of(t.kernels.fold(&words[0], 7))?;
        for (number, word) in words.iter().enumerate() {
            match number {
                1 => exec.update_node(&node, t.kernels.fold(word, 7)).map(drop)?,
                2 => exec.update(&t.graph_of(t.kernels.fold(word, 7))?.0).map(drop)?,
                _ => {}
            }
            for launches in 1..=3 {
                let gate = t.gate_on(&apart)?;
                exec.launch(&apart)?;
                let expected = [folded(0, vec![7; launches])];
                assert_eq!(gate.open_during(|| word.to_vec())?, expected, "word {number}");
            }
        }
        Ok(())
    });
}
