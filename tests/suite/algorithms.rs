//! Kernels as people write them, against the host. The simulator runs them from their PTX.

use std::fmt::Debug;

use cuda_graph::{sys::Version, *};
use cuda_suite::{Rig, assert_says, run, run_without_races};

const PTX: &str = include_str!("../kernels/algorithms.ptx");

fn random(len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| rng.u32(..)).collect()
}

fn floats(len: usize) -> Vec<f32> {
    random(len).into_iter().map(|it| (it % 2001) as f32 / 7.0 - 100.0).collect()
}

/// The launch of a kernel with the usual parameters.
fn launch<Out: Pod, In: Pod>(
    module: &Module,
    (name, grid): (&str, Grid),
    (out, input, n): (&DeviceBuffer<Out>, &DeviceBuffer<In>, usize),
) -> Result<Launch> {
    let kernel = module.kernel::<(DevicePtr<Out>, ConstPtr<In>, u32)>(name)?;
    // SAFETY: each test gives the buffers and the grid that its kernel asks for.
    Ok(unsafe { kernel.launch(grid, (out, input, n as u32)) })
}

/// What a kernel makes of `len` zeros.
fn output<Out: Pod, In: Pod>(
    t: &Rig,
    kernel: (&str, Grid),
    input: &[In],
    n: usize,
    len: usize,
) -> Result<Vec<Out>> {
    let (out, input) =
        (DeviceBuffer::zeroed(&t.context, len)?, DeviceBuffer::from_slice(&t.context, input)?);
    t.stream.submit(launch(&Module::from_ptx(&t.context, PTX)?, kernel, (&out, &input, n))?)?;
    out.to_vec()
}

#[track_caller]
fn gives<Out: Pod + PartialEq + Debug, In: Pod>(
    kernel: (&str, Grid),
    (input, n): (&[In], usize),
    expected: impl IntoIterator<Item = Out>,
) {
    let expected = Vec::from_iter(expected);
    run_without_races(|t| {
        assert_eq!(output::<Out, In>(t, kernel, input, n, expected.len())?, expected);
        Ok(())
    });
}

fn running_sums<'a>(values: impl IntoIterator<Item = &'a u32>) -> Vec<u32> {
    let add = |sum: &mut u32, value: &u32| {
        *sum = sum.wrapping_add(*value);
        Some(*sum)
    };
    values.into_iter().scan(0, add).collect()
}

#[test]
fn a_reduction_sums_through_dynamic_shared_memory_and_shuffles() {
    let (input, grid) = (random(10_007), Grid::new(5, 256).with_shared_bytes(256 * 8));
    gives(
        ("reduce", grid),
        (&input, input.len()),
        [input.iter().map(|&it| u64::from(it)).sum::<u64>()],
    );
}

#[test]
fn tiles_transpose_and_multiply_matrices_that_they_do_not_divide() {
    const N: usize = 37;
    let (input, grid) = (floats(2 * N * N), Grid::new((3, 3), (16, 16)));
    let (a, b) = input.split_at(N * N);
    gives(("transpose", grid), (a, N), (0..N * N).map(|at| a[at % N * N + at / N]));
    let dot =
        |at: usize| (0..N).fold(0.0, |sum, k| a[at / N * N + k].mul_add(b[k * N + at % N], sum));
    gives(("matmul", grid), (&input, N), (0..N * N).map(dot));
}

#[test]
fn a_scan_crosses_the_warps_of_a_full_block() {
    let input = random(1000);
    gives(("scan", Grid::new(1, 1024)), (&input, 1000), running_sums(&input));
}

#[test]
fn a_histogram_counts_with_shared_atomics_in_blocks_with_a_partial_warp() {
    let (input, mut bins) = (random(3001), [0u32; 256]);
    input.iter().flat_map(|it| it.to_le_bytes()).for_each(|byte| bins[usize::from(byte)] += 1);
    gives(("count_bytes", Grid::new(3, 100)), (&input, input.len()), bins);
}

#[test]
fn each_atomic_and_a_loop_of_compare_and_swap_take_in_every_thread() {
    let input = random(300);
    let all = || input.iter().copied();
    let sum = all().map(f64::from).sum::<f64>().to_bits();
    let expected = [
        all().fold(1u32, |product, it| product.wrapping_mul(it | 1)),
        all().max().unwrap(),
        all().map(u32::cast_signed).min().unwrap().cast_unsigned(),
        all().fold(0, |a, b| a ^ b),
        all().fold(0, |a, b| a | 1 << (b % 19)),
        300 % 7,
        7 - 300 % 7,
        all().map(|it| (it % 8) as f32).sum::<f32>().to_bits(),
        sum as u32,
        (sum >> 32) as u32,
    ];
    gives(("atomics", Grid::covering(300, 128)), (&input, 300), expected);
}

