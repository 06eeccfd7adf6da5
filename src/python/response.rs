//! Header lists, as WSGI and ASGI write them.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use crate::http::fields::{Field, NAMES};

/// Calls `visit` with the name of each `(name, value)` pair, and the pair.
pub fn for_each_pair<'py>(
    headers: &Bound<'py, PyAny>,
    mut visit: impl FnMut(&[u8], &Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<()> {
    let mut visit = |pair: Bound<'py, PyAny>| {
        let name = match pair.cast::<PyTuple>() {
            Ok(pair) => pair.get_item(0)?,
            Err(_) => pair.get_item(0)?,
        };
        match name.cast::<PyBytes>() {
            Ok(name) => visit(name.as_bytes(), &pair),
            Err(_) => visit(name.cast::<PyString>()?.to_str()?.as_bytes(), &pair),
        }
    };
    match headers.cast::<PyList>() {
        Ok(headers) => headers.iter().try_for_each(visit),
        Err(_) => headers.try_iter()?.try_for_each(|pair| visit(pair?)),
    }
}

/// Our fields, in the making.
pub struct Fields<'py> {
    py: Python<'py>,
    asgi: bool,
    pairs: smallvec::SmallVec<[(Field, Bound<'py, PyAny>); NAMES.len()]>,
}

impl<'py> Fields<'py> {
    pub fn new(py: Python<'py>, asgi: bool) -> Self {
        Fields { py, asgi, pairs: Default::default() }
    }

    pub fn push(&mut self, field: Field, value: &str) {
        let value = match self.asgi {
            true => PyBytes::new(self.py, value.as_bytes()).into_any(),
            false => PyString::new(self.py, value).into_any(),
        };
        self.pairs.push((field, value));
    }

    /// A new list of the app's headers and these, which replace any of the same name.
    pub fn added_to(self, headers: Option<&Bound<'py, PyAny>>) -> PyResult<Bound<'py, PyList>> {
        static PY_NAMES: PyOnceLock<[[Py<PyAny>; 2]; NAMES.len()]> = PyOnceLock::new();
        let py = self.py;
        let names = PY_NAMES.get_or_init(py, || {
            NAMES.map(|name| {
                let lower = name.to_ascii_lowercase();
                [
                    PyString::new(py, name).into_any().unbind(),
                    PyBytes::new(py, lower.as_bytes()).into_any().unbind(),
                ]
            })
        });
        let mut all = smallvec::SmallVec::<[Bound<'py, PyAny>; 16]>::new();
        if let Some(headers) = headers {
            for_each_pair(headers, |name, pair| {
                if !self
                    .pairs
                    .iter()
                    .any(|(field, _)| name.eq_ignore_ascii_case(NAMES[*field as usize].as_bytes()))
                {
                    all.push(pair.clone());
                }
                Ok(())
            })?;
        }
        for (field, value) in self.pairs {
            let name = names[field as usize][usize::from(self.asgi)].bind(py).clone();
            all.push((name, value).into_pyobject(py)?.into_any());
        }
        PyList::new(py, all)
    }
}
