//! Probes that time steps with the device's own clock.
//!
//! A stamp follows each step, and also starts the time of one step that follows only that one. Any
//! other step has a stamp before it. So a chain has one for each step. They keep each site's total
//! on the device, which stays exact when their log is full.
#![allow(unsafe_code)]

use std::{collections::hash_map::Entry as MapEntry, ops::Range, sync::Mutex};

use cuda_handles::Result;
use rustc_hash::FxHashMap;

use super::{
    Site,
    kernels::{self, Entry, Stamp, Total},
    log::Log,
    sites,
};
use crate::{
    base::{grid::Grid, sync::lock},
    compile::{Expanded, ProbeSpot, Probing},
    device::context::Context,
    flow::Description,
    memory::buffer::DeviceBuffer,
};

const NO_SITE: u32 = u32::MAX;

/// What one graph times. `None` is the launch as a whole.
type Timed = (Vec<Option<Site>>, DeviceBuffer<Total>);

pub(crate) struct Timer {
    stamp: Stamp,
    log: Log,
    /// The log numbers the sites of all these in a row.
    graphs: Mutex<Vec<Timed>>,
}

/// One run of a site.
pub(crate) struct Interval {
    pub(crate) site: usize,
    pub(crate) nanoseconds: Range<u64>,
}

impl Timer {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let (stamp, log) = (kernels::load(context, "cuda_graph_stamp")?, Log::new(context)?);
        Ok(Self { stamp, log, graphs: Mutex::default() })
    }

    pub(super) fn plan(&self, description: &Description, all: &Expanded<'_>) -> Result<Probing> {
        let (sites, mut probing) = (sites(description, all)?, Probing::default());
        let totals = DeviceBuffer::<Total>::zeroed(&description.context, sites.len() + 1)?;
        let first: usize = lock(&self.graphs).iter().map(|(sites, _)| sites.len()).sum();
        let mut stamp = |spot, sites: [Option<usize>; 2]| -> Result<()> {
            let [ended, started] =
                sites.map(|site| site.map(|at| totals.slice(at..=at)).transpose());
            let [ended_site, started_site] =
                sites.map(|site| site.map_or(NO_SITE, |at| (first + at) as u32));
            let (ended, started) = (ended?, started?);
            let args =
                (self.log.argument(), ended.as_ref(), started.as_ref(), ended_site, started_site);
            // SAFETY: one thread touches the totals that are not null, and an entry that the log
            // has room for.
            probing.add(spot, unsafe { self.stamp.launch(Grid::new(1, 1), args) });
            Ok(())
        };

        let running =
            sites.iter().map(|it| it.0).enumerate().filter(|it| !all.work[it.1.0].is_idle());
        // By node, the site that the stamp behind it starts.
        let mut started = FxHashMap::from_iter(running.clone().map(|(_, node)| (node, None)));
        for (site, node) in running.clone() {
            let only =
                if let [edge] = all.program[node].after[..] { Some(edge.from) } else { None };
            match only.map(|before| started.entry(before)) {
                Some(MapEntry::Occupied(mut next)) if next.get().is_none() => {
                    _ = next.insert(Some(site))
                }
                _ => stamp(ProbeSpot::Before(node), [None, Some(site)])?,
            }
        }
        for (site, node) in running {
            stamp(ProbeSpot::After(node), [Some(site), started[&node]])?;
        }
        stamp(ProbeSpot::Start, [None, Some(sites.len())])?;
        stamp(ProbeSpot::End, [Some(sites.len()), None])?;

        let sites = sites.into_iter().map(|(_, site)| Some(site)).chain([None]);
        lock(&self.graphs).push((sites.collect(), totals));
        Ok(probing)
    }

    /// Each site of each graph, with its nanoseconds and its runs. The launches have ended.
    pub(crate) fn totals(&self) -> Result<Vec<(Option<Site>, Total)>> {
        let (graphs, mut all) = (lock(&self.graphs).clone(), Vec::new());
        for (sites, totals) in graphs {
            all.extend(sites.into_iter().zip(totals.to_vec()?));
        }
        Ok(all)
    }

    /// The runs in the log, by their sites' places in the [`totals`](Self::totals), and whether
    /// those are all.
    pub(crate) fn intervals(&self) -> Result<(Vec<Interval>, bool)> {
        let ((entries, is_whole), mut starts) = (self.log.read()?, FxHashMap::default());
        let interval = |Entry { values: [end, start], sites: [ended, started] }| {
            let began = starts.remove(&ended).filter(|_| ended != NO_SITE);
            starts.insert(started, start);
            Some(Interval { site: ended as usize, nanoseconds: began?..end })
        };
        Ok((entries.into_iter().filter_map(interval).collect(), is_whole))
    }
}
