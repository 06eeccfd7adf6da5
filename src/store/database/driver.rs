//! What a database has to do. `sluicegate.stores.Database` is the public face of this.

use std::time::Duration;

use crate::clock::Micros;
use crate::store::remote::Failure;
use crate::store::remote::threads::Threads;

#[derive(Clone)]
pub struct Row {
    pub value: Vec<u8>,
    /// Differs after each write, even if the row was removed in between.
    pub version: Vec<u8>,
}

pub fn version_of(row: &Option<Row>) -> Option<&[u8]> {
    row.as_ref().map(|row| &row.version[..])
}

/// A failure from the background, which becomes a caller's own when the caller calls this.
pub type Deferred = Box<dyn FnOnce() -> Failure + Send>;

/// One server.
pub trait Driver: Send + Sync {
    /// The same in every process, and holds no secret.
    fn name(&self) -> &str;
    /// Tells it from any other, even one of the same name.
    fn identity(&self) -> &str {
        self.name()
    }
    fn max_connections(&self) -> usize;
    /// How far a reading of the server's clock may be out.
    fn clock_error(&self) -> Micros;
    /// How long a caller waits for a connection, and an event loop's call may queue.
    fn timeout(&self) -> Micros;
    /// Whether a row that has expired counts as no row, when it is to be replaced.
    fn replaces_expired_rows(&self) -> bool {
        false
    }
    /// Tells the calling thread or greenlet from the others.
    fn caller(&self) -> Result<u64, Failure>;
    /// It runs in the background, and may take longer than the time-out.
    fn connect(&self) -> Result<Box<dyn Connection>, Failure>;
    fn parker(&self) -> Result<Box<dyn Parker>, Failure>;
    fn threads(&self) -> &'static dyn Threads;
    /// Takes a failure from this thread, with any exception that lies behind it.
    fn defer(&self, failure: Failure) -> Deferred {
        Box::new(|| failure)
    }
}

pub trait Connection: Send {
    fn read(&self, key: &str) -> Result<Option<Row>, Failure>;
    /// Writes if the key has this version, or with `None` if it has no row. Returns whether it
    /// did, and the row as it then stood. The row may go after `seconds`.
    fn replace(
        &self,
        key: &str,
        version: Option<&[u8]>,
        value: &[u8],
        seconds: Option<u64>,
    ) -> Result<(bool, Option<Row>), Failure>;
    /// Whether a `replace` that has just failed may have written all the same.
    fn may_have_written(&self) -> bool {
        true
    }
    /// `None` if the server has no clock.
    fn now(&self) -> Result<Option<Micros>, Failure>;
    /// Returns how many rows went.
    fn remove_expired(&self, most: u64) -> Result<u64, Failure>;
    /// Whether the server closed it while it lay idle.
    fn is_stale(&self) -> Result<bool, Failure>;
}

/// Waiting in the way of the driver's own threads, which may be greenlets.
pub trait Parker: Send + Sync {
    /// Returns early once it has been unparked, and fails if the caller is interrupted.
    fn park(&self, most: Duration) -> Result<(), Failure>;
    fn unpark(&self);
}
