//! Probes that tell the host which step is running, and which has been the first to write a float
//! that is not finite.
//!
//! The steps run one at a time. The host's words say where the launch is: at which suspect, and in
//! which pass of each loop. It can read them after a device fault. Copies of them stand still once
//! a scan has found something.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use cuda_handles::{AccessMode, Error, ErrorKind, Result, Span};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Site, arguments,
    kernels::{self, Note, Scan, striding},
    sites,
};
use crate::{
    base::grid::Grid,
    compile::{Expanded, ProbeSpot, Probing, Work},
    flow::Description,
    memory::buffer::{DeviceBuffer, PinnedBuffer, SharedWords},
    op::{ConditionalKind, Fill, Hold, Launch},
    program::{NodeId, Op, Program, Rule, Setter, WordId},
    strided::element::ElementType,
};

/// The first two words have what a scan has found. Each of the rest is followed by its copy.
const REPORTED: usize = 0;
/// One more than the place of the step that runs among the suspects, or 0.
const SUSPECT: usize = 2;

/// One more than the number of the pass of this loop.
fn pass_of(WordId(word): WordId) -> usize {
    SUSPECT + 2 * (1 + word)
}

/// A finding's key has the buffer's place among the step's, then the element's index, and then
/// whether that is a NaN.
const BUFFER_KEY: u32 = 48;

pub(crate) struct Checker {
    note: Note,
    scan: Option<Scan>,
    words: SharedWords,
    found: DeviceBuffer<u64>,
}

/// All that an error says of a node. After a fault the driver would no longer tell.
pub(crate) struct Suspect {
    site: Site,
    work: String,
    /// Those that it is in, outermost first.
    loops: Vec<WordId>,
    /// Those that are scanned.
    buffers: Vec<String>,
}

/// The bits of its exponent and of its fraction, if it is a float. That of e4m3fn has no infinity.
fn masks(element: ElementType) -> Option<(u64, u64)> {
    let (exponent, fraction) = match element {
        ElementType::F8E4M3 => return Some((0x7F, 0x7F)),
        ElementType::F8E5M2 => (5, 2),
        ElementType::F16 => (5, 10),
        ElementType::BF16 => (8, 7),
        ElementType::F32 => (8, 23),
        ElementType::F64 => (11, 52),
        _ => return None,
    };
    Some((((1 << exponent) - 1) << fraction, (1 << fraction) - 1))
}

type Floats = (u64, u64, u64, u64, u32);

/// The buffers of floats that it may write, each as the scan takes it.
fn written_floats(work: &Work) -> Vec<(&Hold, Floats)> {
    let holds = work.operations().into_iter().flat_map(|it| &it.uses.holds);
    let floats = holds.filter_map(|hold| {
        let (Span { start, end, mode }, element) = (hold.span()?, hold.element?);
        let ((exponent, fraction), size) = (masks(element)?, element.size() as u32);
        // A view of bytes can have its elements anywhere.
        (mode == AccessMode::Write && start.is_multiple_of(size.into()))
            .then_some((hold, (start, (end - start) / u64::from(size), exponent, fraction, size)))
    });
    floats.take(1 << (u64::BITS - BUFFER_KEY - 1)).collect()
}

/// By step, the loops that it is in.
fn loops_around(
    program: &Program,
    region: &[NodeId],
    open: &mut Vec<WordId>,
    all: &mut FxHashMap<usize, Vec<WordId>>,
) {
    for &id in region {
        let depth = open.len();
        match program[id].op {
            Op::Step(step) => _ = all.insert(step.0, open.clone()),
            Op::While(it) | Op::DoWhile(it) => open.push(it.word),
            _ => {}
        }
        program[id].bodies.iter().for_each(|body| loops_around(program, body, open, all));
        open.truncate(depth);
    }
}

