//! Runs the closure of a captured block, and imports its recording if that can be done.

use std::{
    cell::RefCell,
    sync::{Arc, Mutex},
};

use cuda_handles::{AccessMode, Error, Result};

use super::{
    Bound, Description, ParameterIndex, ScratchView, Values, description::BlockRecipe,
    values::Requests,
};
use crate::{
    base::error::invalid,
    compile::{
        Asked, Block, Body, Imported, Record, Task, Work,
        import::{Import, Pointees, Request},
    },
    device::context::Context,
    graph::{Graph, Insertion},
    memory::buffer::DeviceBuffer,
    program::{Access, Accesses, Resource, StepId},
};

/// Stands for the value of a parameter that a block has not asked for, when that is recorded for
/// another graph.
struct Withheld;

fn capture(
    context: &Context,
    BlockRecipe { label, options, record }: &BlockRecipe,
    insertion: Option<Insertion>,
    values: &Values<'_>,
) -> Result<Graph> {
    let captured = Graph::capture_at(context, options.clone(), insertion, |it| record(it, values));
    let blame = |e: Error| e.reporting(format_args!("record `{label}`")).with_label(Some(label));
    Ok(captured.map_err(blame)?.0.label(label.clone()))
}

impl Asked {
    fn has(&self, values: &[Bound]) -> bool {
        self.values
            .iter()
            .all(|(index, old)| std::ptr::addr_eq(old.as_ptr(), Arc::as_ptr(&values[*index])))
    }
}

impl Description {
    /// `earlier` is the work that the step has had.
    #[inline(never)]
    pub(super) fn describe_block(
        &self,
        (step, recipe): (StepId, &Arc<BlockRecipe>),
        values: &mut Values<'_>,
        earlier: Option<&Work>,
    ) -> Result<Work> {
        let earlier = earlier.and_then(Work::imported);
        let still_serves =
            earlier.and_then(|it| Some((it, it.asked.as_ref().filter(|it| it.has(values.all))?)));
        let block = match still_serves {
            Some((Imported { import, .. }, asked)) => {
                asked.values.iter().for_each(|&(index, _)| values.note(ParameterIndex(index)));
                values.skip_if(asked.skips);
                self.place((step, recipe), (import.clone(), Some(asked.clone())), values)?
            }
            None => self.record((step, recipe), values, earlier)?,
        };
        let (Requests { named, skips, .. }, bytes) =
            (values.requests.get_mut(), block.imported().map_or(0, |it| it.import.scratch_bytes));
        let mut work = Work::of_step(Task::Block(Arc::new(block)), named);
        if bytes > 0 {
            let whole =
                Access::whole(Resource::Scratch(self.temporaries_of(step)), AccessMode::Write);
            let list = work.accesses.iter().chain([Access { end: bytes as u64, ..whole }]);
            work.accesses = Accesses::new(list.collect(), work.accesses.is_barrier);
        }
        let blame = |error: Error| error.reporting(format_args!("describe step {}", step.0));
        if *skips { work.skipped(&self.context).map_err(blame) } else { Ok(work) }
    }

    /// Puts the temporaries of an import in their scratch buffer, if that has a place.
    fn place(
        &self,
        (step, recipe): (StepId, &BlockRecipe),
        (import, asked): (Arc<Import>, Option<Arc<Asked>>),
        values: &mut Values<'_>,
    ) -> Result<Block> {
        let (id, bytes) = (self.temporaries_of(step), import.scratch_bytes);
        if bytes > 0 {
            values.note(self.scratch[id.0].parameter);
        }
        let room = match values.scratch {
            ScratchView::Placed(rooms, _) if rooms[id.0].len() < bytes => {
                values.requests.get_mut().lacks_room = true;
                return Err(invalid("its temporaries need a new place"));
            }
            ScratchView::Placed(rooms, _) if bytes > 0 => Some(rooms[id.0].clone()),
            _ => None,
        };
        let parts =
            if bytes == 0 || room.is_some() { import.placed(room.as_ref()) } else { Vec::new() };
        let (label, pointees) = (Some(recipe.label.clone()), import.pointees.clone());
        let body = Body::Imported(Imported { import, asked, room, parts });
        Ok(Block { label, body, not_imported: None, pointees })
    }

    /// Leaves in `values` what the closure has asked for.
    fn capture_with(&self, recipe: &BlockRecipe, values: &mut Values<'_>) -> Result<Graph> {
        let own = Values { is_block: true, known: None, requests: RefCell::default(), ..*values };
        let graph = capture(&self.context, recipe, None, &own);
        let (asked, requests) = (own.requests.into_inner(), values.requests.get_mut());
        requests.parameters.extend_from_slice(&asked.parameters);
        (requests.named, requests.skips) = (asked.named, asked.skips);
        requests.lacks_room |= asked.lacks_room;
        graph
    }

    fn record(
        &self,
        (step, recipe): (StepId, &Arc<BlockRecipe>),
        values: &mut Values<'_>,
        earlier: Option<&Imported>,
    ) -> Result<Block> {
        let graph = self.capture_with(recipe, values)?;
        let pointees = Arc::new(Pointees::of(self.context.handle(), &graph.definition)?);
        let graph = Arc::new(graph.stripped()?);
        let request = Request {
            step,
            optimizes: self.optimizes,
            earlier: earlier.map(|it| &*it.import.wiring),
            scratch: values.requests.get_mut().named.clone(),
        };
        let imported =
            Import::of((&graph, &pointees), || self.capture_with(recipe, values), &request);
        let blame = |error: Error| {
            error
                .reporting(format_args!("import `{}`", recipe.label))
                .with_label(Some(&recipe.label))
        };
        let why = match imported.map_err(blame)? {
            Ok(import) => {
                let Requests { parameters, named, skips, .. } = values.requests.get_mut();
                let value =
                    |index: &ParameterIndex| (index.0, Arc::downgrade(&values.all[index.0]));
                let asked = named.is_empty().then(|| {
                    Arc::new(Asked {
                        values: parameters.iter().map(value).collect(),
                        skips: *skips,
                    })
                });
                return self.place((step, recipe), (Arc::new(import), asked), values);
            }
            Err(why) => why,
        };
        let body = if graph.definition.has_conditional() {
            Body::Inserted(graph, self.recorder(recipe, values))
        } else if graph.definition.allocations.is_empty() {
            Body::Child(graph)
        } else {
            Body::Moved(Mutex::new(Some(graph)), self.recorder(recipe, values))
        };
        Ok(Block { label: Some(recipe.label.clone()), body, not_imported: Some(why), pointees })
    }

    /// What records the block again with the values that it has just had. It holds no others.
    fn recorder(&self, recipe: &Arc<BlockRecipe>, values: &mut Values<'_>) -> Record {
        let Requests { parameters: asked, named, .. } = values.requests.get_mut();
        let mut kept = vec![Arc::new(Withheld) as Bound; values.all.len()];
        asked.iter().for_each(|index| kept[index.0] = values.all[index.0].clone());
        let (rooms, sizes): (Vec<DeviceBuffer<u8>>, _) = match values.scratch {
            ScratchView::Placed(rooms, sizes) if !named.is_empty() => {
                (rooms.into(), sizes.to_vec())
            }
            _ => Default::default(),
        };
        let (context, parameters, recipe) =
            (self.context.clone(), self.parameters.clone(), recipe.clone());
        Box::new(move |insertion| {
            let values = Values::new(&parameters, &kept, ScratchView::Placed(&rooms, &sizes));
            capture(&context, &recipe, insertion, &Values { is_block: true, ..values })
        })
    }
}
