//! Loads, stores, atomics and conversions of addresses.

use super::{
    Decoder,
    float::each_element,
    integer::{greatest, least},
    scopes::Symbol,
    statement::{Modifiers, Operand, Statement},
};
use crate::ptx::{
    code::*,
    number::{Format, NEAREST, Type},
};

const SPACES: [(&str, Space); 8] = [
    (".global", Space::Global),
    (".const", Space::Global),
    (".shared", Space::Shared),
    (".shared::cta", Space::Shared),
    (".local", Space::Local),
    (".param", Space::Param),
    (".param::entry", Space::Param),
    (".param::func", Space::Param),
];

/// Each access is as strongly ordered as any of these asks.
pub(super) const ORDERS: [&str; 6] =
    [".volatile", ".relaxed", ".acquire", ".release", ".acq_rel", ".sc"];
pub(super) const SCOPES: [&str; 5] = [".cta", ".cluster", ".gpu", ".gl", ".sys"];

/// Takes what only concerns caches and ordering, and tells whether a load with these may be one that polls.
fn take_hints(modifiers: &mut Modifiers<'_>) -> bool {
    let is_hint = |it: &str| {
        (it.starts_with(".L1::") || it.starts_with(".L2::") && it != ".L2::cache_hint")
            .then_some(())
    };
    while modifiers.take_with(is_hint).is_some() {}
    modifiers.take_all(&[".weak", ".nc", ".ca", ".cs", ".lu", ".wb", ".wt"]);
    modifiers.take_all(&SCOPES);
    modifiers.take_all(&ORDERS) | modifiers.take_all(&[".cg", ".cv"])
}

/// What makes a generic address of one in this space.
fn window(space: Space) -> u64 {
    match space {
        Space::Shared => SHARED,
        Space::Local => LOCAL,
        _ => 0,
    }
}

fn update(modifiers: &mut Modifiers<'_>, ty: Type, space: Space) -> Option<Scalar<3>> {
    if let Some(format) = ty.format {
        modifiers.take(".noftz");
        let flushes = format == Format::F32 && space != Space::Shared;
        let add: Scalar<3> = Box::new(move |[old, value, _]| {
            let [a, b] = [old, value].map(|it| format.decode(format.flush(flushes, it)));
            format.flush(flushes, format.encode(a + b, NEAREST))
        });
        return modifiers.take(".add").then(|| each_element(ty, add));
    }
    let f = modifiers.pick::<fn(Type, [u64; 3]) -> u64>(&[
        (".add", |_, [old, value, _]| old.wrapping_add(value)),
        (".and", |_, [old, value, _]| old & value),
        (".or", |_, [old, value, _]| old | value),
        (".xor", |_, [old, value, _]| old ^ value),
        (".min", |ty, [old, value, _]| least(ty, old, value)),
        (".max", |ty, [old, value, _]| greatest(ty, old, value)),
        (".exch", |_, [_, value, _]| value),
        (".cas", |_, [old, expected, new]| if old == expected { new } else { old }),
        (".inc", |_, [old, limit, _]| if old >= limit { 0 } else { old + 1 }),
        (".dec", |_, [old, limit, _]| if old == 0 || old > limit { limit } else { old - 1 }),
    ])?;
    Some(Box::new(move |operands| f(ty, operands.map(|it| it & ty.mask()))))
}

impl<'a> Decoder<'a> {
    fn access_in(&mut self, space: Space, address: &Operand<'a>, ty: Type) -> Option<Access> {
        let Operand::Address(address) = address else { return None };
        let (base, offset) = match **address {
            Operand::Name(name, displacement) => {
                let (base, offset, home) = self.locate(name)?;
                let window = home.filter(|_| space == Space::Generic).map_or(0, window);
                (base, (window + offset).wrapping_add(displacement))
            }
            _ => (self.source(address, Type::U64)?, 0),
        };
        Some(Access { space, base, offset, ty, may_poll: false })
    }

    /// Takes the modifiers of an access to `count` elements.
    fn access(
        &mut self,
        modifiers: &mut Modifiers<'_>,
        address: &Operand<'a>,
        count: usize,
    ) -> Option<Access> {
        let space = modifiers.pick(&SPACES).unwrap_or(Space::Generic);
        let stated = modifiers.pick(&[(".v2", 2), (".v4", 4), (".v8", 8)]).unwrap_or(1);
        let ty = modifiers.ty().filter(|ty| stated == count && count * ty.bytes() <= 32)?;
        Some(Access { may_poll: take_hints(modifiers), ..self.access_in(space, address, ty)? })
    }

