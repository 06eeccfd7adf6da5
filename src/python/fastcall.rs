//! Raw entry points for `allow` and `consume`, and our other uses of CPython's C interface.
//!
//! PyO3's entry and its generic reading of arguments cost a fifth of a local decision. These answer
//! the usual calls, and pass any other on to the method that PyO3 made, which they replace.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{self, Py_ssize_t, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFrame, PyInt, PyString, PyTuple};

use super::host::testing;
use super::key;
use super::limiter::Limiter;
use super::store::log_notices;
use crate::clock::recent;

const NAMES: [&str; 3] = ["allow", "is_allowed", "consume"];
const CONSUME: usize = 2;
const ENTRIES: [ffi::PyCFunctionFastWithKeywords; 3] = [entry::<0>, entry::<1>, entry::<CONSUME>];
static GENERAL: [OnceLock<ffi::PyCFunctionFastWithKeywords>; 3] = [const { OnceLock::new() }; 3];

/// Puts the raw entries on `Limiter`, with the names and docstrings of the methods they replace.
pub fn install(py: Python<'_>) -> PyResult<()> {
    let class = py.get_type::<Limiter>();
    for ((name, entry), general) in NAMES.into_iter().zip(ENTRIES).zip(&GENERAL) {
        let method = class.getattr(name)?;
        // SAFETY: the object is read as a method descriptor, and its function as one of this
        // calling convention, only after checking that they are. The new definition is leaked,
        // so it outlives the descriptor that points to it.
        let descriptor = unsafe {
            if ffi::Py_TYPE(method.as_ptr()) != &raw mut ffi::PyMethodDescr_Type {
                continue;
            }
            let mut definition = *(*method.as_ptr().cast::<ffi::PyMethodDescrObject>()).d_method;
            if definition.ml_flags != ffi::METH_FASTCALL | ffi::METH_KEYWORDS
                || general.set(definition.ml_meth.PyCFunctionFastWithKeywords).is_err()
            {
                continue;
            }
            definition.ml_meth.PyCFunctionFastWithKeywords = entry;
            let made = ffi::PyDescr_NewMethod(class.as_type_ptr(), Box::leak(Box::new(definition)));
            Bound::from_owned_ptr_or_err(py, made)?
        };
        class.setattr(name, descriptor)?;
    }
    Ok(())
}

unsafe extern "C" fn entry<const METHOD: usize>(
    this: *mut PyObject,
    args: *const *mut PyObject,
    positional: Py_ssize_t,
    keywords: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: CPython calls this on an attached thread, after checking that `this` is a `Limiter`.
    // `keywords` is null or a tuple, and `args` has a live object for each positional argument
    // and each keyword. Only those are read, and only during the call.
    unsafe {
        let py = Python::assume_attached();
        let argument = |nth| Borrowed::from_ptr(py, *args.add(nth));
        let names =
            Borrowed::from_ptr_or_opt(py, keywords).map(|it| it.cast_unchecked::<PyTuple>());
        let limiter = Borrowed::from_ptr(py, this).cast_unchecked::<Limiter>();
        let answer = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || {
                let (tokens, key) =
                    read_arguments(METHOD == CONSUME, positional as usize, names, argument)?;
                answer(py, limiter.get(), tokens, key.as_deref())
            },
        ));
        if let Ok(Some(answer)) = answer {
            return answer;
        }
        match (answer, GENERAL[METHOD].get()) {
            (Ok(_), Some(general)) => general(this, args, positional, keywords),
            _ => raise(py, PyRuntimeError::new_err("sluicegate failed inside a decision")),
        }
    }
}

