//! One bucket or window, for aiolimiter, ratelimit and token-bucket.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use super::clocked_store::{ClockedStore, RuleSpec, outcome};
use super::counters::rule_spec;
use crate::clock::Micros;
use crate::key::{Digest, Key};
use crate::python::clock::to_seconds;
use crate::python::invoke::Invoke;
use crate::python::key;
use crate::rule::{Kind, Rule, whole_parts};
use crate::store::{Action, Order};

type Optional<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct Allowance {
    clocked: Py<ClockedStore>,
    spec: Arc<RuleSpec>,
    no_key: Digest,
}

impl Allowance {
    pub fn new(clocked: &Bound<'_, ClockedStore>, spec: Arc<RuleSpec>) -> Allowance {
        let no_key = clocked.get().root.of(&Key::ABSENT);
        Allowance { clocked: clocked.clone().unbind(), spec, no_key }
    }

    /// Returns the key's digest and the amount in parts. A negative or NaN amount never fits.
    #[inline(always)]
    fn locate(&self, amount: f64, key: Optional) -> PyResult<(Digest, u64)> {
        let key = key.map_or(Ok(self.no_key), |key| key::digest(self.clocked.get().root, key))?;
        Ok((key, if amount >= 0.0 { whole_parts(amount, self.spec.parts) } else { u64::MAX }))
    }
}

#[pymethods]
impl Allowance {
    #[staticmethod]
    fn bucket(
        clocked: &Bound<'_, ClockedStore>,
        capacity: f64,
        per_second: f64,
    ) -> PyResult<Allowance> {
        let (mut rule, parts) =
            Rule::fine_bucket(capacity, per_second).map_err(PyValueError::new_err)?;
        // Usage that was counted in other parts means nothing to this bucket.
        rule.id = parts << 12 | rule.kind as u64;
        let lifetime = rule.limit as f64 * rule.refill.period as f64 / rule.refill.tokens as f64;
        let spec = RuleSpec { rule, parts, lifetime: lifetime.ceil() as Micros };
        Ok(Allowance::new(clocked, Arc::new(spec)))
    }

    /// Makes a fixed window. If none is open yet, a hit that is refunded at once opens it now.
    #[staticmethod]
    fn window(clocked: &Bound<'_, ClockedStore>, calls: u64, seconds: f64) -> PyResult<Allowance> {
        let spec = rule_spec(Kind::HitCounter, calls, (seconds * 1e6).round() as Micros)?;
        let (py, allowance) = (clocked.py(), Allowance::new(clocked, spec));
        let (store, _) = clocked.get().read_clock(py)?;
        let apply = |action| outcome(py, store, action, &allowance.spec.rule, allowance.no_key, 1);
        apply(Action::Each(&[Order::refund(&apply(Action::Take)?, 1)]))?;
        Ok(allowance)
    }

    /// Spends `amount` if it fits. Without `now`, it reads the clock.
    #[pyo3(signature = (amount=1.0, now=None, key=None))]
    fn take(&self, py: Python<'_>, amount: f64, now: Optional, key: Optional) -> PyResult<bool> {
        let (clocked, (key, parts)) = (self.clocked.get(), self.locate(amount, key)?);
        match now {
            Some(now) => clocked.set_time(now)?,
            None => drop(clocked.read_clock(py)?),
        }
        clocked.take(py, &clocked.on_user_clock, &self.spec, key, parts, &mut ())
    }

    /// Returns the seconds until `amount` fits, and the tokens left. Without `now`, it uses the
    /// time of the last call.
    #[pyo3(signature = (amount=1.0, now=None, key=None))]
    fn peek(
        &self,
        py: Python<'_>,
        amount: f64,
        now: Optional,
        key: Optional,
    ) -> PyResult<(f64, f64)> {
        let (clocked, (key, parts)) = (self.clocked.get(), self.locate(amount, key)?);
        now.map_or(Ok(()), |now| clocked.set_time(now))?;
        let found = outcome(py, &clocked.on_user_clock, Action::Peek, &self.spec.rule, key, parts)?;
        Ok((to_seconds(found.retry_after), found.remaining as f64 / self.spec.parts as f64))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.clocked)
    }
}

/// The base of token-bucket's `Limiter`. If it is not bound, it calls `_call_storage_methods`.
#[pyclass(subclass, module = "sluicegate.compat._native")]
pub struct Consumer(Option<Py<Allowance>>);

#[pymethods]
impl Consumer {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Consumer(None)
    }

    fn _bind(&mut self, allowance: Py<Allowance>) {
        self.0 = Some(allowance);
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
            Some(allowance) => allowance.get().take(this.py(), num_tokens, None, Some(key)),
            None => this.invoke_method("_call_storage_methods", (key, num_tokens))?.is_truthy(),
        }
    }
}
