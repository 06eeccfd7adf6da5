//! Waiting for a server through Python code, which may be interrupted or switch greenlets.

use std::cell::Cell;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

use super::hooks;
use super::invoke::Invoke;
use crate::store::leases;
use crate::store::remote::threads::{Threads, Work};
use crate::store::remote::{Failure, Server};

thread_local! {
    /// An exception from Python's I/O that is no failure of the server, such as Ctrl-C.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs work that waits for `server`, in such a way that other threads or greenlets go on.
pub fn run_io<T: Send>(
    py: Python<'_>,
    server: &dyn Server,
    work: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    if !server.needs_python() {
        return Ok(py.detach(work));
    }
    let result = work();
    INTERRUPTION.take().map_or(Ok(result), Err)
}

/// Has `run_io` raise `error`. The failure ends the work, and does not trip the breaker.
pub fn interrupt(error: PyErr) -> Failure {
    // The call may have taken slots, which its caller will never free.
    leases::change_holder();
    drop(INTERRUPTION.replace(Some(error)));
    Failure::Interrupted
}

/// Takes the exception that `run_io` would raise, so that another thread can raise it.
pub fn take_interruption() -> Option<PyErr> {
    INTERRUPTION.take()
}

/// Runs Python code during which other greenlets may run, and must not find our interruption.
pub fn yielding<T>(work: impl FnOnce() -> T) -> T {
    let own = INTERRUPTION.take();
    let result = work();
    INTERRUPTION.set(own);
    result
}

/// Python's threads. They are only ever started from a thread that is attached already.
pub struct PyThreads;

impl Threads for PyThreads {
    fn start(&self, work: Work, wait: Duration) -> Result<(), Failure> {
        let work = Mutex::new(Some(work));
        let run = move || {
            let work = work.lock().take();
            work.into_iter().for_each(|work| work());
            INTERRUPTION.take().map_or(Ok(()), Err)
        };
        Python::attach(|py| {
            let started = yielding(|| {
                let run = PyCFunction::new_closure(py, None, None, move |_, _| run())?;
                hooks::call(py, "start_thread", (run, wait.as_secs_f64()))
            });
            match started.and_then(|has_started| has_started.is_truthy()).map_err(interrupt)? {
                true => Ok(()),
                false => Err(Failure::Unserved("cannot start a thread".into())),
            }
        })
    }

    fn sleep(&self, time: Duration) -> Result<(), Failure> {
        // It is looked up each time, since gevent replaces it.
        let sleep =
            |py: Python| py.import("time")?.invoke_method("sleep", (time.as_secs_f64(),)).map(drop);
        yielding(|| Python::attach(sleep)).map_err(interrupt)
    }
}
