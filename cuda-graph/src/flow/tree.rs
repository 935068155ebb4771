//! A program as it was written, and what is left of it from a label on. Steps and words are only
//! numbers here.

use crate::replay::Label;

/// How many steps the program was given before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StepId(pub(super) usize);

/// How many conditions and flags the program was given before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WordId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Checkpoint {
    pub(super) label: Label,
    pub(super) flag: WordId,
}

pub(super) type Tree = Vec<Statement>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Statement {
    Step(StepId),
    /// No branch has a label.
    Parallel(Vec<Tree>),
    IfElse(WordId, [Tree; 2]),
    Switch(WordId, Vec<Tree>),
    While(WordId, Tree),
    DoWhile(WordId, Tree),
    Checkpoint(Checkpoint, Tree),
    /// The rest of a checkpoint, whose entry lies behind.
    Inside(Checkpoint, Tree),
    ResumePoint(Label),
}

impl Statement {
    fn bodies(&self) -> &[Tree] {
        match self {
            Self::Step(_) | Self::ResumePoint(_) => &[],
            Self::Parallel(bodies) | Self::Switch(_, bodies) => bodies,
            Self::IfElse(_, bodies) => bodies,
            Self::While(_, body) | Self::DoWhile(_, body) => std::slice::from_ref(body),
            Self::Checkpoint(_, body) | Self::Inside(_, body) => std::slice::from_ref(body),
        }
    }

    fn rest(&self, label: Label) -> Option<Tree> {
        match *self {
            Self::ResumePoint(ours) if ours == label => return Some(Vec::new()),
            Self::Checkpoint(ours, _) if ours.label == label => return Some(vec![self.clone()]),
            _ => {}
        }
        let mut inner = self.bodies().iter().find_map(|body| rest(body, label))?;
        match self {
            Self::Checkpoint(checkpoint, _) => return Some(vec![Self::Inside(*checkpoint, inner)]),
            // The entry of this is the end of the pass that was under way.
            Self::While(condition, body) | Self::DoWhile(condition, body) => {
                inner.push(Self::While(*condition, body.clone()));
            }
            _ => {}
        }
        Some(inner)
    }
}

/// A program that does what `tree` does from `label` on, if it has that label. It nests no deeper.
pub(super) fn rest(tree: &[Statement], label: Label) -> Option<Tree> {
    tree.iter().enumerate().find_map(|(index, statement)| {
        let mut rest = statement.rest(label)?;
        rest.extend_from_slice(&tree[index + 1..]);
        Some(rest)
    })
}
