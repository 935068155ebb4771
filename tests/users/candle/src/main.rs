//! `cuda-graph-candle` on candle's CPU device: a step that attends evenly to all the values in its cache.

use candle_core::{DType, Device, Result, Tensor};
use cuda_graph_candle::{Graphed, KvCache};

fn main() -> Result<()> {
    let device = Device::Cpu;
    let cache = KvCache::new(1, (1, 1, 4, 2), DType::F32, &device)?;
    let kept = cache.clone();
    let mut mean = Graphed::builder(&device).build(move |x: &Tensor| {
        let (positions, row) = (kept.advance(1)?, x.reshape((1, 1, 1, 2))?);
        let (_, values) = positions.append(0, &row, &row)?;
        let weights = positions.mask()?.exp()?.reshape((1, 4))?;
        let sum = weights.matmul(&values.reshape((4, 2))?)?;
        sum.broadcast_div(&weights.sum_all()?)?.flatten_all()
    })?;

    for (x, expected) in [([2f32, 4.], [2., 4.]), ([4., 0.], [3., 2.]), ([6., 5.], [4., 3.])] {
        assert_eq!(mean.run(&Tensor::new(&x, &device)?)?.to_vec1::<f32>()?, expected);
    }
    assert_eq!(cache.len(), 3);
    println!("ok");
    Ok(())
}
