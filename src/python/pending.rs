//! Calls that wait for a remote store, and the batches in which they go there.
//!
//! The locks here are never held while waiting, nor while Python code runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::driver_io::run_io;
use crate::clock::Micros;
use crate::store::io::{BoxFuture, Io, Need, SharedSocket};
use crate::store::remote::Batching;
use crate::store::{Answer, Command, Request, Store, StoreError, apply_all, leases};

enum State {
    Queued(Request),
    Sent,
    /// With no answer, it was withdrawn or its answer has been taken.
    Over(Option<Answer>),
}

/// One call. Its answer stays with it, so that no other caller can be given it.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct PendingCall {
    pub store: Arc<Store>,
    state: Mutex<State>,
    may_hold_slots: bool,
    /// The calls of a group go in order, one batch at a time. With `None`, order does not matter.
    #[pyo3(get)]
    group: Option<u64>,
}

impl PendingCall {
    pub fn new(request: Request, keeps_its_order: bool) -> PendingCall {
        let is_by_key = batching(&request.store).is_some_and(|batching| batching.is_by_key);
        let keys = request.charges.iter().fold(0, |all, (_, key, _)| all ^ key.1);
        PendingCall {
            store: request.store.clone(),
            may_hold_slots: matches!(request.command, Command::Hold(_)),
            group: if is_by_key { Some(keys) } else { keeps_its_order.then_some(0) },
            state: Mutex::new(State::Queued(request)),
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(*self.state.lock(), State::Over(_))
    }

    pub fn take_answer(&self) -> Option<Answer> {
        if let State::Over(answer) = &mut *self.state.lock() { answer.take() } else { None }
    }

    /// Drops a take that has not been sent. Refunds and other changes still go.
    pub fn withdraw(&self) {
        drop(self.take_request_if(|request| request.action().heeds_overrides(), State::Over(None)));
    }

    fn take_request_if(&self, test: fn(&Request) -> bool, next: State) -> Option<Request> {
        let mut state = self.state.lock();
        matches!(&*state, State::Queued(request) if test(request)).then_some(())?;
        let State::Queued(request) = std::mem::replace(&mut *state, next) else { return None };
        Some(request)
    }
}

fn batching(store: &Store) -> Option<Batching> {
    store.remote().map(|remote| remote.server.batching())
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        // Nobody will free the slots that it may have been granted, so their lease has to run out.
        if self.may_hold_slots && matches!(self.state.get_mut(), State::Over(Some(_))) {
            leases::change_holder();
        }
    }
}

#[pymethods]
impl PendingCall {
    /// Tells its store from the others that are open.
    #[getter]
    fn store_id(&self) -> usize {
        self.store.backend.address()
    }

    #[getter]
    fn max_batches(&self) -> usize {
        batching(&self.store).map_or(1, |batching| batching.max_in_flight)
    }

    /// Whether the socket is Rust's own, and not a Python driver's.
    #[getter]
    fn is_native(&self) -> bool {
        self.store.remote().is_some_and(|remote| !remote.server.needs_python())
    }

    /// Whether a batch has it, and has not answered it yet.
    #[getter]
    fn is_in_flight(&self) -> bool {
        matches!(*self.state.lock(), State::Sent)
    }
}

/// Calls on one store, on their way there and back.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Batch {
    calls: Vec<Py<PendingCall>>,
    io: Arc<Io>,
    needs_a_thread: AtomicBool,
    /// `None` while it runs, and once it is over.
    work: Mutex<Option<BoxFuture<'static, Vec<Answer>>>>,
}

impl Batch {
    fn resume(&self, may_block: bool) -> Option<Need> {
        let mut work = self.work.lock().take()?;
        match self.io.resume(&mut work, may_block) {
            Ok(answers) => {
                self.answer(answers);
                None
            }
            Err(need) => {
                *self.work.lock() = Some(work);
                Some(need)
            }
        }
    }

    fn answer(&self, answers: impl IntoIterator<Item = Answer>) {
        for (call, answer) in self.calls.iter().zip(answers) {
            *call.get().state.lock() = State::Over(Some(answer));
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if self.work.get_mut().is_some() {
            let given_up = || Err(StoreError("the call was given up before its answer".into()));
            self.answer(std::iter::repeat_with(given_up));
        }
    }
}

#[pymethods]
impl Batch {
    /// The seconds that the calls have `queued_for` count as the store's.
    #[new]
    fn new(calls: Vec<Py<PendingCall>>, queued_for: Option<f64>) -> Batch {
        let with_request = |call: Py<PendingCall>| {
            Some((call.get().take_request_if(|_| true, State::Sent)?, call))
        };
        let (requests, calls): (Vec<_>, Vec<_>) =
            calls.into_iter().filter_map(with_request).unzip();
        let io = Arc::new(Io::non_blocking(queued_for.map(|seconds| (seconds * 1e6) as Micros)));
        let shared_io = io.clone();
        let work = Box::pin(async move { apply_all(&requests, &shared_io).await });
        Batch { calls, io, needs_a_thread: false.into(), work: Mutex::new(Some(work)) }
    }

    /// Goes on without blocking. It returns a socket to wait on and the most seconds to wait, or
    /// whether it is over. If it is not, only `finish` can go on, and until then this gives `None`.
    fn advance(&self) -> Option<Advanced> {
        if self.needs_a_thread.load(Relaxed) {
            return self
                .calls
                .iter()
                .all(|call| call.get().is_over())
                .then_some(Advanced::IsOver(true));
        }
        Some(match self.resume(false) {
            Some(Need::Readable(socket, timeout)) => {
                Advanced::Waiting(Socket(socket), timeout.as_secs_f64())
            }
            need => {
                self.needs_a_thread.store(need.is_some(), Relaxed);
                Advanced::IsOver(need.is_none())
            }
        })
    }

    /// Blocks until it is over.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        match self.calls.first().and_then(|first| first.get().store.remote()) {
            Some(remote) => run_io(py, &*remote.server, || _ = self.resume(true)),
            None => Ok(()),
        }
    }
}

#[derive(IntoPyObject)]
enum Advanced {
    Waiting(Socket, f64),
    IsOver(bool),
}

/// Keeps a socket open, so that its number means the same for as long as a loop watches it.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Socket(SharedSocket);

#[pymethods]
impl Socket {
    fn fileno(&self) -> u64 {
        #[cfg(unix)]
        let number = std::os::fd::AsRawFd::as_raw_fd(&**self.0);
        #[cfg(windows)]
        let number = std::os::windows::io::AsRawSocket::as_raw_socket(&**self.0);
        number as _
    }
}
