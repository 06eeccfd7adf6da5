//! Recognising a limiter that a child process will make again, by importing the same module.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame, PyFrameMethods, PyString};

use crate::key::Key;
use crate::python::fastcall;
use crate::rule::Rule;
use crate::store::program::Identity;

/// How many calls may lie between a module's statement and a limiter that it makes. Looking
/// further would slow down each limiter that is made deep inside a request.
const MAX_DEPTH: usize = 16;
const CO_NEWLOCALS: u32 = 2;

/// The identity of a limiter with no name, which is being made now.
pub fn identity(py: Python<'_>, rules: &[Rule]) -> PyResult<Identity<'static>> {
    let frames = std::iter::successors(fastcall::current_frame(py), PyFrameMethods::outer);
    for frame in frames.take(MAX_DEPTH) {
        let Some(module) = module_run_by(&frame)? else { continue };
        let module = module.to_string_lossy();
        let mut statement = Key::empty_tuple();
        // This is what `multiprocessing` calls the main script, as a child imports it.
        let name = if module == "__mp_main__" { "__main__" } else { &module };
        statement.push(&Key::text(name.as_bytes()));
        statement.push(&Key::text(&frame.line_number().to_le_bytes()[..]));
        for rule in rules {
            statement.push(&Key::text(rule.text.as_bytes()));
        }
        return Ok(match &*module {
            "__main__" => Identity::InMainScript(statement),
            _ => Identity::Imported(statement),
        });
    }
    Ok(Identity::Unique)
}

/// The module's name, if the frame runs the top level of its file. Code that is given to `exec` or
/// typed at a prompt has a file name in angle brackets.
fn module_run_by<'py>(frame: &Bound<'py, PyFrame>) -> PyResult<Option<Bound<'py, PyString>>> {
    let (py, code) = (frame.py(), frame.code());
    let text = |name| PyResult::Ok(code.getattr(name)?.cast_into::<PyString>()?);
    if code.getattr(intern!(py, "co_flags"))?.extract::<u32>()? & CO_NEWLOCALS != 0
        || text(intern!(py, "co_name"))? != "<module>"
        || text(intern!(py, "co_filename"))?.to_string_lossy().starts_with('<')
    {
        return Ok(None);
    }
    let globals = frame.getattr(intern!(py, "f_globals"))?.cast_into::<PyDict>()?;
    Ok(globals.get_item(intern!(py, "__name__"))?.and_then(|name| name.cast_into().ok()))
}
