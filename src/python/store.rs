//! Opening a store from Python's options, and calling it with or without the GIL.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use super::args::{text, whole, wrong_type, wrong_value};
use super::clock::{ManualClock, unix_nanos};
use crate::clock::Clock;
use crate::store::{Action, Charge, DEFAULT_MEMORY_BYTES, MIN_BYTES, Memory, Report, Store};

/// The options that limiters and gates have in common.
#[derive(Default)]
pub struct Options<'py> {
    url: Option<String>,
    pub name: Option<String>,
    clock: Option<Bound<'py, PyAny>>,
    max_memory: Option<u64>,
    pub keep_gil: bool,
}

impl<'py> Options<'py> {
    pub fn read(given: Option<&Bound<'py, PyDict>>) -> PyResult<Self> {
        let mut options = Options::default();
        for (option, value) in given.into_iter().flatten() {
            let option: &str = option.extract()?;
            match option {
                "store" | "name" | "clock" | "max_memory" if value.is_none() => {}
                "store" => {
                    options.url =
                        Some(text(option, "a URL such as \"memory://\"", &value)?.trim().into())
                }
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
                    if !["local", "allow", "deny", "raise"].contains(&text(option, WANTED, &value)?)
                    {
                        return Err(wrong_value(option, WANTED, &value));
                    }
                }
                _ => {
                    return Err(PyTypeError::new_err(format!(
                        "unknown option {option:?}; use store, name, clock, release_gil, max_memory or on_error"
                    )));
                }
            }
        }
        Ok(options)
    }

    /// Limiters with the same name and clock share their memory for as long as one of them lives.
    fn memory(&self) -> PyResult<Arc<Memory>> {
        // Taken only while attached to Python, so never held across a fork.
        static NAMED: Mutex<BTreeMap<(String, isize), Weak<Memory>>> = Mutex::new(BTreeMap::new());

        let fresh = || Arc::new(Memory::new(self.max_memory.unwrap_or(DEFAULT_MEMORY_BYTES)));
        let Some(name) = &self.name else { return Ok(fresh()) };
        let clock =
            self.clock.as_ref().map_or(0, |clock| clock.hash().unwrap_or(clock.as_ptr() as isize));
        let mut named = NAMED.lock();
        if named.len().is_power_of_two() {
            named.retain(|_, memory| memory.strong_count() > 0);
        }
        let slot = named.entry((name.clone(), clock)).or_default();
        let memory = slot.upgrade().unwrap_or_else(fresh);
        *slot = Arc::downgrade(&memory);
        match self.max_memory {
            Some(bytes) if bytes != memory.max_bytes => Err(PyValueError::new_err(format!(
                "the limiter named {name:?} already has max_memory={}, not {bytes}",
                memory.max_bytes
            ))),
            _ => Ok(memory),
        }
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
    pub fn open(options: &Options) -> PyResult<PyStore> {
        if let Some(url) = options.url.as_ref().filter(|url| !url.eq_ignore_ascii_case("memory://"))
        {
            // Only the scheme is shown, since the rest may hold a password.
            let scheme = url.split(':').next().unwrap_or_default();
            return Err(PyValueError::new_err(format!(
                "unknown store {scheme:?}; use \"memory://\""
            )));
        }
        let (clock, callable) = match &options.clock {
            None => (Clock::Steady, None),
            Some(clock) => match clock.cast::<ManualClock>() {
                Ok(manual) => (Clock::Given(manual.get().0.clone()), None),
                Err(_) => (Clock::Given(Arc::default()), Some(clock.clone().unbind())),
            },
        };
        Ok(PyStore { store: Store { memory: options.memory()?, clock }, callable })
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
        let tried = match keep_gil {
            true => store.try_apply(action, charges, report),
            false => py.detach(|| store.try_apply(action, charges, report)),
        };
        let fits =
            tried.unwrap_or_else(|_| py.detach(|| store.apply_when_free(action, charges, report)));
        self.log_notice(py)?;
        Ok(fits)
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
    pub fn log_notice(&self, py: Python<'_>) -> PyResult<()> {
        match self.store.has_notice() {
            true => self.store.take_notice().map_or(Ok(()), |notice| super::warn(py, &notice)),
            false => Ok(()),
        }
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
    fn new(options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        PyStore::open(&Options::read(options)?)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(visit)
    }
}
