use fastrand::Rng;

use super::{
    GridWait, Outline, ParamKind, isolate, tokens::Tokens, unwritten_params, with_waits,
    written_pointers,
};

const HEADER: &str = ".version 8.4\n.target sm_80\n.address_size 64\n";

/// One of each form that compilers write, and some that only people do.
const SAMPLE: &str = r#"// .entry a() { griddepcontrol.wait; }
.version 7.0
.target sm_75, debug
.address_size 64
.file 1 "C:\\é/*.entry b(//.cu", 1700000000, 42
.extern .func (.param .b32 status) vprintf(.param .b64 format, .param .b64 args);
.global .align 1 .b8 $str[3] = {123, 59, 0};
.extern .shared .align 16 .b8 dynamic[];
.visible .entry first(.param .u64 p);
.weak .func (.param .b32 out) load(.param .b64 at)
{
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [at];
    ld.global.nc.L2::128B.v2.f32 {%f1, %f2}, [%rd1+-8];
    ret;
}
.visible .entry first(.param .u64 .ptr .global .align 8 p, /* ) { */ .param .align 8 .b8 q[4 / 2])
.reqntid 32, 2 .pragma "nounroll"; .minnctapersm 1
{
    .loc 1 2 3
$L__begin:
    .loc 1 4 5, function_name $L__info+3, inlined_at 1 2 3
    ld .global .nc .u32 %r1, [%rd1];
    { .reg .pred t; @!t bra DONE; ldu.global.u32 %r2, [%rd1]; DONE: }
    table: .branchtargets $L__begin, DONE;
    shape: .callprototype (.param .b32 _) _ (.param .b64 _);
    { .param .b64 a; call.uni (r), load, (a); }
    mul.f32 %f1, 1.5e+3, 0f3F800000;
}
.entry second{ld.volatile.u32 %r, [%rd];}
.section .debug_str { $L__info: .b8 95, 0 }
"#;

/// What is known of the one kernel `k`, once it has been loaded with a wait if it can be.
fn wait_of(header: &str, functions: &str, body: &str) -> GridWait {
    let text = format!("{header}{functions}.entry k(.param .u64 p) {{ {body} }}");
    let outline = Outline::of(&text).unwrap();
    outline.entries[0].wait(outline.with_waits().err())
}

/// All that is read of a text, and the tokens of what it becomes.
fn findings(text: &str) -> Option<String> {
    let outline = Outline::of(text)?;
    let entries = outline.entries.iter().map(|it| {
        let uses = (unwritten_params(it.text), written_pointers(it.text));
        (it.name, &it.params, &it.kinds, it.block, it.wait(None), uses)
    });
    let rewritten = outline.with_waits().map(|it| Vec::from_iter(Tokens { rest: &it }).join(" "));
    Some(format!("{:?}", (Vec::from_iter(entries), outline.has_writable_globals(), rewritten)))
}

#[test]
fn comments_strings_and_bodies_declare_nothing() {
    let outline = Outline::of(SAMPLE).unwrap();
    let entries =
        Vec::from_iter(outline.entries.iter().map(|it| (it.name, &it.params[..], it.block)));
    assert_eq!(entries, [("first", &["p", "q"][..], Some([32, 2, 1])), ("second", &[], None)]);
    assert!(!outline.has_writable_globals());
}

#[test]
fn a_parameter_has_a_kind_only_if_it_is_one_float_integer_or_pointer() {
    use ParamKind::{Float, Integer, Untyped};
    let text = ".entry k(.param .f32 a, .param .s8 b, .param .b32 c, .param .b64 .ptr .align 1 d, \
        .param .align 4 .f32 e[2], .param .texref f) {}";
    let kinds = &Outline::of(text).unwrap().entries[0].kinds;
    assert_eq!(kinds, &[Float, Integer, Untyped, Integer, Untyped, Untyped]);
}

