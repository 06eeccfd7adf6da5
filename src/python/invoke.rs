//! Calling Python code from Rust. Clippy keeps every such call here.
//!
//! Before Python 3.14, a daemon thread that wakes while the interpreter exits is ended with
//! `pthread_exit`, and unwinding through PyO3's frames aborts the process. Such a thread is put to
//! sleep for good instead, as 3.14 itself does.

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

type Call = unsafe extern "C" fn(*mut PyObject, *mut PyObject, *mut PyObject) -> *mut PyObject;
type UnwindingCall =
    unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, *mut PyObject) -> *mut PyObject;

struct SleepIfUnwinding;

impl Drop for SleepIfUnwinding {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

pub trait Arguments<'py>: IntoPyObject<'py, Target = PyTuple, Error: Into<PyErr>> {}
impl<'py, T: IntoPyObject<'py, Target = PyTuple, Error: Into<PyErr>>> Arguments<'py> for T {}

pub trait Invoke<'py> {
    fn invoke_with(
        &self,
        args: impl Arguments<'py>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>>;

    #[inline]
    fn invoke(&self, args: impl Arguments<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.invoke_with(args, None)
    }

    fn invoke_method(
        &self,
        name: impl IntoPyObject<'py, Target = PyString>,
        args: impl Arguments<'py>,
    ) -> PyResult<Bound<'py, PyAny>>;
}

impl<'py, T> Invoke<'py> for Bound<'py, T> {
    #[inline]
    fn invoke_with(
        &self,
        args: impl Arguments<'py>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let args =
            pyo3::BoundObject::into_bound(args.into_pyobject(self.py()).map_err(Into::into)?);
        let keywords = keywords.map_or(std::ptr::null_mut(), Bound::as_ptr);
        // The compiler must not see which function this is, since it is declared never to unwind.
        let call = std::hint::black_box(ffi::PyObject_Call as Call);
        let guard = SleepIfUnwinding;
        // SAFETY: the two ABIs differ only in whether they may unwind. The thread is attached, the
        // arguments are a live object, a tuple and a dict or null, and the result is a new
        // reference or null with an exception set.
        unsafe {
            let call = std::mem::transmute::<Call, UnwindingCall>(call);
            let result = call(self.as_ptr(), args.as_ptr(), keywords);
            std::mem::forget(guard);
            Bound::from_owned_ptr_or_err(self.py(), result)
        }
    }

    #[inline]
    fn invoke_method(
        &self,
        name: impl IntoPyObject<'py, Target = PyString>,
        args: impl Arguments<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.as_any().getattr(name)?.invoke(args)
    }
}
