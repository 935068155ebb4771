//! Which of a kernel's parameters it never writes through.
//!
//! A register may hold a parameter's pointer if any instruction computes it from one that may. A
//! parameter counts as written if such a register is anywhere in a store, a call or another
//! instruction with an address that is not known only to read. That covers a pointer that is
//! stored, and used once it has been loaded again. It also counts as written if its own address is
//! taken.

use std::collections::HashMap;

use super::{
    outline::Outline,
    statement::{Instruction, Statement, read_body},
    tokens::{Tokens, is_name, offset},
};

/// Registers and parameters by name. Those of different scopes that share a name count as one.
#[derive(Default)]
struct Flow<'a> {
    /// What each is computed from. A result of several registers is computed from a place of its
    /// own.
    sources: Vec<Vec<usize>>,
    places: HashMap<&'a str, usize>,
    /// The first places are those of the parameters.
    params: usize,
    written: Vec<usize>,
}

impl<'a> Flow<'a> {
    fn add(&mut self, sources: Vec<usize>) -> usize {
        self.sources.push(sources);
        self.sources.len() - 1
    }

    fn places(&mut self, tokens: &[&'a str]) -> Vec<usize> {
        let place = |&name: &&'a str| match self.places.get(name) {
            Some(&place) => place,
            None => {
                let place = self.add(Vec::new());
                *self.places.entry(name).or_insert(place)
            }
        };
        tokens.iter().filter(|token| is_name(token)).map(place).collect()
    }

    fn note(&mut self, it: &Instruction<'a, '_>) {
        let mut depth = 0;
        let first_end = it.operands.iter().position(|&token| {
            depth += i64::from(matches!(token, "{" | "[")) - i64::from(matches!(token, "}" | "]"));
            depth == 0 && token == ","
        });
        let (first, rest) = it.operands.split_at(first_end.unwrap_or(it.operands.len()));
        let written = match it.opcode {
            "call" => it.operands,
            _ if it.loads_param() || !it.touches_memory() => {
                let sources = self.places(rest);
                self.written
                    .extend(sources.iter().filter(|&&at| at < self.params && !it.loads_param()));
                let result = self.add(sources);
                return self.places(first).into_iter().for_each(|to| self.sources[to].push(result));
            }
            "ld" | "ldu" | "ldmatrix" | "prefetch" | "prefetchu" => return,
            "wmma" if it.has(&[".load"]) => return,
            // The destination of a copy is its first operand.
            "cp" => first,
            _ => it.operands,
        };
        let places = self.places(written);
        self.written.extend(places);
    }
}

/// Their positions, given the text of one kernel. A parameter that holds no pointer can be among
/// them or not.
pub(crate) fn unwritten_params(text: &str) -> Option<Vec<usize>> {
    let (entry, mut flow) = (Outline::of(text)?.entries.pop()?, Flow::default());
    let params = flow.places(&entry.params);
    flow.params = flow.sources.len();
    let body = &mut Tokens { rest: &text[offset(text, entry.brace) + 1..] };
    read_body(body, |statement| {
        if let Statement::Instruction(instruction) = statement {
            flow.note(&instruction);
        }
    })?;
    let mut is_written = vec![false; flow.sources.len()];
    while let Some(place) = flow.written.pop() {
        is_written[place] = true;
        flow.written.append(&mut flow.sources[place]);
    }
    Some((0..params.len()).filter(|&index| !is_written[params[index]]).collect())
}
