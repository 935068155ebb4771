//! The profile of a replay's launches.

mod critical;
mod table;
mod trace;

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use cuda_handles::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::Replay;
use crate::{
    base::id::GraphId,
    graph::Highlight,
    probe::{self, Interval, Probes, Site, Timer},
};

/// How often one step has run and for how long, or one node of an imported block.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepTime {
    /// The step's number, which is the 3 of `s3` in [`Replay::to_text`].
    pub step: usize,
    /// The node's number, if the step is an imported block.
    pub node: Option<usize>,
    /// The step's label, if it has one, and its kernel's name or what it does.
    pub name: String,
    /// How often it has run. A skipped step, and one behind a branch that is not taken, does not
    /// run.
    pub runs: u64,
    /// The time of all its runs.
    pub total: Duration,
    /// Whether it is on the critical path: the chain of edges whose steps have taken the longest in
    /// all.
    pub is_critical: bool,
}

impl StepTime {
    /// The time of one run, or zero if there was none.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.runs.max(1) as f64)
    }
}

/// The times of a replay's steps, from [`Replay::profile`]. It prints as a table:
///
/// ```text
///   step          runs   total (µs)  mean (µs)   share  name
/// * s0               5         22.0       4.40    0.7%  assemble
///   s1               5          9.3       1.87    0.3%  zero pass: a fill
/// * s2             362        922.4       2.55   27.4%  multiply
/// * s3             362       2418.3       6.68   71.7%  advance_pcg
/// 1 launch took 4785.9 µs while timed; the steps took 3372.0 µs, and 3362.7 µs of that is on the critical path (*)
/// ```
///
/// Each step has a row, within loops and branches too, and [`steps`](Self::steps) gives the same as
/// values. An imported [block](crate::blocks) has a row for each of its nodes, such as `s3.14`. A
/// block that is not imported has one row, and so has an embedded graph. A pass or a branch that
/// did nothing behind a gate is not counted.
///
/// The *critical path* is the chain of edges whose steps have taken the longest in all. A step that
/// is not on it runs beside slower ones.
///
/// A step's time runs from the end of the clock's kernel before it to the start of the one after
/// it. So it includes the one or two microseconds that the step's kernel takes to launch, as the
/// time between two events does. The helpers and the conditional nodes are not timed. Their time,
/// and that of the timing itself, is what the launches took beyond the steps.
pub struct Profile {
    description: GraphId,
    steps: Vec<StepTime>,
    launches: u64,
    elapsed: Duration,
    /// Each has the place of its step, or one past the last for a launch. They are in the order of
    /// their starts.
    intervals: Vec<Interval>,
    has_all_intervals: bool,
}

impl Replay {
    /// Times each step of the launches and resumes that `launch` makes of this replay, and waits
    /// for them. It returns the closure's value too.
    ///
    /// The launches do what they would do otherwise, with the same edges. They take longer, because
    /// a kernel that reads the device's clock stands between each two steps. The [checking
    /// mode](Self::set_checking) is off meanwhile.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let x = DeviceBuffer::<f32>::zeroed(&context, 1024)?;
    /// let ones = Fill::new(&x, 1.0)?.label("ones");
    /// let mut replay = Replay::builder(&context).program(|p| p.repeat(5, |p| p.run(ones)))?;
    ///
    /// let (profile, ()) = replay.profile(|replay| replay.launch(&stream))?;
    /// println!("{profile}");
    /// let ones = profile.steps().iter().find(|step| step.name.starts_with("ones")).unwrap();
    /// assert_eq!(ones.runs, 5);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Costs
    /// The first launch within a profile instantiates a graph with those kernels, and so does the
    /// first resume at each label. Those graphs are dropped at its end. A rebind within it is a
    /// patch, unless it records a block again, or changes a step's kernel, its label or whether it
    /// is skipped.
    ///
    /// The log of runs takes 24 MiB of device memory until this returns. It has room for about a
    /// million runs, which limits only the [trace](Profile::write_trace). The table is exact at any
    /// length.
    pub fn profile<T>(
        &mut self,
        launch: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Profile, T)> {
        let blame = |error: Error| error.reporting("profile a replay");
        let timer = Arc::new(Timer::new(self.context()).map_err(blame)?);
        let value = self.with_probes(Probes::Timer(timer.clone()), launch)?;
        Ok((self.read_profile(&timer).map_err(blame)?, value))
    }

