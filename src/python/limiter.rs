//! `Limiter`: each method is a thin layer over the store's one call.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::args::{self, Timeout, Tokens, wrong_type};
use super::decision::Decision;
use super::key;
use super::options::Options;
use super::reservation::Reservation;
use super::store::PyStore;
use super::waiter::Waiter;
use crate::claim::Claim;
use crate::clock::NEVER;
use crate::key::{Digest, Key};
use crate::rate;
use crate::rule::{Kind, Rule};
use crate::store::{Action, Charge, Outcomes, Report};
use crate::waiting::line;

type AnyKey<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// Limits each key to a rate, such as "100/minute" or "10/second; 10k/month".
#[pyclass(frozen, subclass, weakref, module = "sluicegate")]
pub struct Limiter {
    pub store: PyStore,
    pub rules: Arc<[Rule]>,
    pub digest: Digest,
    no_key: Digest,
    pub keep_gil: bool,
    has_slots: bool,
    /// Whether a take needs only the key: no slot, no server, and no clock to call.
    pub takes_locally: bool,
    /// The slots of the `with` blocks in progress. They are all alike, so any block frees any.
    entered: Option<Py<PyList>>,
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
        let has_slots = rate::has_slots(&rules);
        Ok(Limiter {
            takes_locally: store.needs_no_python() && !has_slots,
            store,
            has_slots,
            entered: has_slots.then(|| PyList::empty(py).unbind()),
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

    /// `None`, with nothing spent, if it has to wait or the key has an override.
    #[inline(always)]
    pub fn try_take_locally(&self, tokens: u64, key: Digest) -> Option<bool> {
        self.store.store.try_take_locally(Charge { rules: &self.rules, key, tokens })
    }

    #[inline(never)]
    fn take(&self, py: Python<'_>, tokens: u64, key: AnyKey) -> PyResult<bool> {
        self.apply(py, Action::Take, tokens, self.digest_of(key)?, &mut ())
    }

    /// Tries for the tokens, unless that could jump a queue.
    #[inline(always)]
    fn passes_at_once(&self, py: Python<'_>, tokens: u64, key: AnyKey) -> PyResult<bool> {
        let may_try = !line::any() && self.rules[0].algorithm != Kind::LeakyBucket;
        Ok(may_try && self.take(py, tokens, key)?)
    }

    fn claim(&self, tokens: Tokens, key: AnyKey) -> PyResult<Claim> {
        Ok(Claim::new(self.rules.clone(), self.digest_of(key)?, tokens.or_one()))
    }

    #[inline(never)]
    fn waiter<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
        is_reserving: bool,
    ) -> PyResult<Bound<'py, Waiter>> {
        if !is_reserving {
            self.check_slots(Action::Take)?;
        }
        let mut claim = self.claim(tokens, key)?;
        claim.patience = Some(timeout.0);
        Bound::new(py, Waiter::new(py, &self.store, claim, is_reserving))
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
        Ok(Decision::new(outcomes.overriding(key).unwrap_or(&self.rules), &outcomes))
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
        let digests = if let Ok(keys) = keys.cast_exact::<PyList>() {
            key::digests(self.digest, keys.iter().map(Ok))?
        } else if keys.is_instance_of::<PyString>() || keys.is_instance_of::<PyBytes>() {
            return Err(wrong_type("keys", "a collection of keys", keys));
        } else {
            key::digests(self.digest, keys.try_iter()?)?
        };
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

    /// Waits its turn, and spends the tokens. False at once if the turn lies past `timeout`.
    #[pyo3(signature = (tokens=Tokens(None), key=None, timeout=Timeout(NEVER)), text_signature = "($self, tokens=1, key=None, timeout=None)")]
    fn acquire(
        &self,
        py: Python<'_>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<bool> {
        Ok(self.passes_at_once(py, tokens.or_one(), key)?
            || Waiter::block(&self.waiter(py, tokens, key, timeout, false)?)?)
    }

    /// Takes the tokens and any slot, waiting up to `timeout`, or raises `RateLimitExceeded`.
    #[pyo3(signature = (tokens=Tokens(None), key=None, timeout=Timeout(0)), text_signature = "($self, tokens=1, key=None, timeout=0)")]
    fn reserve(
        &self,
        py: Python<'_>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<Reservation> {
        if timeout.0 == 0 {
            return Reservation::take(py, &self.store, self.claim(tokens, key)?);
        }
        let waiter = self.waiter(py, tokens, key, timeout, true)?;
        Waiter::block(&waiter)?;
        waiter.try_borrow_mut()?.reservation(py)
    }

    /// `acquire` for `aio`: `None` if it has passed at once.
    fn _acquiring<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<Option<Bound<'py, Waiter>>> {
        if !self.store.is_remote() && self.passes_at_once(py, tokens.or_one(), key)? {
            return Ok(None);
        }
        self.waiter(py, tokens, key, timeout, false).map(Some)
    }

    /// `reserve` for `aio`: `None` if it is not to wait.
    fn _reserving<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<Option<Bound<'py, Waiter>>> {
        (timeout.0 > 0).then(|| self.waiter(py, tokens, key, timeout, true)).transpose()
    }

    fn __enter__(&self, py: Python<'_>) -> PyResult<()> {
        if self.has_slots || !self.passes_at_once(py, 1, None)? {
            let waiter = self.waiter(py, Tokens(None), None, Timeout(NEVER), self.has_slots)?;
            Waiter::block(&waiter)?;
            let reservation = waiter.try_borrow_mut()?.reservation(py)?;
            if let Some(entered) = &self.entered {
                entered.bind(py).append(reservation)?;
            }
        }
        Ok(())
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let Some(entered) = &self.entered else { return Ok(()) };
        entered.call_method0(py, "pop")?.extract::<PyRefMut<Reservation>>(py)?.release(py)
    }

    fn __aenter__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.aio(py)?.call_method0(py, intern!(py, "__aenter__"))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        self.aio(py)?.call_method0(py, intern!(py, "__aexit__"))
    }

    /// Makes each call of a function wait for one token.
    #[pyo3(signature = (function, /))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        function: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("sluicegate._waiting")?.call_method1("throttled", (this, function))
    }

    /// Forgets this key's usage.
    #[pyo3(signature = (key=None))]
    fn reset(&self, py: Python<'_>, key: AnyKey) -> PyResult<()> {
        self.store.change(py, Action::Reset, self.digest_of(key)?)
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
        let action = Action::Override(&rate::text(&rules));
        self.store.change(py, action, self.digest_of(key)?)
    }

    /// The same methods as coroutines.
    #[getter]
    fn aio(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        if let Some(aio) = self.aio.get() {
            return Ok(aio);
        }
        // Getting the GIL back can take a whole switch interval, for which the loop would stand still.
        let (store, rules) = (self.store.clone_ref(py), self.rules.clone());
        let keeping_gil =
            Limiter { store, rules, keep_gil: true, entered: None, aio: OnceLock::new(), ..*self };
        let aio = py
            .import("sluicegate._aio")?
            .call_method1("AsyncLimiter", (keeping_gil, self.store.is_remote(), self.has_slots))?;
        Ok(self.aio.get_or_init(|| aio.unbind()))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        Ok(format!("<{} {}>", this.get_type().name()?, rate::text(&this.get().rules)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.aio.get())?;
        visit.call(&self.entered)?;
        self.store.traverse(visit)
    }
}
