//! The C++ names of kernels, and the search for a kernel by one.

use std::{borrow::Cow, collections::HashMap, fmt, fmt::Write};

use cpp_demangle::{DemangleOptions, Symbol};

use crate::{
    base::error::{Error, ErrorKind, Result},
    ptx::TWIN,
};

/// Starts a line of PTX that goes on with a symbol and the name that it was instantiated by. That
/// name can have what no symbol keeps, such as an alias of a type or a sum. As a comment it stays
/// with the text in a cache.
const INSTANCE: &str = "// instance ";

/// A symbol can refer to its own parts, so a short one can stand for a name of any length.
const MAX_NAME_BYTES: usize = 16 << 10;

/// The most kernels that an error lists.
const MAX_LISTED: usize = 24;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text;
        if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

fn demangled(symbol: &str, with_params: bool) -> Option<String> {
    // Other text can pass for a type, as `f` does for `float`.
    let parsed = Symbol::new(Some(symbol).filter(|it| it.starts_with("_Z"))?).ok()?;
    let options = DemangleOptions::new().no_return_type().hide_expression_literal_types();
    let options = if with_params { options } else { options.no_params() };
    let mut name = Bounded(String::new());
    parsed.structured_demangle(&mut name, &options).ok()?;
    Some(name.0.replace("(anonymous namespace)::", ""))
}

/// A kernel's name as its source has it, such as `scale<float>` for `_Z5scaleIfEvPT_S0_j`. Any
/// other text stays as it is.
#[doc(hidden)]
pub fn readable_name(symbol: &str) -> Cow<'_, str> {
    let stem = symbol.strip_suffix(TWIN).unwrap_or(symbol);
    demangled(stem, false).map_or(symbol.into(), |name| (name + &symbol[stem.len()..]).into())
}

/// The type of each parameter, such as `const double*`, if the symbol is that of a C++ function.
pub(super) fn param_types(symbol: &str) -> Option<Vec<String>> {
    let (whole, name) = (demangled(symbol, true)?, demangled(symbol, false)?);
    let list = whole.strip_prefix(&name)?.strip_prefix('(')?.strip_suffix(')')?;
    let mut depth = 0;
    let ends_a_type = |next| {
        depth += i32::from(matches!(next, '<' | '(')) - i32::from(matches!(next, '>' | ')'));
        next == ',' && depth == 0
    };
    Some(list.split(ends_a_type).map(normal_form).collect())
}

/// The line of PTX which says that `symbol` is also called `name`. PTX is ASCII, even in comments.
pub(crate) fn instance_line(symbol: &str, name: &str) -> String {
    format!("{INSTANCE}{symbol} {}\n", normal_form(name))
}

/// Adds the words of one type, such as `const unsigned int`, in a fixed order.
fn flush_words(words: &mut Vec<&str>, form: &mut String) {
    if words.iter().any(|word| matches!(*word, "unsigned" | "long" | "short")) {
        words.retain(|&word| word != "int");
    }
    words.sort_unstable();
    *form += &words.join(" ");
    words.clear();
}

/// The same for the usual ways to spell one name. It is ASCII, and its own normal form.
fn normal_form(name: &str) -> String {
    let is_of_word = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == ':';
    let (mut form, mut words, mut rest) = (String::new(), Vec::new(), name);
    while let Some(first) = rest.chars().next() {
        let len = rest.find(|it| !is_of_word(it)).unwrap_or(rest.len());
        let word;
        (word, rest) = rest.split_at(len.max(first.len_utf8()));
        match word.trim_start_matches("::") {
            _ if first.is_whitespace() => {}
            _ if len == 0 => {
                flush_words(&mut words, &mut form);
                form.push(if first.is_ascii_graphic() { first } else { '?' });
            }
            _ if first.is_ascii_digit() => words.push(word.trim_end_matches(['u', 'U', 'l', 'L'])),
            "half" => words.push("__half"),
            "nv_bfloat16" => words.push("__nv_bfloat16"),
            word => words.push(word),
        }
    }
    flush_words(&mut words, &mut form);
    form
}

/// Each symbol with the name that it was instantiated by.
pub(super) type Instances = Vec<(Box<str>, Box<str>)>;

pub(super) fn instances_in(ptx: &str) -> Instances {
    let pairs = ptx.lines().filter_map(|line| line.strip_prefix(INSTANCE)?.split_once(' '));
    pairs.map(|(symbol, name)| (symbol.into(), name.into())).collect()
}

/// A module's symbols, by the normal form of each name that they have.
pub(super) struct Names(HashMap<String, Vec<Box<str>>>);

