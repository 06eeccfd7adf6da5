//! Opening remote stores, by URL or through a Python driver's connections.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::exceptions::{PyOSError, PyTimeoutError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCFunction, PyList};

use super::invoke::Invoke;
use super::store::StoreError;
use super::{database, hooks};
use crate::key::{Digest, Key};
use crate::store::descriptor::CloseDetector;
use crate::store::redis::settings::{self, Address, Servers, Settings, Topology};
use crate::store::redis::{Connector, Link, Redis, Sockets, Stream};
use crate::store::remote::{Failure, Remote, Server, Task};
use crate::store::{Backend, DEFAULT_MEMORY_BYTES, Memory, leases, shared};

/// Limiters on one store share its connections and its breaker. Taken only while attached to
/// Python, so never held across a fork.
static OPEN: Mutex<BTreeMap<String, Weak<Remote>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// An exception from Python's I/O that is no failure of the server, such as Ctrl-C.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

pub fn open_url(
    py: Python<'_>,
    text: &str,
    url: Settings,
    max_memory: Option<u64>,
) -> PyResult<Arc<Remote>> {
    open(py, text.into(), max_memory, || {
        let sockets = Sockets::new(url.login, url.tls, url.timeout).map_err(StoreError::new_err)?;
        Ok(Redis::new(url.servers, Box::new(sockets)))
    })
}

/// `store` is a database or its URL, or a Redis client.
pub fn open_through_python(
    store: &Bound<'_, PyAny>,
    max_memory: Option<u64>,
) -> PyResult<Arc<Remote>> {
    let py = store.py();
    let adapted = hooks::call(py, "adapt_store", (store,))?;
    let (identity, adapter): (String, Bound<PyAny>) = adapted.extract()?;
    if adapter.is_instance_of::<PyList>() {
        return open(py, identity, max_memory, || database::open(&adapter));
    }
    open(py, identity, max_memory, || {
        let seeds: Vec<(String, u16)> = adapter.getattr("_seeds")?.extract()?;
        let seed =
            |(name, port)| if port == 0 { Address::Unix(name) } else { Address::Tcp(name, port) };
        settings::checked_timeout(adapter.getattr("_timeout")?.extract()?)
            .map_err(PyValueError::new_err)?;
        let servers = Servers {
            topology: if adapter.getattr("_is_cluster")?.is_truthy()? {
                Topology::Cluster
            } else {
                Topology::Single
            },
            db: adapter.getattr("_db")?.extract()?,
            seeds: seeds.into_iter().map(seed).collect(),
            prefix: settings::checked_prefix(adapter.getattr("_prefix")?.extract()?)
                .map_err(PyValueError::new_err)?,
        };
        Ok(Redis::new(servers, Box::new(ThroughClient(adapter.clone().unbind()))))
    })
}

fn open<S: Server + 'static>(
    py: Python<'_>,
    identity: String,
    max_memory: Option<u64>,
    make: impl FnOnce() -> PyResult<S>,
) -> PyResult<Arc<Remote>> {
    if let Some(remote) = OPEN.lock().get(&identity).and_then(Weak::upgrade) {
        return Ok(remote);
    }
    let server = make()?;
    let name = Digest::PUBLIC.of(&Key::text(server.describe().as_bytes())).1;
    let fallback = match shared::open_fallback(name, max_memory) {
        Ok(opened) => Backend::Shared(opened.shared),
        Err(_) => Backend::Memory(Memory::new(max_memory.unwrap_or(DEFAULT_MEMORY_BYTES)).into()),
    };
    let remote = Remote::new(Box::new(server), fallback);
    run_io(py, &*remote.server, || remote.check())??;
    let mut open = OPEN.lock();
    open.retain(|_, remote| remote.strong_count() > 0);
    open.insert(identity, Arc::downgrade(&remote));
    Ok(remote)
}

/// Runs work that waits for `server`, in such a way that other threads or greenlets go on.
pub fn run_io<T: Send>(
    py: Python<'_>,
    server: &dyn Server,
    work: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    if !server.needs_python() {
        return Ok(py.detach(work));
    }
    let result = work();
    INTERRUPTION.take().map_or(Ok(result), Err)
}

/// Has `run_io` raise `error`. The failure ends the work, and does not trip the breaker.
pub fn interrupt(error: PyErr) -> Failure {
    // The call may have taken slots, which its caller will never free.
    leases::change_holder();
    drop(INTERRUPTION.replace(Some(error)));
    Failure::Interrupted
}

/// Runs Python code during which other greenlets may run, and must not find our interruption.
pub fn yielding<T>(work: impl FnOnce() -> T) -> T {
    let own = INTERRUPTION.take();
    let result = work();
    INTERRUPTION.set(own);
    result
}

/// `Server::repeat`, on one of Python's threads.
pub fn repeat_in_python(task: Task) -> io::Result<()> {
    let start = |py: Python| {
        // No caller is there to be interrupted.
        let task = PyCFunction::new_closure(py, None, None, move |_, _| yielding(&task))?;
        hooks::call(py, "repeat", (task,)).map(drop)
    };
    yielding(|| Python::attach(start)).map_err(io::Error::other)
}

/// A `sluicegate.stores.RedisClient`. It is only ever called on a thread that is attached already.
struct ThroughClient(Py<PyAny>);

impl Connector for ThroughClient {
    fn connect(&self, address: &Address, _to_sentinel: bool) -> Result<Link, Failure> {
        let seed = match address {
            Address::Tcp(host, port) => (host, *port),
            Address::Unix(path) => (path, 0),
        };
        Python::attach(|py| match self.0.bind(py).invoke_method("_connect", seed) {
            Ok(socket) => Ok(Link::new(PySocket(socket.unbind(), CloseDetector::start()))),
            Err(error) if error.is_instance_of::<StoreError>(py) => {
                Err(Failure::Misconfigured(error.value(py).to_string()))
            }
            Err(error) => Err(io_error(py, error).into()),
        })
    }

    fn needs_python(&self) -> bool {
        true
    }

    fn repeat(&self, task: Task) -> io::Result<()> {
        repeat_in_python(task)
    }
}

fn io_error(py: Python<'_>, error: PyErr) -> io::Error {
    if error.is_instance_of::<PyTimeoutError>(py) {
        return ErrorKind::TimedOut.into();
    }
    let described = io::Error::other(error.value(py).to_string());
    if !error.is_instance_of::<PyOSError>(py) {
        INTERRUPTION.set(Some(error));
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
