//! Which of the pointers among a kernel's arguments it certainly writes through.
//!
//! `writes.rs` errs towards "written", and this errs the other way. A pointer counts only if the
//! kernel has a store whose address is that pointer plus an offset, whichever instructions gave its
//! registers their values. So one that is only subtracted, selected among others, kept in memory or
//! passed to a function does not. Nor does one that is tested for equality with another, since a
//! compiler may then use either for both. Whether a launch reaches the store is not asked.
//!
//! A register's value changes at most twice, and each instruction has at most two that matter, so
//! the time is linear.

use std::collections::{BTreeSet, HashMap};

use super::{
    outline::Outline,
    statement::{Instruction, Statement, read_body},
    tokens::{Tokens, is_name, offset},
};

/// Eight bytes of a kernel's arguments: the position of a parameter, and an offset within that.
pub(crate) type Word = (usize, usize);

/// What a register holds whenever it has been set.
#[derive(Clone, Copy, PartialEq)]
enum Value {
    Unset,
    /// It is too narrow for an address, or is a product.
    Offset,
    /// An argument, which may be a pointer or a number, plus an offset.
    Argument(Word),
    /// The same, once it has been converted to an address of global memory.
    Pointer(Word),
    Unknown,
}

#[derive(Clone, Copy)]
enum Operand {
    Register(usize),
    Fixed(Value),
}

#[derive(Clone, Copy)]
enum Rule {
    Either,
    Sum,
    Difference,
    ToGlobal,
    /// Any other function, which makes an offset of two offsets.
    Arithmetic,
}

impl Operand {
    fn value(self, registers: &[Value]) -> Value {
        match self {
            Self::Register(register) => registers[register],
            Self::Fixed(value) => value,
        }
    }
}

impl Value {
    fn word(self) -> Option<Word> {
        match self {
            Self::Argument(word) | Self::Pointer(word) => Some(word),
            _ => None,
        }
    }

    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unset, it) | (it, Self::Unset) => it,
            _ if self == other => self,
            _ => Self::Unknown,
        }
    }
}

impl Rule {
    fn apply(self, a: Value, b: Value) -> Value {
        use Value::{Argument, Offset, Pointer, Unknown, Unset};
        match (self, a, b) {
            (Self::Either, ..) => a.or(b),
            (_, Unset, _) | (_, _, Unset) => Unset,
            (Self::ToGlobal, Argument(word), _) => Pointer(word),
            (Self::ToGlobal, ..) => Unknown,
            (Self::Sum | Self::Difference, it, Offset) | (Self::Sum, Offset, it) => it,
            (Self::Sum, it @ Pointer(_), Argument(_))
            | (Self::Sum, Argument(_), it @ Pointer(_)) => it,
            (Self::Arithmetic, Offset, Offset) => Offset,
            _ => Unknown,
        }
    }
}

struct Assignment {
    to: usize,
    rule: Rule,
    from: [Operand; 2],
}

/// Registers of different scopes that share a name count as one.
#[derive(Default)]
struct Kernel<'a> {
    params: HashMap<&'a str, usize>,
    registers: HashMap<&'a str, usize>,
    assignments: Vec<Assignment>,
    /// The register in the address of each store.
    stores: Vec<usize>,
    /// The operands of each test for equality that is wide enough for pointers.
    equalities: Vec<[Operand; 2]>,
}

const WIDE: [&str; 5] = [".u64", ".s64", ".b64", ".f64", ".b128"];

/// The tokens of each operand.
fn split<'a, 'list>(tokens: &'list [&'a str]) -> Vec<&'list [&'a str]> {
    let mut depth = 0i64;
    let ends_operand = |token: &&str| {
        depth += i64::from(matches!(*token, "{" | "[" | "("));
        depth -= i64::from(matches!(*token, "}" | "]" | ")"));
        depth == 0 && *token == ","
    };
    tokens.split(ends_operand).collect()
}

