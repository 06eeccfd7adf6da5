//! The three ways in which the `limits` package counts, on one of our stores.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::ledger::{Ledger, Measure, nanos, outcome};
use super::snapshot::{self, Snapshot};
use crate::clock::{self, Micros, SECOND};
use crate::decision::{Outcome, Receipt, Usage};
use crate::key::{Digest, Key};
use crate::python::args::{seconds, whole};
use crate::python::clock::to_seconds;
use crate::python::key::key;
use crate::python::store::PyStore;
use crate::rule::{DAY, Kind, MAX_AMOUNT, Rule};
use crate::store::{Action, Order, Outcomes};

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

/// When a limit next eases, in Unix seconds, and how much of it is left.
pub type Window = (f64, u64);

/// Each window is its count and the time for which that still counts. Returns the hits that count
/// now, and the time until the previous window gives up one of them or the current one ends.
fn fade(span: u64, previous: (u64, u64), current: (u64, u64)) -> (u64, Micros) {
    let (weight, wide_span) = (u128::from(previous.0) * u128::from(previous.1), u128::from(span));
    let next_hit = (weight % wide_span).checked_div(previous.0.into()).map(|wait| wait as u64);
    let end = (current.0 > 0).then_some(current.1 % span);
    let wait = next_hit.into_iter().chain(end).min().unwrap_or(0);
    (current.0.saturating_add((weight / wide_span) as u64), wait as Micros)
}

/// `fade`, in seconds, for the figures of a storage of the user's own.
#[pyfunction]
pub fn sliding_window(span: f64, figures: [f64; 4]) -> (u64, f64) {
    let [previous, previous_ttl, current, current_ttl] = figures;
    let micros = |seconds: f64| (seconds * 1e6).round() as u64;
    let (previous, current) =
        ((previous as u64, micros(previous_ttl)), (current as u64, micros(current_ttl)));
    let (count, wait) = fade(micros(span).max(1), previous, current);
    (count, to_seconds(wait))
}

thread_local! {
    /// Room for a key's text, kept from call to call.
    static TEXT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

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
        Ok(self.peek(method, quota, cost)?.fits)
    }

    fn peek(&self, method: Method, quota: &Quota, cost: u64) -> PyResult<Outcome> {
        let rule = &quota.measures[method as usize].rule;
        outcome(self.reading.py(), self.store, Action::Peek, rule, self.key, cost)
    }

    /// Also gives the amount.
    pub fn hit_and_read(
        &self,
        method: Method,
        quota: &Quota,
        cost: u64,
    ) -> PyResult<(bool, u64, Window)> {
        let (measure, mut found) = (&quota.measures[method as usize], Outcomes::new());
        let fits =
            self.ledger.take(self.reading.py(), self.store, measure, self.key, cost, &mut found)?;
        Ok((
            fits,
            measure.rule.limit,
            self.window(method, quota, &found.first().copied().unwrap_or_default())?,
        ))
    }

    pub fn read_window(&self, method: Method, quota: &Quota) -> PyResult<Window> {
        self.window(method, quota, &self.peek(method, quota, 0)?)
    }

    fn window(&self, method: Method, quota: &Quota, found: &Outcome) -> PyResult<Window> {
        let wait = match (method, found.receipt.usage) {
            (Method::Fixed, _) => found.reset_after,
            (_, Usage::Log { oldest_expires_in: wait @ 1.. }) => wait - 1,
            (Method::Moving, _) => quota.span,
            (_, Usage::Weighted { current, previous, left }) => {
                fade(quota.span as u64, (previous, left as u64), (current, left as u64)).1
            }
            (Method::Sliding, _) => 0,
        };
        Ok((self.date(found.receipt.at, wait)?, found.remaining))
    }

    /// The figures that a storage gives for this strategy.
    fn read(&self, method: Method, quota: &Quota) -> PyResult<Bound<'py, PyAny>> {
        let (py, rule) = (self.reading.py(), &quota.measures[method as usize].rule);
        let found = self.peek(method, quota, 0)?;
        let Receipt { at, usage } = found.receipt;
        let figures = match method {
            Method::Fixed => (self.date(at, found.reset_after)?, usage.count()).into_pyobject(py),
            Method::Moving => {
                let age = match usage {
                    Usage::Log { oldest_expires_in: wait @ 1.. } => rule.span - wait,
                    _ => 0,
                };
                (self.date(at, -age)?, rule.limit - found.remaining).into_pyobject(py)
            }
            Method::Sliding => {
                let (current, previous, left) = match usage {
                    Usage::Weighted { current, previous, left } => (current, previous, left),
                    _ => (0, 0, 0),
                };
                let previous_ttl = if previous == 0 { 0.0 } else { to_seconds(left) };
                (previous, previous_ttl, current, to_seconds(left + quota.span)).into_pyobject(py)
            }
        };
        Ok(figures?.into_any())
    }

    /// The time by the user's clock, `later` after the store's clock showed `at`.
    fn date(&self, at: Micros, later: Micros) -> PyResult<f64> {
        let in_step = (nanos(&self.reading)? / 1000 - at).abs() < SECOND / 100;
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
    /// Goes into every digest. A reset changes it, and leaves the old counts to expire.
    generation: AtomicU64,
    /// Where a shared store keeps the generation for every process.
    generations: (Arc<Measure>, Digest),
    /// On a remote store the generation is asked for once a second, and next at this uptime.
    next_look: AtomicI64,
    /// False once strategies have to go through the `Storage` object's methods.
    pub direct: AtomicBool,
}

