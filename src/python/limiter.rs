//! `Limiter`: each method is a thin layer over the store's one call.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::args::{self, Timeout, Tokens, wrong_type};
use super::decision::Decision;
use super::host::{self, testing};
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
    /// A test may put another in its place, so all but the raw entries go through `store`.
    pub own_store: PyStore,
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
    /// What it was made from, for making copies.
    arguments: Py<PyTuple>,
    keywords: Option<Py<PyDict>>,
}

/// A limiter's own store, or a test's.
pub enum StoreInUse<'a> {
    Own(&'a PyStore),
    OfATest(Box<PyStore>),
}

impl Deref for StoreInUse<'_> {
    type Target = PyStore;

    #[inline(always)]
    fn deref(&self) -> &PyStore {
        match self {
            StoreInUse::Own(store) => store,
            StoreInUse::OfATest(store) => store,
        }
    }
}

/// How a class's `__new__` was called, apart from the options that all limiters take.
pub struct Arguments<'a, 'py> {
    pub positional: &'a [&'a Bound<'py, PyAny>],
    pub keyword: Option<(&'static str, Bound<'py, PyAny>)>,
}

impl Limiter {
    pub fn with_rules(
        rules: Vec<Rule>,
        given: Arguments,
        keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Limiter> {
        let (py, options) = (given.positional[0].py(), Options::read(keywords)?);
        let (backend, digest) = host::place(py, &options, &rules)?;
        let store = PyStore::over(py, backend, &options)?;
        let mut keywords = keywords.map(|keywords| keywords.clone().unbind());
        if let Some((name, value)) = given.keyword {
            keywords
                .get_or_insert_with(|| PyDict::new(py).unbind())
                .bind(py)
                .set_item(name, value)?;
        }
        let has_slots = rate::has_slots(&rules);
        Ok(Limiter {
            takes_locally: store.needs_no_python() && !has_slots,
            own_store: store,
            has_slots,
            entered: has_slots.then(|| PyList::empty(py).unbind()),
            rules: rules.into(),
            digest,
            no_key: digest.of(&Key::ABSENT),
            keep_gil: options.keep_gil,
            aio: OnceLock::new(),
            arguments: PyTuple::new(py, given.positional)?.unbind(),
            keywords,
        })
    }

    /// A limiter with the same usage, for a caller to adjust. It cannot hold slots in a `with`.
    pub fn twin(&self, py: Python<'_>) -> Limiter {
        Limiter {
            own_store: self.own_store.clone_ref(py),
            rules: self.rules.clone(),
            entered: None,
            aio: OnceLock::new(),
            arguments: self.arguments.clone_ref(py),
            keywords: self.keywords.as_ref().map(|keywords| keywords.clone_ref(py)),
            ..*self
        }
    }

    #[inline(always)]
    pub fn store(&self, py: Python<'_>) -> StoreInUse<'_> {
        let of_a_test = || testing::store_in_place_of(py, &self.own_store, self.digest);
        match testing::is_on().then(of_a_test).flatten() {
            Some(store) => StoreInUse::OfATest(store),
            None => StoreInUse::Own(&self.own_store),
        }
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
        self.store(py).apply(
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
        self.own_store.store.try_take_locally(Charge { rules: &self.rules, key, tokens })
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
        Bound::new(py, Waiter::new(py, &self.store(py), claim, is_reserving))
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
        let keyword = algorithm.map(|algorithm| ("algorithm", algorithm.clone()));
        let given = Arguments { positional: &[rate], keyword };
        Limiter::with_rules(args::rules(rate, algorithm)?, given, options)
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
        let store = &*self.store(py);
        store.read_clock(py)?;
        let fits =
            store.wait_for(py, || store.store.take_each(&self.rules, &digests, tokens.or_one()))?;
        store.log_notices(py)?;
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
            return Reservation::take(py, &self.store(py), self.claim(tokens, key)?);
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
        if !self.own_store.is_remote() && self.passes_at_once(py, tokens.or_one(), key)? {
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

    fn __aenter__(this: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Limiter::aio(this)?.call_method0(this.py(), intern!(this.py(), "__aenter__"))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        Limiter::aio(this)?.call_method0(this.py(), intern!(this.py(), "__aexit__"))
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
        self.store(py).change(py, Action::Reset, self.digest_of(key)?)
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
        self.store(py).change(py, action, self.digest_of(key)?)
    }

    /// The same methods as coroutines.
    #[getter]
    fn aio<'a>(this: &'a Bound<'_, Self>) -> PyResult<&'a Py<PyAny>> {
        let (py, limiter) = (this.py(), this.get());
        if let Some(aio) = limiter.aio.get() {
            return Ok(aio);
        }
        // Getting the GIL back can take a whole switch interval, for which the loop would stand
        // still.
        let keeping_gil = Limiter { keep_gil: true, ..limiter.twin(py) };
        let arguments =
            (keeping_gil, this.get_type(), limiter.own_store.is_remote(), limiter.has_slots);
        let aio = py.import("sluicegate._aio")?.call_method1("AsyncLimiter", arguments)?;
        Ok(limiter.aio.get_or_init(|| aio.unbind()))
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        host::reduce(this)
    }

    /// The arguments and keywords that it was made from.
    fn _made_from(&self) -> (&Py<PyTuple>, Option<&Py<PyDict>>) {
        (&self.arguments, self.keywords.as_ref())
    }

    /// Its digest, and the program's file that has its usage, if one does. From now on a copy in
    /// this process can find it by that digest.
    fn _whereabouts(&self, py: Python<'_>) -> PyResult<((u64, u64), Option<String>)> {
        let file = host::prepare_to_copy(py, &self.own_store.store.backend, self.digest)?;
        Ok(((self.digest.0, self.digest.1), file))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        Ok(format!("<{} {}>", this.get_type().name()?, rate::text(&this.get().rules)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.aio.get())?;
        visit.call(&self.entered)?;
        visit.call(&self.arguments)?;
        visit.call(&self.keywords)?;
        self.own_store.traverse(visit)
    }
}
