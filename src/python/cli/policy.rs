//! A policy file's limits, as Python values.

use std::ops::Range;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::policy::{self, Fault, KeyFrom, Limit};
use crate::python::invoke::Invoke;

/// A name, a rate, a `KeySource` and an algorithm.
type Entry<'py> = (String, String, Option<Bound<'py, PyAny>>, Option<String>);

/// Raises a `ValueError` that names the line, also when that comes from one of the callables.
#[pyfunction]
pub fn parse<'py>(
    file: &[u8],
    key_source: &Bound<'py, PyAny>,
    check: Option<&Bound<'py, PyAny>>,
) -> PyResult<Vec<Entry<'py>>> {
    let py = key_source.py();
    let raise = |fault: Fault| PyValueError::new_err(fault.message(file));
    let locate = |span: Range<usize>, error: PyErr| match error.is_instance_of::<PyValueError>(py) {
        true => raise(Fault::at(span, error.value(py).to_string())),
        false => error,
    };
    let entry = |Limit { name, rate, key, algorithm }| {
        if let Some(check) = check {
            check.invoke((rate.get_ref(),)).map_err(|error| locate(rate.span(), error))?;
        }
        let key = key.map(|key| {
            match key.get_ref() {
                KeyFrom::ClientAddress => key_source.invoke(("client_address",)),
                KeyFrom::Everyone => key_source.invoke(("everyone",)),
                KeyFrom::Header(name) => key_source.invoke(("header", name)),
            }
            .map_err(|error| locate(key.span(), error))
        });
        Ok((name, rate.into_inner(), key.transpose()?, algorithm))
    };
    policy::parse(file).map_err(raise)?.into_iter().map(entry).collect()
}
