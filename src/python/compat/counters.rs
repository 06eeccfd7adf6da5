//! The three strategies of the `limits` package, counted in one of our stores.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::clocked_store::{ClockedStore, RuleSpec, nanos, outcome};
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

/// The kind of window that a strategy counts in. Python passes it as the strategy's name.
#[derive(Clone, Copy, Default)]
pub enum WindowKind {
    #[default]
    Fixed,
    Moving,
    Sliding,
}

impl<'py> FromPyObject<'_, 'py> for WindowKind {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, 'py, PyAny>) -> PyResult<WindowKind> {
        match name.cast::<PyString>()?.to_str()? {
            "fixed-window" => Ok(WindowKind::Fixed),
            "moving-window" => Ok(WindowKind::Moving),
            "sliding-window-counter" => Ok(WindowKind::Sliding),
            other => Err(PyValueError::new_err(format!("unknown strategy {other:?}"))),
        }
    }
}

impl WindowKind {
    pub const ALL: [WindowKind; 3] = [WindowKind::Fixed, WindowKind::Moving, WindowKind::Sliding];

    pub fn kind(self) -> Kind {
        [Kind::HitCounter, Kind::SlidingLog, Kind::FlooredCounter][self as usize]
    }
}

pub fn rule_spec(kind: Kind, amount: u64, span: Micros) -> PyResult<Arc<RuleSpec>> {
    let mut rule = Rule::new(kind, amount.min(MAX_AMOUNT), span, String::new())
        .map_err(PyValueError::new_err)?;
    if kind == Kind::HitCounter {
        // The id leaves out the span, because `Storage.get` must find a counter by its key alone.
        rule.id = kind as u64;
    }
    Ok(Arc::new(RuleSpec { rule, parts: 1, lifetime: 2 * span }))
}

/// A `RateLimitItem` as one rule for each kind of window. `head` and `tail` are the text that goes
/// before and after the identifiers in its keys.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct ItemRules {
    specs: Vec<Arc<RuleSpec>>,
    span: Micros,
    pub head: String,
    pub tail: String,
}

#[pymethods]
impl ItemRules {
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
        let specs = WindowKind::ALL.iter().map(|window_kind| {
            // In a moving window, an entry exactly one period old still counts.
            let edge = Micros::from(matches!(window_kind, WindowKind::Moving));
            rule_spec(window_kind.kind(), amount, span.saturating_add(edge))
        });
        Ok(ItemRules { specs: specs.collect::<PyResult<_>>()?, span, head, tail })
    }
}

/// The reset time in Unix seconds, and the amount that remains.
pub type WindowStats = (f64, u64);

/// Returns how many hits count now in a sliding window, and the time until its reset. The reset
/// comes when one hit of the previous window stops counting, or when the current window ends.
/// `previous` and `current` each hold a window's count and its time to live.
fn weighted_count(span: u64, previous: (u64, u64), current: (u64, u64)) -> (u64, Micros) {
    let (weight, wide_span) = (u128::from(previous.0) * u128::from(previous.1), u128::from(span));
    let next_hit = (weight % wide_span).checked_div(previous.0.into()).map(|wait| wait as u64);
    let end = (current.0 > 0).then_some(current.1 % span);
    let wait = next_hit.into_iter().chain(end).min().unwrap_or(0);
    (current.0.saturating_add((weight / wide_span) as u64), wait as Micros)
}

/// Applies `weighted_count` to what a user's own storage returns, which is in seconds.
#[pyfunction]
pub fn sliding_window(span: f64, figures: [f64; 4]) -> (u64, f64) {
    let [previous, previous_ttl, current, current_ttl] = figures;
    let micros = |seconds: f64| (seconds * 1e6).round() as u64;
    let (previous, current) =
        ((previous as u64, micros(previous_ttl)), (current as u64, micros(current_ttl)));
    let (count, wait) = weighted_count(micros(span).max(1), previous, current);
    (count, to_seconds(wait))
}