#[test]
fn only_the_header_the_starts_of_kernels_and_noncoherent_loads_change() {
    let new = with_waits(SAMPLE).unwrap();
    assert_eq!(new.lines().count(), SAMPLE.lines().count());
    let changed = new.lines().zip(SAMPLE.lines()).filter(|(new, old)| new != old);
    let changed = Vec::from_iter(changed.map(|(new, _)| new.trim()));
    let expected = [
        ".version 7.8",
        ".target sm_90, debug",
        "ld.global.L2::128B.v2.f32 {%f1, %f2}, [%rd1+-8];",
        "{ griddepcontrol.wait;",
        "ld .global  .u32 %r1, [%rd1];",
        "{ .reg .pred t; @!t bra DONE; ld.global.u32 %r2, [%rd1]; DONE: }",
        ".entry second{ griddepcontrol.wait;ld.volatile.u32 %r, [%rd];}",
    ];
    assert_eq!(changed, expected);
}

#[test]
fn a_twin_has_the_code_of_its_kernel_behind_the_wait_and_the_gate() {
    let (text, debugged) = (SAMPLE.replace(", debug", ""), with_waits(SAMPLE).unwrap());
    let new = with_waits(&text).unwrap();
    let twins = new.strip_prefix(&debugged.replace(", debug", "")).unwrap();
    let (originals, outline) = (Outline::of(&debugged).unwrap(), Outline::of(twins).unwrap());
    let entries =
        Vec::from_iter(outline.entries.iter().map(|it| (it.name, &it.params[..], it.block)));
    let first = ("first$twin", &["p", "q", "$gate", "$releases"][..], Some([32, 2, 1]));
    assert_eq!(entries, [first, ("second$twin", &["$gate", "$releases"], None)]);
    for (twin, original) in outline.entries.iter().zip(&originals.entries) {
        let (start, code) = twin.text.split_once("ret.uni; }").unwrap();
        assert!(original.text.ends_with(code) && code.contains("ld"));
        let (before, after) = start.split_once("griddepcontrol.wait").unwrap();
        assert!(
            before.contains(&format!("$word_, [{}]", twin.params[0]))
                && !before.contains("griddep")
        );
        assert!(after.contains("ld.global") && !before.contains("ld.global"));
    }
}

#[test]
fn a_kernel_has_no_twin_if_that_would_copy_a_variable_or_take_a_name() {
    let twins = |text: &str| Outline::of(&format!("{HEADER}{text}")).unwrap().twins();
    let some = twins(".entry a() {} .entry b() { .global .u32 count; } // no line end").unwrap();
    assert!(
        some.starts_with("\n.visible .entry a$twin(.param .u64 $gate, .param .u32 $releases) {")
            && !some.contains("count")
    );
    assert_eq!(twins(".entry a() {} .entry a$twin() {}"), None);
}

#[test]
fn a_header_that_has_the_wait_already_stays() {
    for header in [".version 9.0 .target sm_100f", ".version 8.0 .target sm_90a, debug"] {
        assert!(with_waits(&format!("{header} .entry k {{}}")).unwrap().starts_with(header));
    }
    let raised = with_waits(".version 8.8 .target compute_52").unwrap();
    assert_eq!(raised, ".version 8.8 .target sm_90");
}

#[test]
fn a_kernel_that_may_poll_does_not_release_early() {
    let releases = |functions: &str, body: &str| {
        let text = format!("{HEADER}{functions}.entry k {{ {body} }}");
        with_waits(&text).unwrap().contains("launch_dependents")
    };
    for poll in [
        "ld.volatile.global.u32 a, [b];",
        "ld.acquire.gpu.u32 a, [b];",
        "ld.relaxed.sys.u32 a, [b];",
        "ld.global.cv.u32 a, [b];",
        "atom.cas.b32 a, [b], 0, 1;",
        "ld.u32 a, [b]; membar.gl;",
    ] {
        let function = format!(".func f {{ {poll} }}");
        assert_eq!([releases("", poll), releases(&function, "call f;")], [false; 2], "{poll}");
        assert!(releases(&function, ""));
    }
    assert!(releases(
        "",
        "ld.volatile.shared::cta.u32 a, [b]; red.add.u32 [b], 1; fence.proxy.async;"
    ));
}

