//! Copies, batches, scopes and loads.

use cuda_graph::{
    transfer::{Batch, convert, copy, hand_over, safetensors::TensorFile, view},
    *,
};
use cuda_suite::{Rig, TempFile, TempFolder};

use super::{Subject, Words, sweep};

#[test]
fn copying() {
    let file = TempFile::with_tensors(&[("a", "U32", &[1], &[8, 0, 0, 0])]);
    let (file, long) = (TensorFile::open(&file).unwrap(), vec![8u32; 40_000]);
    let overlapping = |t: &Rig, w: &Words, stream| {
        let words = DeviceBuffer::from_slice(&t.context, &[1u32, 2, 3])?;
        copy(&words.slice(..2)?, &words.slice(1..)?, stream)?;
        copy(&words.slice(2..)?, &w.state, stream)
    };
    for has_stream in [false, true] {
        let stream = |t: &Rig| has_stream.then(|| t.stream.clone());
        sweep! { t, w, s: (), AllOrNothing:
            copy(&[8], &w.state, stream(t).as_ref());
            copy(&w.other, &mut [0], stream(t).as_ref());
            copy(&w.other, &w.state, stream(t).as_ref());
            copy(convert(&[8.0f32]), &w.state, stream(t).as_ref());
            copy(convert(&w.other), &mut [0.0f32], stream(t).as_ref());
            copy(&w.other, &w.pinned, stream(t).as_ref());
            copy(file.tensor("a")?.view()?.typed::<u32>()?, &w.state, stream(t).as_ref());
            copy(&long, &DeviceBuffer::zeroed(&t.context, long.len())?, stream(t).as_ref());
            {
                let (mut batch, spare) = (Batch::new(), t.word(0)?);
                batch.add(&[8], &w.state)?;
                batch.add(&w.other, &spare)?;
                batch.run_with_progress(stream(t).as_ref(), drop)
            };
            {
                let (mut batch, spare) = (Batch::new(), DeviceBuffer::zeroed(&t.context, 9)?);
                batch.add(&[8], &w.state)?;
                batch.add(&[8], &spare.slice(8..)?)?;
                (0..8).try_for_each(|at| batch.add(&w.other, &spare.slice(at..=at)?))?;
                batch.run(stream(t).as_ref())
            };
            {
                let columns = view(&[7u32, 8, 9, 10])?.reshape(&[2, 2])?.transpose();
                transfer::copy_linear(columns, 2..3, &w.state, 0, transfer::Order::RowMajor, stream(t).as_ref())
            };
        }
    }
    sweep! { t, w, s: (), AllOrNothing:
        overlapping(t, w, None);
        transfer::pin_scope(&t.context, |scope| Ok(copy(scope.pin(&long[..1])?, &w.state, Some(&t.stream))?));
        file.load(&t.context);
    }
}

/// Notes what the buffer holds.
fn note(w: &mut Words, buffer: &DeviceBuffer<u32>) -> Result<()> {
    buffer.to_vec().map(|words| w.note(words))
}

#[test]
fn copying_blocks_runs_and_deep_views() {
    const BLOCKS: usize = 16;
    let counting = Vec::from_iter(0..2 * BLOCKS as u32);
    let scatter = |t: &Rig, w: &mut Words, from: &AnyBuffer<u32>| {
        let (mut batch, to) = (Batch::new(), DeviceBuffer::zeroed(&t.context, BLOCKS)?);
        (0..BLOCKS)
            .try_for_each(|at| batch.add(&from.slice(2 * at..=2 * at)?, &to.slice(at..=at)?))?;
        batch.run(Some(&t.stream)).and_then(|()| note(w, &to))
    };
    sweep! { t, w, s: (), Nothing:
        scatter(t, w, &PinnedBuffer::from_slice(&t.context, &counting)?.into());
        {
            let (mut batch, mut to) = (Batch::new(), [[0u32]; BLOCKS]);
            let from = DeviceBuffer::from_slice(&t.context, &counting)?;
            for (at, to) in to.iter_mut().enumerate() {
                batch.add(&from.slice(2 * at..=2 * at)?, to)?;
            }
            batch.run(None).map(|()| w.note(to))
        };
        {
            let from = view(&DeviceBuffer::from_slice(&t.context, &counting)?)?.reshape(&[4, 8])?;
            let to = DeviceBuffer::zeroed(&t.context, 20)?;
            transfer::copy_linear(from.transpose(), 3..21, &to, 1, transfer::Order::RowMajor, None)?;
            note(w, &to)
        };
        {
            let from = DeviceBuffer::from_slice(&t.context, &Vec::from_iter(0..1u32 << 10))?;
            let to = DeviceBuffer::zeroed(&t.context, from.len())?;
            copy(view(&from)?.reshape(&[2; 10])?.transpose(), view(&to)?.reshape(&[2; 10])?, None)?;
            note(w, &to)
        };
    }
}

#[test]
fn handing_over_and_pinning() {
    sweep! { t, w, s: (), AllOrNothing:
        copy(hand_over(&mut vec![8u32])?, &w.state, Some(&t.stream))?.wait();
        copy(&w.other, hand_over(&mut vec![0u32])?, Some(&t.stream))?.wait().map(|vec| w.note(vec));
        {
            let mut host = [0u32];
            transfer::pin_scope(&t.context, |scope| Ok(copy(&w.other, scope.pin(&mut host)?, Some(&t.stream))?))
                .map(|()| w.note(host))
        };
    }
}

#[test]
fn loading_shards_and_slices() {
    let bytes = Vec::from_iter((0..8u32).flat_map(u32::to_le_bytes));
    let entry = |name| (name, "U32", &[2, 4][..], &bytes[..]);
    let folder = TempFolder::with_shards(&[[entry("a")], [entry("b")]]);
    let model = TensorFile::open(&folder).unwrap();
    let load = |t: &Rig, w: &mut Words, model: &TensorFile| {
        let loaded = model.load_with_progress(&t.context, drop)?.into_values();
        let words = loaded.map(|tensor| tensor.typed::<u32>()?.to_buffer()?.to_vec());
        words.collect::<Result<Vec<_>>>().map(|words| w.note(words))
    };
    sweep! { t, w, s: (), Nothing:
        load(t, w, &model);
        load(t, w, &model.split(1, 2, |_| Some(1))?);
        load(t, w, &model.filter(|it| it.name() == "b").slice(|_| Some((0, 1..2)))?);
    }
}

/// A word in another context of the device.
#[derive(Clone)]
struct Peer(DeviceBuffer<u32>);

impl Subject for Peer {
    fn new(t: &Rig, _: &Words) -> Result<Self> {
        t.sibling()?.word(5).map(Self)
    }

    fn renew(&self, _: &Rig, _: &Words) -> Result<Self> {
        Ok(self.clone())
    }

    fn observe(&mut self, _: &Rig, _: &Words) -> Result<String> {
        let words = self.0.to_vec()?;
        copy(&[5], &self.0, None).map(|()| format!("{words:?}"))
    }
}

#[test]
fn copying_between_contexts() {
    sweep! { t, w, s: Peer, AllOrNothing:
        copy(&w.other, &s.0, None);
        copy(&s.0, &w.state, Some(&t.stream));
    }
}
