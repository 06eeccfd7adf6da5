//! The four header fields that Flask-Limiter and slowapi send.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyString};

use super::check::CheckResult;
use super::engine::is_set;
use crate::python::invoke::Invoke;

/// Adds the fields that describe `source`, if there is one and `engine` has headers on.
#[pyfunction]
pub fn add_headers(
    engine: &Bound<'_, PyAny>,
    headers: &Bound<'_, PyAny>,
    source: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let py = engine.py();
    if source.is_none() || !is_set(engine, intern!(py, "_headers_enabled"))? {
        return Ok(());
    }
    let writer = engine.getattr(intern!(py, "_header_writer"))?;
    let (writer, headers) = (writer.cast::<HeaderWriter>()?.get(), headers.cast()?);
    let result = source.cast_exact::<CheckResult>().ok().map(Bound::get);
    let refused = result.is_some_and(|result| result.breached);
    // The figures that the request's own hit left are used, unless their window has ended since.
    if let Some((amount, (reset, remaining))) = result.and_then(|result| result.figures)
        && let now = unix_time(py)?
        && reset >= now
    {
        return writer.add(headers, amount as f64, (reset, remaining as f64), now, refused);
    }
    match engine.invoke_method(intern!(py, "_read_figures"), (source,))?.extract()? {
        Some((amount, window)) => writer.add(headers, amount, window, unix_time(py)?, refused),
        None => Ok(()),
    }
}

/// Calls `time.time`. It is looked up each time, so that patches apply.
fn unix_time(py: Python<'_>) -> PyResult<f64> {
    static TIME: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let time = TIME.get_or_try_init(py, || py.import("time").map(Bound::unbind))?;
    time.bind(py).invoke_method(intern!(py, "time"), ())?.extract()
}

#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct HeaderWriter {
    /// The names of the limit, remaining, reset and retry fields, in that order.
    names: [Py<PyAny>; 4],
    retry_name: String,
    /// slowapi's fields are bytes, with a fraction in the reset. Flask-Limiter's are strings.
    asgi: bool,
    /// Converts a `Retry-After` value to seconds from now.
    read_retry: Py<PyAny>,
    /// Formats a date, if `Retry-After` is to be one.
    write_date: Option<Py<PyAny>>,
}

#[pymethods]
impl HeaderWriter {
    #[new]
    fn new(
        py: Python<'_>,
        names: [String; 4],
        asgi: bool,
        read_retry: Py<PyAny>,
        write_date: Option<Py<PyAny>>,
    ) -> Self {
        let names = names.map(|name| if asgi { name.to_ascii_lowercase() } else { name });
        let retry_name = names[3].clone();
        let names = names.map(|name| text(py, asgi, &name).unbind());
        HeaderWriter { names, retry_name, asgi, read_retry, write_date }
    }
}

impl HeaderWriter {
    /// Adds the four fields. If the app has set a later `Retry-After`, that time is kept.
    fn add(
        &self,
        headers: &Bound<'_, PyList>,
        amount: f64,
        window: (f64, f64),
        now: f64,
        refused: bool,
    ) -> PyResult<()> {
        let (py, (reset, remaining)) = (headers.py(), window);
        let reset_at = if self.asgi { reset + 1.0 } else { (reset as i64 + 1) as f64 };
        let (mut retry_at, mut wait) = (reset_at, ((reset_at - now) as i64).max(1));
        if refused {
            wait = wait.max((reset - now - 1e-6).ceil() as i64);
        }
        if let Some(own) = self.take_retry(headers)? {
            let own_wait: i64 = self.read_retry.bind(py).invoke((own, now))?.extract()?;
            if own_wait > wait {
                (retry_at, wait) = (now + own_wait as f64, own_wait);
            }
        }
        let number = |number: i64| text(py, self.asgi, itoa::Buffer::new().format(number));
        let values = [
            number(amount as i64),
            number(remaining as i64),
            if self.asgi {
                text(py, true, &format!("{reset_at:?}"))
            } else {
                number(reset_at as i64)
            },
            match &self.write_date {
                Some(write) => text(py, self.asgi, write.bind(py).invoke((retry_at,))?.extract()?),
                None => number(wait),
            },
        ];
        self.names.iter().zip(values).try_for_each(|(name, value)| headers.append((name, value)))
    }

    /// Removes any retry that the app has set, and returns it.
    fn take_retry(&self, headers: &Bound<'_, PyList>) -> PyResult<Option<String>> {
        let mut retry = None;
        for at in (0..headers.len()).rev() {
            let header = headers.get_item(at)?;
            if bytes(&header.get_item(0)?)?.eq_ignore_ascii_case(self.retry_name.as_bytes()) {
                retry = Some(String::from_utf8_lossy(bytes(&header.get_item(1)?)?).into_owned());
                headers.del_item(at)?;
            }
        }
        Ok(retry)
    }
}

fn text<'py>(py: Python<'py>, as_bytes: bool, text: &str) -> Bound<'py, PyAny> {
    match as_bytes {
        true => PyBytes::new(py, text.as_bytes()).into_any(),
        false => PyString::new(py, text).into_any(),
    }
}

fn bytes<'a>(text: &'a Bound<'_, PyAny>) -> PyResult<&'a [u8]> {
    match text.cast::<PyBytes>() {
        Ok(bytes) => Ok(bytes.as_bytes()),
        Err(_) => text.cast::<PyString>()?.to_str().map(str::as_bytes),
    }
}