#[test]
fn a_kernel_that_reads_through_a_cache_that_no_wait_orders_is_left_alone() {
    for read in ["ld.const.f32 a, [c];", "cvta.const.u64 a, c;", "tex.1d.v4.f32.s32 {a}, [t, {x}];"]
    {
        assert_eq!(wait_of(HEADER, "", read), GridWait::Cached);
        assert_eq!(wait_of(HEADER, &format!(".func f {{ {read} }}"), "call f;"), GridWait::Cached);
        let kernel = format!(".entry k {{ {read} ld.global.nc.u32 a, [b]; }}");
        let new = with_waits(&format!("{HEADER}{kernel}")).unwrap();
        assert!(new.contains(&kernel) && !new.contains("griddepcontrol"));
    }
}

#[test]
fn a_target_is_not_raised_if_that_may_end_the_lockstep_of_a_warp() {
    let old = ".version 8.4 .target sm_52 ";
    for code in
        ["ld.volatile.shared.u32 a, [b];", "shfl.bfly.b32 a, b, 1, 31;", "activemask.b32 a;"]
    {
        assert_eq!(
            [wait_of(old, "", code), wait_of(HEADER, "", code)],
            [GridWait::Lockstep, GridWait::First]
        );
    }
    assert_eq!(wait_of(old, "", "shfl.sync.bfly.b32 a, b, 1, 31, -1;"), GridWait::First);
}

#[test]
fn a_wait_of_its_own_comes_first_only_if_no_access_can_pass_it() {
    let (header, wait) = (".version 8.4 .target sm_90 ", "griddepcontrol.wait;");
    let cases = [
        (
            format!("ld.param.u64 a, [p]; griddepcontrol.launch_dependents; {wait} st.u8 [a], 0;"),
            GridWait::First,
        ),
        (format!("st.u8 [a], 0; {wait}"), GridWait::Own),
        (format!("@a ret; {wait}"), GridWait::Own),
        (format!("@a bra END; {wait} END:"), GridWait::Own),
        (format!("@a {wait} {wait}"), GridWait::Own),
        (format!("{wait} ld.global.nc.u32 a, [b];"), GridWait::Own),
        (format!("{wait} call cached;"), GridWait::Own),
        ("call waits;".into(), GridWait::Own),
        ("call (r), outer, (cached);".into(), GridWait::Own),
        ("call cached;".into(), GridWait::OthersControl),
        ("call (r), register, (a), shape;".into(), GridWait::OthersControl),
        (format!("{wait} call outer;"), GridWait::First),
        (format!("{wait} call register, shape;"), GridWait::Own),
        (format!("/* {wait} */"), GridWait::OthersControl),
    ];
    let functions = format!(
        ".func waits; .func (.param .b32 r) outer(.param .b32 a) {{ call outer; call waits; }}
        .func waits {{ {wait} }} .func cached {{ ld.const.u8 a, [c]; }}"
    );
    for (body, expected) in cases {
        assert_eq!(wait_of(header, &functions, &body), expected, "{body}");
    }
}

#[test]
fn what_cannot_be_read_in_full_is_not_rewritten() {
    for end in [
        "#include <a>",
        ".future a;",
        ".entry k { .future a; }",
        ".entry k { ret }",
        "/* a",
        ".target sm_90",
    ] {
        assert_eq!(with_waits(&format!("{HEADER}{end}")), Err(GridWait::Unreadable), "{end}");
    }
    assert_eq!(with_waits(".version 8.4 .entry k {}"), Err(GridWait::Unreadable));
}