impl Checker {
    pub(crate) fn new(description: &Description, scans: bool) -> Result<Self> {
        let context = &description.context;
        let words = PinnedBuffer::zeroed(context, pass_of(WordId(description.word_count())))?;
        Ok(Self {
            note: kernels::load(context, "cuda_graph_note")?,
            scan: scans.then(|| kernels::load(context, "cuda_graph_scan")).transpose()?,
            // SAFETY: the buffer was made just above, and no other handle to it exists.
            words: unsafe { SharedWords::of(words) },
            found: DeviceBuffer::zeroed(context, 1)?,
        })
    }

    pub(crate) fn scans(&self) -> bool {
        self.scan.is_some()
    }

    /// Multiplies `word` by `factor`, and adds `addend`.
    fn note(&self, word: usize, factor: u32, addend: usize) -> Launch {
        let [word, copy, reported] = [word, word + 1, REPORTED].map(|it| self.words.address(it));
        let args = (word, copy, factor, addend as u32, &self.found, reported);
        // SAFETY: one thread touches `found`, and words that `address` has checked and that the
        // launch keeps. `reported` is the start of an allocation with at least four words, so it is
        // an aligned `u64`.
        unsafe { self.note.launch(Grid::new(1, 1), args) }.keep(self.words.owner())
    }

    fn count_passes(&self, program: &Program, probing: &mut Probing) {
        let (mut words, mut resumed) = (FxHashMap::default(), FxHashSet::default());
        for node in &program.nodes {
            let Op::Helper(helper) = &node.op else { continue };
            for &Setter(condition, rule) in &helper.setters {
                // A resume goes on with a loop through a second helper that ends a pass.
                if let Rule::Again(word) = rule
                    && words.insert(condition.0, word).is_some()
                {
                    resumed.insert(condition.0);
                }
            }
        }
        let loops = program.ids().filter_map(|id| match program[id].op {
            Op::Conditional(ConditionalKind::While, it) => Some((id, it.0, pass_of(words[&it.0]))),
            _ => None,
        });
        for (id, _, word) in loops.clone() {
            probing.add(ProbeSpot::Before(program[id].bodies[0][0]), self.note(word, 1, 1));
        }
        for (id, _, word) in loops.filter(|(_, condition, _)| !resumed.contains(condition)) {
            probing.add(ProbeSpot::Before(id), self.note(word, 0, 0));
        }
    }

    pub(super) fn plan(
        &self,
        description: &Description,
        all: &Expanded<'_>,
    ) -> Result<(Probing, Vec<Suspect>)> {
        let (context, written) = (&description.context, &description.program);
        let (mut probing, mut suspects, mut loops) =
            (Probing::serial(), Vec::new(), FxHashMap::default());
        loops_around(written, &written.root, &mut Vec::new(), &mut loops);
        self.count_passes(&all.program, &mut probing);

        let with_floats = |(node, site): (NodeId, Site)| {
            (node, site, if self.scans() { written_floats(all.work[node.0]) } else { Vec::new() })
        };
        let sites = Vec::from_iter(sites(description, all)?.into_iter().map(with_floats));
        let bitmap_len = |(_, floats): &(_, Floats)| floats.1.div_ceil(u32::BITS.into()) as usize;
        let most = sites.iter().map(|(.., floats)| floats.iter().map(bitmap_len).sum()).max();
        let bitmaps = DeviceBuffer::<u32>::zeroed(context, most.unwrap_or(0))?;
        for (node, site, floats) in sites {
            let mut taken = 0;
            probing.add(ProbeSpot::Before(node), self.note(SUSPECT, 0, suspects.len() + 1));
            for ((number, buffer), scan) in (0u64..).zip(&floats).zip(self.scan.iter().cycle()) {
                let bitmap = bitmaps.slice(taken..taken + bitmap_len(buffer))?;
                taken += bitmap.len();
                for (spot, found) in
                    [(ProbeSpot::Before(node), None), (ProbeSpot::After(node), Some(&self.found))]
                {
                    let args = (buffer.1, &bitmap, found, number << BUFFER_KEY);
                    // SAFETY: it reads elements that `written_floats` has found aligned, and the
                    // bitmap has a bit for each. The step holds them in the same graph, and
                    // `Probes::serve_for` has that graph made anew when the step changes.
                    probing.add(spot, unsafe { scan.launch(striding(bitmap.len() as u64), args) });
                }
            }
            let work =
                all.work[node.0].operation().map(|it| arguments::describe(context.handle(), it));
            suspects.push(Suspect {
                work: work.transpose()?.unwrap_or_else(|| site.work.clone()),
                loops: loops.get(&site.step).cloned().unwrap_or_default(),
                buffers: floats.iter().filter_map(|it| arguments::buffer(it.0)).collect(),
                site,
            });
        }
        probing.add(ProbeSpot::End, self.note(SUSPECT, 0, 0));
        probing.add(ProbeSpot::End, Fill::new(&self.found, 0)?);
        Ok((probing, suspects))
    }

