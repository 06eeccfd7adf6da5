//! `Limiter`: each method is a thin layer over the store's one call.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use pyo3::{PyTraverseError, PyVisit};

use super::args::{self, Tokens, wrong_type};
use super::decision::Decision;
use super::key;
use super::reservation::Reservation;
use super::store::{Options, PyStore};
use crate::claim::Claim;
use crate::key::{Digest, Key};
use crate::rate;
use crate::rule::Rule;
use crate::store::{Action, Charge, Outcomes, Report};

type AnyKey<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// Limits each key to a rate, such as "100/minute" or "10/second; 10k/month".
#[pyclass(frozen, subclass, weakref, module = "sluicegate")]
pub struct Limiter {
    pub store: PyStore,
    pub rules: Arc<[Rule]>,
    pub digest: Digest,
    no_key: Digest,
    keep_gil: bool,
    has_slots: bool,
    aio: OnceLock<Py<PyAny>>,
}

impl Limiter {
    pub fn with_rules(
        py: Python<'_>,
        rules: Vec<Rule>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Limiter> {
        let options = Options::read(options)?;
        if options.name.is_none() && options.needs_name()? {
            return Err(PyValueError::new_err(
                "a limiter on a store outside this process needs name=, by which other processes find it",
            ));
        }
        let store = PyStore::open(py, &options)?;
        let digest =
            store.store.limit_digest(&Key::text(options.name.unwrap_or_default().into_bytes()));
        Ok(Limiter {
            store,
            has_slots: rate::has_slots(&rules),
            rules: rules.into(),
            digest,
            no_key: digest.of(&Key::ABSENT),
            keep_gil: options.keep_gil,
            aio: OnceLock::new(),
        })
    }

    #[inline(always)]
    pub fn digest_of(&self, key: AnyKey) -> PyResult<Digest> {
        match key {
            Some(key) => key::digest(self.digest, key),
            None => Ok(self.no_key),
        }
    }

    #[inline(always)]
    fn check_slots(&self, action: Action) -> PyResult<()> {
        match self.has_slots && matches!(action, Action::Take) {
            true => Err(PyValueError::new_err(
                "a concurrency rule needs `with limiter.reserve():`, so that its slot is freed again",
            )),
            false => Ok(()),
        }
    }

    #[inline(always)]
    fn apply(
        &self,
        py: Python<'_>,
        action: Action,
        tokens: u64,
        key: Digest,
        report: &mut impl Report,
    ) -> PyResult<bool> {
        self.check_slots(action)?;
        self.store.apply(
            py,
            self.keep_gil,
            action,
            &[Charge { rules: &self.rules, key, tokens }],
            report,
        )
    }

    /// One copy of the fastest path serves every method that returns a bool.
    #[inline(never)]
    fn take(&self, py: Python<'_>, tokens: u64, key: AnyKey) -> PyResult<bool> {
        self.apply(py, Action::Take, tokens, self.digest_of(key)?, &mut ())
    }

    #[inline(never)]
    fn decision(
        &self,
        py: Python<'_>,
        action: Action,
        tokens: u64,
        key: AnyKey,
    ) -> PyResult<Decision> {
        let (key, mut outcomes) = (self.digest_of(key)?, Outcomes::new());
        self.apply(py, action, tokens, key, &mut outcomes)?;
        Ok(Decision::new(outcomes.rules(key, &self.rules), &outcomes))
    }
}

#[pymethods]
impl Limiter {
    #[new]
    #[pyo3(signature = (rate, *, algorithm=None, **options))]
    fn new(
        rate: &Bound<'_, PyAny>,
        algorithm: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        Limiter::with_rules(rate.py(), args::rules(rate, algorithm)?, options)
    }

