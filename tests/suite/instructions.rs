//! Single instructions of PTX, at their edges. Each must give a known answer, and on a GPU also what the simulator
//! gives for every combination of hard operands.

use cuda_graph::*;
use cuda_suite::{Rig, run};

/// Code, its operands `a`, `b` and `c`, and the `d` that they give. Each of these has 64 bits, and its low 32 and
/// 16 bits are named as `a32` and `a16`. There are predicates `p` and `q`.
type Case = (&'static str, [u64; 3], u64);

const MAX32: u64 = u32::MAX as u64;
const MIN32: u64 = 1 << 31;
const MAX64: u64 = u64::MAX;

const fn f(value: f32) -> u64 {
    value.to_bits() as u64
}

const fn d(value: f64) -> u64 {
    value.to_bits()
}

const fn minus(value: u32) -> u64 {
    value.wrapping_neg() as u64
}

const INTEGERS: &[Case] = &[
    ("add.sat.s32 d32, a32, b32", [MIN32 - 1, 1, 0], MIN32 - 1),
    ("sub.sat.s32 d32, a32, b32", [MIN32, 1, 0], MIN32),
    ("mul.hi.s32 d32, a32, b32", [minus(2), 3, 0], MAX32),
    ("mul.hi.u64 d, a, b", [MAX64, MAX64, 0], MAX64 - 1),
    ("mul.hi.s64 d, a, b", [MAX64, MAX64, 0], 0),
    ("mul.wide.s16 d32, a16, b16", [0xFFFF, 2, 0], minus(2)),
    ("mad.wide.s32 d, a32, b32, c", [MAX32, 5, 4], MAX64),
    ("mad.hi.u32 d32, a32, b32, c32", [MIN32, 4, 1], 3),
    ("mul24.lo.s32 d32, a32, b32", [0xFF_FFFF, 2, 0], minus(2)),
    ("mad24.hi.u32 d32, a32, b32, c32", [0x101_0000, 6, 1], 7),
    ("setp.gt.s32 p, b32, 0; @p div.s32 d32, a32, b32", [minus(7), 2, 0], minus(3)),
    ("setp.gt.s64 p, b, 0; @p rem.s64 d, a, b", [MAX64 - 6, 2, 0], MAX64),
    ("setp.eq.u16 p, b16, 0; @!p div.u16 d16, a16, b16", [0xFFFF, 2, 0], 0x7FFF),
    ("abs.s32 d32, a32", [MIN32, 0, 0], MIN32),
    ("sad.s32 d32, a32, b32, c32", [minus(3), 4, 1], 8),
    ("min.s16 d16, a16, b16", [0x8000, 1, 0], 0x8000),
    ("max.u64 d, a, b", [MAX64, 1, 0], MAX64),
    ("dp4a.s32.u32 d32, a32, b32, c32", [0xFF02, 0xFF03, 250], 1),
    ("dp2a.hi.u32.s32 d32, a32, b32, c32", [0x2_0003, 0xFF04_0000, 0], 10),
    ("add.cc.u32 c32, a32, b32; addc.u32 d32, a32, 0", [2, MAX32, 0], 3),
    ("sub.cc.u64 a, a, b; subc.u64 d, c, 0", [1, 2, 5], 4),
    ("mad.lo.cc.u32 c32, a32, b32, c32; madc.hi.u32 d32, a32, b32, 0", [MAX32, 2, 2], 2),
    ("cvt.s32.s8 d32, a32", [0x180, 0, 0], minus(128)),
    ("cvt.u64.s16 d, a16", [0xFFFF, 0, 0], MAX64),
    ("cvt.sat.u8.s32 d32, a32", [300, 0, 0], 255),
    ("cvt.sat.s32.u64 d32, a", [MAX64, 0, 0], MIN32 - 1),
    ("set.lo.u32.u32 d32, a32, b32", [1, MAX32, 0], MAX32),
    (
        "setp.ne.u32 q, c32, 0; setp.lt.and.s32 p|q, a32, b32, !q; selp.u32 d32, 2, 0, p; @q mov.u32 d32, 1",
        [1, MAX32, 0],
        1,
    ),
    ("slct.u32.s32 d32, a32, b32, c32", [1, 2, MAX32], 2),
];

const BITS: &[Case] = &[
    ("shl.b32 d32, a32, b32", [1, 32, 0], 0),
    ("shr.s32 d32, a32, b32", [MIN32, 99, 0], MAX32),
    ("shr.u16 d16, a16, b32", [0x1_8000, 15, 0], 1),
    ("shr.s64 d, a, b32", [1 << 63, 62, 0], MAX64 - 1),
    ("shf.l.wrap.b32 d32, a32, b32, c32", [MIN32, 1, 33], 3),
    ("shf.r.clamp.b32 d32, a32, b32, c32", [1, 2, 33], 2),
    ("popc.b64 d32, a", [MAX64, 0, 0], 64),
    ("clz.b32 d32, a32", [0, 0, 0], 32),
    ("brev.b32 d32, a32", [3, 0, 0], 3 << 30),
    ("bfind.s32 d32, a32", [minus(5), 0, 0], 2),
    ("bfind.shiftamt.u64 d32, a", [1, 0, 0], 63),
    ("bfe.s32 d32, a32, b32, c32", [0xA0, 4, 4], minus(6)),
    ("and.b32 b32, b32, 255; and.b32 c32, c32, 255; bfe.u64 d, a, b32, c32", [MAX64, 60, 8], 15),
    ("bfi.b32 d32, a32, b32, c32, 8", [0x1AB, MAX32, 4], 0xFFFF_FABF),
    ("prmt.b32 d32, a32, b32, c32", [0x8002, 0x04, 0x4910], 0x04FF_8002),
    ("lop3.b32 d32, a32, b32, c32, 0xCA", [0xF0, 0xAA, 0x55], 0xA5),
    ("bmsk.clamp.b32 d32, a32, b32", [4, 3, 0], 0x70),
    ("szext.wrap.s32 d32, a32, b32", [0xF, 36, 0], MAX32),
    ("and.b32 b32, b32, 31; fns.b32 d32, a32, b32, 2", [0b101_0110, 2, 0], 4),
    ("cnot.b32 d32, a32", [1 << 32, 0, 0], 1),
    ("mov.b64 d, {a16, b16, c16, a16}", [0x7_0001, 2, 3], 0x1_0003_0002_0001),
    ("mov.b64 {_, d32}, a", [5 << 32, 0, 0], 5),
];

const SINGLES: &[Case] = &[
    ("add.rp.f32 d32, a32, b32", [f(1.0), f(1e-30), 0], f(1.0) + 1),
    ("sub.rm.f32 d32, a32, b32", [f(1.0), f(1.0), 0], f(-0.0)),
    ("add.sat.f32 d32, a32, b32", [f(0.75), f(0.5), 0], f(1.0)),
    ("mul.rz.f32 d32, a32, b32", [f(f32::MAX), f(2.0), 0], f(f32::MAX)),
    ("add.ftz.f32 d32, a32, b32", [1, 1, 0], 0),
    ("fma.rn.f32 d32, a32, b32, c32", [f(4097.0), f(4097.0), f(-16785408.0)], f(1.0)),
    ("fma.rm.f32 d32, a32, b32, c32", [f(1e-30), f(-1.0), f(1.0)], f(1.0) - 1),
    ("div.rn.f32 d32, a32, b32", [f(1.0), f(3.0), 0], 0x3EAA_AAAB),
    ("div.rz.f32 d32, a32, b32", [f(1.0), f(3.0), 0], 0x3EAA_AAAA),
    ("rcp.rm.f32 d32, a32", [f(3.0), 0, 0], 0x3EAA_AAAA),
    ("sqrt.rp.f32 d32, a32", [f(2.0), 0, 0], 0x3FB5_04F4),
    ("min.f32 d32, a32, b32", [f(0.0), f(-0.0), 0], f(-0.0)),
    ("max.f32 d32, a32, b32", [f(f32::NAN), f(-2.0), 0], f(-2.0)),
    ("max.NaN.f32 d32, a32, b32", [f(f32::NAN), f(-2.0), 0], MIN32 - 1),
    ("copysign.f32 d32, a32, b32", [f(-1.0), f(2.0), 0], f(-2.0)),
    ("testp.subnormal.f32 p, a32; selp.u32 d32, 1, 0, p", [1, 0, 0], 1),
    ("set.ltu.f32.f32 d32, a32, b32", [f(f32::NAN), 0, 0], f(1.0)),
    ("set.ne.u32.f32 d32, a32, b32", [f(f32::NAN), 0, 0], 0),
    ("cvt.rni.f32.f32 d32, a32", [f(2.5), 0, 0], f(2.0)),
    ("cvt.sat.f32.f32 d32, a32", [f(f32::NAN), 0, 0], 0),
    ("cvt.rzi.s32.f32 d32, a32", [f(3e9), 0, 0], MIN32 - 1),
    ("cvt.rmi.u32.f32 d32, a32", [f(-0.5), 0, 0], 0),
    ("cvt.rpi.s64.f32 d, a32", [f(-1.5), 0, 0], MAX64),
    ("cvt.rn.f32.u64 d32, a", [(1 << 60) + (1 << 36) + 1, 0, 0], 0x5D80_0001),
    ("cvt.rz.f32.s32 d32, a32", [MIN32 - 1, 0, 0], 0x4EFF_FFFF),
];

const DOUBLES: &[Case] = &[
    ("add.rz.f64 d, a, b", [d(1.0), d(-1e-300), 0], d(1.0) - 1),
    ("mul.rp.f64 d, a, b", [1, d(0.25), 0], 1),
    ("fma.rn.f64 d, a, b, c", [d(0.1), d(10.0), d(-1.0)], d(f64::EPSILON / 4.0)),
    ("fma.rp.f64 d, a, b, c", [d(1e-200), d(1e-200), d(1.0)], d(1.0) + 1),
    ("div.rp.f64 d, a, b", [d(1.0), d(3.0), 0], d(1.0 / 3.0) + 1),
    ("sqrt.rz.f64 d, a", [d(2.0), 0, 0], d(std::f64::consts::SQRT_2) - 1),
    ("min.f64 d, a, b", [d(3.0), d(f64::NAN), 0], d(3.0)),
    ("cvt.rmi.f64.f64 d, a", [d(-0.5), 0, 0], d(-1.0)),
    ("cvt.rm.f64.s64 d, a", [MAX64 >> 1, 0, 0], 0x43DF_FFFF_FFFF_FFFF),
    ("cvt.rni.s32.f64 d32, a", [d(-3.5), 0, 0], minus(4)),
    ("cvt.rzi.u64.f64 d, a", [d(1e30), 0, 0], MAX64),
    (
        "cvt.rz.f32.f64 d32, a; cvt.f64.f32 d, d32; mov.b32 d32, 0",
        [d(1e300), 0, 0],
        d(f32::MAX as f64),
    ),
];

const NARROW: &[Case] = &[
    ("cvt.rn.f16.f32 d16, a32", [f(65520.0), 0, 0], 0x7C00),
    ("cvt.rz.f16.f32 d16, a32", [f(65520.0), 0, 0], 0x7BFF),
    ("cvt.rn.f16.f64 d16, a", [d(2049.0) + 1, 0, 0], 0x6801),
    ("cvt.rn.f16.s32 d16, a32", [2051, 0, 0], 0x6802),
    ("cvt.rzi.s16.f16 d16, a16", [0xC100, 0, 0], 0xFFFE),
    ("cvt.f32.f16 d32, a16", [1, 0, 0], 0x3380_0000),
    ("cvt.rn.bf16.f32 d16, a32", [0x3F81_8000, 0, 0], 0x3F82),
    ("cvt.rn.relu.f16x2.f32 d32, a32, b32", [f(1.0), f(-1.0), 0], 0x3C00_0000),
    ("cvt.rn.bf16x2.f32 d32, a32, b32", [f(1.0), f(-2.0), 0], 0x3F80_C000),
    ("cvt.rn.satfinite.e4m3x2.f32 d16, a32, b32", [f(1e9), f(-1.0), 0], 0x7EB8),
    ("cvt.rn.satfinite.e5m2x2.f32 d16, a32, b32", [f(f32::INFINITY), f(1.0), 0], 0x7B3C),
    ("cvt.rn.f16x2.e4m3x2 d32, a16", [0x7EB8, 0, 0], 0x5F00_BC00),
    ("add.f16 d16, a16, b16", [0x6800, 0x3C00, 0], 0x6800),
    ("mul.f16x2 d32, a32, b32", [0x4000_4200, 0x4000_BC00, 0], 0x4400_C200),
    ("fma.rn.f16x2 d32, a32, b32, c32", [0x3C01, 0x3C01, 0xBC02], 0x10),
    ("fma.rn.bf16 d16, a16, b16, c16", [0x4000, 0x4040, 0x3F80], 0x40E0),
    ("sub.bf16x2 d32, a32, b32", [0x4040_3F80, 0x3F80_4040, 0], 0x4000_C000),
    ("max.f16x2 d32, a32, b32", [0x7FFF_3C00, 0xBC00_4000, 0], 0xBC00_4000),
    ("set.gt.f16x2.f16x2 d32, a32, b32", [0x4000_0000, 0x3C00_3C00, 0], 0x3C00_0000),
    ("setp.lt.bf16x2 p|q, a32, b32; selp.u32 d32, 1, 0, q", [0x3F80, 0x3F80_0000, 0], 1),
];

/// Each lane has the same operands in the known answer, and others in the comparison.
const WARPS: &[Case] = &[
    ("redux.sync.add.u32 d32, a32, -1", [3, 0, 0], 96),
    ("redux.sync.min.s32 d32, a32, -1", [MAX32, 0, 0], MAX32),
    ("redux.sync.xor.b32 d32, a32, -1", [3, 0, 0], 0),
    ("match.any.sync.b64 d32, a, -1", [3, 0, 0], MAX32),
    ("match.all.sync.b32 d32|p, c32, -1; @!p mov.u32 d32, 1", [0, 0, 3], MAX32),
    ("setp.lt.u32 p, c32, 9; vote.sync.uni.pred q, !p, -1; selp.u32 d32, 1, 0, q", [0; 3], 1),
    ("shfl.sync.up.b32 d32|p, a32, 3, 0x1800, -1; @!p not.b32 d32, d32", [0; 3], MAX32),
    ("shfl.sync.down.b32 d32|p, a32, 3, 0x181F, -1; @!p not.b32 d32, d32", [7, 0, 0], 7),
    ("shfl.sync.bfly.b32 d32, a32, 9, 0x181F, -1", [7, 0, 0], 7),
    ("shfl.sync.idx.b32 d32, a32, b32, 0x101F, -1", [7, 40, 0], 7),
    ("activemask.b32 d32; mov.u32 a32, %lanemask_gt; and.b32 d32, d32, a32", [0; 3], MAX32 - 1),
    ("mov.u32 a32, %lanemask_le; mov.u32 b32, %laneid; add.u32 d32, a32, b32", [0; 3], 1),
];

const HARD_INTEGERS: [u64; 16] = [
    0,
    1,
    2,
    7,
    31,
    32,
    33,
    64,
    0x8000,
    0xFFFF,
    MIN32 - 1,
    MIN32,
    MAX32,
    1 << 63,
    0x9E37_79B9_7F4A_7C15,
    MAX64,
];
const HARD_FLOATS: [f64; 16] = [
    0.0,
    -0.0,
    1.0,
    -1.5,
    2.5,
    0.1,
    -1e-7,
    1e-40,
    -1e-310,
    449.0,
    65520.0,
    -3e9,
    3e38,
    1e308,
    f64::INFINITY,
    f64::NAN,
];

fn kernel(index: usize, code: &str) -> String {
    let load = |(at, name)| {
        format!(
            "ld.u64 {name}, [row + {}]; cvt.u32.u64 {name}32, {name}; cvt.u16.u64 {name}16, {name};",
            8 * at
        )
    };
    format!(
        ".visible .entry case{index}(.param .u64 rows) {{
            .reg .b64 row, a, b, c, d; .reg .b32 a32, b32, c32, d32; .reg .b16 a16, b16, c16, d16; .reg .pred p, q;
            mov.u32 a32, %ctaid.x; mov.u32 b32, %tid.x; mad.lo.u32 a32, a32, 32, b32;
            ld.param.u64 row, [rows]; mad.wide.u32 row, a32, 32, row;
            {} mov.b64 d, 0; mov.b32 d32, 0; mov.b16 d16, 0;
            {code};
            cvt.u64.u32 a, d32; cvt.u64.u16 b, d16; or.b64 d, d, a; or.b64 d, d, b; st.u64 [row + 24], d; ret;
        }}\n",
        String::from_iter((0..).zip(["a", "b", "c"]).map(load))
    )
}

