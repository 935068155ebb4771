//! A profile as a table.

use std::{fmt, time::Duration};

use super::{Profile, StepTime};

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

impl StepTime {
    /// Such as `s3`, or `s3.14` for a node of a block.
    pub(super) fn number(&self) -> String {
        format!("s{}{}", self.step, self.node.map(|node| format!(".{node}")).unwrap_or_default())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |steps: &mut dyn Iterator<Item = &StepTime>| {
            microseconds(steps.map(|it| it.total).sum())
        };
        let (all, critical) =
            (sum(&mut self.steps.iter()), sum(&mut self.steps.iter().filter(|it| it.is_critical)));
        writeln!(
            f,
            "  {:<8}{:>10}{:>13}{:>11}{:>8}  name",
            "step", "runs", "total (µs)", "mean (µs)", "share"
        )?;
        for step in &self.steps {
            let (total, mean) = (microseconds(step.total), microseconds(step.mean()));
            let (mark, share) = (
                if step.is_critical { '*' } else { ' ' },
                100.0 * total / all.max(f64::MIN_POSITIVE),
            );
            let (number, runs, name) =
                (step.number(), step.runs, step.name.replace(char::is_control, " "));
            writeln!(
                f,
                "{mark} {number:<8}{runs:>10}{total:>13.1}{mean:>11.2}{share:>7.1}%  {name}"
            )?;
        }
        let (launches, elapsed) = (self.launches, microseconds(self.elapsed));
        let noun = if launches == 1 { "launch" } else { "launches" };
        write!(
            f,
            "{launches} {noun} took {elapsed:.1} µs while timed; the steps took {all:.1} µs, "
        )?;
        write!(f, "and {critical:.1} µs of that is on the critical path (*)")?;
        if !self.has_all_intervals {
            write!(f, "\nthe trace has only the first {} runs", self.intervals.len())?;
        }
        Ok(())
    }
}
