//! One statement, split into its opcode, modifiers and operands.

use crate::ptx::{
    number::{Literal, Round, Type},
    tokens::Tokens,
};

#[derive(Clone)]
pub(super) enum Operand<'a> {
    Literal(Literal),
    /// With a displacement.
    Name(&'a str, u64),
    /// As in `%tid.x`.
    Component(&'a str, &'a str),
    Not(&'a str),
    /// Two results, as in `p|q`.
    Pair(&'a str, &'a str),
    Address(Box<Self>),
    /// In braces or, for a call, in parentheses.
    List(Vec<Self>),
}

impl<'a> Operand<'a> {
    fn parse(tokens: &mut Tokens<'a>) -> Option<Self> {
        if tokens.eat("[") {
            let address = Self::parse_plain(tokens)?;
            tokens.expect("]").map(|()| Self::Address(address.into()))
        } else if tokens.eat("{") {
            tokens.list("}", Self::parse_plain).map(Self::List)
        } else if tokens.eat("(") {
            tokens.list(")", Self::parse_plain).map(Self::List)
        } else {
            Self::parse_plain(tokens)
        }
    }

    fn parse_plain(tokens: &mut Tokens<'a>) -> Option<Self> {
        if tokens.eat("!") {
            return tokens.name().map(Self::Not);
        }
        let Some(name) = tokens.name() else { return tokens.literal().map(Self::Literal) };
        Some(match tokens.next_if(|token| token.starts_with('.')) {
            Some(component) => Self::Component(name, component),
            None if tokens.eat("|") => Self::Pair(name, tokens.name()?),
            None => Self::Name(name, tokens.displacement()?),
        })
    }

    /// Those of a list, or else itself.
    pub(super) fn elements(&self) -> &[Self] {
        match self {
            Self::List(elements) => elements,
            _ => std::slice::from_ref(self),
        }
    }
}

/// Those that are still to be understood. A statement is supported only if none is left over.
pub(super) struct Modifiers<'a>(Vec<&'a str>);

impl Modifiers<'_> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the first that means something to `read`.
    pub(super) fn take_with<T>(&mut self, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, value) = (0..).zip(&self.0).find_map(|(index, it)| Some((index, read(it)?)))?;
        self.0.remove(index);
        Some(value)
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take_with(|it| choices.iter().find(|(name, _)| *name == it).map(|&(_, value)| value))
    }

    pub(super) fn take(&mut self, name: &str) -> bool {
        self.pick(&[(name, ())]).is_some()
    }

    /// Takes each of these, and tells whether there was any.
    pub(super) fn take_all(&mut self, names: &[&str]) -> bool {
        let before = self.0.len();
        self.0.retain(|it| !names.contains(it));
        self.0.len() < before
    }

    pub(super) fn ty(&mut self) -> Option<Type> {
        self.take_with(Type::parse)
    }

    pub(super) fn has_float(&self) -> bool {
        self.0.iter().filter_map(|it| Type::parse(it)).any(|ty| ty.format.is_some())
    }

    pub(super) fn round(&mut self) -> Option<Round> {
        self.pick(&[
            (".rn", Round::NearestTiesToEven),
            (".rz", Round::TowardZero),
            (".rm", Round::TowardNegative),
            (".rp", Round::TowardPositive),
        ])
    }
}

pub(super) struct Statement<'a> {
    pub(super) guard: Option<(&'a str, bool)>,
    pub(super) opcode: &'a str,
    pub(super) modifiers: Modifiers<'a>,
    pub(super) operands: Vec<Operand<'a>>,
}

impl<'a> Statement<'a> {
    /// The tokens end before its semicolon.
    pub(super) fn parse(mut tokens: Tokens<'a>) -> Option<Self> {
        let guard = match tokens.eat("@").then(|| !tokens.eat("!")) {
            Some(value) => Some((tokens.name()?, value)),
            None => None,
        };
        let (opcode, mut modifiers, mut operands) = (tokens.name()?, Vec::new(), Vec::new());
        while let Some(modifier) = tokens.next_if(|token| token.starts_with('.')) {
            modifiers.push(modifier);
        }
        while tokens.peek().is_some() {
            if !operands.is_empty() {
                tokens.expect(",")?;
            }
            operands.push(Operand::parse(&mut tokens)?);
        }
        Some(Self { guard, opcode, modifiers: Modifiers(modifiers), operands })
    }
}
