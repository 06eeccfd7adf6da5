//! What a request's client is told of its limits.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::SmallVec;

use super::{Spend, Ticket};
use crate::http::{self, Verdict};
use crate::python::response::Fields;

impl Spend {
    /// None for a shadow.
    fn verdicts(&self) -> impl Iterator<Item = Verdict<'_>> {
        let (name, rules) = (self.budget.get().name.as_deref(), self.claim.rules());
        let outcomes = if self.is_shadow() { &[][..] } else { &self.claim.outcomes };
        rules.iter().zip(outcomes).map(move |(rule, outcome)| Verdict {
            name,
            has_siblings: rules.len() > 1,
            rule,
            outcome,
        })
    }
}

impl Ticket {
    pub(super) fn verdicts(&self) -> SmallVec<[Verdict<'_>; 4]> {
        self.spends.iter().flat_map(Spend::verdicts).collect()
    }

    /// The limit that speaks for the request. Its gate's header styles and clock are used.
    fn decisive(&self) -> Option<&Spend> {
        let tightest = |spend: &&Spend| spend.verdicts().map(|verdict| verdict.slack()).min();
        self.spends.iter().filter(|spend| spend.verdicts().next().is_some()).min_by_key(tightest)
    }

    pub(super) fn refusal(&self) -> PyResult<(&Spend, Verdict<'_>)> {
        let refusal = self.decisive().zip(http::decisive(&self.verdicts()));
        refusal.ok_or_else(|| PyRuntimeError::new_err("no limit has seen this request"))
    }

    /// `headers` with this request's fields, if it met any limit.
    pub(super) fn with_fields<'py>(
        &self,
        py: Python<'py>,
        headers: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyList>>> {
        let Some(spend) = self.decisive() else { return Ok(None) };
        let mut fields = Fields::new(py, self.asgi);
        let styles = spend.budget.get().options.get().styles;
        styles.render(&self.verdicts(), spend.store().store.clock.wall(), |field, value| {
            fields.push(field, value)
        });
        fields.added_to(headers).map(Some)
    }
}
