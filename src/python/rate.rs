//! A rate that a gate has parsed.

use std::sync::Arc;

use pyo3::prelude::*;

use super::args;
use crate::metrics::adaptive::WHOLE;
use crate::rate;
use crate::rule::{DAY, Rule};
use crate::store::lock::Striped;

/// A parsed rate. Two are equal when they decide alike.
#[pyclass(frozen, eq, module = "sluicegate._native")]
pub struct Rate(pub Arc<[Rule]>, Striped<Option<Scaled>>);

/// The last scale and cost that an adaptive gate asked for, and the rules for them.
type Scaled = ((u64, u64), Arc<[Rule]>);

impl Rate {
    /// Its rules at `scale` parts of `WHOLE`, under which `tokens` can still fit.
    pub fn scaled(&self, scale: u64, tokens: u64) -> Arc<[Rule]> {
        self.1.with(|last| match last {
            Some((asked, rules)) if *asked == (scale, tokens) => rules.clone(),
            _ => {
                let share = scale as f64 / WHOLE as f64;
                let rules = self.0.iter().map(|rule| rule.scaled(share, tokens)).collect();
                last.insert(((scale, tokens), rules)).1.clone()
            }
        })
    }
}

impl PartialEq for Rate {
    fn eq(&self, other: &Rate) -> bool {
        self.0.len() == other.0.len() && self.0.iter().all(|rule| other.0.contains(rule))
    }
}

#[pymethods]
impl Rate {
    #[new]
    #[pyo3(signature = (rate, algorithm=None))]
    fn new(rate: &Bound<'_, PyAny>, algorithm: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Rate(args::rules(rate, algorithm)?.into(), Striped::default()))
    }

    pub fn __str__(&self) -> String {
        rate::text(&self.0)
    }

    #[getter]
    pub fn has_slots(&self) -> bool {
        rate::has_slots(&self.0)
    }

    /// Whether a rule spans as long as the shortest month.
    #[getter]
    fn outlasts_deploys(&self) -> bool {
        self.0.iter().any(|rule| rule.span >= 28 * DAY)
    }
}
