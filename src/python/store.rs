//! An open store, and calling it with or without the GIL.

use std::sync::Arc;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit, intern};

use super::clock::{Clocks, ManualClock};
use super::driver_io::run_io;
use super::hooks;
use super::options::Options;
use super::pending::PendingCall;
use crate::clock::{Clock, GivenTime};
use crate::store::io::{Io, block_on};
use crate::store::{self, Action, Answer, Backend, Charge, Report, Request, Store, apply_all};

pyo3::create_exception!(
    sluicegate,
    StoreError,
    PyOSError,
    "A store cannot be opened, or has failed under on_error=\"raise\"."
);

impl From<store::StoreError> for PyErr {
    fn from(error: store::StoreError) -> PyErr {
        StoreError::new_err(error.0)
    }
}

/// An open store.
#[pyclass(frozen, name = "Store", module = "sluicegate._native")]
pub struct PyStore {
    pub store: Store,
    pub clocks: Clocks,
}

impl PyStore {
    pub fn over(py: Python<'_>, backend: Backend, options: &Options) -> PyResult<PyStore> {
        let (clock, clocks) = match &options.clock {
            None => (Clock::Steady, Clocks::default()),
            Some(clock) => match clock.cast::<ManualClock>() {
                Ok(manual) => (Clock::Given(manual.get().0.clone()), Clocks::default()),
                Err(_) => {
                    let time = Arc::<GivenTime>::default();
                    (Clock::Given(time.clone()), Clocks::of(clock.clone().unbind(), time))
                }
            },
        };
        let Options { on_error, prefetch, .. } = *options;
        let store = Store { prefetch, ..Store::new(backend, clock, on_error) };
        log_notices(py, &store)?;
        Ok(PyStore { store, clocks })
    }

    /// Applies `action`, and returns whether every rule had room. A wait always releases the GIL.
    #[inline(always)]
    pub fn apply(
        &self,
        py: Python<'_>,
        keep_gil: bool,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> PyResult<bool> {
        self.clocks.read(py)?;
        let store = &self.store;
        let tried = match keep_gil || self.is_remote() {
            true => store.try_apply(action, charges, report),
            false => py.detach(|| store.try_apply(action, charges, report)),
        };
        match tried {
            Some(fits) => log_notices(py, store).map(|()| fits),
            None => self.wait_to_apply(py, action, charges, report),
        }
    }

    #[inline(never)]
    fn wait_to_apply(
        &self,
        py: Python<'_>,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> PyResult<bool> {
        let answer =
            self.apply_all(py, vec![Request::new(&self.store, action, charges)])?.remove(0);
        Ok(report.fill(answer?))
    }

    /// Waits for the answers, while other threads or greenlets go on.
    pub fn apply_all(&self, py: Python<'_>, requests: Vec<Request>) -> PyResult<Vec<Answer>> {
        let apply = || block_on(apply_all(&requests, &Io::blocking()));
        let answers = match self.store.remote() {
            None => py.detach(apply),
            Some(remote) if !has_gevent(py)? => run_io(py, &*remote.server, apply)?,
            Some(_) => {
                let calls =
                    requests.into_iter().map(|it| Bound::new(py, PendingCall::new(it, false)));
                let calls = calls.collect::<PyResult<Vec<_>>>()?;
                hooks::call(py, "make_calls", (&calls,))?;
                calls.iter().filter_map(|call| call.get().take_answer()).collect()
            }
        };
        log_notices(py, &self.store).map(|()| answers)
    }

    pub fn clone_ref(&self, py: Python<'_>) -> PyStore {
        PyStore { store: self.store.clone(), clocks: self.clocks.clone_ref(py) }
    }
}

fn has_gevent(py: Python<'_>) -> PyResult<bool> {
    static MODULES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    MODULES.import(py, "sys", "modules")?.contains(intern!(py, "gevent.monkey"))
}

#[inline(always)]
pub fn log_notices(py: Python<'_>, store: &Store) -> PyResult<()> {
    match store.notices() {
        notices if notices.any() => {
            notices.take().iter().try_for_each(|line| hooks::warn(py, line))
        }
        _ => Ok(()),
    }
}

#[pymethods]
impl PyStore {
    #[new]
    #[pyo3(signature = (**options))]
    fn new(py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let options = Options::read(options)?;
        let mut opened = PyStore::over(py, options.backend(py)?, &options)?;
        opened.store.frees_slots = true;
        Ok(opened)
    }

    /// Whether the processes of this machine that open it share some memory.
    #[getter]
    fn has_a_file(&self) -> bool {
        self.store.backend.file().is_some()
    }

    /// Whether another process has its shared memory open.
    fn has_other_users(&self) -> PyResult<bool> {
        Ok(self.store.backend.file().map_or(Ok(false), |file| file.has_other_users())?)
    }

    /// Whether its calls go over the network.
    #[getter]
    pub fn is_remote(&self) -> bool {
        matches!(self.store.backend, Backend::Remote(_))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.clocks.traverse(&visit)
    }
}
