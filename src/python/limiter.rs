//! `Limiter`: each method is a thin layer over the store's one call.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit, intern};

use super::args::{self, Timeout, Tokens, wrong_type};
use super::decision::Decision;
use super::host::{self, testing};
use super::invoke::Invoke;
use super::options::Options;
use super::reservation::{Reservation, Returns};
use super::store::{PyStore, log_notices};
use super::task::{Object, finish};
use super::{hooks, key};
use crate::admission::{Admission, Budget, Claim, queue};
use crate::clock::NEVER;
use crate::key::{Digest, Key};
use crate::rate;
use crate::rule::{Kind, Rule};
use crate::store::{Action, Charge, Command, Outcomes, Report};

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
    /// The slots of the `with` blocks in progress. Any block frees the last, and those that a
    /// fallback granted are put there, so that the store counts as many of the blocks as it can.
    entered: Option<Py<PyList>>,
    aio: OnceLock<Py<PyAny>>,
    own_budget: OnceLock<Arc<Budget>>,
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
            takes_locally: store.clocks.is_empty() && !store.is_remote() && !has_slots,
            own_store: store,
            has_slots,
            entered: has_slots.then(|| PyList::empty(py).unbind()),
            rules: rules.into(),
            digest,
            no_key: digest.of(&Key::ABSENT),
            keep_gil: options.keep_gil,
            aio: OnceLock::new(),
            own_budget: OnceLock::new(),
            arguments: PyTuple::new(py, given.positional)?.unbind(),
            keywords,
        })
    }

    /// A limiter with the same usage, for `aio` to call. Getting the GIL back can take a whole
    /// switch interval, for which the loop would stand still, so this one keeps it.
    fn for_a_loop(&self, py: Python<'_>) -> Limiter {
        Limiter {
            keep_gil: true,
            own_store: self.own_store.clone_ref(py),
            rules: self.rules.clone(),
            entered: None,
            aio: OnceLock::new(),
            own_budget: OnceLock::new(),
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

    /// Tries for the tokens, unless that could jump a queue or would wait for the network.
    #[inline(always)]
    fn passes_at_once(&self, py: Python<'_>, tokens: u64, key: AnyKey) -> PyResult<bool> {
        let may_try = !queue::any()
            && !self.own_store.is_remote()
            && self.rules[0].algorithm != Kind::LeakyBucket;
        Ok(may_try && self.take(py, tokens, key)?)
    }

    pub fn budget(&self, py: Python<'_>) -> Arc<Budget> {
        let new = |store: &PyStore| Arc::new(Budget::new(store.store.clone(), self.digest));
        match self.store(py) {
            StoreInUse::Own(store) => self.own_budget.get_or_init(|| new(store)).clone(),
            StoreInUse::OfATest(store) => new(&store),
        }
    }

    fn claim(&self, py: Python<'_>, tokens: Tokens, key: AnyKey) -> PyResult<Claim> {
        Ok(Claim::new(self.budget(py), self.rules.clone(), self.digest_of(key)?, tokens.or_one()))
    }

    #[inline(never)]
    fn start<'py>(
        &self,
        py: Python<'py>,
        admission: Admission,
        returns: Returns,
    ) -> PyResult<Object<'py>> {
        returns.start(py, admission, self.own_store.clocks.clone_ref(py))
    }

    #[inline(always)]
    fn start_waiting<'py>(
        &self,
        py: Python<'py>,
        (tokens, key, timeout): (Tokens, AnyKey, Timeout),
        returns: Returns,
    ) -> PyResult<Object<'py>> {
        self.check_slots(Action::Take)?;
        if self.passes_at_once(py, tokens.or_one(), key)? {
            return true.into_bound_py_any(py);
        }
        self.start(
            py,
            Admission::of(self.claim(py, tokens, key)?.waiting_up_to(timeout.0)),
            returns,
        )
    }

    fn start_command<'py>(
        &self,
        py: Python<'py>,
        (tokens, key): (Tokens, AnyKey),
        command: Command,
        returns: Returns,
    ) -> PyResult<Object<'py>> {
        self.start(py, Admission::of_command(self.claim(py, tokens, key)?, command), returns)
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
        self.take(py, Limiter::_tokens_of(tokens, tokens_to_consume)?, key)
    }

    #[staticmethod]
    #[pyo3(signature = (tokens=Tokens(None), *, tokens_to_consume=Tokens(None)), text_signature = "(tokens=1, *, tokens_to_consume=1)")]
    fn _tokens_of(tokens: Tokens, tokens_to_consume: Tokens) -> PyResult<u64> {
        match (tokens.0, tokens_to_consume.0) {
            (Some(_), Some(_)) => {
                Err(PyTypeError::new_err("pass tokens or tokens_to_consume, not both"))
            }
            (one, other) => Ok(one.or(other).unwrap_or(1)),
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
        let (store, tokens) = (&*self.store(py), tokens.or_one());
        store.clocks.read(py)?;
        let fits = match store.is_remote() {
            true => (store.store)
                .take_each_remotely(&self.rules, &digests, tokens, |all| store.apply_all(py, all)),
            false => Ok(py.detach(|| store.store.take_each(&self.rules, &digests, tokens))?),
        };
        log_notices(py, &store.store)?;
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
    fn acquire<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<Object<'py>> {
        finish(self._start_acquiring(py, tokens, key, timeout)?)
    }

    /// Takes the tokens and any slot, waiting up to `timeout`, or raises `RateLimitExceeded`.
    #[pyo3(signature = (tokens=Tokens(None), key=None, timeout=Timeout(0)), text_signature = "($self, tokens=1, key=None, timeout=0)")]
    fn reserve<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<Object<'py>> {
        finish(self._start_reserving(py, tokens, key, timeout)?)
    }

    fn __enter__(&self, py: Python<'_>) -> PyResult<()> {
        let result = finish(self._start_entering(py)?)?;
        let Some(entered) = self.entered.as_ref().map(|it| it.bind(py)) else { return Ok(()) };
        match result.cast::<Reservation>()?.try_borrow()?.decision().degraded {
            true => entered.append(&result),
            false => entered.insert(0, &result),
        }
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let Some(entered) = &self.entered else { return Ok(()) };
        Reservation::release(entered.bind(py).invoke_method("pop", ())?.cast()?)
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Limiter::aio(this)?.bind(this.py()).invoke_method(intern!(this.py(), "__aenter__"), ())
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        _exception: &Bound<'_, PyTuple>,
    ) -> PyResult<Object<'py>> {
        Limiter::aio(this)?.bind(this.py()).invoke_method(intern!(this.py(), "__aexit__"), ())
    }

    /// Makes each call of a function wait for one token.
    #[pyo3(signature = (function, /))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        function: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        hooks::call(this.py(), "decorate", (this, function))
    }

    /// Forgets this key's usage.
    #[pyo3(signature = (key=None))]
    fn reset(&self, py: Python<'_>, key: AnyKey) -> PyResult<()> {
        finish(self._start_resetting(py, key)?).map(drop)
    }

    /// Gives one key its own rate in every process, keeping its usage. `None` ends that.
    #[pyo3(name = "override", signature = (key, rate))]
    fn override_rate(&self, py: Python<'_>, key: AnyKey, rate: AnyKey) -> PyResult<()> {
        finish(self._start_overriding(py, key, rate)?).map(drop)
    }

    // Each of these returns its result if that needs no waiting, and else a `Task`.

    fn _start_taking<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
    ) -> PyResult<Object<'py>> {
        self.check_slots(Action::Take)?;
        self.start(py, Admission::of(self.claim(py, tokens, key)?), Returns::Bool)
    }

    fn _start_deciding<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
    ) -> PyResult<Object<'py>> {
        self.check_slots(Action::Take)?;
        self.start(py, Admission::of(self.claim(py, tokens, key)?), Returns::Decision)
    }

    fn _start_peeking<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
    ) -> PyResult<Object<'py>> {
        self.start_command(py, (tokens, key), Command::Peek, Returns::Decision)
    }

    fn _start_acquiring<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<Object<'py>> {
        self.start_waiting(py, (tokens, key, timeout), Returns::Acquired)
    }

    fn _start_reserving<'py>(
        &self,
        py: Python<'py>,
        tokens: Tokens,
        key: AnyKey,
        timeout: Timeout,
    ) -> PyResult<Object<'py>> {
        let mut claim = self.claim(py, tokens, key)?;
        claim.is_refundable = true;
        let claim = if timeout.0 > 0 { claim.waiting_up_to(timeout.0) } else { claim };
        self.start(py, Admission::of(claim), Returns::Reservation)
    }

    /// The result is a `Reservation` if the rate has slots.
    fn _start_entering<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        match self.has_slots {
            true => self._start_reserving(py, Tokens(None), None, Timeout(NEVER)),
            false => self.start_waiting(py, (Tokens(None), None, Timeout(NEVER)), Returns::Entered),
        }
    }

    fn _start_resetting<'py>(&self, py: Python<'py>, key: AnyKey) -> PyResult<Object<'py>> {
        self.start_command(py, (Tokens(Some(0)), key), Command::Reset, Returns::Nothing)
    }

    fn _start_overriding<'py>(
        &self,
        py: Python<'py>,
        key: AnyKey,
        rate: AnyKey,
    ) -> PyResult<Object<'py>> {
        let rules = rate.map(|rate| args::rules(rate, None)).transpose()?.unwrap_or_default();
        if rate::has_slots(&rules) && !self.has_slots {
            return Err(PyValueError::new_err(
                "an override can have a concurrency rule only where the limiter's own rate has one",
            ));
        }
        let command = Command::Override(rate::text(&rules));
        self.start_command(py, (Tokens(Some(0)), key), command, Returns::Nothing)
    }

    /// The same methods as coroutines.
    #[getter]
    fn aio<'a>(this: &'a Bound<'_, Self>) -> PyResult<&'a Py<PyAny>> {
        let (py, limiter) = (this.py(), this.get());
        if let Some(aio) = limiter.aio.get() {
            return Ok(aio);
        }
        let arguments = (
            limiter.for_a_loop(py),
            this.get_type(),
            limiter.own_store.is_remote(),
            limiter.has_slots,
        );
        let aio = hooks::call(py, "async_limiter", arguments)?;
        Ok(limiter.aio.get_or_init(|| aio.unbind()))
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hooks::call(this.py(), "reduce_limiter", (this,))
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
        self.own_store.clocks.traverse(&visit)
    }
}
