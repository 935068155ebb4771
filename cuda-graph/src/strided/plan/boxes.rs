//! A run of elements by linear index, as layouts.

use std::ops::{Range, RangeBounds};

use cuda_handles::Result;

use crate::strided::layout::Layout;

/// The elements of `run`, counted in row-major order, as at most two boxes for each axis. They are in that order too.
pub(crate) fn boxes(layout: &Layout, run: Range<usize>) -> Result<Vec<Layout>> {
    let (mut all, mut next) = (Vec::new(), run.start);
    while next < run.end {
        // The box that starts here has one index of the first axes, some of one axis, and all of the others.
        let (mut part, mut step) = (layout.clone(), layout.len());
        while let Some(&len) = part.shape.first() {
            step /= len;
            let (index, most) = (next / step % len, (run.end - next) / step);
            if next.is_multiple_of(step) && most > 0 {
                let steps = index..len.min(index + most);
                part.slice(0, (steps.start_bound(), steps.end_bound()))?;
                break;
            }
            part.index(0, index)?;
        }
        next += part.len();
        all.push(part);
    }
    Ok(all)
}
