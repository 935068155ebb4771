//! What the instructions of a kernel do that decides whether it may start early, or let others.

use super::statement::Instruction;

#[derive(Default)]
pub(super) struct Code<'a> {
    /// The tokens that mark a load as one of memory that does not change. ptxas may move that above a wait.
    pub(super) noncoherent: Vec<&'a str>,
    /// Whether it reads constant memory or a texture, which are taken not to change either.
    pub(super) is_cached: bool,
    /// Whether it has a `griddepcontrol` of either kind.
    pub(super) has_control: bool,
    pub(super) has_wait: bool,
    /// Whether every thread waits before it touches memory. It is `None` until an instruction settles that.
    pub(super) waits_first: Option<bool>,
    /// Whether it may wait for another kernel to store something.
    pub(super) may_poll: bool,
    /// Whether it may rely on the threads of a warp to run in lockstep.
    pub(super) may_need_lockstep: bool,
    pub(super) has_call: bool,
}

impl<'a> Code<'a> {
    pub(super) fn note(&mut self, it: &Instruction<'a, '_>) {
        let mut is_wait = false;
        match it.opcode {
            "griddepcontrol" => (self.has_control, is_wait) = (true, it.has(&[".wait"])),
            "ld" => {
                self.noncoherent.extend(it.modifiers.iter().filter(|&&word| word == ".nc"));
                self.is_cached |= it.has(&[".const"]);
                self.may_poll |=
                    it.has(&[".volatile", ".relaxed", ".acquire", ".cv"]) && !it.has(&[".shared"]);
                self.may_need_lockstep |= it.has(&[".volatile"]);
            }
            "ldu" => self.noncoherent.push(it.opcode),
            "cvta" => self.is_cached |= it.has(&[".const"]),
            "tex" | "tld4" | "suld" => self.is_cached = true,
            "atom" => self.may_poll |= !it.has(&[".shared"]),
            "membar" | "fence" => self.may_poll |= it.has(&[".gl", ".gpu", ".sys"]),
            "multimem" => self.may_poll = true,
            "shfl" | "vote" => self.may_need_lockstep |= !it.has(&[".sync"]),
            "activemask" => self.may_need_lockstep = true,
            "call" => self.has_call = true,
            _ => {}
        }
        self.has_wait |= is_wait;
        if self.waits_first.is_none() {
            let leaves = matches!(it.opcode, "bra" | "brx" | "call" | "ret" | "exit");
            let settles = is_wait || leaves || it.touches_memory() && !it.loads_param();
            self.waits_first = settles.then_some(is_wait && !it.is_predicated);
        }
    }
}
