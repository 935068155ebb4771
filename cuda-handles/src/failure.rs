//! A host callback's failure, on its way to the first wait that covers it.

use std::sync::{Arc, Mutex};

use crate::{error::Error, sync::lock};

/// Clones are left with the stream and with each buffer that the callback was to write. Whichever
/// is asked first reports it.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Failure(Arc<Mutex<Option<Error>>>);

impl Failure {
    pub fn new(error: Error) -> Self {
        Self(Arc::new(Mutex::new(Some(error))))
    }

    /// No wait reports it from now on.
    pub fn withdraw(&self) {
        lock(&self.0).take();
    }

    pub(crate) fn is_reported(&self) -> bool {
        lock(&self.0).is_none()
    }

    /// Marks all of `failures` as reported, and returns the first that was not.
    pub(crate) fn report(failures: impl Iterator<Item = Self>) -> Result<(), Error> {
        let errors = failures.filter_map(|failure| lock(&failure.0).take());
        errors.reduce(|first, _| first).map_or(Ok(()), Err)
    }
}
