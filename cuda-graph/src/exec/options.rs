//! How a graph is instantiated.

use cuda_handles::sys::CUgraphInstantiate_flags as Flags;

use crate::stream::Stream;

/// The options of [`Graph::instantiate_with`](crate::Graph::instantiate_with).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct InstantiateOptions {
    pub(super) ignores_priorities: bool,
    pub(super) is_for_device: bool,
    pub(super) upload: Option<Stream>,
}

impl InstantiateOptions {
    /// The options that [`Graph::instantiate`](crate::Graph::instantiate) uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs every kernel at the priority of the stream, so that updates can change
    /// [priorities](crate::Launch::priority) freely. By default each kernel runs at its own
    /// priority, which no update can change.
    pub fn ignore_priorities(self) -> Self {
        Self { ignores_priorities: true, ..self }
    }

    /// Lets kernels launch the executable too, by its [raw handle](crate::Executable::as_raw), once
    /// it is uploaded. The graph can then have only kernels, copies, fills and child graphs.
    ///
    /// A launch from the device holds no owner and respects no guard on pinned memory. Whoever
    /// vouches for the kernel that makes it must see to both.
    pub fn device_launch(self) -> Self {
        Self { is_for_device: true, ..self }
    }

    /// Also [uploads](crate::Executable::upload) the executable on `stream`.
    pub fn upload(self, stream: &Stream) -> Self {
        Self { upload: Some(stream.clone()), ..self }
    }

    pub(super) fn flags(&self, has_priorities: bool) -> Flags {
        let flag = |is_set: bool, flag: Flags| if is_set { flag.0 } else { 0 };
        Flags(
            flag(
                has_priorities && !self.ignores_priorities,
                Flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY,
            ) | flag(self.is_for_device, Flags::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH),
        )
    }
}