/// For each case, the results of its own operands and then those of `operands`.
fn results(t: &Rig, cases: &[Case], operands: &[[u64; 3]]) -> Result<Vec<(u64, Vec<u64>)>> {
    let kernels =
        String::from_iter(cases.iter().enumerate().map(|(index, case)| kernel(index, case.0)));
    let ptx = format!(".version 8.4\n.target sm_90\n.address_size 64\n{kernels}");
    let module = Module::from_ptx(&t.context, &ptx)?;
    let run = |(index, case): (usize, &Case)| {
        let rows =
            Vec::from_iter([case.1; 32].iter().chain(operands).map(|&[a, b, c]| [a, b, c, 0]));
        let rows = DeviceBuffer::from_slice(&t.context, &rows)?;
        let kernel = module.kernel::<(DevicePtr<[u64; 4]>,)>(&format!("case{index}"))?;
        // SAFETY: each thread has a row.
        t.stream.submit(unsafe { kernel.launch(Grid::covering(rows.len(), 32), (&rows,)) })?;
        let rows = rows.to_vec()?;
        Ok((rows[0][3], rows[32..].iter().map(|row| row[3]).collect()))
    };
    cases.iter().enumerate().map(run).collect()
}

/// The bits of a NaN are not specified.
fn check(cases: &[Case], hard: [u64; 16], is_nan: fn(u64) -> bool) {
    // The first two operands change from lane to lane.
    let operands =
        Vec::from_iter((0..4096).map(|at| [at, at + at / 16, at / 256].map(|it| hard[it % 16])));
    run(|t| {
        let (ours, simulated) =
            (results(t, cases, &operands)?, results(&Rig::foreign()?, cases, &operands)?);
        let mut wrong = Vec::new();
        for ((&(code, _, expected), (answer, ours)), (_, simulated)) in
            cases.iter().zip(ours).zip(simulated)
        {
            if answer != expected {
                wrong.push(format!("`{code}` gives {answer:#x}, and not {expected:#x}"));
            }
            let differs = |&at: &usize| {
                ours[at] != simulated[at] && !(is_nan(ours[at]) && is_nan(simulated[at]))
            };
            wrong.extend((0..operands.len()).filter(differs).take(3).map(|at| {
                format!(
                    "`{code}` of {:x?} gives {:#x}, and simulated {:#x}",
                    operands[at], ours[at], simulated[at]
                )
            }));
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
        Ok(())
    });
}

fn is_single_nan(bits: u64) -> bool {
    u32::try_from(bits).is_ok_and(|bits| f32::from_bits(bits).is_nan())
}

#[test]
fn integers_wrap_saturate_and_carry() {
    check(INTEGERS, HARD_INTEGERS, |_| false);
}

#[test]
fn shifts_and_fields_take_counts_beyond_the_word() {
    check(BITS, HARD_INTEGERS, |_| false);
}

#[test]
fn singles_round_in_each_mode() {
    check(SINGLES, HARD_FLOATS.map(|it| f(it as f32)), is_single_nan);
}

#[test]
fn doubles_round_in_each_mode() {
    check(DOUBLES, HARD_FLOATS.map(d), |bits| f64::from_bits(bits).is_nan());
}

#[test]
fn narrow_floats_and_their_pairs_round_once() {
    check(NARROW, HARD_FLOATS.map(|it| f(it as f32)), is_single_nan);
}

#[test]
fn the_lanes_of_a_warp_shuffle_match_and_reduce() {
    check(WARPS, HARD_INTEGERS, |_| false);
}
