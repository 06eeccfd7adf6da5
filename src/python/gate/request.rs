//! Reading a key from a WSGI environ or an ASGI scope, without the framework's request object.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ipnet::IpNet;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt, PyString, PyTuple};

use super::response::for_each_pair;
use crate::http::address::{self, Trusted};
use crate::http::fields::Styles;
use crate::key::{Digest, Key};
use crate::python::args::{text, whole, wrong_type, wrong_value};
use crate::python::{hooks, key};

const UNTRUSTED_PROXY: &str = "a request from a private address has X-Forwarded-For, but no proxy is \
    trusted, so all of that proxy's clients share one budget; pass trusted_proxies=1 to the Gate, or \
    the number or the networks of your proxies";

/// A gate's HTTP options, checked.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct HttpOptions {
    pub styles: Styles,
    trusted: Option<Trusted>,
    warned: AtomicBool,
}

#[pymethods]
impl HttpOptions {
    /// The fields that every response gets.
    #[getter]
    fn field_names(&self) -> Vec<&'static str> {
        self.styles.names()
    }

    #[new]
    fn new(
        trusted_proxies: Option<&Bound<'_, PyAny>>,
        headers: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        const WANTED: &str = "a list of styles, such as (\"ietf-6\", \"x\"), or () for none";
        let mut styles = Styles::default();
        for style in one_or_many("headers", WANTED, headers)? {
            styles =
                styles.with(text("headers", WANTED, &style)?).map_err(PyValueError::new_err)?;
        }
        Ok(HttpOptions {
            styles,
            trusted: trusted_proxies.map(trusted).transpose()?,
            warned: false.into(),
        })
    }
}

fn one_or_many<'py>(
    name: &str,
    wanted: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    if value.is_instance_of::<PyString>() || value.hasattr("max_prefixlen")? {
        return Ok(vec![value.clone()]);
    }
    value.try_iter().map_err(|_| wrong_type(name, wanted, value))?.collect()
}

fn trusted(proxies: &Bound<'_, PyAny>) -> PyResult<Trusted> {
    const NAME: &str = "trusted_proxies";
    const WANTED: &str = "a number of hops, or a list of networks such as [\"10.0.0.0/8\"]";
    if proxies.is_instance_of::<PyInt>() {
        return Ok(Trusted::Hops(whole(NAME, proxies)? as usize));
    }
    let network = |given: &Bound<'_, PyAny>| {
        let written = given.str()?;
        let written = written.to_str()?.trim();
        let network = written.parse().ok().or_else(|| address::parse(written).map(IpNet::from));
        network.ok_or_else(|| wrong_value(NAME, WANTED, given))
    };
    one_or_many(NAME, WANTED, proxies)?
        .iter()
        .map(network)
        .collect::<PyResult<_>>()
        .map(Trusted::Networks)
}

#[derive(Clone, Copy)]
pub struct Request<'a, 'py> {
    pub raw: &'a Bound<'py, PyDict>,
    pub asgi: bool,
}

impl<'py> Request<'_, 'py> {
    fn peer(self) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = self.raw.py();
        if !self.asgi {
            return self.raw.get_item(intern!(py, "REMOTE_ADDR"));
        }
        let client = self.raw.get_item(intern!(py, "client"))?.filter(|client| !client.is_none());
        client.map(|client| client.get_item(0)).transpose()
    }

    /// Calls `visit` on each line of a header, as the frameworks decode it.
    fn header_lines(
        self,
        environ_key: &Bound<'py, PyString>,
        name: &[u8],
        mut visit: impl FnMut(&str),
    ) -> PyResult<()> {
        if !self.asgi {
            if let Some(value) = self.raw.get_item(environ_key)? {
                visit(&value.cast::<PyString>()?.to_string_lossy());
            }
            return Ok(());
        }
        let Some(headers) = self.raw.get_item(intern!(self.raw.py(), "headers"))? else {
            return Ok(());
        };
        for_each_pair(&headers, |found, pair| {
            if found.eq_ignore_ascii_case(name) {
                let value = pair.get_item(1)?;
                visit(
                    &value
                        .cast::<PyBytes>()?
                        .as_bytes()
                        .iter()
                        .copied()
                        .map(char::from)
                        .collect::<String>(),
                );
            }
            Ok(())
        })
    }

    fn client(self, options: &HttpOptions) -> PyResult<Option<IpAddr>> {
        let py = self.raw.py();
        let peer = self.peer()?;
        let peer = peer.as_ref().and_then(|peer| peer.extract::<&str>().ok()).unwrap_or_default();
        let forwarded_for = || {
            let mut joined = String::new();
            let environ_key = intern!(py, "HTTP_X_FORWARDED_FOR");
            self.header_lines(environ_key, b"x-forwarded-for", |line| joined.extend([",", line]))
                .map(|()| joined)
        };
        if let Some(trusted) = &options.trusted {
            return Ok(trusted.client(peer, &forwarded_for()?));
        }
        let client = address::parse(peer);
        if address::is_private(client) && !options.warned.load(Relaxed) {
            // A peer that is itself in the header was put there by the server or by middleware.
            let forwarded_for = forwarded_for()?;
            let resolved =
                !peer.is_empty() && forwarded_for.split(',').any(|entry| entry.trim() == peer);
            if !forwarded_for.is_empty() && !resolved && !options.warned.swap(true, Relaxed) {
                hooks::warn(py, UNTRUSTED_PROXY)?;
            }
        }
        Ok(client)
    }

    /// The digest under `limit` of a `KeySource`, or of what a key function returned.
    pub fn digest(
        self,
        limit: Digest,
        key: &Bound<'py, PyAny>,
        options: &HttpOptions,
    ) -> PyResult<Digest> {
        if let Ok(source) = key.cast_exact::<KeySource>() {
            match source.get() {
                KeySource(Source::Everyone) => return Ok(limit.of(&Key::ABSENT)),
                source => match source.header_value(self)? {
                    value if value.is_empty() => {}
                    value => return Ok(limit.of(&Key::text(value.as_bytes()))),
                },
            }
        } else if key.is_instance_of::<PyString>() || key.is_instance_of::<PyBytes>() {
            if !key.is_empty()? {
                return key::digest(limit, key);
            }
        } else if !key.is_none() {
            return key::client_digest(limit, key);
        }
        Ok(address::digest(limit, self.client(options)?))
    }
}

