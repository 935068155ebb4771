//! Describes a program's nodes, and finds their edges and the places of their scratch buffers.
//!
//! The places depend on the accesses, and the work on the places. So a step that asks for a scratch
//! buffer is first described with a draft of it, and again once all have their places.

use std::{mem, sync::Arc};

use cuda_handles::{Error, Result, recoverably};
use rustc_hash::FxHashMap;

use super::{
    Replay,
    arena::{Arena, ScratchMemory},
    running::{Changes, Due},
    users::{Nodes, Users},
};
use crate::{
    base::error::invalid,
    compile::{Ordered, Work, arrange},
    exec::{Applied, Reason},
    flow::{Bound, Description, Drafts, ParameterIndex, ScratchView, Start, Values},
    passes::{self, Lifetime, Misuse, User},
    program::{Accesses, NodeId, Program, ScratchId},
};

/// All of a replay that comes before its graph.
pub(super) struct Prepared {
    pub(super) work: Vec<Work>,
    pub(super) ordered: Ordered,
    pub(super) users: Users,
    pub(super) scratch: ScratchMemory,
    /// By parameter, whether a length has ever asked for it.
    pub(super) sizes_follow: Vec<bool>,
}

/// The temporaries of blocks keep those that they have in `old`. Only [`place`] finds them anew.
fn sizes(
    description: &Description,
    (values, old): (&[Bound], &[usize]),
    follow: &mut [bool],
) -> Result<Arc<[usize]>> {
    let mut values = Values::new(&description.parameters, values, ScratchView::Unsized);
    let declared = description.declared_scratch();
    let of_blocks =
        (declared.len()..description.scratch.len()).map(|id| Ok(old.get(id).copied().unwrap_or(0)));
    let sizes = declared.iter().map(|scratch| scratch.bytes(&values)).chain(of_blocks).collect();
    values.requests.get_mut().parameters.iter().for_each(|asked| follow[asked.0] = true);
    sizes
}

fn scratch_parameters(description: &Description) -> impl Iterator<Item = ParameterIndex> {
    description.scratch.iter().map(|scratch| scratch.parameter)
}

/// `work` is that of the nodes of `program`, which starts at the top.
fn lifetimes(
    description: &Description,
    program: &Program,
    work: &[&Work],
    values: &mut Values<'_>,
) -> Result<Vec<Lifetime>> {
    let count = description.declared_scratch().len();
    if count == 0 {
        return Ok(Vec::new());
    }
    let (nodes, words) =
        (program.step_nodes(description.step_count()), description.word_accesses(values));
    let nothing = Accesses::default();
    let uses = |user| match user {
        User::Step(step) => nodes[step.0]
            .map_or((&nothing, false), |it| (&work[it.0].accesses, !work[it.0].is_skipped)),
        User::Word(word) => (&words[word.0], true),
    };
    passes::lifetimes(&description.program, count, &uses).map_err(|misuse| {
        let (Misuse::OutOfScope(scratch, user) | Misuse::Unwritten(scratch, user)) = misuse;
        let name = description.parameters.name(description.scratch[scratch.0].parameter);
        let user = if let User::Step(step) = user {
            format!("step {}", step.0)
        } else {
            "a condition or flag".into()
        };
        let error = match misuse {
            Misuse::OutOfScope(..) => invalid(format!(
                "{user} uses scratch `{name}` outside the body that declares it"
            ))
            .advising(
                "declare it before the first statement that uses it, in a body that holds them all",
            ),
            Misuse::Unwritten(..) => invalid(format!(
                "{user} reads bytes of scratch `{name}` that no step has surely written"
            ))
            .advising("write them first, or declare it with `scratch`, which zeroes it"),
        };
        error.with_label(Some(name))
    })
}

