//! The native side of `sluicegate._host`, which knows which processes are one program.

mod placement;
mod statement;
pub mod testing;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use super::{fastcall, hooks};
use crate::key::{Digest, Key};
use crate::store::program::Program;
use crate::store::shared;
pub use placement::{place, prepare_to_copy};

/// Taken only while attached to Python, and never across a call into it, so never across a fork.
static PROGRAM: Mutex<Option<Program>> = Mutex::new(None);
static HAS_LIMITERS: AtomicBool = AtomicBool::new(false);

fn with_program<T>(py: Python<'_>, work: impl FnOnce(&mut Program) -> T) -> PyResult<T> {
    let (result, warnings) = {
        let mut program = PROGRAM.lock();
        let program = program.get_or_insert_default();
        (work(program), program.take_warnings())
    };
    warnings.iter().try_for_each(|warning| hooks::warn(py, warning)).map(|()| result)
}

/// Before its first limiter, a process finds out whether its program has others.
fn note_limiter(py: Python<'_>) -> PyResult<()> {
    if !HAS_LIMITERS.load(Relaxed) {
        hooks::call(py, "before_first_limiter", ())?;
        HAS_LIMITERS.store(true, Relaxed);
    }
    Ok(())
}

/// Our classes and caches belong to the process, so only one of its interpreters can have them.
pub fn refuse_a_second_interpreter(py: Python<'_>) -> PyResult<()> {
    static FIRST: AtomicI64 = AtomicI64::new(-1);
    let this = fastcall::interpreter_id(py);
    match FIRST.compare_exchange(-1, this, Relaxed, Relaxed) {
        Err(first) if first != this => Err(PyImportError::new_err(
            "another interpreter in this process has imported sluicegate, and only one can. Give \
             each app its own process: under mod_wsgi, its own WSGIDaemonProcess with \
             `WSGIApplicationGroup %{GLOBAL}`. Under uWSGI, pass --single-interpreter",
        )),
        _ => Ok(()),
    }
}

/// Moves the usage of every limiter that has no store to the shared store called `name`.
#[pyfunction]
pub fn share_limiters(py: Python<'_>, name: &str, default_bytes: u64) -> PyResult<()> {
    with_program(py, |program| program.share(name, default_bytes))
}

/// The same in all processes that were forked from one start of a program, and in no others.
#[pyfunction]
pub fn exec_id() -> u64 {
    crate::exec::id()
}

/// Text that stands for `text`, and can be shown where that cannot.
#[pyfunction]
pub fn fingerprint(text: &str) -> String {
    format!("{:016x}", Digest::PUBLIC.of(&Key::text(text.as_bytes())).1)
}

/// For each folder that may hold shared stores, the start of the path of this user's.
#[pyfunction]
pub fn shared_path_prefixes() -> Vec<OsString> {
    shared::folders().into_iter().map(PathBuf::into_os_string).collect()
}

/// Removes a shared store's file unless a process has it open, and says whether it did.
#[pyfunction]
pub fn remove_if_unused(path: PathBuf, even_if_ours: bool) -> PyResult<bool> {
    Ok(shared::remove_if_unused(&path, even_if_ours)?)
}

/// For a forked child to call first.
#[pyfunction]
pub fn after_fork(py: Python<'_>) {
    statement::note_fork(py);
    shared::rejoin_all();
}
