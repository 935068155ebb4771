//! What the instructions of a function do that decides whether a kernel may start early, or let
//! others.

use super::{statement::Instruction, tokens::is_name};

#[derive(Clone, Copy)]
pub(super) enum Trait {
    /// It loads memory that is taken not to change. ptxas may move that above a wait.
    Noncoherent,
    /// It reads constant memory or a texture, which are taken not to change either.
    Cached,
    /// It has a `griddepcontrol` of either kind.
    Control,
    Wait,
    /// It may wait for another kernel to store something.
    Poll,
    /// It may rely on the threads of a warp to run in lockstep.
    Lockstep,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Traits(u8);

impl Traits {
    pub(super) fn has(self, it: Trait) -> bool {
        self.0 >> it as u8 & 1 == 1
    }

    fn add_if(&mut self, it: Trait, holds: bool) {
        self.0 |= u8::from(holds) << it as u8;
    }

    pub(super) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(super) fn without(self, it: Trait) -> Self {
        Self(self.0 & !(1 << it as u8))
    }
}

#[derive(Default)]
pub(super) struct Code<'a> {
    /// Once the whole module has been read, a kernel also has those of the functions that it can
    /// reach.
    pub(super) traits: Traits,
    /// The tokens that make its own loads noncoherent.
    pub(super) noncoherent: Vec<&'a str>,
    /// Whether every thread waits before it touches memory. It is `None` until an instruction
    /// settles that.
    pub(super) waits_first: Option<bool>,
    /// The function or the register of each call.
    pub(super) callees: Vec<&'a str>,
    /// Whether it declares any in global memory.
    pub(super) has_variables: bool,
}

impl<'a> Code<'a> {
    pub(super) fn note(&mut self, it: &Instruction<'a, '_>) {
        let (traits, is_wait) =
            (&mut self.traits, it.opcode == "griddepcontrol" && it.has(&[".wait"]));
        match it.opcode {
            "griddepcontrol" => traits.add_if(Trait::Control, true),
            "ld" | "ldu" => {
                let words = it.modifiers.iter().chain([&it.opcode]);
                self.noncoherent.extend(words.filter(|&&word| word == ".nc" || word == "ldu"));
                let is_fresh = it.has(&[".volatile", ".relaxed", ".acquire", ".cv"]);
                traits.add_if(Trait::Noncoherent, !self.noncoherent.is_empty());
                traits.add_if(Trait::Cached, it.has(&[".const"]));
                traits.add_if(Trait::Poll, is_fresh && !it.has(&[".shared"]));
                traits.add_if(Trait::Lockstep, it.has(&[".volatile"]));
            }
            "cvta" => traits.add_if(Trait::Cached, it.has(&[".const"])),
            "tex" | "tld4" | "suld" => traits.add_if(Trait::Cached, true),
            "atom" | "multimem" => traits.add_if(Trait::Poll, !it.has(&[".shared"])),
            "membar" | "fence" => traits.add_if(Trait::Poll, it.has(&[".gl", ".gpu", ".sys"])),
            "shfl" | "vote" | "activemask" => traits.add_if(Trait::Lockstep, !it.has(&[".sync"])),
            "call" => {
                // Its results come first, in parentheses.
                let has_results = it.operands.first() == Some(&"(");
                let rest = it.operands.iter().skip_while(|&&token| has_results && token != ")");
                self.callees.extend(rest.copied().find(|token| is_name(token)));
            }
            _ => {}
        }
        traits.add_if(Trait::Wait, is_wait);
        if self.waits_first.is_none() {
            let leaves = matches!(it.opcode, "bra" | "brx" | "call" | "ret" | "exit");
            let settles = is_wait || leaves || it.touches_memory() && !it.loads_param();
            self.waits_first = settles.then_some(is_wait && !it.is_predicated);
        }
    }
}
