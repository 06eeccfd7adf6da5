//! A `sluicegate.stores.Database` as a driver. It is only called on threads that are attached.

use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyString};

use super::args::timeout;
use super::clock::unix_nanos;
use super::driver_io::{PyThreads, interrupt, take_interruption, yielding};
use super::invoke::Arguments;
use super::invoke::Invoke;
use crate::clock::Micros;
use crate::store::database::Databases;
use crate::store::database::driver::{Connection, Deferred, Driver, Parker, Row};
use crate::store::descriptor::CloseDetector;
use crate::store::location;
use crate::store::remote::threads::Threads;
use crate::store::remote::{Failure, generation};

#[pyfunction]
pub fn database_of(scheme: &str) -> Option<&'static str> {
    location::database_of(scheme)
}

/// `databases` is a list with one for each server.
pub fn open(databases: &Bound<'_, PyAny>) -> PyResult<Databases> {
    let driver = |database: Bound<'_, PyAny>| {
        let error: f64 = database.getattr("clock_error")?.extract()?;
        Ok(Box::new(PyDriver {
            name: database.getattr("name")?.extract()?,
            identity: database.invoke_method("_identity", ())?.extract()?,
            max_connections: database.getattr("max_connections")?.extract::<usize>()?.max(1),
            clock_error: (error.clamp(0.0, 86_400.0) * 1e6) as Micros,
            timeout: timeout("a store's timeout", &database.getattr("timeout")?)?,
            replaces_expired_rows: database.getattr("_replaces_expired_rows")?.extract()?,
            database: Arc::new(database.unbind()),
        }) as Box<dyn Driver>)
    };
    let drivers = databases.try_iter()?.map(|database| driver(database?));
    Databases::new(drivers.collect::<PyResult<_>>()?)
        .ok_or_else(|| PyValueError::new_err("the store has no servers"))
}

struct PyDriver {
    database: Arc<Py<PyAny>>,
    name: String,
    identity: String,
    max_connections: usize,
    clock_error: Micros,
    timeout: Micros,
    replaces_expired_rows: bool,
}

/// Runs `work`, and has `database` say what any exception means.
fn ask<T>(database: &Py<PyAny>, work: impl FnOnce(Python) -> PyResult<T>) -> Result<T, Failure> {
    Python::attach(|py| {
        let explained = yielding(|| match work(py) {
            Ok(done) => Ok(Ok(done)),
            Err(error) => {
                let meaning = database.bind(py).invoke_method("_explain", (error.value(py),))?;
                match meaning.extract()? {
                    Some((true, why)) => Ok(Err(Failure::Outage(why))),
                    Some((false, why)) => Ok(Err(Failure::Misconfigured(why))),
                    None => Err(error),
                }
            }
        });
        explained.map_err(interrupt)?
    })
}

impl Driver for PyDriver {
    fn name(&self) -> &str {
        &self.name
    }

    fn identity(&self) -> &str {
        &self.identity
    }

    fn max_connections(&self) -> usize {
        self.max_connections
    }

    fn clock_error(&self) -> Micros {
        self.clock_error
    }

    fn timeout(&self) -> Micros {
        self.timeout
    }

    fn replaces_expired_rows(&self) -> bool {
        self.replaces_expired_rows
    }

    fn caller(&self) -> Result<u64, Failure> {
        static THREADING: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
        ask(&self.database, |py| {
            let threading =
                THREADING.get_or_try_init(py, || py.import("threading").map(Bound::unbind))?;
            // It is looked up each time, since gevent replaces it.
            threading.bind(py).invoke_method(intern!(py, "get_ident"), ())?.extract()
        })
    }

    fn connect(&self) -> Result<Box<dyn Connection>, Failure> {
        ask(&self.database, |py| {
            let (connection, closer) =
                self.database.bind(py).invoke_method("_open", ())?.extract()?;
            Ok(Box::new(PyConnection {
                connection,
                closer: Some(closer),
                database: self.database.clone(),
                made_in: generation(),
                closing: CloseDetector::start(),
            }) as _)
        })
    }

    fn parker(&self) -> Result<Box<dyn Parker>, Failure> {
        ask(&self.database, |py| {
            let lock = py.import("threading")?.invoke_method("Lock", ())?;
            lock.invoke_method("acquire", ())?;
            Ok(Box::new(HeldLock(lock.unbind())) as _)
        })
    }

