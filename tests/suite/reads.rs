//! What a read by the host follows, what it reports, and what it leaves alone.

use std::{ptr, sync::mpsc, thread};

use cuda_graph::{
    transfer::{Batch, convert, copy, hand_over, view},
    *,
};
use cuda_suite::{RawMemory, Rig, eventually, refused, run};

const FAILED: ErrorKind = ErrorKind::CallbackFailed;

/// One length for each route of a download.
const LENGTHS: [usize; 2] = [4, 1 << 19];

/// Gives the last element.
type Read = fn(&Rig, &DeviceBuffer<u32>) -> Result<u32>;

fn into_vec(len: usize, fill: impl FnOnce(&mut Vec<u32>) -> Result<()>) -> Result<u32> {
    let mut host = vec![0; len];
    fill(&mut host).map(|()| host[len - 1])
}

fn batch(from: &DeviceBuffer<u32>, stream: Option<&Stream>) -> Result<u32> {
    into_vec(from.len(), |host| {
        let mut batch = Batch::new();
        batch.add(from, host)?;
        batch.run(stream)
    })
}

fn through_pinned(from: &DeviceBuffer<u32>, stream: Option<&Stream>) -> Result<u32> {
    let pinned = PinnedBuffer::zeroed(from.context(), from.len())?;
    copy(from, &pinned, stream)?;
    Ok(pinned.read()?[from.len() - 1])
}

const READS: [Read; 11] = [
    |_, from| Ok(from.to_vec()?[from.len() - 1]),
    |_, from| into_vec(from.len(), |host| copy(from, host, None)),
    |t, from| into_vec(from.len(), |host| copy(from, host, Some(&t.stream))),
    |_, from| into_vec(from.len() / 2, |host| copy(view(from)?.step(0, 2)?, host, None)),
    |_, from| batch(from, None),
    |t, from| batch(from, Some(&t.stream)),
    |_, from| through_pinned(from, None),
    |t, from| through_pinned(from, Some(&t.stream)),
    |t, from| Ok(copy(from, hand_over(&mut vec![0; from.len()])?, Some(&t.stream))?.wait()?[0]),
    |_, from| {
        let mut host = vec![0f64; from.len()];
        copy(convert(from), &mut host, None).map(|()| host[0] as u32)
    },
    |t, from| {
        let other = DeviceBuffer::zeroed(&t.context, from.len())?;
        copy(from, &other, None).and_then(|()| Ok(other.to_vec()?[0]))
    },
];

#[test]
fn every_read_follows_a_write_on_another_stream() {
    run(|t| {
        let apart = Stream::non_blocking(&t.context)?;
        for (len, (number, read)) in
            LENGTHS.into_iter().flat_map(|len| [len; 11].into_iter().zip((0..).zip(READS)))
        {
            let (buffer, gate) = (DeviceBuffer::zeroed(&t.context, len)?, t.gate_on(&apart)?);
            apart.submit(Fill::new(&buffer, 7)?)?;
            assert_eq!(gate.open_during(|| read(t, &buffer))?, 7, "read {number} of {len}");
        }
        Ok(())
    });
}

#[test]
fn every_read_reports_a_failure_before_the_write_once() {
    run(|t| {
        let apart = Stream::non_blocking(&t.context)?;
        for (len, read) in LENGTHS.into_iter().flat_map(|len| READS.map(|read| (len, read))) {
            let (buffer, unrelated) = (DeviceBuffer::zeroed(&t.context, len)?, t.word(3)?);
            let (source, gate) = (PinnedBuffer::zeroed(&t.context, len)?, t.gate_on(&apart)?);
            apart.submit(HostCall::new(|_| Err("no more input".into())).writes(&source))?;
            apart.submit(Transfer::new(&source, &buffer)?)?;
            assert_eq!(unrelated.to_vec()?, [3]);
            refused(gate.open_during(|| read(t, &buffer)), FAILED, &["no more input"]);
            apart.synchronize()?;
        }
        Ok(())
    });
}

/// Queues a failure and a write behind it, and waits for those without hearing of the failure.
fn spoil(buffer: &DeviceBuffer<u32>, stream: &Stream, message: &'static str) -> Result<()> {
    stream.submit(HostCall::new(move |_| Err(message.into())))?;
    stream.submit(Fill::new(buffer, 9)?)?;
    eventually("the work has run", || buffer.slice(..1).unwrap().peek().unwrap() == [9]);
    Ok(())
}

