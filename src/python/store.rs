//! An open store, and calling it with or without the GIL.

use std::sync::Arc;

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use super::clock::{ManualClock, unix_nanos};
use super::options::Options;
use super::{errand, remote};
use crate::claim::Ask;
use crate::clock::{self, Clock, GivenTime, Micros};
use crate::key::Digest;
use crate::rate;
use crate::rule::Kind;
use crate::store::remote::Remote;
use crate::store::{self, Action, Backend, Charge, Outcomes, Report, Store};
use crate::waiting::{Wait, line};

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
    /// A clock that has to be called before each decision.
    callable: Option<Py<PyAny>>,
}

impl PyStore {
    pub fn over(py: Python<'_>, backend: Backend, options: &Options) -> PyResult<PyStore> {
        let (clock, callable) = match &options.clock {
            None => (Clock::Steady, None),
            Some(clock) => match clock.cast::<ManualClock>() {
                Ok(manual) => (Clock::Given(manual.get().0.clone()), None),
                Err(_) => (Clock::Given(Arc::default()), Some(clock.clone().unbind())),
            },
        };
        let Options { on_error, prefetch, .. } = *options;
        let store = Store { backend, clock, on_error, prefetch, frees_slots: false, metrics: None };
        let opened = PyStore { store, callable };
        opened.log_notices(py)?;
        Ok(opened)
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
        self.read_clock(py)?;
        let store = &self.store;
        let tried = match (&store.backend, keep_gil) {
            (Backend::Remote(remote), _) => {
                return self.apply_remotely(py, remote, action, charges, report);
            }
            (_, true) => store.try_apply(action, charges, report),
            (_, false) => py.detach(|| store.try_apply(action, charges, report)),
        };
        if let Some(fits) = tried {
            return self.log_notices(py).map(|()| fits);
        }
        let fits = py.detach(|| store.apply(action, charges, report));
        self.log_notices(py)?;
        Ok(fits?)
    }

    /// The same, but during an errand's attempt it raises `WouldWait` rather than wait.
    #[inline(never)]
    fn apply_remotely(
        &self,
        py: Python<'_>,
        remote: &Arc<Remote>,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> PyResult<bool> {
        let store = &self.store;
        errand::with_current(|errand| {
            let mut errand = errand.map(|errand| errand.try_borrow_mut(py)).transpose()?;
            let fits = if let Some(answer) = errand.as_mut().and_then(|errand| errand.take_answer())
            {
                answer.map(|outcomes| report.fill(outcomes))
            } else if let Some(fits) = store.try_apply(action, charges, report) {
                Ok(fits)
            } else if let Some(errand) = &mut errand {
                return Err(errand.leave(remote, (store, action, charges)));
            } else {
                self.wait_for(py, || store.apply(action, charges, report))?
            };
            self.log_notices(py)?;
            Ok(fits?)
        })
    }

    /// Whether it is local, and on a clock that need not be called.
    #[inline(always)]
    pub fn needs_no_python(&self) -> bool {
        self.callable.is_none() && !self.is_remote()
    }

    /// Runs work that may wait for the store, while other threads go on.
    pub fn wait_for<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> T + Send,
    ) -> PyResult<T> {
        match &self.store.backend {
            Backend::Remote(store) => remote::run_io(py, &*store.server, work),
            _ => Ok(py.detach(work)),
        }
    }

    #[inline(always)]
    pub fn read_clock(&self, py: Python<'_>) -> PyResult<()> {
        match (&self.callable, &self.store.clock) {
            (Some(callable), Clock::Given(time)) => {
                time.follow(|| unix_nanos("the clock's result", &callable.bind(py).call0()?))
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub fn log_notices(&self, py: Python<'_>) -> PyResult<()> {
        match self.store.notices() {
            notices if notices.any() => {
                notices.take().iter().try_for_each(|line| super::warn(py, line))
            }
            _ => Ok(()),
        }
    }

    /// `apply`, for those who want the outcomes and keep the GIL.
    pub fn asking(&self, py: Python<'_>) -> impl Ask<PyErr> {
        move |action: Action, charges: &[Charge]| {
            let mut outcomes = Outcomes::new();
            self.apply(py, true, action, charges, &mut outcomes).map(|_| outcomes)
        }
    }

    /// Resets a key or overrides it, and has its waiters decide again.
    pub fn change(&self, py: Python<'_>, action: Action, key: Digest) -> PyResult<()> {
        // Both are for all of a key's rules, so any will do.
        let rules = &rate::parse("1/second", Kind::SlidingLog).map_err(PyValueError::new_err)?;
        self.asking(py)(action, &[Charge { rules, key, tokens: 0 }])?;
        line::nudge(&self.store, key);
        Ok(())
    }

    /// The clock, if it is a `ManualClock`.
    pub fn manual_clock(&self) -> Option<&Arc<GivenTime>> {
        match &self.store.clock {
            Clock::Given(time) if self.callable.is_none() => Some(time),
            _ => None,
        }
    }

    /// Moves a manual clock on, in place of a sleep. False if the clock is not one.
    pub fn skip_ahead(&self, time: Micros) -> bool {
        self.manual_clock().is_some_and(|clock| clock.advance(time.saturating_mul(1000)))
    }

    /// A time to measure durations by.
    pub fn stopwatch(&self) -> Micros {
        match &self.store.clock {
            Clock::Given(time) => time.now(),
            Clock::Steady => clock::uptime(),
        }
    }

    pub fn start_waiting(&self, holds: bool) -> Wait {
        Wait::new(&self.store, self.manual_clock().cloned(), holds)
    }

    pub fn clone_ref(&self, py: Python<'_>) -> PyStore {
        PyStore {
            store: self.store.clone(),
            callable: self.callable.as_ref().map(|clock| clock.clone_ref(py)),
        }
    }

    pub fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.callable)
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
        self.traverse(visit)
    }
}