#[test]
fn a_variable_counts_unless_it_is_only_loaded() {
    let module = |declaration: &str, code: &str| {
        let entry = ".entry k(.param .u64 .ptr .global .align 8 p)";
        let ptx = format!(".version 8.4\r\n{declaration}\r\n{entry} {{ {code} }}");
        Outline::of(&ptx).unwrap().has_writable_globals()
    };
    let counter = ".visible .global .align 4 .u32 n = 1;";
    assert!(!module("", "ld.param.u64 %rd, [p]; st.global.u32 [%rd], 1; mov.u64 %rd, p;"));
    assert!(!module(counter, "ld.global.u32 %r, [n]; st.global.u32 [%rd], %r; // mov n\n"));
    assert!(!module(".global .b8 $str$1[2] = {65, 0};", "mov.u64 %rd, $str$1;"));
    assert!(module(counter, "st.global.u32 [n+0], 2;"));
    assert!(module(counter, "atom.global.add.u32 %r, [n], 1;"));
    assert!(module("", ".global .u32 n; st.global.u32 [n], 2;"));
    assert!(module(".global .u32 m[2] = {1, 2}, n = 2;", "st.global.u32 [n], 2;"));
    assert!(module(".global .u32 n<4>;", "st.global.u32 [n2], 2;"));
    assert!(module(".global.u32 a[4], b[4];", "mov.u64 %rd, b;"));
    assert!(module(".global .attribute(.managed) .u32 n;", "cvta.global.u64 %rd, n;"));
    assert!(module(
        &format!("{counter} .global .u64 at = generic(n);"),
        "ld.global.u64 %rd, [at];"
    ));
}

#[test]
fn a_parameter_is_written_if_its_pointer_can_reach_a_store_or_a_call() {
    let cases: [(&str, &[usize]); 11] = [
        ("ld.global.u64 x, [a]; ld.v2.u32 {y, z}, [b+8]; st.u64 [x], y;", &[0, 1]),
        ("cvta.to.global.u64 x, b; add.u64 y, x, 4; ld.u32 z, [a]; st.u32 [y], z;", &[0]),
        ("AGAIN: st.u8 [x], 0; mov.u64 x, y; mov.u64 y, a; bra AGAIN;", &[1]),
        ("selp.u64 x, a, b, t; red.add.u32 [x], 1;", &[]),
        ("mov.b64 {x, y}, a; mov.b64 z, {0, y}; atom.inc.u32 w, [z], 1;", &[1]),
        ("st.shared.u64 [s], a;", &[1]),
        ("mov.b64 x, q; cvta.param.u64 y, x; ld.u64 z, [y]; st.u8 [z], 0;", &[0]),
        ("call f, (b);", &[0]),
        ("mov.u64 x, p; future.u8 y, [x];", &[1]),
        ("cp.async.ca.shared.global [s], [a], 16;", &[0, 1]),
        ("cp.async.bulk.tensor.1d.global.shared::cta [b, {x, y}], [s];", &[0]),
    ];
    for (code, expected) in cases {
        let start = ".entry k(.param .u64 p, .param .b8 q[16]) { ld.param.u64 a, [p]; ld.param.u64 b, [q+8];";
        assert_eq!(unwritten_params(&format!("{start} {code} }}")).unwrap(), expected, "{code}");
    }
}