    /// Where an access lies among the kernel's arguments, if it names one and stays within it.
    fn argument_offset(&mut self, address: &Operand<'a>, len: usize) -> Option<usize> {
        let Operand::Address(address) = address else { return None };
        let Operand::Name(name, displacement) = **address else { return None };
        let Symbol::Argument(range) = self.scopes.find(name)? else { return None };
        let start = range.start.checked_add(displacement.try_into().ok()?)?;
        (start.checked_add(len)? <= range.end).then_some(start)
    }

    pub(super) fn load(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let [to, address] = &s.operands[..] else { return None };
        let to: Vec<_> =
            to.elements().iter().map(|it| self.destination(it)).collect::<Option<_>>()?;
        let access = self.access(&mut s.modifiers, address, to.len())?;
        let size = access.ty.bytes();
        match self.argument_offset(address, to.len() * size) {
            Some(start) => (0..).zip(to).try_for_each(|(index, to)| {
                self.emit(Op::Argument(to, access.ty, start + index * size))
            }),
            None => self.emit(Op::Load(access, to)),
        }
    }

    pub(super) fn store(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let [address, from] = &s.operands[..] else { return None };
        let access = self.access(&mut s.modifiers, address, from.elements().len())?;
        let from =
            from.elements().iter().map(|it| self.source(it, access.ty)).collect::<Option<_>>()?;
        self.emit(Op::Store(access, from))
    }

    pub(super) fn atomic(&mut self, s: &mut Statement<'a>) -> Option<()> {
        let (to, rest) = match (s.opcode, &s.operands[..]) {
            ("atom", [to, rest @ ..]) => (self.destination(to)?, rest),
            (_, all) => (SINK, all),
        };
        let (address, values) = rest.split_first()?;
        let access = self.access(&mut s.modifiers, address, 1)?;
        let operands = match values {
            [value] => [self.source(value, access.ty)?; 2],
            _ => self.sources(values, access.ty)?,
        };
        let update = update(&mut s.modifiers, access.ty, access.space)?;
        self.emit(Op::Atomic { access, to, operands, update })
    }

    /// A copy from global to shared memory ends at once, so there is never one to wait for.
    pub(super) fn copy_async(&mut self, s: &mut Statement<'a>) -> Option<()> {
        s.modifiers.take(".async").then_some(())?;
        if s.modifiers.take_all(&[".commit_group", ".wait_group", ".wait_all"]) {
            return Some(());
        }
        take_hints(&mut s.modifiers);
        let spaces = [s.modifiers.pick(&SPACES)?, s.modifiers.pick(&SPACES)?];
        let [to, from, sizes @ ..] = &s.operands[..] else { return None };
        let size = |operand: &Operand<'_>| match operand {
            Operand::Literal(literal) => {
                literal.bits(Type::U32).filter(|it| [4, 8, 16].contains(it))
            }
            _ => None,
        };
        let bytes =
            size(sizes.first()?).filter(|&it| sizes.iter().all(|other| size(other) == Some(it)))?;
        let words = Vec::from_iter(self.temporaries.by_ref().take(bytes as usize / 4));
        let (to, from) = (
            self.access_in(spaces[0], to, Type::U32)?,
            self.access_in(spaces[1], from, Type::U32)?,
        );
        self.emit(Op::Load(from, words.clone())).and(self.emit(Op::Store(to, words)))
    }

    pub(super) fn convert_address(&mut self, s: &mut Statement<'a>) -> Option<()> {
        if s.opcode == "isspacep" {
            // Constant memory cannot be told from global memory.
            (!s.modifiers.take(".const")).then_some(())?;
            let space = s.modifiers.pick(&SPACES)?;
            return self.apply_rare(s, Type::U64, move |[address]| {
                match window_of(address) {
                    SHARED => space == Space::Shared,
                    LOCAL => space == Space::Local,
                    ARGUMENTS => matches!(space, Space::Param | Space::Global),
                    _ => space == Space::Global,
                }
                .into()
            });
        }
        let (window, ty) = (window(s.modifiers.pick(&SPACES)?), s.modifiers.ty()?);
        let offset = if s.modifiers.take(".to") { window.wrapping_neg() } else { window };
        (ty.bits == 64).then_some(())?;
        self.apply(s, ty, move |[address]| address.wrapping_add(offset))
    }
}