    fn threads(&self) -> &'static dyn Threads {
        &PyThreads
    }

    fn defer(&self, failure: Failure) -> Deferred {
        let exception = take_interruption();
        Box::new(|| exception.map_or(failure, interrupt))
    }
}

struct PyConnection {
    connection: Py<PyAny>,
    /// Holds the connection too, and closes it when it is dropped.
    closer: Option<Py<PyAny>>,
    database: Arc<Py<PyAny>>,
    made_in: u32,
    closing: CloseDetector,
}

impl Drop for PyConnection {
    fn drop(&mut self) {
        match self.closer.take() {
            // A driver that is closed or collected in a forked child hangs up on the parent too.
            closer if self.made_in != generation() => std::mem::forget(closer),
            // Its descriptors' numbers may be the app's by now.
            closer if self.closing.has_fired() => std::mem::forget(closer),
            closer => yielding(|| drop(closer)),
        }
    }
}

impl PyConnection {
    /// `read` takes the method's result apart, and `wanted` says what that has to be.
    fn call<'py, T>(
        &self,
        method: &Bound<'py, PyString>,
        args: impl Arguments<'py>,
        wanted: &str,
        read: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>,
    ) -> PyResult<T> {
        let result = self.connection.bind(method.py()).invoke_method(method, args)?;
        read(&result).map_err(|why| {
            PyTypeError::new_err(format!("a store's {method}() must return {wanted}: {why}"))
        })
    }
}

fn row(found: &Bound<'_, PyAny>) -> PyResult<Option<Row>> {
    let parts: Option<(Bound<PyBytes>, Bound<PyBytes>)> = found.extract()?;
    Ok(parts.map(|(value, version)| Row {
        value: value.as_bytes().into(),
        version: version.as_bytes().into(),
    }))
}

impl Connection for PyConnection {
    fn read(&self, key: &str) -> Result<Option<Row>, Failure> {
        ask(&self.database, |py| self.call(intern!(py, "read"), (key,), "two bytes or None", row))
    }

    fn replace(
        &self,
        key: &str,
        version: Option<&[u8]>,
        value: &[u8],
        seconds: Option<u64>,
    ) -> Result<(bool, Option<Row>), Failure> {
        ask(&self.database, |py| {
            let args = (key, version, value, seconds);
            self.call(intern!(py, "replace"), args, "a bool and a row", |result| {
                let (is_written, found) = result.extract()?;
                Ok((is_written, row(&found)?))
            })
        })
    }

    fn may_have_written(&self) -> bool {
        Python::attach(|py| {
            let doubt = self.connection.bind(py).getattr(intern!(py, "_may_have_written"));
            doubt.and_then(|doubt| doubt.extract()).unwrap_or(true)
        })
    }

    fn now(&self) -> Result<Option<Micros>, Failure> {
        ask(&self.database, |py| {
            self.call(intern!(py, "now"), (), "Unix seconds or None", |time| {
                (!time.is_none()).then(|| Ok(unix_nanos("the time", time)? / 1000)).transpose()
            })
        })
    }

    fn remove_expired(&self, most: u64) -> Result<u64, Failure> {
        ask(&self.database, |py| {
            self.call(intern!(py, "remove_expired"), (most,), "a count", |count| count.extract())
        })
    }

    fn is_stale(&self) -> Result<bool, Failure> {
        if self.closing.has_fired() {
            return Ok(true);
        }
        ask(&self.database, |py| self.call(intern!(py, "is_stale"), (), "a bool", Bound::is_truthy))
    }
}

/// A `threading.Lock`, whose wait heeds Ctrl-C, and which gevent replaces with its own.
struct HeldLock(Py<PyAny>);

impl Parker for HeldLock {
    fn park(&self, most: Duration) -> Result<(), Failure> {
        let wait = |py: Python| {
            self.0.bind(py).invoke_method("acquire", (true, most.as_secs_f64())).map(drop)
        };
        yielding(|| Python::attach(wait)).map_err(interrupt)
    }

    fn unpark(&self) {
        _ = yielding(|| {
            Python::attach(|py| self.0.bind(py).invoke_method("release", ()).map(drop))
        })
        .map_err(interrupt);
    }
}
