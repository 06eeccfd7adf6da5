//! Opening remote stores, and finding those that are open already.
//!
//! The locks here are taken only while attached to Python, so never held across a fork.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyString};

use super::driver_io::run_io;
use super::invoke::Invoke;
use super::store::StoreError;
use super::{database, hooks, redis_client};
use crate::key::{Digest, Key};
use crate::store::location::database_of;
use crate::store::redis::settings::Settings;
use crate::store::redis::{Redis, Sockets};
use crate::store::remote::{Remote, Server};
use crate::store::shared;
use crate::store::url::split_scheme;

/// Each keeps its connections, so there are few.
const MAX_RECENT: usize = 8;

/// Limiters on one store share its connections and its breaker.
static OPEN: Mutex<BTreeMap<String, Weak<Remote>>> = Mutex::new(BTreeMap::new());
/// The stores that were asked for last, the latest last. They stay open with no limiter, for
/// programs that make one for each request.
static RECENT: Mutex<Vec<(Given, Arc<Remote>)>> = Mutex::new(Vec::new());

/// What was passed as `store`.
enum Given {
    /// With the working folder, if the URL may be relative to that.
    Url(String, Option<PathBuf>),
    Object(Py<PyAny>),
}

fn folder_of(url: &str) -> Option<PathBuf> {
    let is_a_file = database_of(&split_scheme(url)?.0)? == "sqlite";
    is_a_file.then(|| std::env::current_dir().ok())?
}

/// The store that `store` stands for, if it was asked for lately.
pub fn recent(store: &Bound<'_, PyAny>) -> PyResult<Option<Arc<Remote>>> {
    let url = store.cast::<PyString>().ok().map(|url| url.to_str()).transpose()?;
    let mut recent = RECENT.lock();
    let place = recent.iter().rposition(|(given, _)| match given {
        Given::Url(text, folder) => {
            url == Some(text) && (folder.is_none() || *folder == std::env::current_dir().ok())
        }
        Given::Object(object) => object.is(store),
    });
    Ok(place.and_then(|place| {
        recent[place..].rotate_left(1);
        let (_, remote) = recent.last()?;
        if Arc::strong_count(remote) == 1 {
            // A test suite empties its store between one limiter and the next.
            remote.forget_refusals();
        }
        Some(remote.clone())
    }))
}

/// Lets go of the stores that no limiter uses, so that their connections are closed in good order.
#[pyfunction]
pub fn forget_recent_stores(py: Python<'_>) -> PyResult<()> {
    let recent = std::mem::take(&mut *RECENT.lock());
    recent.iter().try_for_each(|(_, it)| run_io(py, &*it.server, || it.wait_for_backfills()))
}

pub fn open_url(
    text: &Bound<'_, PyAny>,
    url: Settings,
    max_memory: Option<u64>,
) -> PyResult<Arc<Remote>> {
    open(text, text.extract()?, max_memory, || {
        let sockets = Sockets::new(&url).map_err(StoreError::new_err)?;
        Ok(Redis::new(url.servers, Box::new(sockets)))
    })
}

/// `store` is a database or its URL, or a Redis client.
pub fn open_through_python(
    store: &Bound<'_, PyAny>,
    max_memory: Option<u64>,
) -> PyResult<Arc<Remote>> {
    let adapted = hooks::call(store.py(), "adapt_store", (store,))?;
    let (identity, adapter): (String, Bound<PyAny>) = adapted.extract()?;
    match adapter.is_instance_of::<PyList>() {
        true => open(store, identity, max_memory, || database::open(&adapter)),
        false => open(store, identity, max_memory, || redis_client::open(&adapter)),
    }
}

fn open<S: Server + 'static>(
    store: &Bound<'_, PyAny>,
    identity: String,
    max_memory: Option<u64>,
    make: impl FnOnce() -> PyResult<S>,
) -> PyResult<Arc<Remote>> {
    let known = OPEN.lock().get(&identity).and_then(Weak::upgrade);
    let remote = known.map_or_else(|| connect(store.py(), make()?, max_memory), Ok)?;
    {
        let mut open = OPEN.lock();
        open.retain(|_, remote| remote.strong_count() > 0);
        open.insert(identity, Arc::downgrade(&remote));
    }
    let given = match store.extract::<&str>() {
        Ok(url) => Given::Url(url.into(), folder_of(url)),
        Err(_) => Given::Object(store.clone().unbind()),
    };
    // Declared first, since closing a store may run Python code, which must not find it locked.
    let _oldest;
    let mut recent = RECENT.lock();
    recent.push((given, remote.clone()));
    _oldest = (recent.len() > MAX_RECENT).then(|| recent.remove(0));
    Ok(remote)
}

fn connect(
    py: Python<'_>,
    server: impl Server + 'static,
    max_memory: Option<u64>,
) -> PyResult<Arc<Remote>> {
    static AT_EXIT: PyOnceLock<()> = PyOnceLock::new();
    AT_EXIT.get_or_try_init(py, || {
        let forget = wrap_pyfunction!(forget_recent_stores, py)?;
        py.import("atexit")?.invoke_method("register", (forget,)).map(drop)
    })?;
    let name = Digest::PUBLIC.of(&Key::text(server.describe().as_bytes())).1;
    let remote = Remote::new(Box::new(server), shared::open_fallback(name, max_memory)?);
    run_io(py, &*remote.server, || remote.check())??;
    Ok(remote)
}
