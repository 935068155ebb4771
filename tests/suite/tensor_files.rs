//! Files in the safetensors format.

use std::{fs, io::Write};

use cuda_graph::{
    DeviceBuffer, ErrorKind, Fill, Graph,
    transfer::{ElementType, MAX_RANK, convert, copy, safetensors::TensorFile, view},
};
use cuda_suite::{TempFile, TensorEntry, refused, run};

#[test]
fn every_type_has_its_name_in_a_file() {
    let names = "BOOL I8 I16 I32 I64 U8 U16 U32 U64 F8_E4M3 F8_E5M2 F16 BF16 F32 F64".split(' ');
    for (name, &element) in names.zip(ElementType::ALL) {
        let file = TempFile::with_tensors(&[("scalar", name, &[], &[0; 8][..element.size()])]);
        let file = TensorFile::open(&file).unwrap();
        let tensor = file.tensor("scalar").unwrap();
        assert_eq!(
            (tensor.type_name(), tensor.view().unwrap().element_type()),
            (name.into(), element)
        );
        assert_eq!(file.metadata()["format"], "pt");
    }
}

#[test]
fn a_shard_of_a_tensor_is_converted_on_its_way() {
    run(|t| {
        let (rows, width) = (40, 8192);
        let all = Vec::from_iter((0..rows * width).map(|n| n as f32));
        let file = TempFile::with_tensors(&[(
            "weight",
            "F32",
            &[rows, width],
            bytemuck::cast_slice(&all),
        )]);
        let weight = TensorFile::open(&file)?.tensor("weight")?.view()?;
        for columns in [100..103, 100..8000] {
            let shard = DeviceBuffer::<u32>::zeroed(&t.context, rows * columns.len())?;
            let destination = view(&shard)?.reshape(&[rows, columns.len()])?;
            copy(convert(weight.clone().slice(1, columns.clone())?), destination, None)?;
            let expected =
                (0..rows).flat_map(|row| columns.clone().map(move |n| (row * width + n) as u32));
            assert!(expected.eq(shard.to_vec()?));
        }
        Ok(())
    });
}

