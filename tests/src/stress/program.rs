//! An optimized program, of which a part can be another library's block, and a model of what it computes.

use std::sync::{Arc, Mutex};

use cuda_graph::{
    blocks::KernelCatalog,
    flow::{Length, Sequence},
    *,
};
use fastrand::Rng;

use super::{Mix, counts::Counts};
use crate::{Library, Rig, mixed, tensor};

const ROW_LEN: usize = 4;
const MOST_PASSES: u32 = 6;
/// One thread runs over a temporary, so they are short.
const LONGEST_TEMPORARY: u32 = 200;

/// What a row will hold once the work that is queued has run. It does not hold the memory.
type Expected = Arc<Mutex<Vec<u32>>>;

/// Words on the device, between canaries.
pub struct Row {
    whole: DeviceBuffer<u32>,
    canary: u32,
    buffer: DeviceBuffer<u32>,
    expected: Expected,
}

impl Row {
    pub fn new(context: &Context, rng: &mut Rng) -> Result<Self> {
        let (canary, words) = (rng.u32(..), [(); ROW_LEN].map(|()| rng.u32(..)));
        let whole =
            DeviceBuffer::from_slice(context, &[&[canary], &words[..], &[canary]].concat())?;
        let expected = Arc::new(Mutex::new(words.into()));
        Ok(Self { buffer: whole.slice(1..=ROW_LEN)?, whole, canary, expected })
    }

    /// Waits for `stream`, which has all the row's work.
    pub fn check(&self, stream: &Stream) -> Result<()> {
        let mut found = [0; ROW_LEN + 2];
        transfer::copy(&self.whole, &mut found, Some(stream))?;
        let expected =
            [&[self.canary], &self.expected.lock().unwrap()[..], &[self.canary]].concat();
        assert_eq!(found[..], expected, "a program has left a row or its canary wrong");
        Ok(())
    }
}

/// A tensor library, and the catalog that keeps the copy of its kernel.
#[derive(Clone)]
pub struct Guest {
    library: Library,
    catalog: KernelCatalog,
}

impl Guest {
    pub fn load(context: &Context) -> Result<Self> {
        Ok(Self { library: Library::load(context)?, catalog: Library::ptx() })
    }
}

/// What a program is built from.
#[derive(Clone, Copy, Hash, PartialEq, Eq)]
pub struct Shape {
    /// Whether the library makes its two products, in the place of steps with scratch buffers.
    is_imported: bool,
    has_loop: bool,
    /// The MiB of a buffer that nothing uses. With any, the others share their bytes.
    ballast: usize,
}

impl Shape {
    pub fn random(rng: &mut Rng, mix: Mix) -> Self {
        Self {
            is_imported: rng.bool(),
            has_loop: rng.bool() && mix != Mix::WithoutLoops,
            ballast: [0, 1, 3][rng.usize(..3)],
        }
    }
}

#[derive(Clone, Copy)]
struct Keys {
    /// An input and two results. If any two are the same, the program needs more edges.
    rows: [Parameter<DeviceBuffer<u32>>; 3],
    /// Of each temporary.
    len: Parameter<u32>,
    passes: Parameter<u32>,
    /// Whether the branch in the loop is taken.
    is_taken: Parameter<u32>,
    output: Output<u32>,
}

/// What the host knows of a replay.
pub struct Model {
    shape: Shape,
    keys: Keys,
    /// A cache gives only a shared reference to the model.
    rows: Mutex<[Expected; 3]>,
}

/// Two products of the input, side by side, each of which is added to one result.
fn products(t: &Rig, p: &mut Sequence, keys: Keys) -> Result<()> {
    let len = || Length::derived(move |v| Ok(*v.get(keys.len)? as usize));
    let (normed, kernels) = (p.scratch("normed", len()), t.kernels.clone());
    p.add(move |v| Ok(kernels.mix(&v.scratch(normed)?, v.get(keys.rows[0])?, 1, 1)))?;
    for (out, seed) in [(keys.rows[1], 2), (keys.rows[2], 3)] {
        let (product, [first, second]) =
            (p.scratch_uninit("product", len()), [(); 2].map(|()| t.kernels.clone()));
        p.add(move |v| Ok(first.mix(&v.scratch(product)?, &v.scratch(normed)?, 0, seed)))?;
        p.add(move |v| Ok(second.mix(v.get(out)?, &v.scratch(product)?, 3, 0)))?;
    }
    Ok(())
}

