//! Allocates many blocks of device memory, with one growth of the pool and one wait for each run of
//! them.
#![allow(unsafe_code)]

use super::device::{DeviceMemory, blame};
use crate::{
    base::error::{Error, Result, recoverably},
    context::{Context, pool::Pool},
};

/// The most that the pool grows by for a run. Other threads' calls wait about 2 ms for that.
const MOST_RUN_BYTES: usize = 1 << 30;

/// The pool's allocations are multiples of this.
const POOL_GRAIN: usize = 512;

/// How many of the first `lens` make a run, and what they take of the pool. That is none if the
/// first is too large.
fn next_run(lens: &[usize]) -> (usize, usize) {
    let mut bytes = 0;
    for (count, &len) in lens.iter().enumerate() {
        let sum = bytes + len.clamp(1, MOST_RUN_BYTES + 1).next_multiple_of(POOL_GRAIN);
        if sum > MOST_RUN_BYTES {
            return (count, bytes);
        }
        bytes = sum;
    }
    (lens.len(), bytes)
}

impl DeviceMemory {
    /// As [`uninit`](Self::uninit) for each of `lens`, in a fraction of the time. An error comes
    /// with the index that it is for.
    ///
    /// # Safety
    /// As for that.
    #[doc(hidden)]
    pub unsafe fn uninit_each(
        context: &Context,
        lens: &[usize],
    ) -> Result<Vec<Self>, (usize, Error)> {
        let mut all = Vec::with_capacity(lens.len());
        while all.len() < lens.len() {
            let first = all.len();
            let (count, bytes) = next_run(&lens[first..]);
            let run = Self::run(context, &lens[first..][..count.max(1)], bytes);
            all.extend(run.map_err(|(index, error)| {
                // What the pool has grown by counts as freed.
                let limit = context.usage().cache_limit();
                let _ = recoverably(|| {
                    context.enter_relaxed(|driver| context.pool().limit(driver, bytes, limit))
                });
                (first + index, error)
            })?);
        }
        Ok(all)
    }

    fn run(context: &Context, lens: &[usize], bytes: usize) -> Result<Vec<Self>, (usize, Error)> {
        let (pool, blame_all) = (context.pool(), |error| (0, blame(error, lens.iter().sum())));
        if lens.len() > 1 {
            // Memory that is about to be freed may make that needless.
            context.keep_pace();
            context.enter_relaxed(|driver| pool.grow(driver, bytes)).map_err(blame_all)?;
        }
        let obtain =
            |(index, &len)| Self::obtain(context, len, Pool::order).map_err(|error| (index, error));
        let all = lens.iter().enumerate().map(obtain).collect::<Result<_, _>>()?;
        context.enter_relaxed(|driver| pool.settle(driver)).map_err(blame_all)?;
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_has_whole_grains_and_ends_before_its_limit() {
        assert_eq!(next_run(&[0, 1, 513]), (3, 2048));
        assert_eq!(next_run(&[MOST_RUN_BYTES - 512, 512, 1]), (2, MOST_RUN_BYTES));
        assert_eq!(next_run(&[1, usize::MAX]), (1, 512));
        assert_eq!(next_run(&[usize::MAX, 1]), (0, 0));
    }
}