    fn read_profile(&self, timer: &Timer) -> Result<Profile> {
        let (totals, all) = (timer.totals()?, self.expanded());
        let sites = probe::sites(&self.description, &all)?;
        // The graphs of resumes have the same sites again, and a step may never have been in any.
        let mut merged = BTreeMap::from_iter(sites.iter().map(|(_, site)| (Some(site), [0; 2])));
        for (site, [nanoseconds, runs]) in &totals {
            let sum = merged.entry(site.as_ref()).or_default();
            *sum = [sum[0] + nanoseconds, sum[1] + runs];
        }
        let [elapsed, launches] = merged.remove(&None).unwrap_or_default();
        let step = |(site, &[nanoseconds, runs]): (&Option<&Site>, &[u64; 2])| {
            let (site, total) = ((*site)?, Duration::from_nanos(nanoseconds));
            Some(StepTime {
                step: site.step,
                node: site.part,
                name: site.name(),
                runs,
                total,
                is_critical: false,
            })
        };
        let mut steps = Vec::from_iter(merged.iter().filter_map(step));
        critical::mark(&all.program, &sites, &mut steps);

        let places = BTreeMap::from_iter(merged.keys().copied().zip(0..));
        let places = Vec::from_iter(
            totals.iter().map(|(site, _)| *places.get(&site.as_ref()).unwrap_or(&steps.len())),
        );
        let (mut intervals, has_all_intervals) = timer.intervals()?;
        intervals.iter_mut().for_each(|it| it.site = places[it.site]);
        intervals.sort_by_key(|it| it.nanoseconds.start);
        let (description, elapsed) =
            (self.description.parameters.id, Duration::from_nanos(elapsed));
        Ok(Profile { description, steps, launches, elapsed, intervals, has_all_intervals })
    }
}

/// By step and node, the runs and the time. A step whose kernel or label has changed has several
/// entries.
fn by_place(steps: &[StepTime]) -> FxHashMap<(usize, Option<usize>), StepTime> {
    let mut all = FxHashMap::<_, StepTime>::default();
    for it in steps {
        let add =
            |sum: &mut StepTime| (sum.runs, sum.total) = (sum.runs + it.runs, sum.total + it.total);
        all.entry((it.step, it.node)).and_modify(add).or_insert_with(|| it.clone());
    }
    all
}

impl Profile {
    /// The time of each step, in the order of their numbers. A step that has had several kernels or
    /// labels has an entry for each.
    pub fn steps(&self) -> &[StepTime] {
        &self.steps
    }

    /// How many launches and resumes there were.
    pub fn launches(&self) -> u64 {
        self.launches
    }

    /// The time that the launches took on the device, including that of the timing itself.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// As [`Replay::to_dot`], with each step's runs and time. The longer a step has taken the
    /// redder it is, and those on the critical path have thick borders.
    ///
    /// # Errors
    /// [`WrongGraph`](ErrorKind::WrongGraph) unless `replay` is the one that was profiled, or an
    /// instance of it.
    pub fn to_dot(&self, replay: &Replay) -> Result<String> {
        if replay.description.parameters.id != self.description {
            let refusal = Error::new(ErrorKind::WrongGraph, "it is that of another replay");
            return Err(refusal.reporting("draw a profile"));
        }
        let (times, sites) =
            (by_place(&self.steps), probe::sites(&replay.description, &replay.expanded())?);
        let longest = times
            .values()
            .map(|it| it.total)
            .max()
            .unwrap_or_default()
            .max(Duration::from_nanos(1));
        let highlights = sites.into_iter().filter_map(|(node, site)| {
            let time @ StepTime { runs, total, .. } = times.get(&(site.step, site.part))?;
            let text = format!("{runs} x {:.1?} = {total:.1?}", time.mean());
            Some((
                node,
                Highlight {
                    text,
                    heat: total.div_duration_f64(longest),
                    is_bold: time.is_critical,
                },
            ))
        });
        replay.draw(highlights)
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Profile({} launches, {} steps)", self.launches, self.steps.len())
    }
}