    /// The step at which the launch is, or with the `copies`, at which it was when a scan found
    /// something.
    fn locate<'a>(&self, suspects: &'a [Suspect], copies: bool) -> Option<(&'a Suspect, String)> {
        let get = |word: usize| self.words.words()[word + usize::from(copies)].load(Relaxed);
        let suspect = suspects.get((get(SUSPECT) as usize).checked_sub(1)?)?;
        let passes =
            suspect.loops.iter().map(|&word| get(pass_of(word)).saturating_sub(1).to_string());
        let passes = match Vec::from_iter(passes)[..] {
            [] => String::new(),
            [ref only] => format!(", in pass {only} of its loop"),
            ref all => format!(", in passes {} of its loops from the outermost in", all.join(", ")),
        };
        Some((suspect, format!("{}{passes}", suspect.site)))
    }

    /// What to make of a launch of the graph with these `suspects`, given the outcome of the wait
    /// for it.
    pub(crate) fn verdict(&self, suspects: &[Suspect], waited: Result<()>) -> Result<()> {
        let words = self.words.words();
        let [low, high] = [REPORTED, REPORTED + 1].map(|at| u64::from(words[at].swap(0, Relaxed)));
        let key = Some(high << 32 | low).filter(|&found| found != 0).map(|found| !found);
        let finding = key.zip(self.locate(suspects, true)).map(|(key, (suspect, place))| {
            let what = if key & 1 == 1 { "a NaN" } else { "an infinity" };
            let (index, buffer) =
                ((key & ((1 << BUFFER_KEY) - 1)) >> 1, (key >> BUFFER_KEY) as usize);
            let (buffer, work) =
                (suspect.buffers.get(buffer).map_or("", String::as_str), &suspect.work);
            (suspect, format!("{place}, wrote {what} to element {index} of {buffer}; it is {work}"))
        });
        words[SUSPECT..].chunks(2).for_each(|pair| pair[1].store(pair[0].load(Relaxed), Relaxed));

        match (waited, self.locate(suspects, false), finding) {
            (Err(fault), Some((suspect, place)), finding)
                if fault.kind() == ErrorKind::DeviceFault =>
            {
                let earlier =
                    finding.map(|(_, text)| format!("; before that, {text}")).unwrap_or_default();
                Err(fault
                    .explained(format_args!(
                        "the device was running {place}, which is {}{earlier}",
                        suspect.work
                    ))
                    .with_label(suspect.site.label.as_deref())
                    .advising("restart the process; compute-sanitizer can find the line"))
            }
            (waited, _, None) => waited,
            (waited, _, Some((suspect, text))) => {
                let other = waited.err().map(|error| format!("; the wait also failed: {error}"));
                Err(Error::new(ErrorKind::NotFinite, text + &other.unwrap_or_default())
                    .with_label(suspect.site.label.as_deref())
                    .advising("if that is meant, check only for faults")
                    .reporting("pass the check of a launch"))
            }
        }
    }
}
