//! Work that goes on after its caller has stopped waiting: connecting, probing and renewing.

use std::sync::{Arc, mpsc};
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
        started.map_err(|why| Failure::Unserved(format!("cannot start a thread: {why}")))?;
        _ = end.recv_timeout(wait);
        Ok(())
    }

    fn sleep(&self, time: Duration) -> Result<(), Failure> {
        std::thread::sleep(time);
        Ok(())
    }
}

/// What `work` returns, if it ends within `wait`. If not, it goes on, and `late` gets its result.
pub fn within<T: Send + 'static>(
    threads: &dyn Threads,
    wait: Duration,
    work: impl FnOnce() -> T + Send + 'static,
    late: impl FnOnce(T) + Send + 'static,
) -> Result<Option<T>, Failure> {
    // The outer option is `None` once the caller has gone.
    let result = Arc::new(Striped::new(0, Some(None)));
    let shared = result.clone();
    let run = move || {
        let mut done = Some(work());
        shared.with(|result| result.iter_mut().for_each(|result| *result = done.take()));
        done.map(late);
    };
    let started = threads.start(Box::new(run), wait);
    let result = result.with(Option::take).flatten();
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
