//! Opening a store from Python's options, and calling it with or without the GIL.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::exceptions::{PyOSError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use pyo3::{PyTraverseError, PyVisit};

use super::args::{text, whole, wrong_type, wrong_value};
use super::clock::{ManualClock, unix_nanos};
use super::{errand, remote};
use crate::claim::Ask;
use crate::clock::{self, Clock, GivenTime, Micros};
use crate::key::Digest;
use crate::rate;
use crate::rule::Kind;
use crate::store::remote::Remote;
use crate::store::{
    self, Action, Backend, Charge, DEFAULT_MEMORY_BYTES, Location, MIN_BYTES, Memory, OnError,
    Outcomes, Report, Store, shared,
};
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

/// For each folder that may hold shared stores, the start of the path of this user's.
#[pyfunction]
pub fn shared_path_prefixes() -> Vec<OsString> {
    shared::folders().into_iter().map(PathBuf::into_os_string).collect()
}

/// Removes a shared store's file unless a process has it open.
#[pyfunction]
pub fn remove_if_unused(path: PathBuf) -> PyResult<()> {
    Ok(shared::remove_if_unused(&path)?)
}

/// The options that limiters and gates have in common.
#[derive(Default)]
pub struct Options<'py> {
    /// A URL, or a client.
    store: Option<Bound<'py, PyAny>>,
    prefetch: u64,
    pub name: Option<String>,
    clock: Option<Bound<'py, PyAny>>,
    max_memory: Option<u64>,
    on_error: OnError,
    pub keep_gil: bool,
}

impl<'py> Options<'py> {
    pub fn read(given: Option<&Bound<'py, PyDict>>) -> PyResult<Self> {
        let mut options = Options::default();
        for (option, value) in given.into_iter().flatten() {
            let option: &str = option.extract()?;
            match option {
                "store" | "name" | "clock" | "max_memory" | "prefetch" if value.is_none() => {}
                "store" => options.store = Some(value),
                "prefetch" => options.prefetch = whole(option, &value)?,
                "name" => match text(option, "a string", &value)? {
                    "" => return Err(wrong_value(option, "a string with something in it", &value)),
                    name => options.name = Some(name.into()),
                },
                "clock" if value.is_callable() => options.clock = Some(value),
                "clock" => return Err(wrong_type(option, "a ManualClock or a callable", &value)),
                "max_memory" => match whole(option, &value)? {
                    ..MIN_BYTES => {
                        return Err(wrong_value(
                            option,
                            &format!("at least {MIN_BYTES} bytes"),
                            &value,
                        ));
                    }
                    bytes => options.max_memory = Some(bytes),
                },
                "release_gil" => {
                    options.keep_gil = !value
                        .extract::<bool>()
                        .map_err(|_| wrong_type(option, "a bool", &value))?;
                }
                "on_error" => {
                    const WANTED: &str = "\"local\", \"allow\", \"deny\" or \"raise\"";
                    options.on_error = match text(option, WANTED, &value)? {
                        "local" => OnError::Local,
                        "allow" => OnError::Allow,
                        "deny" => OnError::Deny,
                        "raise" => OnError::Raise,
                        _ => return Err(wrong_value(option, WANTED, &value)),
                    };
                }
                _ => {
                    return Err(PyTypeError::new_err(format!(
                        "unknown option {option:?}; use store, name, clock, release_gil, max_memory, on_error or prefetch"
                    )));
                }
            }
        }
        Ok(options)
    }

    /// Whether the store lies outside this process, where only a name can tell limiters apart.
    pub fn needs_name(&self) -> PyResult<bool> {
        Ok(!matches!(self.location()?, Some(Location::Memory)))
    }

    /// `None` if the store is not a URL.
    fn location(&self) -> PyResult<Option<Location<'_>>> {
        let Some(store) = &self.store else { return Ok(Some(Location::Memory)) };
        let Ok(url) = store.cast::<PyString>() else { return Ok(None) };
        Location::parse(url.to_str()?).map(Some).map_err(PyValueError::new_err)
    }

    fn backend(&self, py: Python<'_>, named: &mut Option<Arc<Named>>) -> PyResult<Backend> {
        Ok(match (self.location()?, &self.store) {
            (Some(Location::Memory), _) | (_, None) => {
                Backend::Memory(named.insert(self.memory()?).memory.clone())
            }
            (Some(Location::Shared(name)), _) => {
                let opened = shared::open(name, self.max_memory)?;
                opened.warnings.iter().try_for_each(|warning| super::warn(py, warning))?;
                Backend::Shared(opened.shared)
            }
            (Some(Location::Redis(url)), Some(text)) => {
                Backend::Remote(remote::open_url(py, text.extract()?, *url, self.max_memory)?)
            }
            (Some(Location::Database) | None, Some(store)) => {
                Backend::Remote(remote::open_through_python(store, self.max_memory)?)
            }
        })
    }

    /// Limiters with the same name and clock share their memory for as long as one of them lives.
    fn memory(&self) -> PyResult<Arc<Named>> {
        // Taken only while attached to Python, so never held across a fork.
        static NAMED: Mutex<BTreeMap<(String, isize), Weak<Named>>> = Mutex::new(BTreeMap::new());

        let max_bytes = self.max_memory.unwrap_or(DEFAULT_MEMORY_BYTES);
        let fresh = || Arc::new(Named { memory: Memory::new(max_bytes).into() });
        let Some(name) = &self.name else { return Ok(fresh()) };
        // Every holder of the entry also holds what identifies its clock, so none is reused.
        let clock = self.clock.as_ref().map_or(0, |clock| match clock.cast::<ManualClock>() {
            Ok(manual) => Arc::as_ptr(&manual.get().0).addr() as isize,
            Err(_) => clock.hash().unwrap_or(clock.as_ptr() as isize),
        });
        let mut all = NAMED.lock();
        if all.len().is_power_of_two() {
            all.retain(|_, named| named.strong_count() > 0);
        }
        let slot = all.entry((name.clone(), clock)).or_default();
        let named = slot.upgrade().unwrap_or_else(fresh);
        *slot = Arc::downgrade(&named);
        match self.max_memory {
            Some(bytes) if bytes != named.memory.max_bytes => Err(PyValueError::new_err(format!(
                "the limiter named {name:?} already has max_memory={}, not {bytes}",
                named.memory.max_bytes
            ))),
            _ => Ok(named),
        }
    }
}

/// Keeps a memory store findable. A slot's lease holds the store, but not this.
struct Named {
    memory: Arc<Memory>,
}

/// An open store.
#[pyclass(frozen, name = "Store", module = "sluicegate._native")]
pub struct PyStore {
    pub store: Store,
    /// A clock that has to be called before each decision.
    callable: Option<Py<PyAny>>,
    named: Option<Arc<Named>>,
}

impl PyStore {
    pub fn open(py: Python<'_>, options: &Options) -> PyResult<PyStore> {
        let (clock, callable) = match &options.clock {
            None => (Clock::Steady, None),
            Some(clock) => match clock.cast::<ManualClock>() {
                Ok(manual) => (Clock::Given(manual.get().0.clone()), None),
                Err(_) => (Clock::Given(Arc::default()), Some(clock.clone().unbind())),
            },
        };
        let Options { on_error, prefetch, .. } = *options;
        let mut named = None;
        let backend = options.backend(py, &mut named)?;
        let store = Store { backend, clock, on_error, prefetch, frees_slots: false, meters: None };
        let opened = PyStore { store, callable, named };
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
            named: self.named.clone(),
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
        let mut opened = PyStore::open(py, &Options::read(options)?)?;
        opened.store.frees_slots = true;
        Ok(opened)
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
