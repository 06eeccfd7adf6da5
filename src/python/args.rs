//! Reading numbers and rates from Python, with errors that name the cause.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDelta, PyFloat, PyInt, PyString};

use super::invoke::Invoke;
use crate::clock::{Micros, NEVER};
use crate::rule::{Kind, Rule};

/// A value for an error message: its repr, cut short.
#[cold]
pub fn shown(value: &Bound<'_, PyAny>) -> String {
    let repr =
        value.py().import("reprlib").and_then(|reprlib| reprlib.invoke_method("repr", (value,)));
    repr.map_or_else(|_| type_name(value), |repr| repr.to_string())
}

fn type_name(value: &Bound<'_, PyAny>) -> String {
    value.get_type().name().map_or_else(|_| "?".into(), |name| name.to_string())
}

/// Names only the type, since a value in the wrong place may be somebody's API token.
#[cold]
pub fn wrong_type(name: &str, wanted: &str, value: &Bound<'_, PyAny>) -> PyErr {
    PyTypeError::new_err(format!("{name} must be {wanted}, not {}", type_name(value)))
}

#[cold]
pub fn wrong_value(name: &str, wanted: &str, value: &Bound<'_, PyAny>) -> PyErr {
    PyValueError::new_err(format!("{name} must be {wanted}, not {}", shown(value)))
}

/// Any real number but a bool.
pub fn number(name: &str, wanted: &str, value: &Bound<'_, PyAny>) -> PyResult<f64> {
    match value.extract() {
        Ok(number) if !value.is_instance_of::<PyBool>() => Ok(number),
        // An integer too large for a float is still on one side of every limit.
        Err(_) if value.is_instance_of::<PyInt>() => {
            Ok(if value.gt(0)? { f64::MAX } else { f64::MIN })
        }
        _ => Err(wrong_type(name, wanted, value)),
    }
}

/// A whole number, 0 or more. One past `u64` is held at its maximum, which no limit admits.
#[inline]
pub fn whole(name: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    const WANTED: &str = "a whole number, 0 or more";
    if value.is_exact_instance_of::<PyInt>()
        && let Ok(whole @ 0..) = value.extract::<i64>()
    {
        return Ok(whole as u64);
    }
    match number(name, WANTED, value)? {
        number if number >= 0.0 && number.fract() == 0.0 => Ok(number as u64),
        _ => Err(wrong_value(name, WANTED, value)),
    }
}

/// A finite number of seconds, or a `timedelta`.
pub fn seconds(name: &str, value: &Bound<'_, PyAny>) -> PyResult<f64> {
    const WANTED: &str = "a number of seconds or a timedelta";
    if value.is_instance_of::<PyDelta>() {
        return value.invoke_method("total_seconds", ())?.extract();
    }
    let seconds = number(name, WANTED, value)?;
    if seconds.is_finite() { Ok(seconds) } else { Err(wrong_value(name, "finite", value)) }
}

pub fn text<'a>(name: &str, wanted: &str, value: &'a Bound<'_, PyAny>) -> PyResult<&'a str> {
    value.cast::<PyString>().map_err(|_| wrong_type(name, wanted, value))?.to_str()
}

pub fn rules(rate: &Bound<'_, PyAny>, algorithm: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<Rule>> {
    let rate = text("rate", "a string such as \"100/minute\"", rate)?;
    let kind = match algorithm {
        Some(name) => Kind::named(text("algorithm", "a string such as \"token-bucket\"", name)?),
        None => Ok(Kind::SlidingLog),
    };
    kind.and_then(|kind| crate::rate::parse(rate, kind)).map_err(PyValueError::new_err)
}

/// The `tokens` argument. `None` means that it was left out.
#[derive(Clone, Copy)]
pub struct Tokens(pub Option<u64>);

impl Tokens {
    #[inline(always)]
    pub fn or_one(self) -> u64 {
        self.0.unwrap_or(1)
    }
}

impl<'py> FromPyObject<'_, 'py> for Tokens {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Tokens> {
        whole("tokens", &value).map(|tokens| Tokens(Some(tokens))).map_err(|error| {
            if value.is_instance_of::<PyString>() || value.is_instance_of::<PyBytes>() {
                PyTypeError::new_err(format!(
                    "{}; to name a client, pass key=",
                    error.value(value.py())
                ))
            } else {
                error
            }
        })
    }
}

/// How long a caller will wait: seconds, a `timedelta`, or `None` for as long as it takes.
pub fn timeout(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Micros> {
    if value.is_none() || value.cast::<PyFloat>().is_ok_and(|float| float.value() == f64::INFINITY)
    {
        return Ok(NEVER);
    }
    match seconds(name, value)? {
        seconds @ 0.0.. => Ok((seconds * 1e6).round() as Micros),
        _ => Err(wrong_value(name, "0 or more", value)),
    }
}

/// The `timeout` argument.
#[derive(Clone, Copy)]
pub struct Timeout(pub Micros);

impl<'py> FromPyObject<'_, 'py> for Timeout {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Timeout> {
        timeout("timeout", &value).map(Timeout)
    }
}
