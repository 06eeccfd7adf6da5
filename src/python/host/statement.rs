//! Recognising a limiter that another process will make again, by importing the same module.

use std::collections::HashMap;
use std::sync::LazyLock;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame, PyFrameMethods, PyString};

use crate::key::{Digest, Key};
use crate::python::fastcall;
use crate::rule::Rule;
use crate::store::program::Identity;

/// How many calls may lie between a module's statement and a limiter that it makes. Looking
/// further would slow down each limiter that is made deep inside a request.
const MAX_DEPTH: usize = 16;
const CO_NEWLOCALS: u32 = 2;

// These are taken only while attached to Python, so never held across a fork.
/// A digest of each line of each file whose statements have made limiters.
static LINES: LazyLock<Mutex<HashMap<String, Vec<u64>>>> = LazyLock::new(Default::default);
/// The frames that were running as this process was forked.
static INHERITED: Mutex<Vec<Py<PyFrame>>> = Mutex::new(Vec::new());

struct Module<'py> {
    name: Bound<'py, PyString>,
    file: Bound<'py, PyString>,
}

/// The identity of a limiter with no name, which is being made now.
pub fn identity(py: Python<'_>, rules: &[Rule]) -> PyResult<Identity<'static>> {
    for (depth, frame) in stack(py).take(MAX_DEPTH).enumerate() {
        let Some(Module { name, file }) = module_run_by(&frame)? else { continue };
        // A worker that was forked during an import stays under it, whatever work it is given.
        if depth > 0 && INHERITED.lock().iter().any(|inherited| inherited.is(&frame)) {
            break;
        }
        let name = name.to_string_lossy();
        // This is what `multiprocessing` calls the main script, as a child imports it.
        let module = if name == "__mp_main__" { "__main__" } else { &name };
        let line = line_digest(&file.to_string_lossy(), frame.line_number() as usize);
        let mut statement = Key::empty_tuple();
        statement.push(&Key::text(module.as_bytes()));
        statement.push(&Key::text(&line.to_le_bytes()[..]));
        rules.iter().for_each(|rule| statement.push(&Key::text(rule.text.as_bytes())));
        return Ok(match &*name {
            "__main__" => Identity::InMainScript(statement),
            _ => Identity::Imported(statement),
        });
    }
    Ok(Identity::Unique)
}

pub fn note_fork(py: Python<'_>) {
    let is_a_module = |frame: &Bound<PyFrame>| matches!(module_run_by(frame), Ok(Some(_)));
    let frames = stack(py).filter(is_a_module).map(Bound::unbind).collect();
    let _dropped_unlocked = std::mem::replace(&mut *INHERITED.lock(), frames);
}

fn stack(py: Python<'_>) -> impl Iterator<Item = Bound<'_, PyFrame>> {
    std::iter::successors(fastcall::current_frame(py), PyFrameMethods::outer)
}

/// The module, if the frame runs the top level of its file. Code that is given to `exec` or typed
/// at a prompt has a file name in angle brackets.
fn module_run_by<'py>(frame: &Bound<'py, PyFrame>) -> PyResult<Option<Module<'py>>> {
    let (py, code) = (frame.py(), frame.code());
    let text = |name| PyResult::Ok(code.getattr(name)?.cast_into::<PyString>()?);
    if code.getattr(intern!(py, "co_flags"))?.extract::<u32>()? & CO_NEWLOCALS != 0
        || text(intern!(py, "co_name"))? != "<module>"
    {
        return Ok(None);
    }
    let file = text(intern!(py, "co_filename"))?;
    let globals = frame.getattr(intern!(py, "f_globals"))?.cast_into::<PyDict>()?;
    let name = globals.get_item(intern!(py, "__name__"))?.and_then(|name| name.cast_into().ok());
    Ok(name.filter(|_| !file.to_string_lossy().starts_with('<')).map(|name| Module { name, file }))
}

/// A line goes by its text, so that a reload finds it after an edit has moved it. With no source
/// to read, it goes by its number.
fn line_digest(file: &str, number: usize) -> u64 {
    let mut files = LINES.lock();
    if !files.contains_key(file) {
        // A script may have come through a pipe, which a second read would wait on.
        let source = std::path::Path::new(file).is_file().then(|| std::fs::read(file));
        let source = source.and_then(Result::ok).unwrap_or_default();
        let digest = |line: &[u8]| Digest::new(0, 0).of(&Key::text(line.trim_ascii_end())).1;
        files.insert(
            file.into(),
            source.split_inclusive(|byte| *byte == b'\n').map(digest).collect(),
        );
    }
    files[file].get(number.wrapping_sub(1)).copied().unwrap_or(number as u64)
}
