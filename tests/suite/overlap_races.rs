//! Programs whose kernels release, sleep and only then read and write. Each has the bits of its steps in order,
//! and loses them if the kernels lose their waits.

use cuda_graph::{flow::Sequence, *};
use cuda_suite::{MixKernel, Outcome, PTX, Rig, run, run_without_races, simulator, wants_gpu};

/// As seeds of `mix`, which then sleeps for 15 µs or not at all.
const SLOW: u32 = 3;
const QUICK: u32 = 4;

const LAUNCHES: usize = 20;

struct Scene<'a> {
    t: &'a Rig,
    kernel: MixKernel,
    words: DeviceBuffer<u32>,
}

fn mix(
    kernel: &MixKernel,
    out: &DeviceBuffer<u32>,
    input: &DeviceBuffer<u32>,
    seed: u32,
) -> Launch {
    // SAFETY: one thread touches the elements of both. If it starts too early, it only computes other bits.
    unsafe {
        kernel.launch(Grid::new(1, 1), (out, out.len() as u32, input, input.len() as u32, 0, seed))
    }
}

impl Scene<'_> {
    fn word(&self, index: usize) -> DeviceBuffer<u32> {
        self.words.slice(index..=index).unwrap()
    }

    /// Each step is its output's word, its input's and its seed.
    fn steps(&self, p: &mut Sequence, steps: &[(usize, usize, u32)]) -> Result<()> {
        let step =
            |&(out, input, seed)| mix(&self.kernel, &self.word(out), &self.word(input), seed);
        steps.iter().try_for_each(|it| p.run(step(it)))
    }
}

type Shape = fn(&Scene, &mut Sequence) -> Result<()>;

const SHAPES: [(&str, Shape); 8] = [
    ("a chain", |s, p| s.steps(p, &[(1, 0, SLOW), (2, 1, QUICK), (3, 2, QUICK), (0, 3, QUICK)])),
    ("a join", |s, p| {
        // The driver may keep only one of a node's edges programmatic, so each branch is the slow one in turn.
        (1..=3).try_for_each(|slow| {
            s.steps(p, &[1, 2, 3].map(|out| (out, 0, if out == slow { SLOW } else { QUICK })))?;
            p.run(mix(&s.kernel, &s.word(0), &s.words.slice(1..4)?, QUICK))
        })
    }),
    ("a write after a read", |s, p| s.steps(p, &[(1, 0, SLOW), (0, 0, QUICK)])),
    ("scratch that is used again", |s, p| {
        for _ in 0..2 {
            let scratch = p.scratch_uninit::<u32>("temporary", 1 << 18);
            let (kernel, word) = (s.kernel.clone(), s.word(0));
            p.add(move |v| Ok(mix(&kernel, &v.scratch(scratch)?.slice(..1)?, &word, QUICK)))?;
            let (kernel, word) = (s.kernel.clone(), s.word(0));
            p.add(move |v| Ok(mix(&kernel, &word, &v.scratch(scratch)?.slice(..1)?, SLOW)))?;
        }
        Ok(())
    }),
    ("the edge from one pass to the next", |s, p| {
        p.run(Fill::new(&s.word(4), 3)?)?;
        p.do_while(s.word(4), |p| {
            s.steps(p, &[(1, 0, QUICK), (0, 1, SLOW), (2, 0, QUICK)])?;
            p.run(s.t.kernels.count_down(&s.word(4)).reads(&s.word(2)))
        })?;
        s.steps(p, &[(3, 2, SLOW), (0, 3, QUICK)])
    }),
    ("a gate", |s, p| {
        // The condition is zero and not zero by turns, and comes late.
        p.run(Fill::new(&s.word(4), 2)?)?;
        (0..2).try_for_each(|_| {
            s.steps(p, &[(1, 0, SLOW)])?;
            p.run(s.t.kernels.count_down(&s.word(4)).reads(&s.word(1)))?;
            p.if_then(s.word(4), |p| s.steps(p, &[(2, 1, SLOW), (3, 2, QUICK)]))?;
            s.steps(p, &[(0, 3, QUICK)])
        })
    }),
    ("one launch after another", |s, p| s.steps(p, &[(1, 0, QUICK), (0, 1, SLOW), (2, 0, QUICK)])),
    ("a copy and a fill", |s, p| {
        s.steps(p, &[(1, 0, SLOW)])?;
        p.run(Transfer::new(&s.word(1), &s.word(2))?)?;
        s.steps(p, &[(3, 2, SLOW), (0, 3, QUICK)])?;
        p.run(Fill::new(&s.word(2), 0)?)
    }),
];

fn bits(t: &Rig, kernel: &MixKernel, shape: Shape, optimizes: bool) -> Result<Vec<u32>> {
    let words = DeviceBuffer::from_slice(&t.context, &[1, 2, 3, 4, 5])?;
    let scene = Scene { t, kernel: kernel.clone(), words };
    let mut replay =
        Replay::builder(&t.context).optimize(optimizes).program(|p| shape(&scene, p))?;
    let text = replay.to_text();
    assert!(
        !optimizes || text.matches("scratch").count() == text.matches("B at 0 of").count(),
        "{text}"
    );
    (0..LAUNCHES).try_for_each(|_| replay.launch(&t.stream))?;
    scene.words.to_vec()
}

#[test]
fn each_has_the_bits_of_its_steps_in_order() {
    run_without_races(|t| {
        let kernel = t.kernels.module.kernel("mix")?;
        for (name, shape) in SHAPES {
            assert_eq!(bits(t, &kernel, shape, true)?, bits(t, &kernel, shape, false)?, "{name}");
        }
        Ok(())
    });
}

/// It releases as its twin does, and does not wait.
fn mix_without_wait(t: &Rig) -> Result<MixKernel> {
    let ptx = handles::with_waits(PTX)
        .unwrap()
        .replace("griddepcontrol.wait;", "griddepcontrol.launch_dependents;");
    let kernel = Module::from_ptx_unchanged(&t.context, &ptx)?.kernel("mix")?;
    // SAFETY: this is untrue on purpose. The race is on words that no address depends on.
    Ok(unsafe { kernel.assume_waits() })
}

fn have_other_bits(t: &Rig) -> Outcome {
    let kernel = mix_without_wait(t)?;
    let mut unharmed = Vec::new();
    for (name, shape) in SHAPES {
        let is_same = bits(t, &kernel, shape, true)? == bits(t, &kernel, shape, false)?;
        unharmed.extend(is_same.then_some(name));
    }
    assert_eq!(unharmed, [""; 0]);
    Ok(())
}

/// The simulator starts no kernel early, and reports the edge instead.
#[test]
fn each_fails_without_the_wait() {
    if wants_gpu() {
        return run(have_other_bits);
    }
    for (name, shape) in SHAPES {
        let sim = simulator(Default::default());
        let t = &Rig::new(&Context::with_driver(sim.driver(), 0).unwrap()).unwrap();
        assert!(bits(t, &mix_without_wait(t).unwrap(), shape, true).is_err(), "{name}");
        let violations = sim.violations();
        assert!(violations[0].ends_with("kernel `mix`, which does not wait"), "{violations:?}");
    }
}