#[test]
fn a_truncated_or_malformed_file_is_refused_with_the_numbers() {
    let entry = |dtype, shape, offsets| {
        format!(r#""a": {{"dtype": "{dtype}", "shape": {shape}, "data_offsets": {offsets}}}"#)
    };
    let file = |entries: &str, len| TempFile::with_header(&format!("{{{entries}}}"), &vec![0; len]);
    let good = entry("F32", "[2]", "[0, 8]");
    for (file, cause) in [
        (TempFile::new(&[1, 2, 3]), "it has 3 bytes"),
        (TempFile::new(&[255; 20]), "would take 18446744073709551615 bytes, where 12 are left"),
        (TempFile::with_header("{\"a\": ", &[]), "header is malformed"),
        (TempFile::with_header("[]", &[]), "header is malformed"),
        (file(r#""__metadata__": {"n": 1}"#, 0), "`__metadata__` is malformed"),
        (
            TempFile::new(b"\x80\x02\0\0\0\0\0\0{\"a"),
            "truncated to 3 of the 640 bytes of its header",
        ),
        (file(&entry("F17", "[2]", "[8, 0]"), 8), "8..0 run backwards"),
        (file(&good.replace("\"F32\"", "32"), 8), "`dtype` is not a string"),
        (file(&format!("{good}, {}", entry("F32", "[2]", "[8, 16]")), 16), "tensor `a` twice"),
        (file(&entry("F32", "[-2]", "[0, 8]"), 8), "entry `a` is malformed"),
        (file(&good, 7), "it ends at byte 8, and the file is truncated to 7"),
        (file(&good, 9), "its tensors take 8 bytes, and it has 9"),
        (
            file(&entry("F32", "[3]", "[0, 8]"), 8),
            "[3] elements of F32 take 12 bytes, and it has 0..8",
        ),
        (file(&entry("F32", "[0]", "[8, 0]"), 8), "it has 8..0"),
        (file(&entry("F4", "[3]", "[0, 1]"), 1), "take 1.5 bytes"),
        (file(&entry("F32", "[4294967296, 4294967296]", "[0, 8]"), 8), "overflows"),
        (
            file(&format!("{good}, {}", good.replace("\"a\"", "\"b\"")), 16),
            "it starts at byte 0, and the one before ends at 8",
        ),
    ] {
        refused(TensorFile::open(&file), ErrorKind::File, &["cannot open", cause]);
    }
    refused(TensorFile::open("no/such/file"), ErrorKind::File, &["no/such/file"]);
}

#[test]
fn a_tensor_that_no_view_can_hold_loads_as_its_bytes() {
    run(|t| {
        let mut tall = [1; MAX_RANK + 1];
        tall[1] = 3;
        let data = Vec::from_iter(1..=16);
        // Each with the shape of its bytes.
        let tensors: [(TensorEntry, &[usize]); 10] = [
            (("packed", "F4", &[2, 4], &data[..4]), &[2, 2]),
            (("ragged", "F4", &[2, 3], &data[..3]), &[3]),
            (("six", "F6_E2M3", &[2, 4], &data[..6]), &[2, 3]),
            (("scales", "F8_E8M0", &[3, 2], &data[..6]), &[3, 2]),
            (("complex", "C64", &[2, 1], &data), &[2, 8]),
            (("scalar", "C64", &[], &data[..8]), &[8]),
            (("empty", "F4", &[0, 8], &[]), &[0, 4]),
            (("future", "Q3_K", &[4, 4], &data[..7]), &[7]),
            (("tall", "F16", &tall, &data[..6]), &[6]),
            (("vast", "F32", &[0, usize::MAX, usize::MAX], &[]), &[0]),
        ];
        let file = TensorFile::open(TempFile::with_tensors(&tensors.map(|(entry, _)| entry)))?;
        let loaded = file.load(&t.context)?;
        for ((name, type_name, shape, bytes), arrived) in tensors {
            let tensor = file.tensor(name)?;
            assert_eq!((&tensor.type_name()[..], tensor.shape()), (type_name, shape));
            assert_eq!(loaded[name].shape(), arrived);
            assert_eq!(loaded[name].clone().typed::<u8>()?.to_buffer()?.to_vec()?, bytes);
        }
        let view = |name| file.tensor(name)?.view();
        refused(
            view("packed"),
            ErrorKind::Unsupported,
            &["`packed`", "F4, of 4 bits", "its bytes"],
        );
        refused(view("future"), ErrorKind::Unsupported, &["`future`", "Q3_K is none"]);
        refused(
            view("tall"),
            ErrorKind::InvalidArgument,
            &["`tall`", &format!("{} axes", tall.len())],
        );
        refused(view("none"), ErrorKind::NotFound, &["`none`"]);
        Ok(())
    });
}

#[test]
fn a_file_that_shrinks_after_it_is_opened_gives_an_error() {
    run(|t| {
        let path = TempFile::with_tensors(&[("weight", "U8", &[4 << 20], &vec![1; 4 << 20])]);
        let file = TensorFile::open(&path)?;
        fs::File::options().write(true).open(&path)?.set_len(3 << 20)?;
        refused(file.load(&t.context), ErrorKind::File, &["since it was opened"]);

        // What a failed copy has queued ends before its call does.
        let device = DeviceBuffer::<u8>::zeroed(&t.context, 4 << 20)?;
        let source = file.tensor("weight")?.bytes().reshape(&[2048, 2048])?.transpose();
        for _ in 0..5 {
            refused(
                copy(&source, view(&device)?.reshape(&[2048, 2048])?, None),
                ErrorKind::File,
                &[],
            );
            t.stream.submit(Fill::new(&device, 0)?)?;
            assert!(device.to_vec()? == vec![0; device.len()]);
        }
        Ok(())
    });
}

#[test]
fn each_of_many_tensors_loads_under_its_name_and_a_load_that_fails_keeps_none() {
    run(|t| {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tensor = |number| {
            let len = rng.usize(..1 << 16) * usize::from(number % 5 != 0);
            (format!("{}.{number}", rng.u8(..)), [len], vec![number; len])
        };
        let tensors = Vec::from_iter((0..40).map(&mut tensor));
        let entries =
            tensors.iter().map(|(name, shape, data)| (&name[..], "U8", &shape[..], &data[..]));
        let path = TempFile::with_tensors(&Vec::from_iter(entries));
        let file = TensorFile::open(&path)?;
        let mut loaded = file.load(&t.context)?;
        for (name, _, data) in &tensors {
            let arrived = loaded.remove(name).unwrap().typed::<u8>()?.to_buffer()?.to_vec()?;
            assert!(arrived == *data, "{name}");
        }
        assert!(loaded.is_empty());

        fs::File::options().write(true).open(&path)?.set_len(fs::metadata(&path)?.len() / 2)?;
        refused(file.load(&t.context), ErrorKind::File, &["since it was opened"]);
        assert_eq!(t.device_bytes(), 0);
        Ok(())
    });
}

#[test]
fn a_thread_that_may_not_wait_is_refused_a_load_before_anything_is_copied() {
    run(|t| {
        let data = vec![1; 1 << 20];
        let path = TempFile::with_tensors(
            &["a", "b", "c", "d", "e"].map(|name| (name, "U8", &[1 << 20][..], &data[..])),
        );
        let (file, phrases) = (TensorFile::open(&path)?, ["load a file's tensors"]);
        // SAFETY: nothing is queued.
        unsafe {
            t.stream.handle().submit([], &[], |_, _| {
                refused(file.load(&t.context), ErrorKind::WrongThread, &phrases);
                Ok(())
            })?;
        }
        let captured = Graph::capture(&t.context, |_| Ok(file.load(&t.context)?));
        refused(captured, ErrorKind::Capturing, &phrases);
        assert_eq!(t.device_bytes(), 0);
        assert_eq!(file.load(&t.context)?.len(), 5);
        Ok(())
    });
}

fn weights(byte: u8) -> TempFile {
    TempFile::with_tensors(&[("weight", "U8", &[64], &[byte; 64])])
}

#[test]
fn a_file_that_is_overwritten_in_place_after_it_is_opened_gives_an_error() {
    run(|t| {
        let longer = TempFile::with_tensors(&[("a longer name", "U8", &[99], &[2; 99])]);
        let same_size = weights(2);
        for (new, keeps_time) in [(&longer, false), (&same_size, false), (&same_size, cfg!(unix))] {
            let (new, path) = (fs::read(new)?, weights(1));
            let (file, time) = (TensorFile::open(&path)?, fs::metadata(&path)?.modified()?);
            let mut writer = fs::File::create(&path)?;
            writer.write_all(&new)?;
            if keeps_time {
                writer.set_modified(time)?;
            }
            let phrases = ["cuda-suite-", "changed since it was opened", "open it again"];
            refused(file.load(&t.context), ErrorKind::File, &phrases);
            let columns = file.tensor("weight")?.bytes().reshape(&[8, 8])?.slice(1, 0..1)?;
            let to = DeviceBuffer::<u8>::zeroed(&t.context, 8)?;
            refused(copy(columns, view(&to)?.reshape(&[8, 1])?, None), ErrorKind::File, &phrases);
            assert_eq!(TensorFile::open(&path)?.load(&t.context)?.len(), 1);
        }
        Ok(())
    });
}

#[test]
fn a_file_that_is_written_to_while_it_is_read_gives_its_old_bytes_or_an_error() {
    const LEN: usize = 4 << 20;
    run(|_| {
        let path = TempFile::with_tensors(&[("weight", "U8", &[LEN], &vec![1; LEN])]);
        let (source, mut new) =
            (TensorFile::open(&path)?.tensor("weight")?.bytes(), fs::read(&path)?);
        new.iter_mut().rev().take(LEN).for_each(|byte| *byte = 2);
        let (mut writer, mut bytes) = (fs::File::options().write(true).open(&path)?, vec![0; LEN]);
        let writing = std::thread::spawn(move || writer.write_all(&new));
        let failed = loop {
            let is_written = writing.is_finished();
            match copy(&source, &mut bytes[..], None) {
                Ok(_) => assert!(!is_written && bytes == vec![1; LEN]),
                failed => break failed,
            }
        };
        refused(failed, ErrorKind::File, &["changed since it was opened"]);
        Ok(writing.join().unwrap()?)
    });
}

#[test]
fn a_file_that_is_replaced_moved_or_made_read_only_keeps_its_bytes() {
    let changes: [fn(&TempFile, &TempFile) -> std::io::Result<()>; 4] = [
        |path, other| fs::rename(other, path),
        |path, other| fs::rename(path, other),
        |path, _| fs::remove_file(path),
        |path, _| {
            let mut permissions = fs::metadata(path)?.permissions();
            permissions.set_readonly(true);
            fs::set_permissions(path, permissions)
        },
    ];
    run(|_| {
        for change in changes {
            let (path, other, mut bytes) = (weights(1), weights(2), [0; 64]);
            let file = TensorFile::open(&path)?;
            change(&path, &other)?;
            copy(file.tensor("weight")?.bytes(), &mut bytes, None)?;
            assert_eq!(bytes, [1; 64]);
        }
        Ok(())
    });
}