impl Counters {
    /// `write` gives the key's text.
    #[inline(always)]
    pub fn visit<'py>(
        &self,
        py: Python<'py>,
        write: impl FnOnce(&mut Vec<u8>) -> PyResult<()>,
    ) -> PyResult<Visit<'_, 'py>> {
        let ledger = self.ledger.get();
        let mut text = TEXT.take();
        write(&mut text)?;
        let (store, reading) = ledger.tick(py)?;
        if ledger.shared.is_some()
            && (!store.is_remote() || clock::uptime() >= self.next_look.load(Relaxed))
        {
            self.follow_generation(py, store, Action::Peek, 0)?;
        }
        let root = Digest::new(self.root.0, self.root.1 ^ self.generation.load(Relaxed) << 8);
        let key = root.of(&Key::text(&*text));
        if text.capacity() <= 4096 {
            text.clear();
            TEXT.set(text);
        }
        Ok(Visit { ledger, store, reading, key })
    }

    #[inline(never)]
    fn visit_key<'py>(&self, text: &Bound<'py, PyAny>) -> PyResult<Visit<'_, 'py>> {
        self.visit(text.py(), |bytes| key(text, 0).map(|key| bytes.extend_from_slice(&key.bytes)))
    }

    /// `store` must be on the clock of the counts, or it would sweep them away by another time.
    /// There zero is no news, since a faked clock may have swept the record away. On a server it
    /// means that the data is gone, and every process goes back to the first generation.
    #[inline(never)]
    fn follow_generation(
        &self,
        py: Python<'_>,
        store: &PyStore,
        action: Action,
        step: u64,
    ) -> PyResult<()> {
        let (measure, key) = &self.generations;
        let found = outcome(py, store, action, &measure.rule, *key, step)?;
        let generation = found.receipt.usage.count();
        if !found.degraded && (generation != 0 || store.is_remote()) {
            self.generation.store(generation, Relaxed);
        }
        self.next_look.store(clock::uptime() + SECOND, Relaxed);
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
            next_look: 0.into(),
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
            true => outcome(
                py,
                store,
                Action::Each(&[Order::refund(&found[0], amount)]),
                &measure.rule,
                key,
                amount,
            )?,
            false => found.first().copied().unwrap_or_default(),
        };
        Ok(found.receipt.usage.count())
    }

    fn clear(&self, key: &Bound<'_, PyAny>) -> PyResult<()> {
        let (visit, any_rule) = (self.visit_key(key)?, &self.generations.0.rule);
        outcome(key.py(), visit.store, Action::Reset, any_rule, visit.key, 0).map(drop)
    }

    /// Forgets every key. Returns how many were in use, if that is known.
    fn reset(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let ledger = self.ledger.get();
        if ledger.shared.is_some() {
            let (store, _) = ledger.tick(py)?;
            // A random step, so that no generation comes again even if the record is lost.
            let step = Digest::random().0 % (1 << 24) + 1;
            return self.follow_generation(py, store, Action::Take, step).map(|()| None);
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
