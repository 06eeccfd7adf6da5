//! Python values as keys.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyInt, PyString, PyTuple, PyType};

use super::args::wrong_type;
use crate::http::address;
use crate::key::{Digest, Key};

const MAX_NESTING: usize = 16;

/// The digest of `value` as a key of `limit`.
#[inline(always)]
pub fn digest(limit: Digest, value: &Bound<'_, PyAny>) -> PyResult<Digest> {
    if let Ok(text) = value.cast_exact::<PyString>()
        && let Ok(text) = text.to_str()
    {
        return Ok(limit.of(&Key::text(text.as_bytes())));
    }
    digest_other(limit, value)
}

#[inline(never)]
fn digest_other(limit: Digest, value: &Bound<'_, PyAny>) -> PyResult<Digest> {
    if let Ok(number) = value.cast_exact::<PyInt>()
        && let Ok(number) = number.extract::<i64>()
    {
        return Ok(limit.of(&Key::text(itoa::Buffer::new().format(number).as_bytes())));
    }
    Ok(limit.of(&if value.is_none() { Key::ABSENT } else { key(value, 0)? }))
}

/// The same on a gate, where an address is a client's and matches no other key.
pub fn client_digest(limit: Digest, value: &Bound<'_, PyAny>) -> PyResult<Digest> {
    match is_address(value)? {
        true => Ok(address::digest(limit, Some(value.extract()?))),
        false => digest(limit, value),
    }
}

/// A number, a UUID or an address is the same key as its text.
pub fn key<'a>(value: &'a Bound<'_, PyAny>, depth: usize) -> PyResult<Key<'a>> {
    static UUID: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = value.py();
    if let Ok(text) = value.cast::<PyString>() {
        Ok(match text.to_str() {
            Ok(text) => Key::text(text.as_bytes()),
            Err(_) => Key::text(
                text.call_method1("encode", ("utf-8", "surrogatepass"))?.extract::<Vec<u8>>()?,
            ),
        })
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Ok(Key::text(bytes.as_bytes()))
    } else if let Ok(parts) = value.cast::<PyTuple>() {
        if depth == MAX_NESTING {
            return Err(PyValueError::new_err(format!(
                "a key's tuples may nest at most {MAX_NESTING} deep"
            )));
        }
        let mut tuple = Key::empty_tuple();
        for part in parts {
            tuple.push(&key(&part, depth + 1)?);
        }
        Ok(tuple)
    } else if value.is_instance_of::<PyInt>() && !value.is_instance_of::<PyBool>() {
        let digits = match value.extract::<i64>() {
            Ok(number) => number.to_string(),
            Err(_) => py.get_type::<PyInt>().call_method1("__repr__", (value,))?.extract()?,
        };
        Ok(Key::text(digits.into_bytes()))
    } else if is_address(value)? || value.is_instance(UUID.import(py, "uuid", "UUID")?)? {
        Ok(Key::text(value.str()?.to_str()?.as_bytes().to_vec()))
    } else {
        Err(wrong_type("a key", "a str, bytes, int, UUID, IP address or a tuple of them", value))
    }
}

fn is_address(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    static V4: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static V6: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let (py, class) = (value.py(), value.get_type());
    Ok(class.is_subclass(V4.import(py, "ipaddress", "IPv4Address")?)?
        || class.is_subclass(V6.import(py, "ipaddress", "IPv6Address")?)?)
}
