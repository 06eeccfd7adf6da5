//! Work that goes on after its caller has stopped waiting: connecting, probing and renewing.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::Failure;
use crate::store::lock::Striped;

/// How long each step of connecting may take in the background. A server holds a handshake that is
/// broken off against the client, and a slow one would never be finished.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub type Work = Box<dyn FnOnce() + Send>;

/// Threads that can reach a server. For a Python driver they are Python's, and may be greenlets.
pub trait Threads: Sync {
    /// Starts `work` on a new thread, and waits for up to `wait` for its end.
    fn start(&self, work: Work, wait: Duration) -> Result<(), Failure>;
    /// Fails if the caller is interrupted.
    fn sleep(&self, time: Duration) -> Result<(), Failure>;
}

pub struct NativeThreads;

impl Threads for NativeThreads {
    fn start(&self, work: Work, wait: Duration) -> Result<(), Failure> {
        let (is_running, end) = mpsc::channel::<()>();
        let run = move || {
            let _until_the_end = is_running;
            work()
        };
        let started = std::thread::Builder::new().name("sluicegate".into()).spawn(run);
        let thread =
            started.map_err(|why| Failure::Unserved(format!("cannot start a thread: {why}")))?;
        if end.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected) {
            // A fork may come next, and Python warns of one beside any thread.
            _ = thread.join();
        }
        Ok(())
    }

    fn sleep(&self, time: Duration) -> Result<(), Failure> {
        std::thread::sleep(time);
        Ok(())
    }
}

/// A thread's result, on its way to a caller that may stop waiting for it.
pub struct Handover<T>(Striped<(Option<T>, bool)>);

impl<T> Handover<T> {
    pub fn new() -> Arc<Handover<T>> {
        Arc::new(Handover(Striped::default()))
    }

    /// Returns the result if the caller has left.
    pub fn give(&self, result: T) -> Option<T> {
        self.0
            .with(|(given, has_left)| if *has_left { Some(result) } else { given.replace(result) })
    }

    pub fn is_ready(&self) -> bool {
        self.0.with(|(given, _)| given.is_some())
    }

    /// Stops waiting, and returns the result if it has come.
    pub fn leave(&self) -> Option<T> {
        self.0.with(|state| std::mem::replace(state, (None, true)).0)
    }
}

/// What `work` returns, if it ends within `wait`. If not, it goes on, and `late` gets its result.
pub fn within<T: Send + 'static>(
    threads: &dyn Threads,
    wait: Duration,
    work: impl FnOnce() -> T + Send + 'static,
    late: impl FnOnce(T) + Send + 'static,
) -> Result<Option<T>, Failure> {
    let handover = Handover::new();
    let shared = handover.clone();
    let started = threads.start(Box::new(move || _ = shared.give(work()).map(late)), wait);
    let result = handover.leave();
    started.map(|()| result)
}

/// Runs `task` on a new thread, and again after each pause that it returns.
pub fn repeat(
    threads: &'static dyn Threads,
    mut task: impl FnMut() -> Option<Duration> + Send + 'static,
) -> Result<(), Failure> {
    let run = move || {
        while let Some(pause) = task() {
            _ = threads.sleep(pause);
        }
    };
    threads.start(Box::new(run), Duration::ZERO)
}
