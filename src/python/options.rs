//! Reading a limiter's or a gate's options, and finding the store that they name.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::args::{text, whole, wrong_type, wrong_value};
use super::{hooks, remote};
use crate::key::Digest;
use crate::store::remote::Remote;
use crate::store::url::{self, Url};
use crate::store::{Backend, DEFAULT_MEMORY_BYTES, Location, MIN_BYTES, Memory, OnError, shared};

/// The options that limiters and gates have in common.
#[derive(Default)]
pub struct Options<'py> {
    /// A URL, or a client.
    store: Option<Bound<'py, PyAny>>,
    pub prefetch: u64,
    pub name: Option<String>,
    pub clock: Option<Bound<'py, PyAny>>,
    pub max_memory: Option<u64>,
    pub on_error: OnError,
    pub keep_gil: bool,
    pub copy_of: Option<Original>,
}

/// The limiter that a new one is a copy of.
pub struct Original {
    pub digest: Digest,
    /// The shared store that has its usage, if it belongs to another program.
    pub file: Option<String>,
}

impl<'py> Options<'py> {
    pub fn read(given: Option<&Bound<'py, PyDict>>) -> PyResult<Self> {
        let mut options = Options::default();
        for (option, value) in given.into_iter().flatten() {
            let option: &str = option.extract()?;
            match option {
                "store" | "name" | "clock" | "max_memory" | "prefetch" if value.is_none() => {}
                "_copy_of" => {
                    let ((first, second), file) = value.extract()?;
                    options.copy_of = Some(Original { digest: Digest::new(first, second), file });
                }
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
                "on_error" => options.on_error = on_error(&value)?,
                _ => {
                    return Err(PyTypeError::new_err(format!(
                        "unknown option {option:?}; use store, name, clock, release_gil, max_memory, on_error or prefetch"
                    )));
                }
            }
        }
        Ok(options)
    }

    /// Whether the store is `memory://`, or was left out.
    pub fn is_in_memory(&self) -> PyResult<bool> {
        Ok(self.recent()?.is_none() && matches!(self.location()?, Some(Location::Memory)))
    }

    /// Whether all of the program's processes share the budget. They could not share a clock.
    pub fn is_for_the_program(&self) -> bool {
        self.store.is_none() && self.clock.is_none()
    }

    /// `None` if the store is not a URL.
    fn location(&self) -> PyResult<Option<Location<'_>>> {
        let Some(store) = &self.store else { return Ok(Some(Location::Memory)) };
        let Ok(url) = store.cast::<PyString>() else { return Ok(None) };
        Location::parse(url.to_str()?).map(Some).map_err(PyValueError::new_err)
    }

    fn recent(&self) -> PyResult<Option<Arc<Remote>>> {
        self.store.as_ref().map_or(Ok(None), remote::recent)
    }

    pub fn backend(&self, py: Python<'_>) -> PyResult<Backend> {
        if let Some(remote) = self.recent()? {
            return Ok(Backend::Remote(remote));
        }
        Ok(match (self.location()?, &self.store) {
            (Some(Location::Memory), _) | (_, None) => {
                Backend::Memory(Memory::new(self.max_memory.unwrap_or(DEFAULT_MEMORY_BYTES)).into())
            }
            (Some(Location::Shared(name)), _) => open_shared(py, name, self.max_memory)?,
            (Some(Location::Redis(url)), Some(text)) => {
                Backend::Remote(remote::open_url(text, *url, self.max_memory)?)
            }
            (Some(Location::Database) | None, Some(store)) => {
                Backend::Remote(remote::open_through_python(store, self.max_memory)?)
            }
        })
    }
}

pub fn on_error(value: &Bound<'_, PyAny>) -> PyResult<OnError> {
    const WANTED: &str = "\"local\", \"allow\", \"deny\" or \"raise\"";
    match text("on_error", WANTED, value)? {
        "local" => Ok(OnError::Local),
        "allow" => Ok(OnError::Allow),
        "deny" => Ok(OnError::Deny),
        "raise" => Ok(OnError::Raise),
        _ => Err(wrong_value("on_error", WANTED, value)),
    }
}

pub fn open_shared(py: Python<'_>, name: &str, max_bytes: Option<u64>) -> PyResult<Backend> {
    let opened = shared::open(name, max_bytes)?;
    opened.warnings.iter().try_for_each(|warning| hooks::warn(py, warning))?;
    Ok(Backend::Shared(opened.shared))
}

type UrlParts = (String, String, String, String, String, Vec<(String, String)>);

/// The scheme, user, password, authority, path and options. All but the authority are unescaped.
#[pyfunction]
pub fn parse_url(text: &str) -> PyResult<UrlParts> {
    let Url { scheme, user, password, authority, path, options } =
        Url::parse(text).map_err(PyValueError::new_err)?;
    let path = url::decoded(&path).map_err(PyValueError::new_err)?;
    Ok((scheme, user, password, authority, path, options))
}

#[pyfunction]
pub fn parse_hosts(authority: &str, default_port: u16) -> PyResult<Vec<(String, u16)>> {
    url::hosts(authority, default_port).map_err(PyValueError::new_err)
}
