//! Reading a limiter's or a gate's options, and finding the store that they name.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::args::{text, whole, wrong_type, wrong_value};
use super::clock::ManualClock;
use super::remote;
use crate::store::{Backend, DEFAULT_MEMORY_BYTES, Location, MIN_BYTES, Memory, OnError, shared};

/// The options that limiters and gates have in common.
#[derive(Default)]
pub struct Options<'py> {
    /// A URL, or a client.
    store: Option<Bound<'py, PyAny>>,
    pub prefetch: u64,
    pub name: Option<String>,
    pub clock: Option<Bound<'py, PyAny>>,
    max_memory: Option<u64>,
    pub on_error: OnError,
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

    pub fn backend(&self, py: Python<'_>, named: &mut Option<Arc<Named>>) -> PyResult<Backend> {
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
pub struct Named {
    memory: Arc<Memory>,
}