#[test]
fn lanes_warps_and_blocks_that_spin_let_those_that_they_wait_for_run() {
    let input = random(70);
    gives(("locked_sum", Grid::new(2, 40)), (&input, 70), [running_sums(&input)[69], 0]);
    gives(
        ("relay", Grid::new(1, 256)),
        (&input, 8),
        running_sums(input[..8].iter().rev()).into_iter().rev(),
    );
    let mail = &input[..9];
    let expected = mail[1..].iter().chain(&mail[..1]).chain(mail).chain(&[9]);
    gives(("meet", Grid::new(9, 64)), (mail, 9), expected.copied());
}

#[test]
fn the_blocks_of_a_cooperative_launch_meet_at_the_barrier_of_their_grid() {
    run(|t| {
        let mut values = random(20 * 64);
        let input = DeviceBuffer::from_slice(&t.context, &values)?;
        let out = DeviceBuffer::<u32>::zeroed(&t.context, values.len())?;
        let module = Module::from_ptx(&t.context, PTX)?;
        t.stream.submit(
            launch(&module, ("rotate", Grid::new(20, 64)), (&out, &input, 3))?.cooperative(),
        )?;
        values.rotate_left(3 * 64);
        assert_eq!(out.to_vec()?, values);
        Ok(())
    });
}

#[test]
fn votes_matches_and_shuffles_see_their_own_lanes_and_barriers_the_whole_block() {
    let input = random(96);
    let results = |thread: usize| {
        let (warp, lane, value) = (&input[thread / 32 * 32..][..32], thread % 32, input[thread]);
        let ballot = |test: &dyn Fn(u32) -> bool| {
            (0..32).fold(0u32, |all, at| all | u32::from(test(warp[at])) << at)
        };
        let count =
            |test: &dyn Fn(u32) -> bool| input.iter().filter(|&&it| test(it)).count() as u32;
        let odd = ballot(&|it| it % 2 == 1);
        [
            odd,
            u32::from(ballot(&|it| it % 32 == 0) == 0)
                + 2 * u32::from(ballot(&|it| it % 32 == 1) != 0),
            ballot(&|it| it % 5 == value % 5),
            warp[lane / 8 * 8 + 3],
            warp[lane ^ 5],
            if value % 2 == 1 {
                warp[odd.trailing_zeros() as usize]
            } else {
                ballot(&|it| it % 4 == 2).count_ones()
            },
            count(&|it| it % 3 != 0),
            u32::from(count(&|it| it % 50 == 0) == 0)
                + 2 * u32::from(count(&|it| it % 50 == 1) > 0),
        ]
    };
    gives(("votes", Grid::new(1, 96)), (&input, 50), (0..96).map(results));
}

#[test]
fn named_barriers_hand_data_from_one_warp_to_another() {
    let input = random(5 * 32);
    let expected = input.chunks(32).flat_map(|row| row.iter().rev().copied());
    gives(("pipeline", Grid::new(1, 96)), (&input, 5), expected);
}

#[test]
fn lanes_leave_their_loops_at_different_times() {
    let input = random(150);
    let next = |&x: &u64| (x > 1).then(|| if x % 2 == 1 { 3 * x + 1 } else { x / 2 });
    let steps = |&start: &u32| std::iter::successors(Some(start.into()), next).count() as u32 - 1;
    gives(("collatz", Grid::covering(150, 64)), (&input, 150), input.iter().map(steps));

    let rows = Vec::from_iter(random(12 * 50).into_iter().map(|it| it as i16));
    let mut sorted = rows.clone();
    sorted.chunks_mut(12).for_each(<[i16]>::sort);
    gives(("sort_rows", Grid::covering(50, 32)), (&rows, 50), sorted);
}

#[test]
fn functions_are_called_by_name_by_pointer_and_by_recursion() {
    const FIBONACCI: [u32; 6] = [0, 1, 3, 8, 21, 55];
    let input = random(100);
    let result = |k: u32| 1007 + 2 * k + if k % 2 == 1 { k * k } else { FIBONACCI[k as usize / 2] };
    gives(
        ("calls", Grid::covering(100, 64)),
        (&input, 100),
        input.iter().map(|it| result(it % 12)),
    );
}

#[test]
fn each_module_has_variables_of_its_own_that_start_as_initialized_and_outlast_a_launch() {
    run(|t| {
        let values = random(20);
        let (input, out) = (
            DeviceBuffer::from_slice(&t.context, &values)?,
            DeviceBuffer::<f32>::zeroed(&t.context, 21)?,
        );
        let [first, second] =
            [Module::from_ptx(&t.context, PTX)?, Module::from_ptx(&t.context, PTX)?];
        let result = |&k: &u32| {
            [3.0, -1.0, 4.0, -1.0, 5.0][k as usize % 5] + [0.75, 2.25, 0.0f32][k as usize % 3]
        };
        for (module, launches) in [(&first, 1.0), (&first, 2.0), (&second, 1.0)] {
            t.stream.submit(launch(
                module,
                ("variables", Grid::new(1, 20)),
                (&out, &input, 20),
            )?)?;
            assert_eq!(out.to_vec()?, Vec::from_iter(values.iter().map(result).chain([launches])));
        }
        Ok(())
    });
}

