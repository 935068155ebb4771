//! The values of special registers.

use std::{sync::LazyLock, time::Instant};

use super::{
    coordinates,
    warp::{Scope, Warp},
};
use crate::{MULTIPROCESSORS, ptx::code::*};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The opposite of [`coordinates`].
fn rank([x, y, z]: [u32; 3], shape: [u32; 3]) -> u32 {
    z.wrapping_mul(shape[1]).wrapping_add(y).wrapping_mul(shape[0]).wrapping_add(x)
}

impl Warp {
    pub(super) fn special(
        &mut self,
        scope: &Scope<'_, '_>,
        to: Register,
        special: Special,
        mask: Mask,
    ) {
        let ([blocks, threads], block, cluster) =
            (scope.grid.launch.shape, scope.block, scope.grid.teams.cluster);
        let first_thread = self.index * WARP;
        let uniform = match special {
            Special::Thread(0) if threads[1..] == [1, 1] => {
                return self.set(to, mask, |lane| (first_thread + lane) as u64);
            }
            Special::Thread(axis) => {
                return self.set(to, mask, |lane| {
                    coordinates((first_thread + lane) as u64, threads)[axis].into()
                });
            }
            Special::Lane => return self.set(to, mask, |lane| lane as u64),
            Special::LaneMask(has) => {
                let of =
                    |own: usize| lanes_where(|lane| has[(lane.cmp(&own) as isize + 1) as usize]);
                return self.set(to, mask, |lane| of(lane).into());
            }
            Special::Time(shift) => {
                let now = EPOCH.elapsed().as_nanos() as u64 + 1;
                self.polls += 1;
                return self.set(to, mask, |_| now >> shift);
            }
            Special::Threads(axis) => threads[axis],
            Special::Block(axis) => block[axis],
            Special::Blocks(axis) => blocks[axis],
            Special::Cluster(axis) => block[axis] / cluster[axis],
            Special::Clusters(axis) => blocks[axis] / cluster[axis],
            Special::BlockInCluster(axis) => block[axis] % cluster[axis],
            Special::BlocksInCluster(axis) => cluster[axis],
            Special::RankInCluster => {
                rank([0, 1, 2].map(|axis| block[axis] % cluster[axis]), cluster)
            }
            Special::RanksInCluster => cluster.iter().product(),
            Special::Warp => self.index as u32,
            Special::Multiprocessor => rank(block, blocks) % MULTIPROCESSORS,
            Special::ActiveMask => mask,
            Special::Workspace(_) if !scope.grid.teams.is_cooperative => 0,
            Special::Workspace(shift) => ((WORKSPACE + segment_address(0)) >> shift) as u32,
            Special::DynamicSharedBytes => scope.grid.launch.shared_bytes,
        };
        self.set(to, mask, |_| uniform.into());
    }
}