/// The tokens and the key. `None` unless they are plainly valid, and only the key has a keyword.
#[inline(always)]
fn read_arguments<'a, 'py>(
    has_tokens: bool,
    positional: usize,
    keywords: Option<Borrowed<'a, 'py, PyTuple>>,
    argument: impl Fn(usize) -> Borrowed<'a, 'py, PyAny>,
) -> Option<(u64, Option<Borrowed<'a, 'py, PyAny>>)> {
    let before_key = usize::from(has_tokens).min(positional);
    let key = match (positional - before_key, keywords) {
        (0, None) => None,
        (1, None) => Some(argument(before_key)),
        (0, Some(names)) if is_only_key(&names) => Some(argument(before_key)),
        _ => return None,
    };
    let tokens = match before_key {
        0 => 1,
        _ => u64::try_from(argument(0).cast_exact::<PyInt>().ok()?.extract::<i64>().ok()?).ok()?,
    };
    Some((tokens, key))
}

/// CPython interns the keywords that are written in code.
fn is_only_key(names: &Bound<'_, PyTuple>) -> bool {
    matches!(names.as_slice(), [name] if name.is(pyo3::intern!(names.py(), "key")))
}

/// A new reference, or null with an exception set. `None` if nothing was done.
#[inline(always)]
fn answer(
    py: Python<'_>,
    limiter: &Limiter,
    tokens: u64,
    key: Option<&Bound<'_, PyAny>>,
) -> Option<*mut PyObject> {
    (limiter.takes_locally && !testing::is_on()).then_some(())?;
    let key = match key.and_then(key::plain_text) {
        Some(text) => limiter.digest.of(&text),
        None => match limiter.digest_of(key) {
            Ok(digest) => digest,
            Err(error) => return Some(raise(py, error)),
        },
    };
    // Reading the time here overlaps with the hashing.
    recent::refresh();
    let fits = {
        let _detached = (!limiter.keep_gil).then(|| Detached::new(py));
        limiter.try_take_locally(tokens, key)?
    };
    if limiter.own_store.store.notices().any()
        && let Err(error) = Python::attach(|py| log_notices(py, &limiter.own_store.store))
    {
        return Some(raise(py, error));
    }
    Some(PyBool::new(py, fits).to_owned().into_ptr())
}

/// A string's bytes. `None` if it has a lone surrogate.
#[inline(always)]
pub fn utf8<'a>(text: &'a Bound<'_, PyString>) -> Option<&'a [u8]> {
    // SAFETY: the object is a live `str`, which never changes. If it is compact ASCII, its data is
    // its UTF-8, of one byte for each character.
    #[cfg(not(any(Py_3_14, Py_LIMITED_API, PyPy, GraalPy)))]
    unsafe {
        let text = text.as_ptr();
        if ffi::PyUnicode_IS_COMPACT_ASCII(text) != 0 {
            let (data, len) = (ffi::PyUnicode_DATA(text), ffi::PyUnicode_GET_LENGTH(text));
            return Some(std::slice::from_raw_parts(data.cast(), len as usize));
        }
    }
    text.to_str().ok().map(str::as_bytes)
}

/// The frame of the Python code that called us.
pub fn current_frame(py: Python<'_>) -> Option<Bound<'_, PyFrame>> {
    // SAFETY: the thread is attached, and the call gives null or a borrowed reference to a frame.
    unsafe {
        let frame = Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast())?;
        Some(frame.cast_into_unchecked())
    }
}

pub fn interpreter_id(_attached: Python<'_>) -> i64 {
    // SAFETY: an attached thread always has an interpreter.
    unsafe { ffi::PyInterpreterState_GetID(ffi::PyInterpreterState_Get()) }
}

pub fn is_last_reference(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the reference keeps the object alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) == 1 }
}

#[cold]
fn raise(py: Python<'_>, error: PyErr) -> *mut PyObject {
    error.restore(py);
    std::ptr::null_mut()
}

/// Releases the GIL while it lives. Unlike `Python::detach` it does not tell PyO3, so nothing may
/// touch a Python object meanwhile. The local stores know nothing of Python.
struct Detached(*mut ffi::PyThreadState);

impl Detached {
    #[inline(always)]
    fn new(_attached: Python<'_>) -> Detached {
        // SAFETY: the token shows that this thread is attached.
        Detached(unsafe { ffi::PyEval_SaveThread() })
    }
}

impl Drop for Detached {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the state that `new` saved, on the same thread, and it is restored once.
        unsafe { ffi::PyEval_RestoreThread(self.0) }
    }
}
