//! A profile in the Trace Event Format, as JSON.

use std::io::{self, BufWriter, Write};

use super::Profile;
use crate::probe::Interval;

fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' | '\0'..' ' => format!("\\u{:04x}", c as u32),
        _ => c.into(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

/// The format counts in microseconds.
fn time(nanoseconds: u64) -> String {
    format!("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000)
}

impl Profile {
    /// Writes each run of each step as JSON that Perfetto and `chrome://tracing` open. One track
    /// has the launches, and steps that overlap have tracks of their own. Of a very long profile it
    /// has about the first million runs.
    pub fn write_trace(&self, out: impl Write) -> io::Result<()> {
        let (mut out, origin) =
            (BufWriter::new(out), self.intervals.first().map_or(0, |it| it.nanoseconds.start));
        let steps = self.steps.iter().map(|it| {
            let (name, number, is_critical) = (quoted(&it.name), it.number(), it.is_critical);
            format!(r#""name":{name},"args":{{"step":"{number}","critical":{is_critical}}}"#)
        });
        let fields = Vec::from_iter(steps.chain([r#""name":"launch""#.into()]));
        writeln!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
        // By track of steps, when it is free again.
        let mut tracks = Vec::new();
        for &Interval { site, ref nanoseconds } in &self.intervals {
            let mut track = 0;
            if site < self.steps.len() {
                track = 1 + tracks.iter().take_while(|&&free| free > nanoseconds.start).count();
                tracks.resize(tracks.len().max(track), 0);
                tracks[track - 1] = nanoseconds.end;
            }
            let (start, length) = (
                time(nanoseconds.start - origin),
                time(nanoseconds.end.saturating_sub(nanoseconds.start)),
            );
            let (thread, fields) = (track + 1, &fields[site]);
            writeln!(
                out,
                r#"{{"ph":"X","pid":1,"tid":{thread},"ts":{start},"dur":{length},{fields}}},"#
            )?;
        }
        for track in 0..=tracks.len() {
            let (thread, name) = (track + 1, if track == 0 { "launches" } else { "steps" });
            writeln!(
                out,
                r#"{{"ph":"M","pid":1,"tid":{thread},"name":"thread_name","args":{{"name":"{name}"}}}},"#
            )?;
        }
        writeln!(
            out,
            r#"{{"ph":"M","pid":1,"name":"process_name","args":{{"name":"replay"}}}}]}}"#
        )?;
        out.flush()
    }
}