#[track_caller]
fn assert_close<T: Copy + Into<f64>, const N: usize>(
    (inputs, results): (&[T], Vec<[T; N]>),
    exact: impl Fn(f64) -> [f64; N],
    tolerance: impl Fn(f64) -> f64,
) {
    for (&x, results) in inputs.iter().zip(results) {
        let (x, results) = (x.into(), results.map(T::into));
        let is_close =
            |(result, exact): (&f64, f64)| (result - exact).abs() <= tolerance(exact.abs());
        assert!(
            results.iter().zip(exact(x)).all(is_close),
            "{x} gives {results:?}, not {:?}",
            exact(x)
        );
    }
}

#[test]
fn the_math_library_is_as_exact_as_it_promises() {
    run(|t| {
        let exact = |x: f64| {
            [
                (-x / 64.0).exp(),
                x.ln(),
                x.sin(),
                (x * 1048576.0).cos(),
                x.powf(1.5),
                x.atan(),
                x.tanh(),
                x.cbrt(),
            ]
        };
        let (singles, grid) =
            (Vec::from_iter((0..80).map(|it| 1.2f32.powi(it - 40))), Grid::new(2, 40));
        let doubles = Vec::from_iter((0..80).map(|it| 1.25f64.powi(it - 40)));
        let results = output(t, ("math_f32", grid), &singles, 80, 80)?;
        assert_close((&singles, results), exact, |it| 5.0 * f64::from(f32::EPSILON) * it);
        let results = output(t, ("math_f64", grid), &doubles, 80, 80)?;
        assert_close((&doubles, results), exact, |it| 5.0 * f64::EPSILON * it);

        let small = &singles[20..46];
        let exact = |x: f64| [x.exp(), x.ln(), x.sin() / (2.0 + x.cos()), x.sqrt().recip()];
        let results = output(t, ("fast_math", grid), small, small.len(), small.len())?;
        assert_close((small, results), exact, |it| 2e-6 * it.max(1.0));
        Ok(())
    });
}

#[test]
fn the_timer_and_the_clock_advance_and_printf_takes_its_arguments() {
    run(|t| {
        let out = output::<u64, u32>(t, ("clocks", Grid::new(1, 1)), &[0], 200_000, 3)?;
        assert!(out[0] >= 200_000 && out[1] > 0 && out[2] == 2, "{out:?}");
        Ok(())
    });
}

#[test]
fn a_kernel_steers_the_loop_that_it_is_in() {
    run(|t| {
        let module = Module::from_ptx(&t.context, PTX)?;
        let halve = module.kernel::<(Condition, DevicePtr<u32>, DevicePtr<u32>)>("halve")?;
        let numbers = DeviceBuffer::from_slice(&t.context, &Vec::from_iter(0..70))?;
        let (mut graph, passes) = (Graph::new(&t.context)?, t.word(0)?);
        let again = graph.condition("again", 1)?;
        let (_, body) = graph.add_while(&again, &[])?;
        // SAFETY: there is a number for each thread.
        let step = unsafe { halve.launch(Grid::new(1, 70), (&again, &numbers, &passes)) };
        graph.add(step, &[&body])?;
        assert_eq!(t.after(&graph.instantiate()?, &passes)?, [7]);
        Ok(())
    });
}

#[test]
fn a_twin_runs_only_while_its_gate_is_open() {
    run(|t| {
        let (taken, sum, input) =
            (t.word(0)?, DeviceBuffer::<u64>::zeroed(&t.context, 1)?, t.word(5)?);
        let kernel = ("reduce", Grid::new(1, 32).with_shared_bytes(32 * 8));
        let step = launch(&Module::from_ptx(&t.context, PTX)?, kernel, (&sum, &input, 1))?;
        let mut replay =
            Replay::builder(&t.context).program(|p| p.if_then(&taken, |p| p.run(step)))?;
        let has_gates = t.has_cuda(Version::new(13, 0));
        assert_says(&replay, &[if has_gates { "gate: 1 gate" } else { "gate: none" }]);
        for (is_taken, expected) in [(1, 5), (0, 5), (1, 10)] {
            t.stream.submit(Fill::new(&taken, is_taken)?)?;
            replay.launch(&t.stream)?;
            assert_eq!(sum.to_vec()?, [expected]);
        }
        Ok(())
    });
}