/// The same as a block that allocates.
fn imported_products(
    Guest { library, catalog }: Guest,
    p: &mut Sequence,
    keys: Keys,
) -> Result<()> {
    p.capture("products", move |capture, v| {
        let ([x, a, b], &len) = (keys.rows.map(|row| v.get(row)), v.get(keys.len)?);
        let (x, a, b) = (x?, a?, b?);
        // SAFETY: the rows are declared, and `mix` writes only its first tensor.
        unsafe {
            library.record(capture, Some(&catalog), |calls, work| {
                work.reads(x).writes(a).writes(b);
                let normed = calls.mixed(len, tensor(x), 1)?;
                for (out, seed) in [(a, 2), (b, 3)] {
                    let product = calls.mixed(len, normed, seed)?;
                    calls.mix(tensor(out), product, 3, 0).and(calls.free(product))?;
                }
                Ok(calls.free(normed)?)
            })
        }
    })
}

/// Adds a temporary that is mixed from the second result to the first.
fn imported_pass(Guest { library, catalog }: Guest, p: &mut Sequence, keys: Keys) -> Result<()> {
    p.capture("pass", move |capture, v| {
        let (a, b) = (v.get(keys.rows[1])?, v.get(keys.rows[2])?);
        // SAFETY: as above.
        unsafe {
            library.record(capture, Some(&catalog), |calls, work| {
                work.reads(b).writes(a);
                let temporary = calls.mixed(2, tensor(b), 4)?;
                Ok(calls.mix(tensor(a), temporary, 3, 0).and(calls.free(temporary))?)
            })
        }
    })
}

/// A short loop with a short branch. Its count only falls, from at most [`MOST_PASSES`].
fn short_loop(t: &Rig, guest: Option<Guest>, p: &mut Sequence, keys: Keys) -> Result<()> {
    let [count, flag] = ["count", "flag"].map(|name| p.scratch_uninit::<u32>(name, 1));
    p.add(move |v| Fill::new(&v.scratch(count)?, *v.get(keys.passes)?))?;
    p.add(move |v| Fill::new(&v.scratch(flag)?, *v.get(keys.is_taken)?))?;
    let ([first, second, third], [_, a, b]) = ([(); 3].map(|()| t.kernels.clone()), keys.rows);
    p.do_while(count, |p| {
        match guest {
            Some(guest) => imported_pass(guest, p, keys)?,
            None => p.add(move |v| Ok(first.mix(v.get(a)?, v.get(b)?, 3, 4)))?,
        }
        p.if_then(flag, |p| p.add(move |v| Ok(second.mix(v.get(b)?, v.get(a)?, 3, 5))))?;
        p.add(move |v| Ok(third.count_down(&v.scratch(count)?)))
    })
}

/// Notes what the optimizer has made of a new program.
fn inspect(replay: &Replay, facts: &mut Counts) -> Result<()> {
    let (passes, text) = (replay.explain()?, replay.to_text());
    facts.add("programs built", true);
    facts.add("programs with branches side by side", passes.contains(" chains\n"));
    facts.add("programs with programmatic edges", replay.to_dot()?.contains("programmatic"));
    facts.add("programs with a gate", text.contains("a gate"));
    facts.add("programs with several passes to a body", text.contains("passes to a body"));
    for block in replay.blocks() {
        facts.add("blocks imported", block.not_imported.is_none());
        facts.add("blocks not imported", block.not_imported.is_some());
    }
    Ok(())
}

