//! The examples' kernels, written again in Rust for the simulator.

use cuda_sim::{KernelCall, Sim};

pub fn define(sim: &Sim) {
    sim.define_kernel("histogram", |call| {
        let mut bins = call.read::<u64>(call.arg(2), 256);
        for byte in call.read::<u8>(call.arg(0), call.arg::<u32>(1) as usize) {
            bins[usize::from(byte)] += 1;
        }
        call.write(call.arg(2), &bins);
    });
    sim.define_kernel("relax", |call| {
        let (rate, len) = (call.arg::<f32>(2), call.arg::<u32>(3) as usize);
        let pairs =
            call.read::<f32>(call.arg(0), len).into_iter().zip(call.read::<f32>(call.arg(1), len));
        call.write(
            call.arg(0),
            &Vec::from_iter(pairs.map(|(x, target)| rate.mul_add(target - x, x))),
        );
    });
    sim.define_kernel("assemble", assemble);
    sim.define_kernel("multiply", multiply);
    sim.define_kernel("start_pcg", |call| pcg(call, true));
    sim.define_kernel("advance_pcg", |call| pcg(call, false));
    sim.define_kernel("advance_newton", advance_newton);
}

fn assemble(call: &KernelCall<'_>) {
    let [u, r, diagonal, starts, out, words] = [0, 1, 2, 3, 4, 6].map(|index| call.arg(index));
    let ([room, side], load) =
        ([5, 7].map(|index| call.arg::<u32>(index) as usize), call.arg::<f64>(8));
    let (len, mut triplets) = (side * side, Vec::new());
    let u = call.read::<f64>(u, len);
    let (mut residuals, mut diagonals, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for row in 0..len {
        let (x, source) = (row % side, load * u[row].exp());
        let beside = [(x > 0).then(|| row - 1), (x + 1 < side).then_some(row + 1)];
        let all = beside.into_iter().chain([row.checked_sub(side), Some(row + side)]).flatten();
        let columns = Vec::from_iter(all.filter(|&column| column < len));
        residuals.push(columns.iter().fold(source - 4.0 * u[row], |sum, &column| sum + u[column]));
        diagonals.push(4.0 - source);
        rows.push([triplets.len() as u32, 1 + columns.len() as u32]);
        let entries = [(row, 4.0 - source)].into_iter().chain(columns.iter().map(|&c| (c, -1.0)));
        triplets
            .extend(entries.map(|(column, value)| [(row | column << 32) as u64, value.to_bits()]));
    }
    call.write(r, &residuals);
    call.write(diagonal, &diagonals);
    call.write(starts, &rows);
    call.write(out, &triplets[..room.min(triplets.len())]);
    call.write(words, &[triplets.len() as u32, (triplets.len() > room).into()]);
}

fn multiply(call: &KernelCall<'_>) {
    let ([q, p, rows, triplets], len) =
        ([0, 1, 2, 3].map(|index| call.arg(index)), call.arg::<u32>(4) as usize);
    let (p, mut sums) = (call.read::<f64>(p, len), vec![0.0; len]);
    let count: u32 = call.read::<[u32; 2]>(rows, len).iter().map(|[_, count]| count).sum();
    for [place, value] in call.read::<[u64; 2]>(triplets, count as usize) {
        sums[place as u32 as usize] += f64::from_bits(value) * p[(place >> 32) as usize];
    }
    call.write(q, &sums);
}

fn pcg(call: &KernelCall<'_>, is_start: bool) {
    let [vectors @ .., scalars, words] = call.arg::<[u64; 6]>(0);
    let len = call.arg::<u32>(if is_start { 1 } else { 2 }) as usize;
    let [mut du, mut r, mut p, diagonal] = vectors.map(|vector| call.read::<f64>(vector, len));
    let (old_rz, mut counts) = (call.read::<f64>(scalars, 1)[0], call.read::<u32>(words, 6));
    let residual = scalars + 8 * (1 + u64::from(counts[4]));
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    if is_start {
        du.fill(0.0);
        call.write(residual, &[dot(&r, &r).sqrt()]);
    } else {
        let q = call.read::<f64>(call.arg(1), len);
        let alpha = old_rz / dot(&p, &q);
        (0..len).for_each(|i| (du[i], r[i]) = (du[i] + alpha * p[i], r[i] - alpha * q[i]));
    }
    let z = Vec::from_iter(r.iter().zip(diagonal).map(|(r, diagonal)| r / diagonal));
    let rz = dot(&r, &z);
    (0..len).for_each(|i| p[i] = if is_start { z[i] } else { z[i] + rz / old_rz * p[i] });
    counts[5] += u32::from(!is_start);
    let is_far = dot(&r, &r).sqrt() > 1e-6 * call.read::<f64>(residual, 1)[0];
    counts[2] = (is_far && counts[5] < 5000).into();
    vectors.into_iter().zip([du, r, p]).for_each(|(vector, new)| call.write(vector, &new));
    call.write(scalars, &[rz]);
    call.write(words, &counts);
}

fn advance_newton(call: &KernelCall<'_>) {
    let ([u, du, scalars, words], len) =
        ([0, 1, 2, 3].map(|index| call.arg::<u64>(index)), call.arg::<u32>(4) as usize);
    let sums = call.read::<f64>(u, len).into_iter().zip(call.read::<f64>(du, len));
    call.write(u, &Vec::from_iter(sums.map(|(u, du)| u + du)));
    let steps = call.read::<u32>(words, 5)[4] + 1;
    let is_far = call.read::<f64>(scalars + 8 * u64::from(steps), 1)[0] > 1e-10;
    call.write(words + 12, &[(is_far && steps < call.arg(5)).into(), steps]);
}
