//! Calling Python code from Rust. Clippy keeps every such call here.
//!
//! Before Python 3.14, a daemon thread that wakes while the interpreter exits is ended with
//! `pthread_exit`, and unwinding through PyO3's frames aborts the process. Such a thread is put to
//! sleep for good instead, as 3.14 itself does.
//!
//! CPython's functions are declared never to unwind. So each is called through a pointer that may
//! unwind, and that the compiler cannot see through.

use std::hint::black_box;
use std::mem::transmute;
use std::ptr::null_mut;

use pyo3::IntoPyObjectExt;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

type Object<'py> = Bound<'py, PyAny>;
type Pointer = *mut PyObject;
type Call = unsafe extern "C-unwind" fn(Pointer, Pointer, Pointer) -> Pointer;
type CallFunction = unsafe extern "C-unwind" fn(Pointer, ...) -> Pointer;
type CallMethod = unsafe extern "C-unwind" fn(Pointer, Pointer, ...) -> Pointer;

struct SleepIfUnwinding;

impl Drop for SleepIfUnwinding {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

/// # Safety
/// `call` must return a new reference, or null with an exception set.
#[inline(always)]
unsafe fn guarded<'py>(py: Python<'py>, call: impl FnOnce() -> Pointer) -> PyResult<Object<'py>> {
    let guard = SleepIfUnwinding;
    let result = call();
    std::mem::forget(guard);
    // SAFETY: the caller has promised that.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }
}

/// A tuple of up to five arguments.
pub trait Arguments<'py> {
    /// Calls `call` with a pointer to each, and null for the rest.
    fn with_pointers<T>(
        self,
        py: Python<'py>,
        call: impl FnOnce([Pointer; 5]) -> PyResult<T>,
    ) -> PyResult<T>;
}

macro_rules! arguments {
    ($($nth:tt $type:ident),*) => {
        #[allow(unused, reason = "the empty tuple converts nothing")]
        impl<'py, $($type: IntoPyObject<'py>),*> Arguments<'py> for ($($type,)*) {
            #[inline(always)]
            fn with_pointers<T>(
                self,
                py: Python<'py>,
                call: impl FnOnce([Pointer; 5]) -> PyResult<T>,
            ) -> PyResult<T> {
                let (objects, mut pointers) =
                    (($(self.$nth.into_bound_py_any(py)?,)*), [null_mut(); 5]);
                $(pointers[$nth] = objects.$nth.as_ptr();)*
                call(pointers)
            }
        }
    };
}
arguments!();
arguments!(0 A);
arguments!(0 A, 1 B);
arguments!(0 A, 1 B, 2 C);
arguments!(0 A, 1 B, 2 C, 3 D);
arguments!(0 A, 1 B, 2 C, 3 D, 4 E);

pub trait Invoke<'py> {
    fn invoke(&self, args: impl Arguments<'py>) -> PyResult<Object<'py>>;

    fn invoke_method(
        &self,
        name: impl IntoPyObject<'py, Target = PyString>,
        args: impl Arguments<'py>,
    ) -> PyResult<Object<'py>>;

    fn invoke_with(
        &self,
        args: &Bound<'py, PyTuple>,
        keywords: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>>;
}

impl<'py, T> Invoke<'py> for Bound<'py, T> {
    #[inline(always)]
    fn invoke(&self, args: impl Arguments<'py>) -> PyResult<Object<'py>> {
        let (call, end) =
            (black_box(ffi::PyObject_CallFunctionObjArgs as *const ()), null_mut::<PyObject>());
        // SAFETY: that is the function's signature. Its arguments are live, and end with a null.
        args.with_pointers(self.py(), |[a, b, c, d, e]| unsafe {
            let call = transmute::<*const (), CallFunction>(call);
            guarded(self.py(), || call(self.as_ptr(), a, b, c, d, e, end))
        })
    }

    #[inline(always)]
    fn invoke_method(
        &self,
        name: impl IntoPyObject<'py, Target = PyString>,
        args: impl Arguments<'py>,
    ) -> PyResult<Object<'py>> {
        let name = name.into_bound_py_any(self.py())?;
        let (call, end) =
            (black_box(ffi::PyObject_CallMethodObjArgs as *const ()), null_mut::<PyObject>());
        // SAFETY: that is the function's signature. Its arguments are live, and end with a null.
        args.with_pointers(self.py(), |[a, b, c, d, e]| unsafe {
            let call = transmute::<*const (), CallMethod>(call);
            guarded(self.py(), || call(self.as_ptr(), name.as_ptr(), a, b, c, d, e, end))
        })
    }

    fn invoke_with(
        &self,
        args: &Bound<'py, PyTuple>,
        keywords: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        // SAFETY: that is the function's signature, and it is given an object, a tuple and a dict.
        unsafe {
            let call = transmute::<*const (), Call>(black_box(ffi::PyObject_Call as *const ()));
            guarded(self.py(), || call(self.as_ptr(), args.as_ptr(), keywords.as_ptr()))
        }
    }
}