impl Model {
    /// The rows are all different.
    pub fn build(
        t: &Rig,
        (shape, guest): (Shape, &Guest),
        rows: [&Row; 3],
        facts: &mut Counts,
    ) -> Result<(Replay, Self)> {
        let mut plan = Replay::builder(&t.context).budget(Budget { owners: 4, bytes: 8 << 20 });
        plan.scratch_uninit::<u8>("ballast", shape.ballast << 20);
        let keys = Keys {
            rows: rows.map(|row| plan.parameter("row", row.buffer.clone())),
            len: plan.parameter("len", 2),
            passes: plan.parameter("passes", 2),
            is_taken: plan.parameter("is taken", 1),
            output: plan.output("result", ROW_LEN),
        };
        let guest = shape.is_imported.then_some(guest);
        let replay = plan.program(|p| {
            match guest {
                Some(guest) => imported_products(guest.clone(), p, keys)?,
                None => products(t, p, keys)?,
            }
            if shape.has_loop {
                short_loop(t, guest.cloned(), p, keys)?;
            }
            p.add(move |v| Transfer::new(v.get(keys.rows[1])?, v.output(keys.output)?))
        })?;
        inspect(&replay, facts)?;
        Ok((replay, Self { shape, keys, rows: Mutex::new(rows.map(|row| row.expected.clone())) }))
    }

    /// Gives one of its rows another buffer, and now and then changes its numbers.
    pub fn rebind(
        &self,
        replay: &mut Replay,
        row: &Row,
        rng: &mut Rng,
        facts: &mut Counts,
    ) -> Result<()> {
        let (index, keys) = (rng.usize(..3), self.keys);
        let mut rebind = replay.rebind().swap(keys.rows[index], &row.buffer);
        for (key, values) in [
            (keys.len, 1..=LONGEST_TEMPORARY),
            (keys.passes, 1..=MOST_PASSES),
            (keys.is_taken, 0..=1),
        ] {
            if rng.u8(..3) == 0 {
                // SAFETY: each kernel is told the lengths of its buffers.
                rebind = unsafe { rebind.set(key, rng.u32(values)) };
            }
        }
        let outcome = match rebind.apply()? {
            Applied::Patched(_) => "rebinds that patched",
            Applied::Updated(_) => "rebinds that updated the whole",
            Applied::Rebuilt(_) => "rebinds that rebuilt",
            _ => "rebinds that changed nothing",
        };
        facts.add(outcome, true);
        self.rows.lock().unwrap()[index] = row.expected.clone();
        Ok(())
    }

    /// Does to the rows what a launch does, and returns its output.
    fn compute(&self, replay: &Replay) -> Result<Vec<u32>> {
        let [x, a, b] = &*self.rows.lock().unwrap();
        let read = |row: &Expected| row.lock().unwrap().clone();
        let add = |row: &Expected, input: &[u32], seed| {
            let sum = mixed(&read(row), input, 3, seed);
            *row.lock().unwrap() = sum;
        };
        let zeros = vec![0; *replay.get(self.keys.len)? as usize];
        let normed = mixed(&zeros, &read(x), 0, 1);
        add(a, &mixed(&zeros, &normed, 0, 2), 0);
        add(b, &mixed(&zeros, &normed, 0, 3), 0);
        for _ in 0..if self.shape.has_loop { *replay.get(self.keys.passes)? } else { 0 } {
            match self.shape.is_imported {
                true => add(a, &mixed(&[0; 2], &read(b), 0, 4), 0),
                false => add(a, &read(b), 4),
            }
            if *replay.get(self.keys.is_taken)? == 1 {
                add(b, &read(a), 5);
            }
        }
        Ok(read(a))
    }

    /// Leaves most launches in flight, and checks the output of the others.
    pub fn launch(&self, replay: &mut Replay, stream: &Stream, rng: &mut Rng) -> Result<()> {
        let expected = self.compute(replay)?;
        if rng.u8(..4) > 0 {
            return replay.launch(stream);
        }
        let outputs = replay.launch_with_outputs(stream)?.wait()?;
        assert_eq!(
            *outputs.read(self.keys.output)?,
            expected,
            "a program's output is wrong:\n{}",
            replay.to_text()
        );
        Ok(())
    }

    pub fn is_imported(&self) -> bool {
        self.shape.is_imported
    }
}