/// The operand that has the address, if the instruction changes what may be global memory.
fn destination<'a, 'list>(
    it: &Instruction<'a, '_>,
    operands: &[&'list [&'a str]],
) -> Option<&'list [&'a str]> {
    let spaces = [".global", ".shared", ".local", ".param"];
    // A copy names the space of its destination first.
    let space = it.modifiers.iter().find(|word| spaces.iter().any(|space| word.starts_with(space)));
    match (it.opcode, operands) {
        _ if space.is_some_and(|&space| space != ".global") => None,
        // These are ways to read a word that other threads write.
        ("atom", [_, _, ["0" | "0f00000000" | "0d0000000000000000"]])
            if it.has(&[".add", ".or", ".xor"]) =>
        {
            None
        }
        ("atom", [_, _, ["0"]]) if it.has(&[".max"]) && it.has(&[".u32", ".u64"]) => None,
        ("atom", [_, _, old, new]) if it.has(&[".cas"]) && old == new => None,
        ("atom", [_, address, ..]) | ("st" | "red", [address, ..]) => Some(address),
        ("wmma", [address, ..]) if it.has(&[".store"]) => Some(address),
        ("cp", [address, ..]) if it.has(&[".bulk"]) && !it.has(&[".prefetch"]) => Some(address),
        _ => None,
    }
}

impl<'a> Kernel<'a> {
    fn register(&mut self, name: &'a str) -> usize {
        let next = self.registers.len();
        *self.registers.entry(name).or_insert(next)
    }

