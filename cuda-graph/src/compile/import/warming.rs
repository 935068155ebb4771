//! Chooses the inputs that a copy of another library's kernel loads into the cache before it
//! starts.

use cuda_handles::{AccessMode, Function, WARMED_BYTES, WARMED_INPUTS};

use crate::{
    base::grid::Dim3,
    op::{Field, KernelAction},
    program::{Access, Accesses, Resource},
};

/// With less than this for each thread of the grid, a kernel has no loop to speak of.
const LEAST_BYTES: u64 = 8;
/// Each block loads all of an input, and the cache must keep it.
const MOST_BYTES: u64 = 32 << 10;

/// Appends the further arguments of the copy. `accesses` are those of its node, with the
/// temporaries by their places. Returns the fields that point into those.
pub(super) fn append(
    launch: &mut KernelAction,
    copy: &Function,
    accesses: &Accesses,
) -> Vec<(Field, u64)> {
    let Dim3 { x, y, z } = launch.grid.threads;
    let threads = u64::from(x) * u64::from(y) * u64::from(z);
    let least = launch.grid.block_count().saturating_mul(threads).saturating_mul(LEAST_BYTES);
    let sizes = least.max(1)..=MOST_BYTES.min(threads * WARMED_BYTES as u64);
    let meets =
        |a: &Access, b: &Access| a.resource == b.resource && a.start < b.end && b.start < a.end;
    // A struct can have a stale pointer in its padding.
    let has_struct = copy.params().iter().any(|it| it.size > size_of::<u64>());
    let is_worth_it = |it: &Access| {
        !has_struct
            && sizes.contains(&(it.end - it.start))
            && !accesses.iter().any(|other| other.mode == AccessMode::Write && meets(it, &other))
    };
    let (mut inputs, mut pointers) = (accesses.iter().filter(is_worth_it), Vec::new());
    launch.args.resize(launch.args.len().next_multiple_of(8), 0);
    for _ in 0..WARMED_INPUTS {
        let input = inputs.next();
        let temporary = input.filter(|it| it.resource == Resource::Arena);
        pointers.extend(temporary.map(|it| (Field::arg(launch.args.len()), it.start)));
        let words = input.map_or([0; 2], |it| [it.start, it.end - it.start]);
        launch.args.extend_from_slice(bytemuck::bytes_of(&words));
    }
    pointers
}
