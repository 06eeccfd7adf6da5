//! Limiters with textbook constructors.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};

use super::args::{number, seconds, shown, whole};
use super::limiter::{Arguments, Limiter};
use crate::clock::{Micros, SECOND};
use crate::rule::{Kind, Rule};

type Value<'a, 'py> = &'a Bound<'py, PyAny>;
type Named<'a, 'py> = (&'static str, Value<'a, 'py>);
type Options<'a, 'py> = &'a Bound<'py, PyDict>;

fn limiter(
    rule: Result<Rule, String>,
    given: [Named; 2],
    keyword: Option<(&'static str, Bound<PyAny>)>,
    options: Option<Options>,
) -> PyResult<PyClassInitializer<Limiter>> {
    let rule = rule.map_err(|why| {
        let given = given.map(|(name, value)| format!("{name}={}", shown(value)));
        PyValueError::new_err(format!("invalid {}: {why}", given.join(", ")))
    })?;
    let arguments = Arguments { positional: &given.map(|(_, value)| value), keyword };
    Ok(Limiter::with_rules(vec![rule], arguments, options)?.into())
}

fn bucket(
    kind: Kind,
    capacity: Named,
    rate: Named,
    options: Option<Options>,
) -> PyResult<PyClassInitializer<Limiter>> {
    let holds = whole(capacity.0, capacity.1)?;
    let per_second = number(rate.0, "a number of tokens a second", rate.1)?;
    let text = format!("{per_second}/second burst {holds}");
    limiter(Rule::bucket(kind, holds, per_second, SECOND, text), [capacity, rate], None, options)
}

fn window(
    kind: Kind,
    size: Value,
    max_requests: Value,
    options: Option<Options>,
) -> PyResult<PyClassInitializer<Limiter>> {
    let (span, amount) = (seconds("window_size", size)?, whole("max_requests", max_requests)?);
    let rule = Rule::new(kind, amount, (span * 1e6).round() as Micros, format!("{amount}/{span}s"));
    let weighted = || ("weighted", PyBool::new(size.py(), true).to_owned().into_any());
    let keyword = (kind == Kind::WeightedCounter).then(weighted);
    limiter(rule, [("window_size", size), ("max_requests", max_requests)], keyword, options)
}

/// The one that was given, of two spellings of an argument.
fn either<'a, 'py>(
    names: [&'static str; 2],
    values: [Option<Value<'a, 'py>>; 2],
) -> PyResult<Named<'a, 'py>> {
    match values {
        [Some(value), None] => Ok((names[0], value)),
        [None, Some(value)] => Ok((names[1], value)),
        _ => Err(PyTypeError::new_err(format!(
            "TokenBucket needs {} or {}, and not both",
            names[0], names[1]
        ))),
    }
}

/// Holds `capacity` tokens, starts full, and gets `refill_rate` back each second.
#[pyclass(frozen, subclass, extends = Limiter, module = "sluicegate")]
pub struct TokenBucket;

#[pymethods]
impl TokenBucket {
    #[new]
    #[pyo3(signature = (capacity=None, refill_rate=None, *, bucket_size=None, fill_rate=None, **options))]
    fn new<'py>(
        capacity: Option<Value<'_, 'py>>,
        refill_rate: Option<Value<'_, 'py>>,
        bucket_size: Option<Value<'_, 'py>>,
        fill_rate: Option<Value<'_, 'py>>,
        options: Option<Options>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let capacity = either(["capacity", "bucket_size"], [capacity, bucket_size])?;
        let rate = either(["refill_rate", "fill_rate"], [refill_rate, fill_rate])?;
        Ok(bucket(Kind::TokenBucket, capacity, rate, options)?.add_subclass(Self))
    }
}

/// A token bucket that is kept in Redis under `bucket_key`, through a redis-py client or a URL.
#[pyclass(frozen, subclass, extends = Limiter, module = "sluicegate")]
pub struct RedisTokenBucket;

#[pymethods]
impl RedisTokenBucket {
    #[new]
    #[pyo3(signature = (redis_client, bucket_key, capacity, fill_rate, **options))]
    fn new(
        redis_client: Value,
        bucket_key: Value,
        capacity: Value,
        fill_rate: Value,
        options: Option<Options>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let options =
            options.map_or_else(|| Ok(PyDict::new(bucket_key.py())), PyDictMethods::copy)?;
        for (option, argument, value) in
            [("store", "redis_client", redis_client), ("name", "bucket_key", bucket_key)]
        {
            if value.is_none() || options.contains(option)? {
                return Err(PyTypeError::new_err(format!(
                    "RedisTokenBucket needs {argument}, in place of {option}="
                )));
            }
            options.set_item(option, value)?;
        }
        Ok(bucket(
            Kind::TokenBucket,
            ("capacity", capacity),
            ("fill_rate", fill_rate),
            Some(&options),
        )?
        .add_subclass(Self))
    }
}

/// Holds `capacity` requests, starts empty, and lets `leak_rate` out each second.
#[pyclass(frozen, subclass, extends = Limiter, module = "sluicegate")]
pub struct LeakyBucket;

#[pymethods]
impl LeakyBucket {
    #[new]
    #[pyo3(signature = (capacity, leak_rate, **options))]
    fn new(
        capacity: Value,
        leak_rate: Value,
        options: Option<Options>,
    ) -> PyResult<PyClassInitializer<Self>> {
        Ok(bucket(Kind::LeakyBucket, ("capacity", capacity), ("leak_rate", leak_rate), options)?
            .add_subclass(Self))
    }
}

/// Admits `max_requests` in each window. Windows are aligned to the Unix epoch.
#[pyclass(frozen, subclass, extends = Limiter, module = "sluicegate")]
pub struct FixedWindow;

#[pymethods]
impl FixedWindow {
    #[new]
    #[pyo3(signature = (window_size, max_requests, **options))]
    fn new(
        window_size: Value,
        max_requests: Value,
        options: Option<Options>,
    ) -> PyResult<PyClassInitializer<Self>> {
        Ok(window(Kind::FixedWindow, window_size, max_requests, options)?.add_subclass(Self))
    }
}

/// A sliding window in about 60 counters, or an estimate from two if `weighted`.
#[pyclass(frozen, subclass, extends = Limiter, module = "sluicegate")]
pub struct SlidingWindowCounter;

#[pymethods]
impl SlidingWindowCounter {
    #[new]
    #[pyo3(signature = (window_size, max_requests, *, weighted=false, **options))]
    fn new(
        window_size: Value,
        max_requests: Value,
        weighted: bool,
        options: Option<Options>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let kind = if weighted { Kind::WeightedCounter } else { Kind::SlidingCounter };
        Ok(window(kind, window_size, max_requests, options)?.add_subclass(Self))
    }
}

/// Admits at most `max_requests` in any span of `window_size`.
#[pyclass(frozen, subclass, extends = Limiter, module = "sluicegate")]
pub struct SlidingWindowLog;

#[pymethods]
impl SlidingWindowLog {
    #[new]
    #[pyo3(signature = (window_size, max_requests, **options))]
    fn new(
        window_size: Value,
        max_requests: Value,
        options: Option<Options>,
    ) -> PyResult<PyClassInitializer<Self>> {
        Ok(window(Kind::SlidingLog, window_size, max_requests, options)?.add_subclass(Self))
    }
}