/// `work` has been described with `drafts`, and `memory` has the sizes of the buffers that the
/// program declares.
fn place(
    description: &Description,
    (program, work): (Program, &[&Work]),
    (values, drafts): (&[Bound], Drafts),
    memory: &ScratchMemory,
) -> Result<(Ordered, ScratchMemory)> {
    let view = ScratchView::Drafted(&drafts, &memory.sizes);
    let mut lifetimes = lifetimes(
        description,
        &program,
        work,
        &mut Values::new(&description.parameters, values, view),
    )?;
    // The arena can then have their memory.
    drop(drafts);
    let (declared, mut sizes) = (lifetimes.len(), memory.sizes.to_vec());
    sizes[declared..].fill(0);
    for (ScratchId(id), access) in work.iter().flat_map(|it| it.accesses.of_scratch()) {
        sizes[id] = if id < declared { sizes[id] } else { access.end as usize };
    }
    // Nothing stays in a block's temporaries, not even until a loop's next pass.
    lifetimes.resize(sizes.len(), Lifetime { loops: usize::MAX, crosses_label: false });
    let mut memory = memory.clone();
    memory.sizes = sizes.into();
    let needs = memory.needs(lifetimes);
    let (ordered, placement) =
        arrange(program, |node| &work[node.0].accesses, &needs, description.optimizes);
    if needs.is_empty() {
        return Ok((ordered, ScratchMemory::default()));
    }
    let placed = memory.placed(&description.context, &needs, placement);
    Ok((ordered, placed.map_err(|error| error.reporting("make the scratch buffers"))?))
}

/// Whether the places that were found for `old` hold for `new`.
fn keeps_places(old: &Work, new: &Work) -> bool {
    new.accesses
        .of_scratch()
        .all(|(scratch, _)| old.accesses.of_scratch().any(|(had, _)| had == scratch))
}

fn fickle() -> Error {
    invalid("a step has asked for other scratch buffers when it was described again with the same values")
        .advising("let its work depend on the parameters alone")
}

/// `work` with `changes` in its places.
fn changed<'a>(work: &'a [Work], changes: &'a Changes) -> Vec<&'a Work> {
    let mut all = Vec::from_iter(work);
    changes.iter().for_each(|(node, work)| all[node.0] = work);
    all
}

impl Prepared {
    /// `earlier` is the work of another replay of the description, if this is to share the
    /// recordings of its blocks.
    pub(super) fn new(
        description: &Description,
        values: &[Bound],
        earlier: &[Work],
    ) -> Result<Self> {
        let (program, parameters) = (description.lower(Start::Top)?, &*description.parameters);
        let (mut users, mut sizes_follow) = (Users::new(values.len()), vec![false; values.len()]);
        let (mut memory, drafts) = (ScratchMemory::default(), Drafts::new(&description.context));
        memory.sizes = sizes(description, (values, &[]), &mut sizes_follow)?;

        let (all, mut work) =
            (Vec::from_iter(program.ids()), Vec::with_capacity(program.nodes.len()));
        let view = ScratchView::Drafted(&drafts, &memory.sizes);
        users.describe(
            (description, &program),
            Nodes::Listed(&all),
            &mut Values::new(parameters, values, view),
            |node| earlier.get(node.0),
            |_, it| {
                let is_draft = it.accesses.of_scratch().next().is_some();
                work.push(if is_draft { it.drafted() } else { it })
            },
        )?;
        let (ordered, scratch) =
            place(description, (program, &Vec::from_iter(&work)), (values, drafts), &memory)?;

        let (mut is_steady, mut differing) = (true, Vec::<NodeId>::new());
        let (placed, moved) = (
            &mut Values::new(parameters, values, scratch.view()),
            Vec::from_iter(scratch_parameters(description)),
        );
        let recorded = FxHashMap::from_iter(
            (ordered.program.ids().zip(&work))
                .filter(|(_, it)| it.imported().is_some())
                .map(|(id, it)| (id, it.clone())),
        );
        let described = users.describe(
            (description, &ordered.program),
            Nodes::Using(&moved),
            placed,
            |node| recorded.get(&node),
            |node, new| {
                let draft = mem::replace(&mut work[node.0], new);
                is_steady &= keeps_places(&draft, &work[node.0]);
                differing.extend((draft.accesses != work[node.0].accesses).then_some(node));
            },
        );
        if !is_steady || placed.requests.get_mut().lacks_room {
            return Err(fickle());
        }
        described?;
        let ordered = ordered.revised(differing.into_iter(), &work).unwrap_or(ordered);
        Ok(Self { work, ordered, users, scratch, sizes_follow })
    }
}

