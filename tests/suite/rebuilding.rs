//! Update-or-rebuild, for programs that capture again at each step.

use cuda_graph::*;
use cuda_suite::{Probe, folded, refused, run};

#[test]
fn a_new_capture_updates_if_it_can_and_else_rebuilds_and_says_why() {
    run(|t| {
        let state = t.word(0)?;
        let record = |values: &[u32]| {
            Graph::capture(&t.context, |capture| {
                Ok(values
                    .iter()
                    .map(|&value| t.kernels.foreign_fold(capture, &state, value))
                    .collect::<Result<Vec<_>>>()?)
            })
        };
        let mut exec = record(&[1])?.0.instantiate()?;
        exec.launch(&t.stream)?;
        assert!(matches!(
            exec.update_or_rebuild(&record(&[2])?.0)?,
            Applied::Updated(Reason::NewGraph)
        ));
        exec.launch(&t.stream)?;
        let (longer, nodes) = record(&[3, 4])?;
        let report = exec.update_or_rebuild(&longer)?.to_string();
        assert!(
            report.starts_with("rebuilt: ") && report.contains("has 1 nodes and the graph 2"),
            "{report}"
        );
        exec.set_enabled(&nodes[0], false)?;
        exec.launch(&t.stream)?;
        assert!(matches!(
            exec.update_or_rebuild(&longer)?,
            Applied::Rebuilt(Reason::DisabledNodes)
        ));
        let far = Graph::new(&cuda_suite::Rig::foreign()?.context)?;
        refused(exec.update_or_rebuild(&far), ErrorKind::WrongContext, &[]);
        assert_eq!(t.after(&exec, &state)?, [folded(0, [1, 2, 4, 3, 4])]);
        Ok(())
    });
}

#[test]
fn a_rebuilt_executable_follows_the_launches_in_flight_on_another_stream() {
    run(|t| {
        let (state, other, (probe, owner)) = (t.word(0)?, Stream::new(&t.context)?, Probe::new());
        let (mut exec, gate) = (t.exec_of(t.kernels.fold(&state, 1).keep(owner))?.0, t.gate()?);
        exec.launch(&t.stream)?;
        // The one in between is never launched.
        exec.update_or_rebuild(&t.graph_of(Fill::new(&state, 0)?)?.0)?;
        exec.update_or_rebuild(&t.graph_of(t.kernels.fold(&state, 2))?.0)?;
        exec.launch(&other)?;
        probe.assert_held();
        assert!(!other.completion()?.is_done()?);
        gate.open();
        assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_rebuild_works_while_the_stream_of_the_last_launch_is_captured() {
    run(|t| {
        let (state, gate) = (t.word(0)?, t.gate()?);
        let (mut exec, (fill, _)) =
            (t.exec_of(t.kernels.fold(&state, 1))?.0, t.graph_of(Fill::new(&state, 7)?)?);
        exec.launch(&t.stream)?;
        let options = CaptureOptions::new().on(&t.stream).allow_empty();
        Graph::capture_with(&t.context, options, |_| Ok(exec.update_or_rebuild(&fill)?))?;
        exec.launch(&Stream::new(&t.context)?)?;
        gate.open();
        assert_eq!(state.to_vec()?, [7]);
        Ok(())
    });
}
