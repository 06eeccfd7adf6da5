//! The three ways in which the `limits` package counts, on one of our stores.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use smallvec::SmallVec;

use super::ledger::{Ledger, Measure, outcome};
use super::snapshot::{self, Snapshot};
use crate::clock::{Micros, SECOND};
use crate::key::{Digest, Key};
use crate::python::args::{seconds, whole};
use crate::python::clock::{to_seconds, unix_nanos};
use crate::python::key::key;
use crate::python::store::PyStore;
use crate::rule::{DAY, Kind, MAX_AMOUNT, Rule};
use crate::store::{Action, Outcomes};

/// Python's name for a strategy.
#[derive(Clone, Copy, Default)]
pub enum Method {
    #[default]
    Fixed,
    Moving,
    Sliding,
}

impl<'py> FromPyObject<'_, 'py> for Method {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, 'py, PyAny>) -> PyResult<Method> {
        match name.cast::<PyString>()?.to_str()? {
            "fixed-window" => Ok(Method::Fixed),
            "moving-window" => Ok(Method::Moving),
            "sliding-window-counter" => Ok(Method::Sliding),
            other => Err(PyValueError::new_err(format!("unknown strategy {other:?}"))),
        }
    }
}

impl Method {
    pub const ALL: [Method; 3] = [Method::Fixed, Method::Moving, Method::Sliding];

    pub fn kind(self) -> Kind {
        [Kind::HitCounter, Kind::SlidingLog, Kind::FlooredCounter][self as usize]
    }
}

pub fn measure(kind: Kind, amount: u64, span: Micros) -> PyResult<Arc<Measure>> {
    let mut rule = Rule::new(kind, amount.min(MAX_AMOUNT), span, String::new())
        .map_err(PyValueError::new_err)?;
    if kind == Kind::HitCounter {
        // A counter is found by its key alone, since `get` is not told its span.
        rule.id = kind as u64;
    }
    Ok(Arc::new(Measure { rule, parts: 1, lifetime: 2 * span }))
}

/// An amount and a span, for each strategy, and the text around the identifiers in its keys.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct Quota {
    measures: Vec<Arc<Measure>>,
    span: Micros,
    pub head: String,
    pub tail: String,
}

#[pymethods]
impl Quota {
    #[new]
    #[pyo3(signature = (amount, expiry, head=String::new(), tail=String::new()))]
    fn new(
        amount: &Bound<'_, PyAny>,
        expiry: &Bound<'_, PyAny>,
        head: String,
        tail: String,
    ) -> PyResult<Self> {
        let amount = whole("a limit's amount", amount)?;
        let span = (seconds("expiry", expiry)? * 1e6).round() as Micros;
        let measures = Method::ALL.iter().map(|method| {
            // In a moving window, an entry exactly one period old still counts.
            let edge = Micros::from(matches!(method, Method::Moving));
            measure(method.kind(), amount, span.saturating_add(edge))
        });
        Ok(Quota { measures: measures.collect::<PyResult<_>>()?, span, head, tail })
    }
}

pub type KeyText = SmallVec<[u8; 128]>;

/// One key at one reading of the clock.
pub struct Visit<'a, 'py> {
    ledger: &'a Ledger,
    store: &'a PyStore,
    reading: Bound<'py, PyAny>,
    key: Digest,
}

impl<'py> Visit<'_, 'py> {
    #[inline(always)]
    pub fn hit(&self, method: Method, quota: &Quota, cost: u64) -> PyResult<bool> {
        let measure = &quota.measures[method as usize];
        self.ledger.take(self.reading.py(), self.store, measure, self.key, cost, &mut ())
    }

    pub fn test(&self, method: Method, quota: &Quota, cost: u64) -> PyResult<bool> {
        let rule = &quota.measures[method as usize].rule;
        Ok(outcome(self.reading.py(), self.store, Action::Peek, rule, self.key, cost)?.fits)
    }

    /// The figures that a storage gives for this strategy.
    pub fn read(&self, method: Method, quota: &Quota) -> PyResult<Bound<'py, PyAny>> {
        let (py, rule) = (self.reading.py(), &quota.measures[method as usize].rule);
        let found = outcome(py, self.store, Action::Peek, rule, self.key, 0)?;
        let (at, [first, second, third]) = (found.receipt.at, found.receipt.mark);
        let figures = match method {
            Method::Fixed => (self.date(at, found.reset_after)?, first).into_pyobject(py),
            Method::Moving => {
                let age = if first == 0 { 0 } else { rule.span - first as Micros };
                (self.date(at, -age)?, rule.limit - found.remaining).into_pyobject(py)
            }
            Method::Sliding => {
                let (current, previous, left) = (first, second, third as Micros);
                let previous_ttl = if previous == 0 { 0.0 } else { to_seconds(left) };
                (previous, previous_ttl, current, to_seconds(left + quota.span)).into_pyobject(py)
            }
        };
        Ok(figures?.into_any())
    }

    /// The time by the user's clock, `later` after the store's clock showed `at`.
    fn date(&self, at: Micros, later: Micros) -> PyResult<f64> {
        let in_step = (unix_nanos("the time", &self.reading)? / 1000 - at).abs() < SECOND / 100;
        // Whole seconds on, a frozen clock's last digits are kept, which users' tests compare.
        Ok(match in_step && later % SECOND != 0 {
            true => to_seconds(at + later),
            false => self.reading.extract::<f64>()? + to_seconds(later),
        })
    }
}