thread_local! {
    /// The buffer for a key's text is reused, so that a call allocates nothing.
    static TEXT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A key's digest, with the clock reading and the store that one call uses for it.
pub struct KeyHandle<'a, 'py> {
    clocked: &'a ClockedStore,
    store: &'a PyStore,
    reading: Bound<'py, PyAny>,
    key: Digest,
}

impl<'py> KeyHandle<'_, 'py> {
    #[inline(always)]
    pub fn hit(&self, window_kind: WindowKind, rules: &ItemRules, cost: u64) -> PyResult<bool> {
        let spec = &rules.specs[window_kind as usize];
        self.clocked.take(self.reading.py(), self.store, spec, self.key, cost, &mut ())
    }

    pub fn test(&self, window_kind: WindowKind, rules: &ItemRules, cost: u64) -> PyResult<bool> {
        Ok(self.peek(window_kind, rules, cost)?.fits)
    }

    fn peek(&self, window_kind: WindowKind, rules: &ItemRules, cost: u64) -> PyResult<Outcome> {
        let rule = &rules.specs[window_kind as usize].rule;
        outcome(self.reading.py(), self.store, Action::Peek, rule, self.key, cost)
    }

    /// Counts a hit. Returns whether it fits, the limit's amount, and the window after the hit.
    pub fn hit_and_read(
        &self,
        window_kind: WindowKind,
        rules: &ItemRules,
        cost: u64,
    ) -> PyResult<(bool, u64, WindowStats)> {
        let (spec, mut found) = (&rules.specs[window_kind as usize], Outcomes::new());
        let fits =
            self.clocked.take(self.reading.py(), self.store, spec, self.key, cost, &mut found)?;
        Ok((
            fits,
            spec.rule.limit,
            self.window(window_kind, rules, &found.first().copied().unwrap_or_default())?,
        ))
    }

    pub fn read_window(&self, window_kind: WindowKind, rules: &ItemRules) -> PyResult<WindowStats> {
        self.window(window_kind, rules, &self.peek(window_kind, rules, 0)?)
    }

    fn window(
        &self,
        window_kind: WindowKind,
        rules: &ItemRules,
        found: &Outcome,
    ) -> PyResult<WindowStats> {
        let wait = match (window_kind, found.receipt.usage) {
            (WindowKind::Fixed, _) => found.reset_after,
            (_, Usage::Log { oldest_expires_in: wait @ 1.. }) => wait - 1,
            (WindowKind::Moving, _) => rules.span,
            (_, Usage::Weighted { current, previous, left }) => {
                weighted_count(rules.span as u64, (previous, left as u64), (current, left as u64)).1
            }
            (WindowKind::Sliding, _) => 0,
        };
        Ok((self.user_time(found.receipt.at, wait)?, found.remaining))
    }

    /// Returns the tuple that a `Storage` gives for this kind of window.
    fn read(&self, window_kind: WindowKind, rules: &ItemRules) -> PyResult<Bound<'py, PyAny>> {
        let (py, rule) = (self.reading.py(), &rules.specs[window_kind as usize].rule);
        let found = self.peek(window_kind, rules, 0)?;
        let Receipt { at, usage } = found.receipt;
        let figures = match window_kind {
            WindowKind::Fixed => {
                (self.user_time(at, found.reset_after)?, usage.count()).into_pyobject(py)
            }
            WindowKind::Moving => {
                let age = match usage {
                    Usage::Log { oldest_expires_in: wait @ 1.. } => rule.span - wait,
                    _ => 0,
                };
                (self.user_time(at, -age)?, rule.limit - found.remaining).into_pyobject(py)
            }
            WindowKind::Sliding => {
                let (current, previous, left) = match usage {
                    Usage::Weighted { current, previous, left } => (current, previous, left),
                    _ => (0, 0, 0),
                };
                let previous_ttl = if previous == 0 { 0.0 } else { to_seconds(left) };
                (previous, previous_ttl, current, to_seconds(left + rules.span)).into_pyobject(py)
            }
        };
        Ok(figures?.into_any())
    }

    /// Converts the store's time `at + later` to Unix seconds on the user's clock.
    fn user_time(&self, at: Micros, later: Micros) -> PyResult<f64> {
        let clocks_agree = (nanos(&self.reading)? / 1000 - at).abs() < SECOND / 100;
        // Whole seconds are added to the user's own reading. That keeps a frozen clock's last
        // digits, which users' tests compare exactly.
        Ok(match clocks_agree && later % SECOND != 0 {
            true => to_seconds(at + later),
            false => self.reading.extract::<f64>()? + to_seconds(later),
        })
    }
}

/// The counts of one `Storage` object.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct Counters {
    clocked: Py<ClockedStore>,
    /// Keys are digested under this root. It is the store's root, unless a pickle brought its own.
    root: Digest,
    /// The generation goes into every digest, so a reset changes it and lets the old counts expire.
    generation: AtomicU64,
    /// The rule and the key under which a shared store keeps the generation for all processes.
    generation_record: (Arc<RuleSpec>, Digest),
    /// The uptime at which to ask a remote store for the generation again, once a second.
    next_generation_check: AtomicI64,
    /// This is false once strategies must call the `Storage` object's methods.
    pub direct: AtomicBool,
}

