//! The cache and its look-ups.

use candle_core::{DType, Device::Cpu, Result, Tensor};
use cuda_graph_candle::KvCache;

use crate::assert_fails;

/// Two layers, two heads and four rows of one element.
fn cache() -> Result<KvCache> {
    KvCache::new(2, (1, 2, 4, 1), DType::F32, &Cpu)
}

/// Appends each token's two heads to layer 1, and returns its keys.
fn append(cache: &KvCache, tokens: &[[f32; 2]]) -> Result<Vec<f32>> {
    let new = Tensor::from_slice(tokens.as_flattened(), (1, tokens.len(), 2, 1), &Cpu)?
        .transpose(1, 2)?;
    let (keys, values) = cache.advance(tokens.len())?.append(1, &new, &new.neg()?)?;
    let keys = keys.flatten_all()?.to_vec1::<f32>()?;
    let values = values.flatten_all()?.to_vec1::<f32>()?;
    assert!(keys.iter().zip(values).all(|(key, value)| key.is_nan() || *key == -value));
    Ok(keys)
}

#[test]
fn tokens_take_successive_rows_of_each_head() -> Result<()> {
    let cache = cache()?;
    assert_eq!(append(&cache, &[[1., 5.], [2., 6.]])?, [1., 2., 0., 0., 5., 6., 0., 0.]);
    assert_eq!(append(&cache, &[[3., 7.]])?, [1., 2., 3., 0., 5., 6., 7., 0.]);
    assert_eq!((cache.len(), cache.capacity()), (3, 4));
    Ok(())
}

#[test]
fn look_ups_follow_the_position() -> Result<()> {
    let (cache, hidden) = (cache()?, f32::NEG_INFINITY);
    cache.advance(1)?;
    let positions = cache.advance(2)?;
    assert_eq!(positions.indices().to_vec1::<u32>()?, [1, 2]);
    assert_eq!(
        positions.mask()?.to_vec2::<f32>()?,
        [[0., 0., hidden, hidden], [0., 0., 0., hidden]]
    );
    let table = Tensor::new(&[[10f32], [11.], [12.], [13.]], &Cpu)?;
    assert_eq!(positions.select(&table)?.to_vec2::<f32>()?, [[11.], [12.]]);
    assert_fails(positions.select(&table.narrow(0, 0, 3)?), &["3 rows", "4 tokens"]);
    Ok(())
}

#[test]
fn going_past_the_end_is_an_error_that_changes_nothing() -> Result<()> {
    let cache = cache()?;
    cache.advance(3)?;
    assert_fails(cache.advance(2), &["holds 3 of 4", "adds 2"]);
    assert_fails(cache.advance(usize::MAX), &["past the end"]);
    assert_eq!(cache.advance(1)?.indices().to_vec1::<u32>()?, [3]);
    Ok(())
}

#[test]
fn forgotten_rows_are_cleared() -> Result<()> {
    let cache = cache()?;
    append(&cache, &[[1., 5.], [f32::NAN; 2], [f32::NAN; 2]])?;
    cache.truncate(9)?;
    assert_eq!(cache.len(), 3);
    cache.truncate(1)?;
    assert_eq!(append(&cache, &[[2., 6.]])?, [1., 2., 0., 0., 5., 6., 0., 0.]);
    cache.reset()?;
    assert!(cache.is_empty());
    assert_eq!(append(&cache, &[[3., 7.]])?, [3., 0., 0., 0., 7., 0., 0., 0.]);
    Ok(())
}

#[test]
fn bad_shapes_types_and_layers_are_errors() -> Result<()> {
    assert_fails(KvCache::new(1, (4, 8), DType::F32, &Cpu), &["(batch, heads, capacity"]);
    assert_fails(KvCache::new(1, (1, 1, 0, 8), DType::F32, &Cpu), &["elements"]);
    assert_fails(KvCache::new(1, (1, 2, usize::MAX, 8), DType::F32, &Cpu), &["elements"]);
    assert_fails(KvCache::new(1, (1, 1, 4, 8), DType::U32, &Cpu), &["not u32"]);
    let cache = cache()?;
    assert_fails(cache.advance(0), &["no tokens"]);
    let (positions, row) = (cache.advance(1)?, Tensor::zeros((1, 2, 1, 1), DType::F32, &Cpu)?);
    assert_fails(positions.append(2, &row, &row), &["layer 2"]);
    assert_fails(positions.append(0, &row.transpose(1, 2)?, &row), &["keys", "[1, 2, 1, 1]"]);
    assert_fails(positions.append(0, &row, &row.to_dtype(DType::F64)?), &["values", "F64"]);
    Ok(())
}