#[test]
fn an_isolated_kernel_keeps_the_header_and_the_variables_and_says_how_it_uses_those() {
    let module = |code: &str| {
        let kernel = |name: &str, code: &str| {
            format!(".visible .entry {name}(.param .u64 p) {{ {code} }}\r\n")
        };
        let [before, after] =
            ["before", "after"].map(|name| kernel(name, "st.global.u32 [table], 1;"));
        format!("\u{feff}{HEADER}.global .u32 table;\n{before}{}{after}\0", kernel("k", code))
    };
    let cases = [
        ("ret;", [false; 2]),
        ("ld.global.u32 %r, [table];", [true, false]),
        ("st.global.u32 [table], 1;", [true; 2]),
    ];
    for (code, expected) in cases {
        let it = isolate(&module(code), "k").unwrap();
        assert_eq!(
            ([it.copy.is_none(), it.writes_variables], &it.unwritten[..]),
            (expected, &[0][..])
        );
        if let Some(copy) = &it.copy {
            let outline = Outline::of(copy).unwrap();
            assert!(
                copy.starts_with(HEADER)
                    && copy.contains("table;")
                    && !copy.contains(".visible .visible"),
                "{copy}"
            );
            assert_eq!(
                Vec::from_iter(outline.entries.iter().map(|it| (it.name, it.params.len()))),
                [("k", 5)]
            );
        }
    }
    assert!(isolate(&module("ret;"), "table").is_none());
}

#[test]
fn spaces_comments_and_line_ends_change_nothing() {
    let gaps = [" ", "\t", "\r\n", "/**/", " // } ; \"\r\n", "/* .nc\n{ é */"];
    let (expected, mut rng) = (findings(SAMPLE).unwrap(), Rng::with_seed(1));
    for _ in 0..200 {
        let spaced =
            Tokens { rest: SAMPLE }.flat_map(|token| [token, " ", rng.choice(gaps).unwrap()]);
        let text = String::from_iter(spaced);
        assert_eq!(findings(&text).unwrap(), expected, "{text}");
    }
}

/// `PTX_FUZZ_CASES` makes it longer.
#[test]
fn damaged_text_is_refused_or_else_each_kernel_gets_a_wait_that_comes_first() {
    let cases = std::env::var("PTX_FUZZ_CASES").map_or(5000, |it| it.parse().unwrap());
    let mut pieces = Vec::from_iter(Tokens { rest: SAMPLE });
    pieces.extend([
        "/*",
        "*/",
        "//",
        "\"",
        "\n",
        "::",
        "é",
        ".",
        "\0",
        "99999999999",
        ".nc",
        "ldu",
        ".const",
    ]);
    let mut rewritten = 0;
    for seed in 0..cases {
        let sample = SAMPLE.replace(", debug", if seed % 4 == 0 { ", debug" } else { "" });
        let (mut rng, mut chars) = (Rng::with_seed(seed), Vec::from_iter(sample.chars()));
        for _ in 0..rng.usize(1..4) {
            let start = rng.usize(..chars.len());
            let end = chars.len().min(start + rng.usize(..12) * usize::from(rng.bool()));
            chars.splice(start..end, rng.choice(&pieces).unwrap().chars());
        }
        let text = String::from_iter(chars);
        findings(&text);
        let Ok(new) = with_waits(&text) else { continue };
        let [old, new] = [&text, &new].map(|text| Outline::of(text).expect(text));
        let twins = old.entries.iter().filter(|it| it.can_have_twin() && !old.is_for_debugger);
        let expected = Vec::from_iter(old.entries.iter().chain(twins));
        assert_eq!(expected.len(), new.entries.len(), "{text}");
        for (before, after) in expected.into_iter().zip(&new.entries) {
            let is_loaded_as_it_is = Some(GridWait::Cached);
            assert_eq!(before.wait(None), after.wait(is_loaded_as_it_is), "{text}");
        }
        rewritten += 1;
    }
    assert!((cases / 5..cases * 4 / 5).contains(&rewritten), "{rewritten}");
}

#[test]
fn deep_scopes_and_long_chains_of_registers_need_no_stack() {
    const COUNT: usize = 100_000;
    let moves = String::from_iter((0..COUNT).map(|at| format!("{{ mov.u64 r{}, r{at};", at + 1)));
    let ends = "}".repeat(COUNT);
    let text = format!(
        ".entry k(.param .u64 r0, .param .u64 b) {{ {moves} st.u8 [r{COUNT}], 0; {ends} }}"
    );
    assert_eq!(unwritten_params(&text), Some(vec![1]));
}