impl Counters {
    /// Reads the clock, and digests the key whose text `write` puts in the buffer.
    #[inline(always)]
    pub fn handle<'py>(
        &self,
        py: Python<'py>,
        write: impl FnOnce(&mut Vec<u8>) -> PyResult<()>,
    ) -> PyResult<KeyHandle<'_, 'py>> {
        let clocked = self.clocked.get();
        let mut text = TEXT.take();
        write(&mut text)?;
        let (store, reading) = clocked.read_clock(py)?;
        if clocked.shared.is_some()
            && (!store.is_remote() || clock::uptime() >= self.next_generation_check.load(Relaxed))
        {
            self.sync_generation(py, store, Action::Peek, 0)?;
        }
        let root = Digest::new(self.root.0, self.root.1 ^ self.generation.load(Relaxed) << 8);
        let key = root.of(&Key::text(&*text));
        if text.capacity() <= 4096 {
            text.clear();
            TEXT.set(text);
        }
        Ok(KeyHandle { clocked, store, reading, key })
    }

    #[inline(never)]
    fn handle_for_key<'py>(&self, text: &Bound<'py, PyAny>) -> PyResult<KeyHandle<'_, 'py>> {
        self.handle(text.py(), |bytes| key(text, 0).map(|key| bytes.extend_from_slice(&key.bytes)))
    }

    /// Applies `action` to the stored generation, and adopts the result. `store` must use the same
    /// clock as the counts, or this call could expire them by another time.
    ///
    /// In a local store, a generation of 0 is ignored, because a faked clock may have expired the
    /// record. In a remote store it means that the data is gone, so every process returns to 0.
    #[inline(never)]
    fn sync_generation(
        &self,
        py: Python<'_>,
        store: &PyStore,
        action: Action,
        step: u64,
    ) -> PyResult<()> {
        let (spec, key) = &self.generation_record;
        let found = outcome(py, store, action, &spec.rule, *key, step)?;
        let generation = found.receipt.usage.count();
        if !found.degraded && (generation != 0 || store.is_remote()) {
            self.generation.store(generation, Relaxed);
        }
        self.next_generation_check.store(clock::uptime() + SECOND, Relaxed);
        Ok(())
    }
}

#[pymethods]
impl Counters {
    #[new]
    #[pyo3(signature = (clocked, snapshot=None))]
    fn new(
        py: Python<'_>,
        clocked: Py<ClockedStore>,
        snapshot: Option<Snapshot>,
    ) -> PyResult<Self> {
        let own_root = clocked.get().root;
        let (root, generation) = match snapshot.filter(|_| clocked.get().shared.is_none()) {
            Some(snapshot) => snapshot::restore(py, clocked.get(), snapshot)?,
            None => (own_root, 0),
        };
        let generation_record =
            (rule_spec(Kind::HitCounter, 1, 3650 * DAY)?, own_root.of(&Key::ABSENT));
        Ok(Counters {
            clocked,
            root,
            generation: generation.into(),
            generation_record,
            next_generation_check: 0.into(),
            direct: true.into(),
        })
    }

    fn hit(
        &self,
        window_kind: WindowKind,
        rules: &ItemRules,
        key: &Bound<'_, PyAny>,
        amount: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        self.handle_for_key(key)?.hit(window_kind, rules, whole("amount", amount)?)
    }

    fn read<'py>(
        &self,
        window_kind: WindowKind,
        rules: &ItemRules,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.handle_for_key(key)?.read(window_kind, rules)
    }

    /// Adds to a fixed window's count, or takes from it. Returns the new count.
    fn add(
        &self,
        rules: &ItemRules,
        key: &Bound<'_, PyAny>,
        amount: &Bound<'_, PyAny>,
        subtract: bool,
    ) -> PyResult<u64> {
        let (py, amount) = (key.py(), whole("amount", amount)?);
        let KeyHandle { clocked, store, key, .. } = self.handle_for_key(key)?;
        let (spec, mut found) = (&rules.specs[WindowKind::Fixed as usize], Outcomes::new());
        clocked.take(py, store, spec, key, if subtract { 0 } else { amount }, &mut found)?;
        let found = match subtract {
            true => outcome(
                py,
                store,
                Action::Each(&[Order::refund(&found[0], amount)]),
                &spec.rule,
                key,
                amount,
            )?,
            false => found.first().copied().unwrap_or_default(),
        };
        Ok(found.receipt.usage.count())
    }

    fn clear(&self, key: &Bound<'_, PyAny>) -> PyResult<()> {
        let (handle, any_rule) = (self.handle_for_key(key)?, &self.generation_record.0.rule);
        outcome(key.py(), handle.store, Action::Reset, any_rule, handle.key, 0).map(drop)
    }

    /// Forgets every key. Returns how many were in use, if that is known.
    fn reset(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let clocked = self.clocked.get();
        if clocked.shared.is_some() {
            let (store, _) = clocked.read_clock(py)?;
            // The step is random, so that no generation repeats even if the record is lost.
            let step = Digest::random().0 % (1 << 24) + 1;
            return self.sync_generation(py, store, Action::Take, step).map(|()| None);
        }
        self.generation.fetch_add(1, Relaxed);
        snapshot::forget_all(py, clocked).map(Some)
    }

    fn snapshot(&self, py: Python<'_>) -> PyResult<Snapshot> {
        snapshot::take(py, self.clocked.get(), self.root, self.generation.load(Relaxed))
    }

    /// Makes strategies call the `Storage` object's methods from now on.
    fn disable_direct_calls(&self) {
        self.direct.store(false, Relaxed);
    }
}