#[test]
fn every_read_reports_a_failure_whose_work_has_finished() {
    run(|t| {
        let apart = Stream::non_blocking(&t.context)?;
        for (read, is_swept) in READS.into_iter().flat_map(|read| [(read, false), (read, true)]) {
            let (first, second) = (t.word(0)?, DeviceBuffer::zeroed(&t.context, 4)?);
            spoil(&first, &apart, "first")?;
            spoil(&second, &apart, "second")?;
            if is_swept {
                (0..40).try_for_each(|_| apart.submit(Fill::new(&t.word(0)?, 1)?))?;
                flush()?;
            }
            refused(first.to_vec(), FAILED, &["first"]);
            refused(read(t, &second), FAILED, &["second"]);
            apart.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn a_read_of_lent_memory_reports_a_failure_on_any_shared_stream() {
    run(|t| {
        // SAFETY: every context has a default stream.
        let default =
            unsafe { Stream::from_raw(&t.context, ptr::null_mut(), Custody::Borrowed(())) }?;
        let (word, shared) = (t.word(0)?, Stream::non_blocking(&t.context)?);
        let (address, raw) = (word.address(), shared.handle().as_raw());
        let failing = HostCall::new(|_| Err("no more input".into()));
        default.submit(&failing)?;
        default.submit(Fill::new(&word, 1)?)?;
        refused(word.to_vec(), FAILED, &["no more input"]);
        shared.submit(&failing)?;
        // SAFETY: it fills the word, which is read before it is dropped.
        t.raw(|driver| unsafe { driver.cuMemsetD32Async(address, 2, 1, raw) })?;
        refused(word.to_vec(), FAILED, &["no more input"]);
        assert_eq!(word.to_vec()?, [2]);
        Ok(())
    });
}

#[test]
fn a_read_follows_what_another_library_queued_before_our_capture_of_its_stream() {
    run(|t| {
        let (word, shared) = (t.word(0)?, Stream::non_blocking(&t.context)?);
        let (address, raw, gate) = (word.address(), shared.handle().as_raw(), t.gate_on(&shared)?);
        // SAFETY: it fills the word, which is read before it is dropped.
        t.raw(|driver| unsafe { driver.cuMemsetD32Async(address, 7, 1, raw) })?;
        let (_, read) = Graph::capture_with(
            &t.context,
            CaptureOptions::new().on(&shared).allow_empty(),
            |_| {
                Ok(thread::scope(|scope| scope.spawn(|| gate.open_during(|| word.to_vec())).join()))
            },
        )?;
        assert_eq!(read.unwrap()?, [7]);
        Ok(())
    });
}

#[test]
fn a_failure_follows_event_nodes_and_outlives_its_stream() {
    run(|t| {
        let (event, out) = (Event::new(&t.context)?, t.word(0)?);
        let failing = HostCall::new(|_| Err("no more input".into()));
        let (mut recording, call) = t.graph_of(&failing)?;
        recording.add(EventRecord::new(&event), &[&call])?;
        let (mut waiting, wait) = t.graph_of(EventWait::new(&event))?;
        waiting.add(t.kernels.fold(&out, 1), &[&wait])?;
        let (recording, waiting) = (recording.instantiate()?, waiting.instantiate()?);
        for round in 0..20 {
            let first = Stream::non_blocking(&t.context)?;
            match round % 2 {
                0 => recording.launch(&first),
                _ => first.submit(&failing).and_then(|()| first.record(&event)),
            }?;
            drop(first);
            t.context.trim()?;
            thread::sleep(std::time::Duration::from_millis(5));
            waiting.launch(&Stream::non_blocking(&t.context)?)?;
            refused(out.to_vec(), FAILED, &["no more input"]);
        }
        Ok(())
    });
}

#[test]
fn every_read_reports_a_yield_that_nobody_has_seen() {
    run(|t| {
        let (flag, apart) = (t.word(1)?, Stream::non_blocking(&t.context)?);
        for read in READS {
            let out = DeviceBuffer::<u32>::zeroed(&t.context, 4)?;
            let mut replay = Replay::builder(&t.context).program(|p| {
                p.checkpoint(flow::Label(1), &flag, |p| p.run(Fill::new(&flag, 1)?))?;
                p.run(Fill::new(&out, 7)?)
            })?;
            let gate = t.gate_on(&apart)?;
            replay.launch(&apart)?;
            refused(gate.open_during(|| read(t, &out)), ErrorKind::Yielded, &["label 1"]);
            apart.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn a_read_waits_for_no_work_behind_an_event_that_covers_its_write() {
    run(|t| {
        let (word, event) = (t.word(0)?, Event::new(&t.context)?);
        t.stream.submit(Fill::new(&word, 7)?)?;
        t.stream.record(&event)?;
        let gate = t.gate()?;
        assert_eq!(word.to_vec()?, [7]);
        gate.open();
        Ok(())
    });
}

#[test]
fn a_failure_is_reported_long_after_its_work_and_its_stream_are_gone() {
    run(|t| {
        let (spoiled, unrelated, stream) = (t.word(0)?, t.word(3)?, Stream::new(&t.context)?);
        let (mut graph, call) = t.graph_of(HostCall::new(|_| Err("no more input".into())))?;
        graph.add(t.kernels.fold(&spoiled, 1), &[&call])?;
        graph.instantiate()?.launch(&stream)?;
        let marker = t.word(0)?;
        stream.submit(Fill::new(&marker, 1)?)?;
        drop((stream, graph, call));
        eventually("the work has run", || marker.peek().unwrap() == [1]);
        t.context.trim()?;
        assert_eq!(unrelated.to_vec()?, [3]);
        refused(spoiled.to_vec(), FAILED, &["no more input"]);
        assert_eq!(spoiled.to_vec()?, [1]);
        Ok(())
    });
}

#[test]
fn new_memory_does_not_report_the_failure_of_what_lay_there_before() {
    run(|t| {
        let pair =
            || -> Result<_> { Ok((t.word(0)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?)) };
        let (kept, (device, pinned)) = (t.word(0)?, pair()?);
        let (mut graph, call) = t.graph_of(HostCall::new(|_| Err("no more input".into())))?;
        let fill = graph.add(Fill::new(&device, 1)?, &[&call])?;
        graph.add(Transfer::new(&device, &pinned)?, &[&fill])?;
        graph.add(Fill::new(&kept, 1)?, &[&call])?;
        graph.instantiate()?.launch(&t.stream)?;
        let (old, held) = (pinned.address(), t.device_bytes());
        drop((graph, call, fill, device, pinned));
        t.await_device_bytes(held - size_of::<u32>());
        flush()?;

        let new = (0..64).map(|_| pair()).collect::<Result<Vec<_>>>()?;
        for (device, pinned) in &new {
            assert_eq!((device.to_vec()?[0], pinned.read()?[0]), (0, 0));
        }
        // The simulator holds back freed device addresses.
        assert!(new.iter().any(|(_, pinned)| pinned.address() == old));
        refused(kept.to_vec(), FAILED, &["no more input"]);
        Ok(())
    });
}

#[test]
fn a_failure_follows_an_event_to_whoever_waits_for_it() {
    type Wait = fn(&Rig, &Event) -> Result<()>;
    let waits: [Wait; 3] = [
        |_, event| event.wait(),
        |t, event| t.stream.wait_for(event).and_then(|()| t.stream.synchronize()),
        |t, event| {
            let out = t.word(0)?;
            t.stream.wait_for(event)?;
            t.stream.submit(t.kernels.fold(&out, 1))?;
            out.to_vec().map(drop)
        },
    ];
    run(|t| {
        let (apart, event) = (Stream::non_blocking(&t.context)?, Event::new(&t.context)?);
        for wait in waits {
            let gate = t.gate_on(&apart)?;
            apart.submit(HostCall::new(|_| Err("no more input".into())))?;
            apart.record(&event)?;
            refused(gate.open_during(|| wait(t, &event)), FAILED, &["no more input"]);
            apart.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn a_vec_that_was_handed_over_comes_back_with_the_error() {
    run(|t| {
        for len in LENGTHS {
            let device = DeviceBuffer::<u32>::zeroed(&t.context, len)?;
            t.stream.submit(HostCall::new(|_| Err("unrelated".into())))?;
            let upload = copy(hand_over(&mut vec![5; len])?, &device, Some(&t.stream))?;
            let error = refused(upload.wait(), FAILED, &["unrelated"]);
            assert_eq!(error.take_vec::<i32>(), None);
            assert!(error.take_vec::<u32>() == Some(vec![5; len]));
        }
        Ok(())
    });
}

#[test]
fn a_vec_whose_wait_was_refused_comes_back_once_its_copy_has_ended() {
    run(|t| {
        let apart = Stream::non_blocking(&t.context)?;
        for len in LENGTHS {
            let device = DeviceBuffer::from_slice(&t.context, &vec![5u32; len])?;
            let gate = t.gate_on(&apart)?;
            let download = copy(&device, hand_over(&mut vec![0u32; len])?, Some(&apart))?;
            let mut refusal = None;
            let captured = Graph::capture(&t.context, |_| {
                let error = refused(download.wait(), ErrorKind::Capturing, &["is capturing"]);
                assert_eq!(refusal.insert(error).take_vec::<u32>(), None);
                Ok(())
            });
            refused(captured, ErrorKind::Capturing, &["is capturing"]);
            let refusal = refusal.unwrap();
            assert!(gate.open_during(|| refusal.take_vec::<u32>()) == Some(vec![5; len]));
            assert_eq!(refusal.take_vec::<u32>(), None);
        }
        Ok(())
    });
}

#[test]
fn a_read_follows_every_kind_of_write() {
    type Write = fn(&Rig, &DeviceBuffer<u32>, &Stream) -> Result<()>;
    fn captured(
        t: &Rig,
        stream: &Stream,
        work: impl FnOnce(&Capture) -> Result<Node>,
    ) -> Result<()> {
        Graph::capture(&t.context, |capture| Ok(work(capture)?))?.0.instantiate()?.launch(stream)
    }
    let writes: [Write; 13] = [
        |t, to, stream| {
            let seven = t.word(7)?;
            let table =
                DeviceBuffer::from_slice(&t.context, bytemuck::cast_slice(&[seven.address()]))?;
            let follow = t.kernels.module.kernel::<(ConstPtr<u32>, DevicePtr<u32>)>("follow")?;
            let (mut exec, node) = t.exec_of(t.kernels.append(&table, to).reads(&seven))?;
            // SAFETY: the kernel copies the word that the table points to, which the node holds.
            exec.change_node(&node, unsafe { Change::new().kernel(&follow) })?;
            exec.launch(stream)
        },
        |t, to, stream| stream.submit(t.kernels.fold(to, 7)),
        |_, to, stream| copy(&[7], to, Some(stream)),
        |_, to, stream| copy(hand_over(&mut vec![7])?, to, Some(stream)).map(drop),
        |t, to, stream| copy(&t.word(7)?, to, Some(stream)),
        |t, to, stream| t.exec_of(Fill::new(to, 7)?)?.0.launch(stream),
        |t, to, stream| {
            let (mut exec, node) = t.exec_of(t.kernels.fold(&t.word(0)?, 7))?;
            exec.launch(stream)?;
            exec.update_node(&node, t.kernels.fold(to, 7))?;
            exec.launch(stream)
        },
        |t, to, stream| {
            let (mut exec, _) = t.exec_of(t.kernels.fold(&t.word(0)?, 7))?;
            exec.launch(stream)?;
            exec.update(&t.graph_of(t.kernels.fold(to, 7))?.0)?;
            exec.launch(stream)
        },
        |t, to, stream| {
            let mut graph = Graph::new(&t.context)?;
            let child = graph.embed(&t.graph_of(t.kernels.fold(&t.word(0)?, 7))?.0, &[])?;
            let mut exec = graph.instantiate()?;
            exec.launch(stream)?;
            exec.update_child(&child, &t.graph_of(t.kernels.fold(to, 7))?.0)?;
            exec.launch(stream)
        },
        |t, to, stream| {
            let (mut plan, kernels) = (Replay::builder(&t.context), t.kernels.clone());
            let state = plan.parameter("state", t.word(0)?);
            plan.add(move |v| Ok(kernels.fold(v.get(state)?, 7)), &[]);
            let mut replay = plan.build()?;
            replay.launch(stream)?;
            replay.rebind().swap(state, to).apply()?;
            replay.launch(stream)
        },
        |t, to, stream| captured(t, stream, |capture| t.kernels.foreign_fold(capture, to, 7)),
        |t, to, stream| {
            let fold = t.kernels.module.kernel::<(u64, u32)>("fold")?;
            // SAFETY: one thread touches the word, which the launch holds.
            let launch = unsafe { fold.launch(Grid::new(1, 1), (to.address(), 7)) };
            stream.submit(launch.keep(to.owner()))
        },
        |t, to, stream| {
            let (address, raw) = (to.address(), stream.handle().as_raw());
            // SAFETY: it fills the word, which is read before it is dropped.
            t.raw(|driver| unsafe { driver.cuMemsetD32Async(address, 7, 1, raw) })
        },
    ];
    run(|t| {
        for (number, write) in writes.into_iter().enumerate() {
            let (word, apart) = (t.word(0)?, Stream::non_blocking(&t.context)?);
            let gate = t.gate_on(&apart)?;
            write(t, &word, &apart)?;
            assert_eq!(gate.open_during(|| word.to_vec())?, [7], "write {number}");
        }
        Ok(())
    });
}

#[test]
fn another_librarys_memory_is_read_after_the_work_on_its_stream() {
    run(|t| {
        let (theirs, owner) = (RawMemory::new(t, &[0; 4])?, Stream::non_blocking(&t.context)?);
        let raw = owner.handle().as_raw();
        // SAFETY: the word is within the memory, which outlives the fill. Its stream is held.
        let (word, shared) = unsafe {
            (
                theirs.borrow::<u32>(t, 0, 1)?,
                Stream::from_raw(&t.context, raw, Custody::Borrowed(owner))?,
            )
        };
        for (value, (stream, raw)) in (1..).zip([(&shared, raw), (&t.stream, ptr::null_mut())]) {
            let gate = t.gate_on(stream)?;
            // SAFETY: as above.
            t.raw(|driver| unsafe { driver.cuMemsetD32Async(theirs.address, value, 1, raw) })?;
            assert_eq!(gate.open_during(|| word.to_vec())?, [value]);
        }
        Ok(())
    });
}

#[test]
fn a_write_by_the_host_follows_the_queued_reads_of_those_bytes() {
    run(|t| {
        let apart = Stream::non_blocking(&t.context)?;
        for len in LENGTHS {
            let from = DeviceBuffer::from_slice(&t.context, &vec![1u32; len])?;
            let (to, gate) = (DeviceBuffer::zeroed(&t.context, len)?, t.gate_on(&apart)?);
            apart.submit(Transfer::new(&from, &to)?)?;
            gate.open_during(|| copy(&vec![2; len], &from, None))?;
            assert_eq!((to.to_vec()?[len - 1], from.to_vec()?[0]), (1, 2));
        }
        Ok(())
    });
}

#[test]
fn a_read_waits_for_no_work_that_leaves_its_bytes_alone() {
    run(|t| {
        let (buffer, other) = (DeviceBuffer::from_slice(&t.context, &[5u32; 8])?, t.word(0)?);
        let (ours, held) = (buffer.slice(..4)?, Stream::new(&t.context)?);
        held.submit(Fill::new(&ours, 6)?)?;
        assert_eq!(ours.to_vec()?, [6; 4]);
        let gate = t.gate_on(&held)?;
        held.submit(Fill::new(&buffer.slice(4..)?, 7)?)?;
        held.submit(Transfer::new(&ours.slice(..1)?, &other)?)?;
        for read in READS {
            assert_eq!(read(t, &ours)?, 6);
        }
        gate.open();
        Ok(())
    });
}

#[test]
fn a_read_that_waits_holds_up_no_other_stream() {
    run(|t| {
        for is_lent in [false, true] {
            let (awaited, out) = (t.word(0)?, PinnedBuffer::zeroed(&t.context, 1)?);
            assert!(!is_lent || awaited.address() != 0);
            let (third, gate) = (Stream::new(&t.context)?, t.gate()?);
            t.stream.submit(t.kernels.fold(&awaited, 1))?;
            let (started, wait) = mpsc::channel();
            thread::scope(|scope| {
                let reader = scope.spawn(|| started.send(()).map(|()| awaited.to_vec().unwrap()));
                wait.recv().unwrap();
                for _ in 0..200 {
                    third.submit(t.kernels.fold(&out, 1))?;
                    third.synchronize()?;
                }
                gate.open();
                assert_eq!(reader.join().unwrap(), Ok(vec![1]));
                Result::<()>::Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_peek_shows_what_is_there_while_writes_are_queued() {
    run(|t| {
        let word = t.word(0)?;
        t.stream.submit(Fill::new(&word, 1)?)?;
        let gate = t.gate()?;
        t.stream.submit(Fill::new(&word, 2)?)?;
        eventually("the first write shows", || word.peek().unwrap() == [1]);
        gate.open();
        assert_eq!(word.to_vec()?, [2]);
        Ok(())
    });
}
