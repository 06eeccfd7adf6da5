//! One bucket or window, for aiolimiter, ratelimit and token-bucket.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use super::counters::measure;
use super::ledger::{Ledger, Measure, outcome};
use crate::clock::Micros;
use crate::key::{Digest, Key};
use crate::python::clock::to_seconds;
use crate::python::key;
use crate::rule::{Kind, Rule, whole_parts};
use crate::store::{Action, Order};

type Optional<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct Meter {
    ledger: Py<Ledger>,
    measure: Arc<Measure>,
    no_key: Digest,
}

impl Meter {
    pub fn new(ledger: &Bound<'_, Ledger>, measure: Arc<Measure>) -> Meter {
        let no_key = ledger.get().root.of(&Key::ABSENT);
        Meter { ledger: ledger.clone().unbind(), measure, no_key }
    }

    /// An amount that is negative or not a number never fits.
    #[inline(always)]
    fn locate(&self, amount: f64, key: Optional) -> PyResult<(Digest, u64)> {
        let key = key.map_or(Ok(self.no_key), |key| key::digest(self.ledger.get().root, key))?;
        Ok((key, if amount >= 0.0 { whole_parts(amount, self.measure.parts) } else { u64::MAX }))
    }
}

#[pymethods]
impl Meter {
    #[staticmethod]
    fn bucket(ledger: &Bound<'_, Ledger>, capacity: f64, per_second: f64) -> PyResult<Meter> {
        let (mut rule, parts) =
            Rule::fine_bucket(capacity, per_second).map_err(PyValueError::new_err)?;
        // Usage that was counted in other parts means nothing to this bucket.
        rule.id = parts << 12 | rule.kind as u64;
        let lifetime = rule.limit as f64 * rule.refill.period as f64 / rule.refill.tokens as f64;
        let measure = Measure { rule, parts, lifetime: lifetime.ceil() as Micros };
        Ok(Meter::new(ledger, Arc::new(measure)))
    }

    /// If no window is open, one opens now.
    #[staticmethod]
    fn window(ledger: &Bound<'_, Ledger>, calls: u64, seconds: f64) -> PyResult<Meter> {
        let measure = measure(Kind::HitCounter, calls, (seconds * 1e6).round() as Micros)?;
        let (py, meter) = (ledger.py(), Meter::new(ledger, measure));
        let (store, _) = ledger.get().tick(py)?;
        let apply = |action| outcome(py, store, action, &meter.measure.rule, meter.no_key, 1);
        apply(Action::Each(&[Order::refund(&apply(Action::Take)?, 1)]))?;
        Ok(meter)
    }

    /// Spends `amount` if it fits. Without `now`, it reads the clock.
    #[pyo3(signature = (amount=1.0, now=None, key=None))]
    fn take(&self, py: Python<'_>, amount: f64, now: Optional, key: Optional) -> PyResult<bool> {
        let (ledger, (key, parts)) = (self.ledger.get(), self.locate(amount, key)?);
        match now {
            Some(now) => ledger.set_time(now)?,
            None => drop(ledger.tick(py)?),
        }
        ledger.take(py, &ledger.told, &self.measure, key, parts, &mut ())
    }

    /// The seconds until `amount` fits, and the tokens left. Without `now`, as of the last call.
    #[pyo3(signature = (amount=1.0, now=None, key=None))]
    fn peek(
        &self,
        py: Python<'_>,
        amount: f64,
        now: Optional,
        key: Optional,
    ) -> PyResult<(f64, f64)> {
        let (ledger, (key, parts)) = (self.ledger.get(), self.locate(amount, key)?);
        now.map_or(Ok(()), |now| ledger.set_time(now))?;
        let found = outcome(py, &ledger.told, Action::Peek, &self.measure.rule, key, parts)?;
        Ok((to_seconds(found.retry_after), found.remaining as f64 / self.measure.parts as f64))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.ledger)
    }
}

/// The base of token-bucket's `Limiter`. With no meter it calls `self._ask_storage`.
#[pyclass(subclass, module = "sluicegate.compat._native")]
pub struct Consumer(Option<Py<Meter>>);

#[pymethods]
impl Consumer {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Consumer(None)
    }

    fn _bind(&mut self, meter: Py<Meter>) {
        self.0 = Some(meter);
    }

    /// Takes the tokens from this key's bucket if they are all there, and says whether it did.
    #[pyo3(signature = (key, num_tokens=1.0), text_signature = "($self, key, num_tokens=1)")]
    fn consume(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>, num_tokens: f64) -> PyResult<bool> {
        if key.is_none() {
            return Err(PyTypeError::new_err("key must be a string or bytes, not None"));
        } else if !key.is_truthy()? {
            return Err(PyValueError::new_err("key must not be empty"));
        } else if !(1.0..).contains(&num_tokens) {
            return Err(PyValueError::new_err(format!(
                "num_tokens must be >= 1, not {num_tokens}"
            )));
        }
        match &this.try_borrow()?.0 {
            Some(meter) => meter.get().take(this.py(), num_tokens, None, Some(key)),
            None => this.call_method1("_ask_storage", (key, num_tokens))?.is_truthy(),
        }
    }
}