/// What lies behind one `Storage` object.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct Counters {
    ledger: Py<Ledger>,
    /// Keys are digested with this, and not the ledger's, so that a pickle can bring its own.
    root: Digest,
    /// Part of every key. A reset changes it, and leaves the old counts to expire.
    generation: AtomicU64,
    /// Where a shared store keeps the generation for every process.
    generations: (Arc<Measure>, Digest),
    /// False once strategies have to go through the `Storage` object's methods.
    pub direct: AtomicBool,
}

impl Counters {
    /// `write` gives the key's text.
    #[inline(always)]
    pub fn visit<'py>(
        &self,
        py: Python<'py>,
        write: impl FnOnce(&mut KeyText) -> PyResult<()>,
    ) -> PyResult<Visit<'_, 'py>> {
        let ledger = self.ledger.get();
        if let Some(shared) = &ledger.shared {
            self.follow_generation(py, shared, Action::Peek, 0)?;
        }
        let mut text = KeyText::from_slice(&self.generation.load(Relaxed).to_le_bytes());
        write(&mut text)?;
        let key = self.root.of(&Key::text(&*text));
        let (store, reading) = ledger.tick(py)?;
        Ok(Visit { ledger, store, reading, key })
    }

    fn visit_key<'py>(&self, text: &Bound<'py, PyAny>) -> PyResult<Visit<'_, 'py>> {
        self.visit(text.py(), |bytes| key(text, 0).map(|key| bytes.extend_from_slice(&key.bytes)))
    }

    /// Zero is no news: the record was never made, or a faked clock has swept it away.
    #[inline(never)]
    fn follow_generation(
        &self,
        py: Python<'_>,
        store: &PyStore,
        action: Action,
        step: u64,
    ) -> PyResult<()> {
        let (measure, key) = &self.generations;
        let generation = outcome(py, store, action, &measure.rule, *key, step)?.receipt.mark[0];
        if generation != 0 {
            self.generation.store(generation, Relaxed);
        }
        Ok(())
    }
}

#[pymethods]
impl Counters {
    #[new]
    #[pyo3(signature = (ledger, snapshot=None))]
    fn new(py: Python<'_>, ledger: Py<Ledger>, snapshot: Option<Snapshot>) -> PyResult<Self> {
        let own_root = ledger.get().root;
        let (root, generation) = match snapshot.filter(|_| ledger.get().shared.is_none()) {
            Some(snapshot) => snapshot::restore(py, ledger.get(), snapshot)?,
            None => (own_root, 0),
        };
        let generations = (measure(Kind::HitCounter, 1, 3650 * DAY)?, own_root.of(&Key::ABSENT));
        Ok(Counters {
            ledger,
            root,
            generation: generation.into(),
            generations,
            direct: true.into(),
        })
    }

    fn hit(
        &self,
        method: Method,
        quota: &Quota,
        key: &Bound<'_, PyAny>,
        amount: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        self.visit_key(key)?.hit(method, quota, whole("amount", amount)?)
    }

    fn read<'py>(
        &self,
        method: Method,
        quota: &Quota,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.visit_key(key)?.read(method, quota)
    }

    /// Adds to a fixed window's count, or takes from it. Returns the new count.
    fn add(
        &self,
        quota: &Quota,
        key: &Bound<'_, PyAny>,
        amount: &Bound<'_, PyAny>,
        subtract: bool,
    ) -> PyResult<u64> {
        let (py, amount) = (key.py(), whole("amount", amount)?);
        let Visit { ledger, store, key, .. } = self.visit_key(key)?;
        let (measure, mut found) = (&quota.measures[Method::Fixed as usize], Outcomes::new());
        ledger.take(py, store, measure, key, if subtract { 0 } else { amount }, &mut found)?;
        let found = match subtract {
            true => outcome(py, store, Action::Refund(&found), &measure.rule, key, amount)?,
            false => found.first().copied().unwrap_or_default(),
        };
        Ok(found.receipt.mark[0])
    }

    fn clear(&self, key: &Bound<'_, PyAny>) -> PyResult<()> {
        let (visit, any_rule) = (self.visit_key(key)?, &self.generations.0.rule);
        outcome(key.py(), visit.store, Action::Reset, any_rule, visit.key, 0).map(drop)
    }

    /// Forgets every key. Returns how many were in use, if that is known.
    fn reset(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let ledger = self.ledger.get();
        if let Some(shared) = &ledger.shared {
            // A random step, so that no generation comes again even if the record is lost.
            let step = Digest::random().0 % (1 << 24) + 1;
            return self.follow_generation(py, shared, Action::Take, step).map(|()| None);
        }
        self.generation.fetch_add(1, Relaxed);
        snapshot::forget_all(py, ledger).map(Some)
    }

    fn snapshot(&self, py: Python<'_>) -> PyResult<Snapshot> {
        snapshot::take(py, self.ledger.get(), self.root, self.generation.load(Relaxed))
    }

    /// Sends strategies through the `Storage` object's methods from now on.
    fn step_aside(&self) {
        self.direct.store(false, Relaxed);
    }
}
