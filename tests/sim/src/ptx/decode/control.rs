//! Branches, calls, barriers, and what the lanes of a warp do together.

use std::ops::Range;

use super::{
    Decoder,
    memory::{ORDERS, SCOPES},
    scopes::Symbol,
    statement::{Operand, Statement},
};
use crate::ptx::{code::*, number::Type};

impl<'a> Decoder<'a> {
    pub(super) fn control(&mut self, s: &mut Statement<'a>) -> Option<()> {
        s.modifiers.take(".uni");
        let control = match (s.opcode, &s.operands[..]) {
            ("bra", &[Operand::Name(label, 0)]) => Control::Branch(self.jump_to(label)),
            ("brx", [index, Operand::Name(list, 0)]) if s.modifiers.take(".idx") => {
                let Symbol::Targets(labels) = self.scopes.find(list)?.clone() else { return None };
                Control::Switch(self.source(index, Type::U32)?, labels)
            }
            ("ret", []) => Control::Return,
            ("exit", []) => Control::Exit,
            ("trap", []) => Control::Trap,
            ("nanosleep", [time]) => Control::Sleep(self.source(time, s.modifiers.ty()?)?),
            ("activemask", [to]) => {
                let to = s.modifiers.ty().and(self.destination(to))?;
                return self.emit(Op::Special(to, Special::ActiveMask));
            }
            ("membar" | "fence", []) => {
                s.modifiers.take_all(&ORDERS);
                return s.modifiers.take_all(&SCOPES).then(|| self.emit(Op::Fence))?;
            }
            // No kernel starts before those that it depends on have ended.
            ("griddepcontrol", []) => {
                return s.modifiers.take_all(&[".wait", ".launch_dependents"]).then_some(());
            }
            ("pmevent" | "prefetch" | "prefetchu", [_]) => {
                s.modifiers.take_all(&[".mask", ".global", ".local", ".L1", ".L2"]);
                return Some(());
            }
            _ => return None,
        };
        self.emit(Op::Control(control))
    }

    fn params(&mut self, list: &[Operand<'a>]) -> Option<Vec<Range<usize>>> {
        let param = |operand: &Operand<'a>| {
            let &Operand::Name(name, 0) = operand else { return None };
            let Symbol::Param(range) = self.scopes.find(name)? else { return None };
            Some(range.clone())
        };
        list.iter().map(param).collect()
    }

    pub(super) fn call(&mut self, s: &mut Statement<'a>) -> Option<()> {
        s.modifiers.take(".uni");
        let (results, rest) = match &s.operands[..] {
            [Operand::List(results), rest @ ..] => (self.params(results)?, rest),
            all => (Vec::new(), all),
        };
        let (name, args) = match *rest {
            [Operand::Name(name, 0), Operand::List(ref args), ..] => (name, self.params(args)?),
            [Operand::Name(name, 0), ..] => (name, Vec::new()),
            _ => return None,
        };
        let callee = match (self.outline.function_indices.get(name), name, args.len()) {
            (Some(&index), ..) => {
                self.wanted.push(index);
                Callee::Function(index)
            }
            (_, "cudaGraphSetConditional", 2) => Callee::SetConditional,
            (_, "vprintf", 2) => Callee::Print,
            (_, "__assertfail", 5) => Callee::FailAssertion,
            _ => {
                let pointer = self.register(name)?;
                self.wanted.extend(0..self.outline.functions.len());
                Callee::Pointer(pointer)
            }
        };
        self.emit(Op::Control(Control::Call(Call { callee, args, results })))
    }

    pub(super) fn barrier(&mut self, s: &mut Statement<'a>) -> Option<()> {
        use BarrierKind::*;
        if s.modifiers.take(".warp") {
            return self.collective(s);
        }
        s.modifiers.take_all(&[".cta", ".aligned"]);
        let (kind, to, vote, rest) = match &s.operands[..] {
            [to, rest @ .., vote] if s.modifiers.take(".red") => {
                s.modifiers.ty()?;
                let kind = s.modifiers.pick(&[(".popc", Count), (".and", All), (".or", Any)])?;
                (kind, self.destination(to)?, self.source(vote, Type::PRED)?, rest)
            }
            all => (s.modifiers.pick(&[(".sync", Sync), (".arrive", Arrive)])?, SINK, SINK, all),
        };
        let (id, threads) = match rest {
            [id] => (id, None),
            [id, threads] => (id, Some(self.source(threads, Type::U32)?)),
            _ => return None,
        };
        let id = self.source(id, Type::U32)?;
        self.emit(Op::Control(Control::Barrier(Barrier { kind, id, threads, vote, to })))
    }

    pub(super) fn collective(&mut self, s: &mut Statement<'a>) -> Option<()> {
        use CollectiveKind::*;
        let (members, rest) = s.operands.split_last().filter(|_| s.modifiers.take(".sync"))?;
        let members = self.source(members, Type::U32)?;
        let mut it = Collective {
            kind: Sync,
            members,
            value: SINK,
            ty: Type::U32,
            route: [SINK; 2],
            to: [SINK; 2],
        };
        let kinds: &[_] = match s.opcode {
            "shfl" => &[(".up", Up), (".down", Down), (".bfly", Butterfly), (".idx", Index)],
            "vote" => &[(".all", All), (".any", Any), (".uni", Uniform), (".ballot", Ballot)],
            "match" => &[(".any", MatchAny), (".all", MatchAll)],
            "redux" => &[
                (".add", Add),
                (".min", Min),
                (".max", Max),
                (".and", And),
                (".or", Or),
                (".xor", Xor),
            ],
            _ => {
                return rest.is_empty().then(|| self.emit(Op::Control(Control::Collective(it))))?;
            }
        };
        let [to, value, route @ ..] = rest else { return None };
        (it.kind, it.ty) =
            (s.modifiers.pick(kinds)?, s.modifiers.ty().filter(|ty| ty.format.is_none())?);
        (it.to, it.value) = (self.destinations(to)?, self.source(value, it.ty)?);
        match s.opcode {
            "shfl" => it.route = self.sources(route, Type::U32)?,
            _ if !route.is_empty() => return None,
            "vote" => it.ty = Type::PRED,
            _ => {}
        }
        self.emit(Op::Control(Control::Collective(it)))
    }
}