impl Names {
    pub(super) fn new<'a>(symbols: impl Iterator<Item = &'a str>, instances: &Instances) -> Self {
        let mut names = HashMap::<_, Vec<Box<str>>>::new();
        for symbol in symbols {
            for name in [false, true].into_iter().filter_map(|it| demangled(symbol, it)) {
                names.entry(normal_form(&name)).or_default().push(symbol.into());
            }
        }
        for (symbol, name) in instances {
            names.insert(normal_form(name), vec![symbol.clone()]);
        }
        Self(names)
    }

    /// The symbol of the one kernel that has this name, if any has.
    pub(super) fn find(&self, name: &str) -> Result<Option<&str>> {
        match self.0.get(&normal_form(name)).map_or(&[][..], Vec::as_slice) {
            [] => Ok(None),
            [symbol] => Ok(Some(symbol)),
            several => {
                let list = listed(several.iter().map(|it| &**it), name);
                Err(Error::new(ErrorKind::InvalidArgument, format!("the name fits {list}"))
                    .advising("give one of those in full, with its parameters"))
            }
        }
    }
}

/// The kernels by the shortest names that tell them apart. Those that resemble `wanted` come first.
pub(super) fn listed<'a>(symbols: impl Iterator<Item = &'a str>, wanted: &str) -> String {
    let names = Vec::from_iter(symbols.map(|symbol| (symbol, readable_name(symbol))));
    let mut counts = HashMap::<&str, usize>::new();
    names.iter().for_each(|(_, name)| *counts.entry(name).or_default() += 1);
    let stem =
        wanted.split(['<', '(']).next().and_then(|it| it.rsplit(':').next()).unwrap_or(wanted);
    let mut shown = Vec::from_iter(names.iter().map(|(symbol, name)| {
        let in_full = (counts[&**name] > 1).then(|| demangled(symbol, true)).flatten();
        (!name.contains(stem.trim()), format!("`{}`", in_full.as_deref().unwrap_or(name)))
    }));
    shown.sort_unstable();
    let list = Vec::from_iter(shown.iter().take(MAX_LISTED).map(|(_, name)| &**name)).join(", ");
    match shown.len().saturating_sub(MAX_LISTED) {
        0 => list,
        more => format!("{list} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::{Names, instance_line, instances_in, listed, param_types, readable_name};

    const TEMPLATE: &str = "_Z1tIjLj4ELb1ELln3EEvPT_S0_";
    const HIDDEN: &str = "_ZN36_GLOBAL__N__00000000_4_k_cu_cade06674anonEPi";
    const NESTED: &str = "_ZN2ns3sumIPK6__halfEEvT_";

    #[test]
    fn a_symbol_reads_as_its_source_has_it_and_other_text_stays() {
        assert_eq!(readable_name("_Z5scaleIfEvPT_S0_j"), "scale<float>");
        assert_eq!(readable_name("_Z5scaleIfEvPT_S0_j$twin"), "scale<float>$twin");
        assert_eq!(readable_name(HIDDEN), "anon");
        for text in ["f", "scale", "", "_Z", "_Z9é", &format!("_Z1f{}i", "P".repeat(100_000))] {
            assert_eq!(readable_name(text), text);
        }
    }

    #[test]
    fn a_symbol_gives_the_types_of_its_parameters() {
        assert_eq!(param_types("_Z2cpPKdPd").unwrap(), ["const double*", "double*"]);
        assert_eq!(param_types("_Z5scaleIfEvPT_S0_j").unwrap(), ["float*", "float", "unsigned"]);
        assert_eq!(param_types("_Z1f4PairIifEPf").unwrap(), ["Pair<int,float>", "float*"]);
        assert_eq!(param_types("scale"), None);
    }

    #[test]
    fn a_name_is_found_however_it_is_spelled() {
        let instances = instances_in(&instance_line(TEMPLATE, "t<é,\n2 + 2>"));
        let names = Names::new([TEMPLATE, HIDDEN, NESTED].into_iter(), &instances);
        for (name, symbol) in [
            ("t<unsigned, 4, true, -3>", Some(TEMPLATE)),
            (" ::t<int unsigned,4u,true,-3L> (unsigned *, unsigned)", Some(TEMPLATE)),
            ("t<é, 2+2>", Some(TEMPLATE)),
            ("anon", Some(HIDDEN)),
            ("ns::sum<const half *>", Some(NESTED)),
            ("t<int, 4, true, -3>", None),
            ("t<unsigned, 4, true, 3>", None),
            ("ns::sum<half *const>", None),
            ("", None),
        ] {
            assert_eq!(names.find(name).unwrap(), symbol, "{name}");
        }
    }

    #[test]
    fn a_long_list_starts_with_the_kernels_that_resemble_the_name() {
        let others = Vec::from_iter((0..100).map(|index| format!("k{index}")));
        let list = listed(others.iter().map(|it| &**it).chain([NESTED]), "sum<float>");
        assert!(list.starts_with("`ns::sum<__half const*>`, `k0`"), "{list}");
        assert!(list.ends_with(" and 77 more"), "{list}");
    }
}
