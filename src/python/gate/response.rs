//! Header lists, as WSGI and ASGI write them.

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::admission::Admission;
use crate::http::fields::{Field, NAMES, Value};
use crate::python::task::Object;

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

type Pairs<'py> = SmallVec<(Field, Object<'py>), { NAMES.len() }>;

const RECENT_PAIRS: usize = 1024;

/// Most values recur from one response to the next, and a pair that is kept need not be made again.
/// The lock is only ever tried, so nobody waits for it.
static RECENT: Mutex<[Option<Recent>; RECENT_PAIRS]> = Mutex::new([const { None }; RECENT_PAIRS]);

struct Recent {
    /// The field and the protocol, and the value as a number or as text.
    id: (usize, u64),
    text: Option<Box<str>>,
    pair: Py<PyAny>,
}

/// Each field's name for WSGI, for ASGI, and in lower case.
fn names(py: Python<'_>, field: Field) -> &[Py<PyAny>; 3] {
    static ALL: PyOnceLock<[[Py<PyAny>; 3]; NAMES.len()]> = PyOnceLock::new();
    let spellings = |name: &str| {
        let lower = name.to_ascii_lowercase();
        let names = [text(py, false, name), text(py, true, &lower), text(py, false, &lower)];
        names.map(Bound::unbind)
    };
    &ALL.get_or_init(py, || NAMES.map(spellings))[field as usize]
}

fn text<'py>(py: Python<'py>, asgi: bool, text: &str) -> Object<'py> {
    match asgi {
        true => PyBytes::new(py, text.as_bytes()).into_any(),
        false => PyString::new(py, text).into_any(),
    }
}

/// The request's fields, each as a `(name, value)` tuple.
#[inline]
fn pairs<'py>(py: Python<'py>, admission: &Admission, asgi: bool) -> PyResult<Pairs<'py>> {
    let (mut pairs, mut recent) = (Pairs::new(), RECENT.try_lock());
    admission.render(|field, value| {
        let (number, written) = match value {
            Value::Number(number) => (number, None),
            Value::Text(text) => (text.bytes().map(u64::from).sum(), Some(text)),
        };
        let id = (2 * field as usize + usize::from(asgi), number);
        let place = (id.0 * 57).wrapping_add(number as usize) % RECENT_PAIRS;
        let pair = match recent.as_mut().map(|recent| &mut recent[place]) {
            Some(Some(known)) if known.id == id && known.text.as_deref() == written => {
                known.pair.bind(py).clone()
            }
            place => {
                let value = match value {
                    Value::Number(number) => text(py, asgi, itoa::Buffer::new().format(number)),
                    Value::Text(value) => text(py, asgi, value),
                };
                let pair = (&names(py, field)[usize::from(asgi)], value).into_bound_py_any(py)?;
                if let Some(place) = place {
                    *place = Some(Recent {
                        id,
                        text: written.map(Box::from),
                        pair: pair.clone().unbind(),
                    });
                }
                pair
            }
        };
        pairs.push((field, pair));
        PyResult::Ok(())
    })?;
    Ok(pairs)
}

/// A new list of the app's headers and the request's fields, which replace any of the same name.
/// `None` if the request has no fields.
#[inline]
pub fn added_to<'py>(
    py: Python<'py>,
    admission: &Admission,
    asgi: bool,
    headers: Option<&Object<'py>>,
) -> PyResult<Option<Object<'py>>> {
    if admission.claims().is_empty() {
        return Ok(None);
    }
    let (ours, mut all) = (pairs(py, admission, asgi)?, SmallVec::<Object, 16>::new());
    if let Some(headers) = headers {
        for_each_pair(headers, |name, pair| {
            let is_named =
                |field: Field| name.eq_ignore_ascii_case(NAMES[field as usize].as_bytes());
            let may_be_ours = matches!(name.first(), Some(b'x' | b'X' | b'r' | b'R'));
            if !(may_be_ours && ours.iter().any(|(field, _)| is_named(*field))) {
                all.push(pair.clone());
            }
            Ok(())
        })?;
    }
    all.extend(ours.into_iter().map(|(_, pair)| pair));
    Ok(Some(PyList::new(py, all)?.into_any()))
}

pub fn add_to_dict(admission: &Admission, headers: &Bound<'_, PyDict>) -> PyResult<()> {
    let py = headers.py();
    let mut pairs = pairs(py, admission, false)?.into_iter();
    pairs.try_for_each(|(field, pair)| headers.set_item(&names(py, field)[2], pair))
}