    fn operand(&mut self, tokens: &[&'a str]) -> Operand {
        match *tokens {
            [name] if is_name(name) => Operand::Register(self.register(name)),
            [number] | ["-", number] if !is_name(number) => Operand::Fixed(Value::Offset),
            _ => Operand::Fixed(Value::Unknown),
        }
    }

    /// The word that an address such as `[name+8]` stands for.
    fn word(&self, address: &[&str]) -> Option<Word> {
        let (name, offset) = match *address {
            ["[", name, "]"] => (name, 0),
            ["[", name, "+", offset, "]"] => (name, Tokens { rest: offset }.number()?),
            _ => return None,
        };
        Some((*self.params.get(name)?, offset as usize))
    }

    /// How an instruction with one result computes that from `sources`.
    fn rule(&mut self, it: &Instruction<'a, '_>, sources: &[&[&'a str]]) -> (Rule, [Operand; 2]) {
        let fixed = |value| (Rule::Either, [Operand::Fixed(value); 2]);
        let (rule, a, b) = match (it.opcode, sources) {
            ("call", _) => return fixed(Value::Unknown),
            ("mul" | "mad", _) if sources.iter().take(2).any(|&factor| factor == ["-", "1"]) => {
                return fixed(Value::Unknown);
            }
            ("mad", [_, _, addend]) if it.has(&WIDE) || it.has(&[".wide"]) => {
                (Rule::Either, addend, addend)
            }
            _ if !it.has(&WIDE) => return fixed(Value::Offset),
            ("mul" | "shl", _) => return fixed(Value::Offset),
            ("cvt", _) if it.has(&[".u32", ".s32", ".u16", ".s16", ".u8", ".s8"]) => {
                return fixed(Value::Offset);
            }
            ("cvta", [a]) if it.has(&[".global"]) && it.has(&[".to"]) => (Rule::ToGlobal, a, a),
            ("cvta", [a]) if it.has(&[".global"]) => (Rule::Either, a, a),
            ("mov", [a]) => (Rule::Either, a, a),
            ("selp", [a, b, _]) => (Rule::Either, a, b),
            ("add", [a, b]) => (Rule::Sum, a, b),
            ("sub", [a, b]) => (Rule::Difference, a, b),
            ("neg" | "not" | "abs", [a]) => (Rule::Arithmetic, a, a),
            ("and" | "or" | "xor" | "shr" | "div" | "rem" | "min" | "max", [a, b]) => {
                (Rule::Arithmetic, a, b)
            }
            _ => return fixed(Value::Unknown),
        };
        (rule, [self.operand(a), self.operand(b)])
    }

    fn note(&mut self, it: &Instruction<'a, '_>) {
        let operands = split(it.operands);
        if let Some(&(["[", base, "]"] | ["[", base, "+" | "-", .., "]"])) =
            destination(it, &operands)
        {
            let register = self.register(base);
            self.stores.push(register);
        }
        let Some((&results, sources)) = operands.split_first() else { return };
        if results.first() == Some(&"[") {
            return;
        }
        if let ("setp" | "set", [a, b, ..]) = (it.opcode, sources)
            && it.has(&[".eq", ".ne"])
            && it.has(&WIDE)
        {
            let sides = [self.operand(a), self.operand(b)];
            self.equalities.push(sides);
        }
        let loads_words = it.loads_param() && it.has(&WIDE) && !it.has(&[".b128"]);
        let first = sources.first().filter(|_| loads_words).and_then(|address| self.word(address));
        for (index, name) in results.iter().filter(|token| is_name(token)).enumerate() {
            let fixed = |value| (Rule::Either, [Operand::Fixed(value); 2]);
            let (rule, from) = match first {
                Some((param, offset)) => fixed(Value::Argument((param, offset + 8 * index))),
                None if results.len() == 1 => self.rule(it, sources),
                None if it.opcode == "call" || it.has(&WIDE) => fixed(Value::Unknown),
                None => fixed(Value::Offset),
            };
            let to = self.register(name);
            self.assignments.push(Assignment { to, rule, from });
        }
    }

    /// The value of each register. A name that nothing sets is that of a variable or of a special
    /// register.
    fn values(&self) -> Vec<Value> {
        let mut values = vec![Value::Unknown; self.registers.len()];
        let mut readers = vec![Vec::new(); values.len()];
        for assignment in &self.assignments {
            values[assignment.to] = Value::Unset;
            for operand in assignment.from {
                if let Operand::Register(register) = operand {
                    readers[register].push(assignment);
                }
            }
        }
        let mut pending = Vec::from_iter(self.assignments.iter().rev());
        while let Some(&Assignment { to, rule, from }) = pending.pop() {
            let [a, b] = from.map(|operand| operand.value(&values));
            let new = values[to].or(rule.apply(a, b));
            if new != values[to] {
                values[to] = new;
                pending.extend(&readers[to]);
            }
        }
        values
    }
}

/// Those words in order, given the text of one kernel.
pub(crate) fn written_pointers(text: &str) -> Option<Vec<Word>> {
    let entry = Outline::of(text)?.entries.pop()?;
    let params = entry.params.iter().copied().zip(0..).collect();
    let mut kernel = Kernel { params, ..Kernel::default() };
    let body = &mut Tokens { rest: &text[offset(text, entry.brace) + 1..] };
    read_body(body, |statement| match statement {
        Statement::Instruction(instruction) => kernel.note(&instruction),
        // It may hide a parameter.
        Statement::Directive(tokens) => {
            tokens.iter().for_each(|name| _ = kernel.params.remove(name))
        }
    })?;
    let values = kernel.values();
    let mut words = BTreeSet::from_iter(kernel.stores.iter().filter_map(|&it| values[it].word()));
    for sides in &kernel.equalities {
        let sides @ [a, b] = sides.map(|side| side.value(&values));
        if a.word() != b.word() && !sides.contains(&Value::Offset) {
            sides.iter().filter_map(|side| side.word()).for_each(|word| _ = words.remove(&word));
        }
    }
    Some(words.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::{Word, written_pointers};

    /// `a` is the first parameter, and `b` and `c` are in the second. `i` is an index.
    fn written(code: &str) -> Vec<Word> {
        let start = ".entry k(.param .u64 p, .param .b8 q[32]) { ld.param.u64 a, [p]; \
            ld.param.v2.u64 {b, c}, [q+16]; mov.u32 t, %tid.x; mul.wide.u32 i, t, 4;";
        written_pointers(&format!("{start} {code} }}")).unwrap()
    }

    #[test]
    fn a_pointer_plus_an_offset_in_the_address_of_a_store_is_written() {
        let (a, b, c) = ((0, 0), (1, 16), (1, 24));
        let cases: [(&str, &[Word]); 11] = [
            (
                "setp.eq.s64 t, a, 0; setp.lt.u64 t, a, b; add.s64 x, a, i; setp.ne.s64 t, x, a; st.u8 [a], 0;",
                &[a],
            ),
            ("st.u8 [c], 0; @t st.global.u8 [a+-4], 0; st.u8 [c+1], 0;", &[a, c]),
            ("cvta.to.global.u64 x, b; add.s64 y, i, x; red.global.add.u32 [y], 1;", &[b]),
            ("mov.u64 x, a; L: atom.add.u32 y, [x], 1; add.s64 x, x, i; bra L;", &[a]),
            ("ld.u64 x, [b]; shl.b64 y, x, 2; sub.s64 z, a, y; st.u64 [z], c;", &[a]),
            ("mad.lo.s64 x, b, i, a; st.u8 [x], 0;", &[a]),
            ("mad.wide.u32 x, t, 4, a; st.u8 [x], 0;", &[a]),
            ("cvta.to.global.u64 x, a; add.s64 y, x, b; st.global.u8 [y], 0;", &[a]),
            ("add.s64 x, a, 8; selp.b64 y, x, a, t; st.u8 [y], 0;", &[a]),
            ("cp.async.bulk.global.shared::cta.bulk_group [b], [s], 16;", &[b]),
            ("wmma.store.d.sync.aligned.row.m16n16k16.f32 [c], {x, y}, t;", &[c]),
        ];
        for (code, expected) in cases {
            assert_eq!(written(code), expected, "{code}");
        }
    }

    #[test]
    fn a_pointer_that_may_be_only_read_is_not_written() {
        for code in [
            "selp.b64 x, a, b, t; st.u8 [x], 0;",
            "mov.u64 x, a; @t mov.u64 x, b; st.u8 [x], 0;",
            "ld.u8 x, [a]; ld.u64 a, [b]; st.u8 [a], x;",
            "sub.s64 x, b, a; add.s64 y, a, x; st.u8 [y], 0;",
            "neg.s64 x, c; add.s64 y, x, b; add.s64 z, y, a; st.u8 [z], 0;",
            "setp.eq.s64 t, a, b; @t st.u8 [a], 0;",
            "add.s64 x, a, b; st.u8 [x], 0;",
            "mov.u64 x, table; add.s64 y, x, a; st.u8 [y], 0;",
            "cvt.u32.u64 x, a; cvt.u64.u32 y, x; st.u8 [y], 0;",
            "st.shared.u64 [s], a; st.shared::cta.u8 [b], 0; st.local.u8 [c], 0;",
            "call (a, b), f, (c); st.u8 [a], 0; st.u8 [b], 0;",
            "atom.add.u32 x, [a], 0; atom.cas.b32 x, [b], y, y;",
            "cp.async.bulk.shared::cluster.global [s], [a], 16, [m]; cp.async.bulk.prefetch.L2.global [b], 16;",
            "{ .param .b64 p; call (p), f; ld.param.u64 x, [p]; } st.u8 [x], 0;",
        ] {
            assert_eq!(written(code), [], "{code}");
        }
    }

    #[test]
    fn a_long_chain_of_registers_in_any_order_takes_linear_time() {
        const COUNT: usize = 100_000;
        let sums = (0..COUNT).rev().map(|at| format!("add.s64 r{}, r{at}, i;", at + 1));
        let code = format!("st.u8 [r{COUNT}], 0; {} mov.u64 r0, a;", String::from_iter(sums));
        assert_eq!(written(&code), [(0, 0)]);
    }
}
