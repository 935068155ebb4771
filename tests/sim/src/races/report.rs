//! The list of races that a test reads.

use std::{collections::BTreeSet, ops::Range};

use super::history::{Actor, Mode};

const MAX_REPORTS: usize = 100;

#[derive(Default)]
pub(crate) struct Reports {
    pub(crate) messages: Vec<String>,
    /// The two actors of each, sorted, and its address.
    known: BTreeSet<([Actor; 2], u64)>,
}

fn describe((actor, mode): &(Actor, Mode)) -> String {
    let verb = mode.verb();
    match actor {
        Actor::Kernel(name) => format!("kernel `{name}` {verb}"),
        Actor::Copy => format!("a copy {verb}"),
        Actor::Fill => format!("a fill {verb}"),
    }
}

impl Reports {
    pub(super) fn add(&mut self, mut pair: [(Actor, Mode); 2], bytes: Range<u64>, in_graph: bool) {
        // Which of the two ran first is chance.
        pair.sort();
        if self.messages.len() < MAX_REPORTS
            && self.known.insert((pair.clone().map(|(actor, _)| actor), bytes.start))
        {
            let [first, second] = pair.each_ref().map(describe);
            let (len, address) = (bytes.end - bytes.start, bytes.start);
            let lack = if in_graph {
                "no path of edges joins their nodes"
            } else {
                "nothing orders their streams"
            };
            self.messages
                .push(format!("{first} and {second} {len} bytes at {address:#x}, and {lack}"));
        }
    }
}
