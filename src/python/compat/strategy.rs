//! The base of the `limits` strategies, which goes straight to our stores.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt, PyString, PyTuple};

use super::counters::{Counters, ItemRules, KeyHandle, WindowKind};
use crate::python::args::whole;
use crate::python::invoke::Invoke;
use crate::python::key::key;

/// It counts in our stores directly. For any other storage, or an item that makes its own keys, it
/// calls `self._call_storage_methods`.
#[pyclass(frozen, subclass, module = "sluicegate.compat._native")]
#[derive(Default)]
pub struct Strategy {
    bound: OnceLock<(Py<Counters>, WindowKind)>,
    /// This is set once `bound` is not the strategy's storage. A change of storage is rare, so the
    /// strategy then calls the storage's methods.
    is_stale: AtomicBool,
}

impl Strategy {
    /// Runs `work` on the key, or returns `None` if the storage's methods must be called.
    #[inline(always)]
    pub fn directly<'py, T>(
        &self,
        item: &Bound<'py, PyAny>,
        identifiers: &[Bound<'py, PyAny>],
        work: impl FnOnce(KeyHandle<'_, 'py>, WindowKind, &ItemRules) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let Some((counters, window_kind)) = self.bound.get() else { return Ok(None) };
        let (py, counters) = (item.py(), counters.get());
        if self.is_stale.load(Relaxed) || !counters.direct.load(Relaxed) {
            return Ok(None);
        }
        let rules = item.getattr_opt(intern!(py, "_rules"))?;
        let Some(Ok(rules)) = rules.as_ref().map(Bound::cast_exact::<ItemRules>) else {
            return Ok(None);
        };
        let rules = rules.get();
        let handle = counters.handle(
            py,
            #[inline(always)]
            |text| {
                text.extend_from_slice(rules.head.as_bytes());
                write_path(text, identifiers)?;
                text.extend_from_slice(rules.tail.as_bytes());
                Ok(())
            },
        )?;
        work(handle, *window_kind, rules).map(Some)
    }
}

struct Cost(u64);

impl<'py> FromPyObject<'_, 'py> for Cost {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Cost> {
        whole("cost", &value).map(Cost)
    }
}

#[pymethods]
impl Strategy {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Strategy::default()
    }

    fn _bind(&self, counters: Option<Py<Counters>>, window_kind: WindowKind) {
        let is_first =
            counters.is_some_and(|counters| self.bound.set((counters, window_kind)).is_ok());
        self.is_stale.store(!is_first, Relaxed);
    }

    /// Counts a hit, and says whether it is within the limit.
    #[pyo3(
        signature = (item, *identifiers, cost=Cost(1)),
        text_signature = "($self, item, *identifiers, cost=1)"
    )]
    fn hit<'py>(
        this: &Bound<'py, Self>,
        item: &Bound<'py, PyAny>,
        identifiers: &Bound<'py, PyTuple>,
        cost: Cost,
    ) -> PyResult<bool> {
        let fits = this.get().directly(
            item,
            identifiers.as_slice(),
            #[inline(always)]
            |handle, window_kind, rules| handle.hit(window_kind, rules, cost.0),
        )?;
        match fits {
            Some(fits) => Ok(fits),
            None => call_storage_methods(this, "hit", item, identifiers, cost.0)?.is_truthy(),
        }
    }

    /// Says whether a hit would be within the limit, and counts nothing.
    #[pyo3(
        signature = (item, *identifiers, cost=Cost(1)),
        text_signature = "($self, item, *identifiers, cost=1)"
    )]
    fn test<'py>(
        this: &Bound<'py, Self>,
        item: &Bound<'py, PyAny>,
        identifiers: &Bound<'py, PyTuple>,
        cost: Cost,
    ) -> PyResult<bool> {
        let test = |handle: KeyHandle, window_kind, rules: &ItemRules| {
            handle.test(window_kind, rules, cost.0)
        };
        match this.get().directly(item, identifiers.as_slice(), test)? {
            Some(fits) => Ok(fits),
            None => call_storage_methods(this, "test", item, identifiers, cost.0)?.is_truthy(),
        }
    }

    /// Returns the reset time, and the amount that remains.
    fn _window<'py>(
        this: &Bound<'py, Self>,
        item: &Bound<'py, PyAny>,
        identifiers: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let read = |handle: KeyHandle, window_kind, rules: &ItemRules| {
            handle.read_window(window_kind, rules)
        };
        match this.get().directly(item, identifiers.as_slice(), read)? {
            Some(window) => Ok(window.into_pyobject(this.py())?.into_any()),
            None => call_storage_methods(this, "window", item, identifiers, 0),
        }
    }
}

#[cold]
fn call_storage_methods<'py>(
    this: &Bound<'py, Strategy>,
    what: &str,
    item: &Bound<'py, PyAny>,
    identifiers: &Bound<'py, PyTuple>,
    cost: u64,
) -> PyResult<Bound<'py, PyAny>> {
    this.invoke_method("_call_storage_methods", (what, item, identifiers, cost))
}

/// Returns the identifiers as they are written in a key, each after a slash.
#[pyfunction]
pub fn key_path(identifiers: &Bound<'_, PyTuple>) -> PyResult<String> {
    let mut text = Vec::new();
    write_path(&mut text, identifiers.as_slice())?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// Different identifiers never give the same text. A URL's path in last place is left as it is,
/// which is safe because nothing else can put two slashes together.
#[inline(always)]
fn write_path(text: &mut Vec<u8>, identifiers: &[Bound<'_, PyAny>]) -> PyResult<()> {
    for (nth, identifier) in identifiers.iter().enumerate() {
        let is_last = nth + 1 == identifiers.len();
        text.push(b'/');
        if let Ok(part) = identifier.cast_exact::<PyString>()
            && let Ok(part) = part.to_str()
        {
            write_part(text, part, is_last);
        } else {
            write_other(text, identifier, is_last)?;
        }
    }
    Ok(())
}

#[inline(always)]
fn write_part(text: &mut Vec<u8>, part: &str, is_last: bool) {
    let is_special = |byte: u8| byte == b'/' || byte == b'%';
    if part.is_empty() && !is_last {
        text.push(b'%');
    } else if (is_last && part.starts_with('/')) || !part.bytes().any(is_special) {
        text.extend_from_slice(part.as_bytes());
    } else {
        write_escaped(text, part.as_bytes(), is_special);
    }
}

#[inline(never)]
fn write_other(text: &mut Vec<u8>, identifier: &Bound<'_, PyAny>, is_last: bool) -> PyResult<()> {
    if let Ok(Ok(number)) = identifier.cast_exact::<PyInt>().map(|number| number.extract::<i64>()) {
        text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        return Ok(());
    }
    let is_text = identifier.is_instance_of::<PyString>() || identifier.is_instance_of::<PyBytes>();
    let part = if is_text { identifier.clone() } else { identifier.str()?.into_any() };
    let bytes = key(&part, 0)?.bytes;
    match str::from_utf8(&bytes) {
        Ok(part) => write_part(text, part, is_last),
        Err(_) => write_escaped(text, &bytes, |byte| !byte.is_ascii_alphanumeric()),
    }
    Ok(())
}

fn write_escaped(text: &mut Vec<u8>, bytes: &[u8], is_special: impl Fn(u8) -> bool) {
    let hex = |digit: u8| b"0123456789ABCDEF"[usize::from(digit)];
    for &byte in bytes {
        match is_special(byte) {
            true => text.extend_from_slice(&[b'%', hex(byte >> 4), hex(byte & 15)]),
            false => text.push(byte),
        }
    }
}