    /// Spends the tokens if they fit, and says whether they did.
    #[pyo3(
        signature = (tokens=Tokens(None), key=None, *, tokens_to_consume=Tokens(None)),
        text_signature = "($self, tokens=1, key=None, *, tokens_to_consume=1)"
    )]
    fn consume(
        &self,
        py: Python<'_>,
        tokens: Tokens,
        key: AnyKey,
        tokens_to_consume: Tokens,
    ) -> PyResult<bool> {
        match (tokens.0, tokens_to_consume.0) {
            (Some(_), Some(_)) => {
                Err(PyTypeError::new_err("pass tokens or tokens_to_consume, not both"))
            }
            (one, other) => self.take(py, one.or(other).unwrap_or(1), key),
        }
    }

    /// Spends one token for this key if it fits, and says whether it did.
    #[pyo3(signature = (key=None))]
    fn allow(&self, py: Python<'_>, key: AnyKey) -> PyResult<bool> {
        self.take(py, 1, key)
    }

    /// The same as `allow`.
    #[pyo3(signature = (key=None))]
    fn is_allowed(&self, py: Python<'_>, key: AnyKey) -> PyResult<bool> {
        self.take(py, 1, key)
    }

    /// `consume` for each key in turn. If any key is invalid, nothing is spent.
    #[pyo3(signature = (keys, tokens=Tokens(None)), text_signature = "($self, keys, tokens=1)")]
    fn consume_many<'py>(
        &self,
        keys: &Bound<'py, PyAny>,
        tokens: Tokens,
    ) -> PyResult<Bound<'py, PyList>> {
        let py = keys.py();
        self.check_slots(Action::Take)?;
        let mut digests = Vec::new();
        if let Ok(keys) = keys.cast_exact::<PyList>() {
            digests.reserve(keys.len());
            for key in keys {
                digests.push(key::digest(self.digest, &key)?);
            }
        } else if keys.is_instance_of::<PyString>() || keys.is_instance_of::<PyBytes>() {
            return Err(wrong_type("keys", "a collection of keys", keys));
        } else {
            for key in keys.try_iter()? {
                digests.push(key::digest(self.digest, &key?)?);
            }
        }
        self.store.read_clock(py)?;
        let store = &self.store.store;
        let fits =
            self.store.wait_for(py, || store.take_each(&self.rules, &digests, tokens.or_one()))?;
        self.store.log_notices(py)?;
        PyList::new(py, fits?)
    }

    /// `consume`, with the details.
    #[pyo3(signature = (tokens=Tokens(None), key=None), text_signature = "($self, tokens=1, key=None)")]
    fn decide(&self, py: Python<'_>, tokens: Tokens, key: AnyKey) -> PyResult<Decision> {
        self.decision(py, Action::Take, tokens.or_one(), key)
    }

    /// Says whether the tokens would fit, and what is there now. Spends nothing.
    #[pyo3(signature = (tokens=Tokens(None), key=None), text_signature = "($self, tokens=1, key=None)")]
    fn peek(&self, py: Python<'_>, tokens: Tokens, key: AnyKey) -> PyResult<Decision> {
        self.decision(py, Action::Peek, tokens.or_one(), key)
    }

    /// Takes the tokens, and any concurrency slot, or raises `RateLimitExceeded`.
    #[pyo3(signature = (tokens=Tokens(None), key=None, timeout=Some(0.0)), text_signature = "($self, tokens=1, key=None, timeout=0)")]
    fn reserve(
        &self,
        py: Python<'_>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Option<f64>,
    ) -> PyResult<Reservation> {
        if timeout != Some(0.0) {
            return Err(PyValueError::new_err("timeout must be 0: a reservation does not wait"));
        }
        let claim = Claim::new(self.rules.clone(), self.digest_of(key)?, tokens.or_one());
        Reservation::take(py, &self.store, claim)
    }

    /// Forgets this key's usage.
    #[pyo3(signature = (key=None))]
    fn reset(&self, py: Python<'_>, key: AnyKey) -> PyResult<()> {
        self.decision(py, Action::Reset, 0, key).map(drop)
    }

    /// Gives one key its own rate in every process, keeping its usage. `None` ends that.
    #[pyo3(name = "override", signature = (key, rate))]
    fn override_rate(&self, py: Python<'_>, key: AnyKey, rate: AnyKey) -> PyResult<()> {
        let rules = rate.map(|rate| args::rules(rate, None)).transpose()?.unwrap_or_default();
        if rate::has_slots(&rules) && !self.has_slots {
            return Err(PyValueError::new_err(
                "an override can have a concurrency rule only where the limiter's own rate has one",
            ));
        }
        self.decision(py, Action::Override(&rate::text(&rules)), 0, key).map(drop)
    }

    /// The same methods as coroutines.
    #[getter]
    fn aio(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        if let Some(aio) = self.aio.get() {
            return Ok(aio);
        }
        // Getting the GIL back can take a whole switch interval, for which the loop would stand still.
        let (store, rules) = (self.store.clone_ref(py), self.rules.clone());
        let keeping_gil = Limiter { store, rules, keep_gil: true, aio: OnceLock::new(), ..*self };
        let aio = py
            .import("sluicegate._aio")?
            .call_method1("AsyncLimiter", (keeping_gil, self.store.is_remote()))?;
        Ok(self.aio.get_or_init(|| aio.unbind()))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        Ok(format!("<{} {}>", this.get_type().name()?, rate::text(&this.get().rules)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.aio.get())?;
        self.store.traverse(visit)
    }
}