impl Replay {
    /// The work of the nodes that use `parameters`, or `None` if that needs new places. `before` is
    /// what the places were found for.
    fn describe_in(
        &mut self,
        memory: &ScratchMemory,
        parameters: &[ParameterIndex],
        before: &Changes,
    ) -> Result<Option<Changes>> {
        let Self { description, values, users, running, .. } = self;
        let (mut changes, mut fits) = (Changes::new(), true);
        let values = &mut Values::new(&description.parameters, values, memory.view());
        let earlier = |node: NodeId| match before.binary_search_by_key(&node, |it| it.0) {
            Ok(index) => &before[index].1,
            Err(_) => &running.work[node.0],
        };
        let described = users.describe(
            (description, &running.ordered.program),
            Nodes::Using(parameters),
            values,
            |node| Some(earlier(node)),
            |node, new| {
                fits &= keeps_places(earlier(node), &new);
                changes.extend((!running.work[node.0].is_same(&new)).then_some((node, new)));
            },
        );
        if !fits || values.requests.get_mut().lacks_room {
            Ok(None)
        } else {
            described.map(|()| Some(changes))
        }
    }

    /// As [`follow`](Self::follow), for a replay that has scratch buffers.
    #[inline(never)]
    pub(super) fn follow_with_scratch(
        &mut self,
        parameters: &[ParameterIndex],
        due: Due,
    ) -> Result<Applied> {
        let (description, mut parameters, mut memory) =
            (&self.description.clone(), parameters.to_vec(), self.scratch.clone());
        if parameters.iter().any(|it| self.sizes_follow[it.0]) {
            memory.sizes =
                sizes(description, (&self.values, &memory.sizes), &mut self.sizes_follow)?;
            let pairs =
                scratch_parameters(description).zip(memory.sizes.iter().zip(&*self.scratch.sizes));
            parameters.extend(pairs.filter(|(_, (new, old))| new != old).map(|(it, _)| it));
        }
        if let Some(changes) =
            recoverably(|| self.describe_in(&memory, &parameters, &Changes::new()))?
        {
            let declared = description.declared_scratch();
            let uninit = |work: &Work| {
                let accesses = work
                    .accesses
                    .of_scratch()
                    .filter(|(it, _)| declared.get(it.0).is_some_and(|it| !it.is_zeroed));
                Vec::from_iter(accesses.map(|(_, access)| (access, work.is_skipped)))
            };
            if changes.iter().any(|(node, new)| uninit(new) != uninit(&self.running.work[node.0])) {
                let values = &mut Values::new(&description.parameters, &self.values, memory.view());
                lifetimes(
                    description,
                    &self.running.ordered.program,
                    &changed(&self.running.work, &changes),
                    values,
                )?;
            }
            return self.commit(&parameters, changes, None, memory, due);
        }

        parameters.extend(scratch_parameters(description));
        let (drafts, mut drafted, program) =
            (Drafts::new(&description.context), Changes::new(), &self.running.ordered.program);
        let view = ScratchView::Drafted(&drafts, &memory.sizes);
        self.users.describe(
            (description, program),
            Nodes::Using(&parameters),
            &mut Values::new(&description.parameters, &self.values, view),
            |node| Some(&self.running.work[node.0]),
            |node, work| drafted.push((node, work.drafted())),
        )?;
        let work = changed(&self.running.work, &drafted);
        let (ordered, memory) =
            place(description, (program.clone(), &work), (&self.values, drafts), &memory)?;
        let changes = self.describe_in(&memory, &parameters, &drafted)?.ok_or_else(fickle)?;
        self.commit(&parameters, changes, Some(ordered), memory, Due::Now)
    }

    fn commit(
        &mut self,
        parameters: &[ParameterIndex],
        mut changes: Changes,
        ordered: Option<Ordered>,
        memory: ScratchMemory,
        due: Due,
    ) -> Result<Applied> {
        let applied = self.running.apply(&self.description, &mut changes, ordered, due)?;
        self.variants.note(parameters);
        let old = mem::replace(&mut self.scratch, memory);
        self.kept.note(&old, &self.scratch);
        Ok(applied)
    }

    /// Puts the scratch buffers in `arena`, which is large enough, and lets go of the one before.
    pub(super) fn move_to(&mut self, arena: &Arc<Arena>) -> Result<()> {
        let (memory, parameters) = (
            self.scratch.moved_to(arena.clone())?,
            Vec::from_iter(scratch_parameters(&self.description)),
        );
        let changes = self.describe_in(&memory, &parameters, &Changes::new())?;
        let changes = changes.ok_or_else(fickle)?;
        if let Applied::Patched(_) = self.commit(&parameters, changes, None, memory, Due::Now)? {
            self.running.replace_all(&self.description, Reason::OverBudget)?;
        }
        self.let_go();
        Ok(())
    }
}
