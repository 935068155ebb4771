//! Unsound programs that must not compile.
//!
//! A guard does not outlive its buffer.
//!
//! ```compile_fail,E0505
//! # use cuda_graph::{transfer::*, *};
//! fn f(pinned: PinnedBuffer<u8>) -> Result<u8> {
//!     let guard = pinned.read()?;
//!     drop(pinned);
//!     Ok(guard[0])
//! }
//! ```
//!
//! A slice does not outlive its guard.
//!
//! ```compile_fail,E0505
//! # use cuda_graph::{transfer::*, *};
//! fn f(pinned: PinnedView<u8>) -> Result<u8> {
//!     let guard = pinned.read()?;
//!     let slice = guard.view().into_slice()?;
//!     drop(guard);
//!     Ok(slice[0])
//! }
//! ```
//!
//! A write guard gives one mutable view at a time.
//!
//! ```compile_fail,E0499
//! # use cuda_graph::{transfer::*, *};
//! fn f(mut guard: ViewGuardMut<u8>) {
//!     let both = (guard.view(), guard.view());
//! }
//! ```
//!
//! A read guard cannot write.
//!
//! ```compile_fail,E0594
//! # use cuda_graph::{transfer::*, *};
//! fn f(mut guard: ReadGuard<u8>) {
//!     guard[0] = 1;
//! }
//! ```
//!
//! Memory is not unpinned under a guard.
//!
//! ```compile_fail,E0502
//! # use cuda_graph::{transfer::*, *};
//! fn f(mut pinned: PinnedBuffer<u8>) -> Result<u8> {
//!     let guard = pinned.read()?;
//!     pinned.unpin()?;
//!     Ok(guard[0])
//! }
//! ```
//!
//! A graph takes no borrowed memory.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(host: &[u8], device: &DeviceBuffer<u8>) {
//!     Transfer::new(host, device);
//! }
//! ```
//!
//! A copy does not write through a shared borrow.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(host: &[u8], device: &DeviceBuffer<u8>) {
//!     copy(device, host, None);
//! }
//! ```
//!
//! A mutable view has no clone.
//!
//! ```compile_fail,E0599
//! # use cuda_graph::{transfer::*, *};
//! fn f(host: View<u8, HostMut>) {
//!     let twin = host.clone();
//! }
//! ```
//!
//! A batch keeps its operands borrowed until it has run.
//!
//! ```compile_fail,E0505
//! # use cuda_graph::{transfer::*, *};
//! fn f(mut host: Vec<u8>, device: &DeviceBuffer<u8>) -> Result<()> {
//!     let mut batch = Batch::new();
//!     batch.add(device, &mut host)?;
//!     drop(host);
//!     batch.run(None)
//! }
//! ```
//!
//! A `Vec` cannot grow between its handing over and its copy.
//!
//! ```compile_fail,E0499
//! # use cuda_graph::{transfer::*, *};
//! fn f(mut host: Vec<u8>, device: &DeviceBuffer<u8>) -> Result<()> {
//!     let taken = hand_over(&mut host)?;
//!     host.push(1);
//!     copy(device, taken, None).map(drop)
//! }
//! ```
//!
//! A buffer has no type with invalid values.
//!
//! ```compile_fail,E0599
//! # use cuda_graph::{transfer::*, *};
//! fn f(context: &Context) {
//!     DeviceBuffer::<bool>::zeroed(context, 1);
//! }
//! ```
//!
//! A callback borrows nothing.
//!
//! ```compile_fail,E0373
//! # use cuda_graph::{transfer::*, *};
//! fn f() -> HostCall {
//!     let local = vec![1];
//!     HostCall::new(|_| Ok(assert!(local.is_empty())))
//! }
//! ```
//!
//! A callback can run on several threads at once.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(count: std::cell::Cell<u8>) -> HostCall {
//!     HostCall::new(move |_| Ok(count.set(1)))
//! }
//! ```
//!
//! An owner is dropped on another thread.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(context: &Context) {
//!     context.foreign_owner(std::rc::Rc::new(1));
//! }
//! ```
//!
//! An executable is not changed while another thread can launch it.
//!
//! ```compile_fail,E0596
//! # use cuda_graph::{transfer::*, *};
//! fn f(exec: &Executable, graph: &Graph) {
//!     exec.update(graph);
//! }
//! ```
//!
//! A graph is not embedded in itself.
//!
//! ```compile_fail,E0502
//! # use cuda_graph::{transfer::*, *};
//! fn f(mut graph: Graph) {
//!     graph.embed(&graph, &[]);
//! }
//! ```
//!
//! A kernel is not launched without someone vouching for it.
//!
//! ```compile_fail,E0133
//! # use cuda_graph::{transfer::*, *};
//! fn f(kernel: Kernel<()>) -> Launch {
//!     kernel.launch(Grid::new(1, 1), ())
//! }
//! ```
//!
//! Nor is its scalar changed.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(mut replay: Replay, count: Parameter<u32>) {
//!     replay.rebind().swap(count, &1);
//! }
//! ```
//!
//! A kernel's pointer takes no bare address.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! unsafe fn f(kernel: Kernel<(DevicePtr<f32>,)>) -> Launch {
//!     unsafe { kernel.launch(Grid::new(1, 1), (16u64,)) }
//! }
//! ```
//!
//! A capture ends on the thread that began it.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(capture: handles::ActiveCapture) {
//!     std::thread::spawn(move || drop(capture));
//! }
//! ```
//!
//! A graph's editor does not outlive its lock.
//!
//! ```compile_fail,E0521
//! # use cuda_graph::{transfer::*, *};
//! fn f(graph: handles::Graph) {
//!     let mut kept = None;
//!     graph.edit(|editor| Ok(kept = Some(editor)));
//! }
//! ```
//!
//! There is no other kind of memory.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! #[derive(Clone)]
//! struct Anywhere;
//! impl Memory for Anywhere {}
//! ```
//!
//! A pinned view does not leave its scope.
//!
//! ```compile_fail,E0521
//! # use cuda_graph::{transfer::*, *};
//! fn f(context: &Context, words: &[u32]) {
//!     let mut kept = None;
//!     pin_scope(context, |scope| Ok(kept = Some(scope.pin(words)?)));
//! }
//! ```
//!
//! Nor does a batch that has one.
//!
//! ```compile_fail,E0521
//! # use cuda_graph::{transfer::*, *};
//! fn f(words: &[u32], to: DeviceBuffer<u32>) {
//!     let mut batch = Batch::new();
//!     pin_scope(to.context(), |scope| Ok(batch.add(scope.pin(words)?, &to)?));
//!     batch.run(None);
//! }
//! ```
//!
//! A scope pins nothing that ends before it does.
//!
//! ```compile_fail,E0597
//! # use cuda_graph::{transfer::*, *};
//! fn f(context: &Context) {
//!     pin_scope(context, |scope| {
//!         let words = vec![1u32];
//!         scope.pin(&words)?;
//!         Ok(())
//!     });
//! }
//! ```
//!
//! What it has pinned stays borrowed after the view is gone.
//!
//! ```compile_fail,E0506
//! # use cuda_graph::{transfer::*, *};
//! fn f(context: &Context, words: &mut [u32]) {
//!     pin_scope(context, |scope| {
//!         drop(scope.pin(&mut *words)?);
//!         words[0] = 1;
//!         Ok(())
//!     });
//! }
//! ```
//!
//! No operation, and so no graph or replay, has such a view.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(from: View<u32, Pinned<'_>>, to: DeviceBuffer<u32>) {
//!     Transfer::new(from, &to);
//! }
//! ```
//!
//! Nor does a kernel.
//!
//! ```compile_fail,E0599
//! # use cuda_graph::{transfer::*, *};
//! fn f(pinned: View<u32, PinnedMut<'_>>) {
//!     pinned.to_buffer();
//! }
//! ```
//!
//! Shared memory is not written by a copy while it is pinned.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(from: DeviceBuffer<u32>, to: View<u32, Pinned<'_>>) {
//!     copy(&from, to, None);
//! }
//! ```
//!
//! Nor through a guard.
//!
//! ```compile_fail,E0277
//! # use cuda_graph::{transfer::*, *};
//! fn f(pinned: View<u32, Pinned<'_>>) {
//!     pinned.write();
//! }
//! ```
//!
//! An array does not outlive its guard.
//!
//! ```compile_fail,E0505
//! # use cuda_graph::{transfer::*, *};
//! fn f(pinned: PinnedView<u8>) -> Result<u8> {
//!     let guard = pinned.read()?;
//!     let array: ndarray::ArrayView1<u8> = guard.view().into_array()?;
//!     drop(guard);
//!     Ok(array[0])
//! }
//! ```
