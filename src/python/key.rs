//! Python values as keys.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyInt, PyString, PyTuple, PyType};

use super::args::wrong_type;
use super::fastcall;
use super::invoke::Invoke;
use crate::http::address;
use crate::key::{Digest, Key};
use crate::key_text::Text;

const MAX_NESTING: usize = 16;
const BATCH: usize = 64;

/// The classes from the standard library that can be keys.
struct Classes {
    uuid: Py<PyType>,
    ipv4: Py<PyType>,
    ipv6: Py<PyType>,
}

fn classes(py: Python<'_>) -> PyResult<&Classes> {
    static CLASSES: PyOnceLock<Classes> = PyOnceLock::new();
    CLASSES.get_or_try_init(py, || {
        let class =
            |module, name| PyResult::Ok(py.import(module)?.getattr(name)?.cast_into()?.unbind());
        Ok(Classes {
            uuid: class("uuid", "UUID")?,
            ipv4: class("ipaddress", "IPv4Address")?,
            ipv6: class("ipaddress", "IPv6Address")?,
        })
    })
}

/// The digest of `value` as a key of `limit`.
#[inline(always)]
pub fn digest(limit: Digest, value: &Bound<'_, PyAny>) -> PyResult<Digest> {
    match plain_text(value) {
        Some(text) => Ok(limit.of(&text)),
        None => digest_other(limit, value),
    }
}

/// The usual key, which is a `str`.
#[inline(always)]
pub fn plain_text<'a>(value: &'a Bound<'_, PyAny>) -> Option<Key<'a>> {
    fastcall::utf8(value.cast_exact().ok()?).map(Key::text)
}

/// The digests of many keys.
pub fn digests<'py>(
    limit: Digest,
    mut keys: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> PyResult<Vec<Digest>> {
    let (mut digests, mut batch) =
        (Vec::with_capacity(keys.size_hint().0.min(1 << 20)), Vec::with_capacity(BATCH));
    loop {
        // Taking the references first lets the processor wait for many cache misses at once.
        for key in keys.by_ref().take(BATCH) {
            batch.push(key?);
        }
        let is_last = batch.len() < BATCH;
        for key in batch.drain(..) {
            match plain_text(&key) {
                Some(text) => digests.push(limit.of(&text)),
                None => digests.push(digest_other(limit, &key)?),
            }
        }
        if is_last {
            return Ok(digests);
        }
    }
}

#[inline(never)]
fn digest_other(limit: Digest, value: &Bound<'_, PyAny>) -> PyResult<Digest> {
    if let Ok(number) = value.cast_exact::<PyInt>()
        && let Ok(number) = number.extract::<i64>()
    {
        return Ok(limit.of(&Key::text(itoa::Buffer::new().format(number).as_bytes())));
    }
    if let Some(text) = standard_text(value)? {
        return Ok(limit.of(&Key::text(text.bytes())));
    }
    Ok(limit.of(&if value.is_none() { Key::ABSENT } else { key(value, 0)? }))
}

/// The text of a UUID or an address. `None` for any other value, and where only `str()` knows it.
#[inline(always)]
fn standard_text(value: &Bound<'_, PyAny>) -> PyResult<Option<Text>> {
    if value.is_none() || value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyBytes>() {
        return Ok(None);
    }
    let (py, class) = (value.py(), value.get_type_ptr().cast());
    let Classes { uuid, ipv4, ipv6 } = classes(py)?;
    // An address's public ways to give its number are Python code, and cost as much as a decision.
    let number = intern!(py, "_ip");
    Ok(if class == uuid.as_ptr() {
        Some(Text::of_uuid(value.getattr(intern!(py, "int"))?.extract()?))
    } else if class == ipv4.as_ptr() {
        Some(Text::of_ipv4(value.getattr(number)?.extract()?))
    } else if class == ipv6.as_ptr() && value.getattr(intern!(py, "_scope_id"))?.is_none() {
        Text::of_ipv6(value.getattr(number)?.extract()?)
    } else {
        None
    })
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
    let py = value.py();
    if let Ok(text) = value.cast::<PyString>() {
        Ok(match text.to_str() {
            Ok(text) => Key::text(text.as_bytes()),
            Err(_) => Key::text(
                text.invoke_method("encode", ("utf-8", "surrogatepass"))?.extract::<Vec<u8>>()?,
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
            Err(_) => py.get_type::<PyInt>().invoke_method("__repr__", (value,))?.extract()?,
        };
        Ok(Key::text(digits.into_bytes()))
    } else if let Some(text) = standard_text(value)? {
        Ok(Key::text(text.bytes().to_vec()))
    } else if is_address(value)? || value.is_instance(classes(py)?.uuid.bind(py))? {
        Ok(Key::text(value.str()?.to_str()?.as_bytes().to_vec()))
    } else {
        Err(wrong_type("a key", "a str, bytes, int, UUID, IP address or a tuple of them", value))
    }
}

fn is_address(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, class) = (value.py(), value.get_type());
    let Classes { ipv4, ipv6, .. } = classes(py)?;
    Ok(class.is_subclass(ipv4.bind(py))? || class.is_subclass(ipv6.bind(py))?)
}
