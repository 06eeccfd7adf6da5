//! Reaching Redis through the connections of a redis-py client.

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use pyo3::exceptions::{PyOSError, PyTimeoutError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::driver_io::{PyThreads, interrupt};
use super::invoke::Invoke;
use super::store::StoreError;
use crate::store::descriptor::CloseDetector;
use crate::store::redis::errors;
use crate::store::redis::settings::{self, Address, Servers, Topology};
use crate::store::redis::{Connector, Link, Redis, Stream};
use crate::store::remote::Failure;
use crate::store::remote::threads::{HANDSHAKE_TIMEOUT, Threads};

/// `adapter` is a `sluicegate.stores.RedisClient`.
pub fn open(adapter: &Bound<'_, PyAny>) -> PyResult<Redis> {
    let (master, seeds): (Option<String>, Vec<(String, u16)>) =
        adapter.invoke_method("_find", ())?.extract()?;
    let seed =
        |(name, port)| if port == 0 { Address::Unix(name) } else { Address::Tcp(name, port) };
    let timeout = settings::checked_timeout(adapter.getattr("_timeout")?.extract()?)
        .map_err(PyValueError::new_err)?;
    let servers = Servers {
        topology: if adapter.getattr("_is_cluster")?.is_truthy()? {
            Topology::Cluster
        } else {
            master.map_or(Topology::Single, Topology::Sentinel)
        },
        db: adapter.getattr("_db")?.extract()?,
        seeds: seeds.into_iter().map(seed).collect(),
        prefix: settings::checked_prefix(adapter.getattr("_prefix")?.extract()?)
            .map_err(PyValueError::new_err)?,
    };
    Ok(Redis::new(servers, Box::new(ThroughClient(adapter.clone().unbind(), timeout))))
}

/// An adapter and its time-out. It is only ever called on a thread that is attached already.
struct ThroughClient(Py<PyAny>, Duration);

impl Connector for ThroughClient {
    fn connect(&self, address: &Address, to_sentinel: bool) -> Result<Link, Failure> {
        let (host, port) = match address {
            Address::Tcp(host, port) => (host, *port),
            Address::Unix(path) => (path, 0),
        };
        let arguments = (host, port, to_sentinel, HANDSHAKE_TIMEOUT.max(self.1).as_secs_f64());
        Python::attach(|py| match self.0.bind(py).invoke_method("_connect", arguments) {
            Ok(reply) => match reply.extract::<&str>() {
                Ok(error) => Err(errors::from_reply("ERR", error)),
                Err(_) => Ok(Link::new(PySocket(reply.unbind(), CloseDetector::start()))),
            },
            Err(error) if error.is_instance_of::<StoreError>(py) => {
                Err(Failure::Misconfigured(error.value(py).to_string()))
            }
            Err(error) => Err(Failure::Outage(error.value(py).to_string())),
        })
    }

    fn needs_python(&self) -> bool {
        true
    }

    fn threads(&self) -> &'static dyn Threads {
        &PyThreads
    }

    fn timeout(&self) -> Duration {
        self.1
    }
}

fn io_error(py: Python<'_>, error: PyErr) -> io::Error {
    if error.is_instance_of::<PyTimeoutError>(py) {
        return ErrorKind::TimedOut.into();
    }
    let described = io::Error::other(error.value(py).to_string());
    if !error.is_instance_of::<PyOSError>(py) {
        interrupt(error);
    }
    described
}

struct PySocket(Py<PyAny>, CloseDetector);

impl Drop for PySocket {
    fn drop(&mut self) {
        // Its descriptor's number may be the app's by now, so it must never be closed.
        if self.1.has_fired() {
            Python::attach(|py| std::mem::forget(self.0.clone_ref(py)));
        }
    }
}

impl Read for PySocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Python::attach(|py| {
            let received = self.0.bind(py).invoke_method(intern!(py, "recv"), (buffer.len(),));
            let received = received.map_err(|error| io_error(py, error))?;
            received.extract::<&[u8]>().map_err(|_| ErrorKind::InvalidInput)?.read(buffer)
        })
    }
}

impl Write for PySocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Python::attach(|py| {
            let sent =
                self.0.bind(py).invoke_method(intern!(py, "sendall"), (PyBytes::new(py, bytes),));
            sent.map(|_| bytes.len()).map_err(|error| io_error(py, error))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for PySocket {
    fn is_idle(&mut self) -> bool {
        if self.1.has_fired() {
            return false;
        }
        Python::attach(|py| {
            let is_idle = self
                .0
                .bind(py)
                .invoke_method(intern!(py, "is_idle"), ())
                .and_then(|idle| idle.is_truthy());
            is_idle.map_err(|error| io_error(py, error)).unwrap_or(false)
        })
    }
}
