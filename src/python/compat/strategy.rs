//! The base of the `limits` strategies, which goes straight to our stores.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt, PyString, PyTuple};

use super::counters::{Counters, Method, Quota, Visit};
use crate::python::args::whole;
use crate::python::key::key;

/// For any other storage, or an item that makes its own keys, it calls `self._ask_storage`.
#[pyclass(frozen, subclass, module = "sluicegate.compat._native")]
#[derive(Default)]
pub struct Strategy {
    bound: OnceLock<(Py<Counters>, Method)>,
    /// It has been given another storage since, which is rare enough to go the long way.
    is_stale: AtomicBool,
}

impl Strategy {
    /// `None` if the storage's methods have to be asked.
    #[inline(always)]
    pub fn directly<'py, T>(
        &self,
        item: &Bound<'py, PyAny>,
        identifiers: &Bound<'py, PyTuple>,
        work: impl FnOnce(Visit<'_, 'py>, Method, &Quota) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let Some((counters, method)) = self.bound.get() else { return Ok(None) };
        let (py, counters) = (item.py(), counters.get());
        if self.is_stale.load(Relaxed) || !counters.direct.load(Relaxed) {
            return Ok(None);
        }
        let quota = item.getattr_opt(intern!(py, "_quota"))?;
        let Some(Ok(quota)) = quota.as_ref().map(Bound::cast_exact::<Quota>) else {
            return Ok(None);
        };
        let quota = quota.get();
        let visit = counters.visit(
            py,
            #[inline(always)]
            |text| {
                text.extend_from_slice(quota.head.as_bytes());
                write_path(text, identifiers)?;
                text.extend_from_slice(quota.tail.as_bytes());
                Ok(())
            },
        )?;
        work(visit, *method, quota).map(Some)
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

    fn _bind(&self, counters: Option<Py<Counters>>, method: Method) {
        let is_first = counters.is_some_and(|counters| self.bound.set((counters, method)).is_ok());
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
            identifiers,
            #[inline(always)]
            |visit, method, quota| visit.hit(method, quota, cost.0),
        )?;
        match fits {
            Some(fits) => Ok(fits),
            None => ask_storage(this, "hit", item, identifiers, cost.0)?.is_truthy(),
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
        let test = |visit: Visit, method, quota: &Quota| visit.test(method, quota, cost.0);
        match this.get().directly(item, identifiers, test)? {
            Some(fits) => Ok(fits),
            None => ask_storage(this, "test", item, identifiers, cost.0)?.is_truthy(),
        }
    }

    /// When the limit next eases, and how much of it is left.
    fn _window<'py>(
        this: &Bound<'py, Self>,
        item: &Bound<'py, PyAny>,
        identifiers: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let read = |visit: Visit, method, quota: &Quota| visit.read_window(method, quota);
        match this.get().directly(item, identifiers, read)? {
            Some(window) => Ok(window.into_pyobject(this.py())?.into_any()),
            None => ask_storage(this, "window", item, identifiers, 0),
        }
    }
}

#[cold]
fn ask_storage<'py>(
    this: &Bound<'py, Strategy>,
    what: &str,
    item: &Bound<'py, PyAny>,
    identifiers: &Bound<'py, PyTuple>,
    cost: u64,
) -> PyResult<Bound<'py, PyAny>> {
    this.call_method1("_ask_storage", (what, item, identifiers, cost))
}

/// The identifiers as they stand in a key, each after a slash.
#[pyfunction]
pub fn key_path(identifiers: &Bound<'_, PyTuple>) -> PyResult<String> {
    let mut text = Vec::new();
    write_path(&mut text, identifiers)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// Different identifiers never give the same text. A URL's path in last place is left as it is,
/// which is safe because nothing else can put two slashes together.
#[inline(always)]
fn write_path(text: &mut Vec<u8>, identifiers: &Bound<'_, PyTuple>) -> PyResult<()> {
    for (nth, identifier) in identifiers.iter_borrowed().enumerate() {
        let is_last = nth + 1 == identifiers.len();
        text.push(b'/');
        if let Ok(part) = identifier.cast_exact::<PyString>()
            && let Ok(part) = part.to_str()
        {
            write_part(text, part, is_last);
        } else {
            write_other(text, &identifier, is_last)?;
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
