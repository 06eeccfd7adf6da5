//! Polling the core's state machines. Calls that need no waiting are made here, so most work is
//! done at its first poll. The rest becomes a `Task`, for `sluicegate._drive` to see through.

use std::cell::Cell;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use super::clock::{Clocks, to_seconds};
use super::hooks;
use super::invoke::Invoke;
use super::pending::PendingCall;
use super::store::log_notices;
use crate::admission::queue::Waker;
use crate::admission::{Machine, Step};
use crate::clock::{self, recent};
use crate::store::Answer;

thread_local! {
    /// What a signal handler raised while this thread was waking another waiter.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

fn interruption() -> PyResult<()> {
    INTERRUPTION.take().map_or(Ok(()), Err)
}

pub enum Polled<T> {
    Done(T),
    /// What to wait for: seconds, a `PendingCall` or an awaitable.
    Waiting(Py<PyAny>),
}

impl<T> Polled<T> {
    #[inline]
    pub fn then<U>(self, finish: impl FnOnce(T) -> PyResult<U>) -> PyResult<Polled<U>> {
        match self {
            Polled::Done(done) => finish(done).map(Polled::Done),
            Polled::Waiting(step) => Ok(Polled::Waiting(step)),
        }
    }
}

pub type Object<'py> = Bound<'py, PyAny>;

pub trait Work: Send + Sync + 'static {
    /// `awaited` is the result of the awaitable that it last waited for.
    fn poll<'py>(
        &mut self,
        py: Python<'py>,
        driver: &mut Driver,
        awaited: Option<Object<'py>>,
    ) -> PyResult<Polled<Object<'py>>>;

    /// As [`Machine::cancel`]. Nobody wants its result any more.
    fn cancel(&mut self, py: Python<'_>) -> PyResult<()>;

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError>;
}

#[derive(Default)]
pub struct Driver {
    pending: Option<Py<PendingCall>>,
    /// It is kept here while the log is written, since that may raise.
    answer: Option<Answer>,
    /// For the machine to take at its next poll.
    new_waker: Option<Waker>,
    /// `None` until a driver in Python has the task.
    is_on_a_loop: Option<bool>,
}

impl Driver {
    /// Polls until the machine is done, or has to wait for the network or for its turn.
    #[inline]
    pub fn poll(
        &mut self,
        py: Python<'_>,
        machine: &mut impl Machine,
        clocks: &Clocks,
    ) -> PyResult<Polled<bool>> {
        if let Some(waker) = self.new_waker.take() {
            machine.set_waker(waker);
        }
        if let Some(call) = self.pending.take() {
            if !call.get().is_over() {
                return Ok(Polled::Waiting(self.pending.insert(call).clone_ref(py).into_any()));
            }
            self.answer = call.get().take_answer();
            log_notices(py, &call.get().store)?;
        }
        loop {
            recent::refresh();
            match machine.poll(self.answer.take(), recent::uptime())? {
                Step::Done(is_admitted) => {
                    return interruption().map(|()| Polled::Done(is_admitted));
                }
                Step::Call(request) => {
                    clocks.read(py)?;
                    self.answer = Some(match request.try_apply() {
                        Some(outcomes) => Ok(outcomes),
                        None if request.store.remote().is_none() => py.detach(|| request.apply()),
                        None => {
                            let call = self.pending.insert(Py::new(
                                py,
                                PendingCall::new(request, machine.is_waiting()),
                            )?);
                            return Ok(Polled::Waiting(call.clone_ref(py).into_any()));
                        }
                    });
                    log_notices(py, &request.store)?;
                }
                Step::Sleep(sleep) => match sleep.timer(self.is_on_a_loop.unwrap_or(true)) {
                    Some(time) => {
                        return interruption()
                            .and_then(|()| to_seconds(time).into_py_any(py))
                            .map(Polled::Waiting);
                    }
                    None => {
                        let until = clock::uptime() + sleep.time;
                        py.detach(|| while clock::uptime() < until {});
                    }
                },
            }
        }
    }
}

/// The work's result if that needs no waiting, or else a `Task`.
#[inline]
pub fn start(py: Python<'_>, mut work: impl Work) -> PyResult<Object<'_>> {
    let mut driver = Driver::default();
    match work.poll(py, &mut driver, None) {
        Ok(Polled::Done(result)) => Ok(result),
        polled => {
            suspend(py, Task { work: Box::new(work), driver, error: polled.err(), result: None })
        }
    }
}

/// An error is raised only once what was charged has been given back. If that has to wait, the
/// task's driver gets the error.
#[inline(never)]
fn suspend(py: Python<'_>, mut task: Task) -> PyResult<Object<'_>> {
    if let Some(error) = task.error.take() {
        task.cancel(py)?;
        let Ok(Polled::Waiting(_)) = task.work.poll(py, &mut task.driver, None) else {
            return Err(error);
        };
        task.error = Some(error);
    }
    Ok(Bound::new(py, task)?.into_any())
}

/// Blocks until what `start` returned has a result.
pub fn finish(started: Object<'_>) -> PyResult<Object<'_>> {
    match started.is_exact_instance_of::<Task>() {
        true => hooks::call(started.py(), "drive", (started,)),
        false => Ok(started),
    }
}

#[pyclass(generic, module = "sluicegate._native")]
pub struct Task {
    work: Box<dyn Work>,
    driver: Driver,
    error: Option<PyErr>,
    #[pyo3(get)]
    result: Option<Py<PyAny>>,
}

#[pymethods]
impl Task {
    /// What to wait for before the next poll, or `None` once it has its `result`.
    #[pyo3(signature = (*awaited))]
    fn poll(&mut self, awaited: &Bound<'_, PyTuple>) -> PyResult<Option<Py<PyAny>>> {
        self.error.take().map_or(Ok(()), Err)?;
        match self.work.poll(awaited.py(), &mut self.driver, awaited.iter().next())? {
            Polled::Waiting(step) => return Ok(Some(step)),
            Polled::Done(result) => self.result = Some(result.unbind()),
        }
        Ok(None)
    }

    /// `wake` is called, from any thread, to end a sleep early. `event_loop` is an id, or zero.
    #[pyo3(signature = (wake, event_loop, goes_first=false))]
    fn set_waker(&mut self, wake: Py<PyAny>, event_loop: usize, goes_first: bool) {
        let wake = move || {
            Python::try_attach(|py| {
                if let Err(error) = wake.bind(py).invoke(()) {
                    drop(INTERRUPTION.replace(Some(error)));
                    _ = wake.bind(py).invoke(());
                }
            });
        };
        self.driver.new_waker = Some(Waker { wake: Some(Arc::new(wake)), event_loop, goes_first });
        self.driver.is_on_a_loop = Some(event_loop != 0);
    }

    /// From now on it waits only for calls: one that has been sent, and those that undo its work.
    fn cancel(&mut self, py: Python<'_>) -> PyResult<()> {
        self.error = None;
        self.driver.pending.iter().for_each(|call| call.get().withdraw());
        self.work.cancel(py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.result)?;
        self.work.traverse(&visit)
    }
}