enum Source {
    ClientAddress,
    Everyone,
    Header { name: String, environ_key: Py<PyString> },
}

/// A key that a gate can read by itself, as early as it likes.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct KeySource(Source);

impl KeySource {
    /// The first line only: that is what the app sees, so a second must not buy a new budget.
    fn header_value(&self, request: Request) -> PyResult<String> {
        let mut value = None;
        if let Source::Header { name, environ_key } = &self.0 {
            request.header_lines(environ_key.bind(request.raw.py()), name.as_bytes(), |line| {
                value.get_or_insert_with(|| line.trim().to_owned());
            })?;
        }
        Ok(value.unwrap_or_default())
    }
}

#[pymethods]
impl KeySource {
    #[staticmethod]
    fn client_address() -> KeySource {
        KeySource(Source::ClientAddress)
    }

    #[staticmethod]
    fn everyone() -> KeySource {
        KeySource(Source::Everyone)
    }

    #[staticmethod]
    fn header(name: &Bound<'_, PyAny>) -> PyResult<KeySource> {
        const WANTED: &str = "a header's name, such as \"X-API-Key\"";
        let (py, given) = (name.py(), name);
        let name = text("name", WANTED, given)?.trim().to_owned();
        if name.is_empty()
            || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&c))
        {
            return Err(wrong_value("name", WANTED, given));
        }
        let upper = name.to_ascii_uppercase().replace('-', "_");
        let prefix =
            if matches!(&*upper, "CONTENT_TYPE" | "CONTENT_LENGTH") { "" } else { "HTTP_" };
        Ok(KeySource(Source::Header {
            name,
            environ_key: PyString::intern(py, &format!("{prefix}{upper}")).unbind(),
        }))
    }

    /// This key's value, for use inside a key function: "" if the request has none.
    fn __call__<'py>(&self, request: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = request.py();
        // Each framework has its own name for the mapping behind a request.
        let mut behind = ["META", "environ", "scope"]
            .into_iter()
            .filter_map(|name| request.getattr_opt(name).ok()?);
        let raw = behind.next().unwrap_or_else(|| request.clone());
        let asgi = !raw.contains(intern!(py, "REQUEST_METHOD"))?;
        let request = Request { raw: raw.cast()?, asgi };
        let client = match self.0 {
            Source::Everyone => return Ok(PyTuple::empty(py).into_any()),
            Source::Header { .. } => {
                return Ok(PyString::new(py, &self.header_value(request)?).into_any());
            }
            Source::ClientAddress => {
                let admission = request.raw.get_item(intern!(py, "sluicegate"))?;
                let options = admission.and_then(|it| it.getattr(intern!(py, "options")).ok());
                let options = options.ok_or_else(|| {
                    PyTypeError::new_err(
                        "client_address(request) needs a request that a Gate is serving",
                    )
                })?;
                request.client(options.cast::<HttpOptions>()?.get())?
            }
        };
        match client {
            Some(client) => address::group(client).into_pyobject(py),
            None => Ok(PyString::new(py, "").into_any()),
        }
    }
}
