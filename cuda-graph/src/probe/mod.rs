//! Probes: the library's kernels that stand between a program's steps to time them, to check them,
//! or to digest what they write.
//!
//! A replay's own graph never has any. While it has [`Probes`], it launches variants of that graph
//! instead.

mod arguments;
mod checker;
mod digester;
mod kernels;
mod log;
mod site;
mod timer;

use std::sync::Arc;

use cuda_handles::Result;

pub(crate) use self::{
    checker::{Checker, Suspect},
    digester::{Digester, units, written},
    kernels::striding,
    log::LOG_ENTRIES,
    site::{Site, sites},
    timer::{Interval, Timer},
};
use crate::{
    compile::{Expanded, Probing, Work},
    flow::Description,
};

pub(crate) enum Probes {
    Timer(Arc<Timer>),
    Checker(Box<Checker>),
    Digester(Arc<Digester>),
}

impl Probes {
    /// Those for one graph, and for a checker, what it will need to say of each step there.
    pub(crate) fn plan(
        &self,
        description: &Description,
        all: &Expanded<'_>,
    ) -> Result<(Probing, Vec<Suspect>)> {
        match self {
            Self::Timer(timer) => Ok((timer.plan(description, all)?, Vec::new())),
            Self::Checker(checker) => checker.plan(description, all),
            Self::Digester(digester) => Ok((digester.plan(description, all)?, Vec::new())),
        }
    }

    /// Whether those that were planned for a node's `old` work do for its `new`, so that its graph
    /// can be patched.
    pub(crate) fn serve_for(&self, old: &Work, new: &Work) -> bool {
        let name = |work: &Work| {
            let data = work.operation()?;
            Some((
                data.label.clone(),
                data.action.as_kernel().map(|it| it.function),
                work.is_idle(),
            ))
        };
        matches!(self, Self::Timer(_)) && name(old).is_some() && name(old) == name(new)
    }
}
