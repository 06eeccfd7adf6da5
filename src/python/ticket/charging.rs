//! Turning a plan's terms into claims, and charging them in as few calls as can be.

use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::{SmallVec, smallvec};

use super::Ticket;
use crate::claim::Claim;
use crate::python::args::whole;
use crate::python::budget::Budget;
use crate::python::rate::Rate;
use crate::python::request::Request;
use crate::python::store::{PyStore, StoreError};
use crate::python::waiter::{self, Answer};
use crate::store::{Action, leases};

/// What a request asks of one limit, and what the limit's rules said.
pub(super) struct Spend {
    pub budget: Py<Budget>,
    rate: Py<Rate>,
    pub claim: Claim,
}

impl Spend {
    pub(super) fn store(&self) -> &PyStore {
        self.budget.get().store.get()
    }

    pub(super) fn is_shadow(&self) -> bool {
        self.budget.get().is_shadow
    }
}

impl Ticket {
    pub(super) fn add<'py>(
        &mut self,
        request: Request<'_, 'py>,
        terms: &Bound<'py, PyList>,
    ) -> PyResult<()> {
        for term in terms {
            let (budget, rate, key, cost): (
                Py<Budget>,
                Py<Rate>,
                Bound<'py, PyAny>,
                Bound<'py, PyAny>,
            ) = term.extract()?;
            let key = request.digest(budget.get().digest, &key, budget.get().options.get())?;
            // A budget that a request meets twice, by name, is charged once, at the higher cost.
            let twins = self
                .spends
                .iter()
                .filter(|spend| spend.claim.key == key && spend.rate.get() == rate.get())
                .filter(|spend| spend.is_shadow() <= budget.get().is_shadow);
            let paid = twins.map(|spend| spend.claim.tokens).reduce(u64::saturating_add);
            let cost = whole("cost", &cost)?;
            if paid.is_none_or(|paid| paid < cost) {
                let claim = budget.get().claim(rate.get(), key, cost - paid.unwrap_or(0));
                self.spends.push(Spend { budget, rate, claim });
            }
        }
        // A request that is refused must not count in a shadow.
        self.spends[self.charged..].sort_by_key(Spend::is_shadow);
        Ok(())
    }

    /// The end of the spends that can be charged next in one call, in which no key may repeat.
    /// A shadow goes alone, since its refusal is nobody else's.
    fn batch_end(&self) -> usize {
        let repeats = |nth: &usize| {
            let key = self.spends[*nth].claim.key;
            self.spends[*nth].is_shadow()
                || self.spends[self.charged..*nth].iter().any(|earlier| earlier.claim.key == key)
        };
        (self.charged + 1..self.spends.len()).find(repeats).unwrap_or(self.spends.len())
    }

    /// Charges the spends from `self.charged` on.
    pub(super) fn charge_pending(&mut self, py: Python<'_>) -> PyResult<Answer> {
        while self.charged < self.spends.len() {
            let (end, is_shadow) = (self.batch_end(), self.spends[self.charged].is_shadow());
            let fits = match self.charge_batch(py, end) {
                Ok(Answer::Final(fits)) => fits,
                Err(error) if is_shadow && error.is_instance_of::<StoreError>(py) => false,
                unfinished => return unfinished,
            };
            for Spend { budget, claim, .. } in &self.spends[self.charged..end] {
                let budget = budget.get();
                if fits {
                    budget.counters.allow();
                    self.is_open |= claim.is_due(true) || budget.count_if.is_some();
                } else if claim.outcomes.iter().any(|outcome| !outcome.fits) {
                    budget.note_refusal(py, claim)?;
                }
            }
            match (fits, is_shadow) {
                (true, _) => self.charged = end,
                (false, true) => drop(self.spends.remove(self.charged)),
                (false, false) => {
                    self.spends.truncate(end);
                    return Ok(Answer::Final(false));
                }
            }
        }
        self.start_timing();
        Ok(Answer::Final(true))
    }

    fn charge_batch(&mut self, py: Python<'_>, end: usize) -> PyResult<Answer> {
        let Some((first, rest)) = self.spends[self.charged..end].split_first_mut() else {
            return Ok(Answer::Final(true));
        };
        let may_hold =
            |spend: &Spend| spend.rate.get().has_slots() || spend.budget.get().is_refundable();
        let holds = may_hold(first) || rest.iter().any(may_hold);
        let (store, is_shadow) = (first.budget.get().store.get(), first.budget.get().is_shadow);
        let mut claims: SmallVec<[&mut Claim; 4]> = smallvec![&mut first.claim];
        claims.extend(rest.iter_mut().map(|spend| &mut spend.claim));
        if is_shadow || !claims.iter().any(|claim| claim.patience.is_some() || claim.leaks()) {
            let action = if holds { Action::Hold(leases::holder()) } else { Action::Take };
            return Claim::take(&mut claims, &store.store, action, store.asking(py))
                .map(Answer::Final);
        }
        let wait = self.wait.get_or_insert_with(|| {
            let mut wait = Box::new(store.start_waiting(holds));
            wait.set_bell(self.bell.clone());
            wait
        });
        let answer = waiter::advance(py, store, wait, &mut claims)?;
        if let Answer::Final(_) = answer {
            self.wait = None;
        }
        Ok(answer)
    }

    /// For an adaptive gate, which times the app from the last of the limits to the response.
    fn start_timing(&mut self) {
        let mut budgets =
            self.spends.iter().enumerate().map(|(nth, spend)| (nth, spend.budget.get()));
        if let Some((nth, budget)) = budgets.find(|(_, budget)| budget.controller.is_some()) {
            if self.timed.replace((nth, budget.store.get().stopwatch())).is_none() {
                budget.controller.iter().for_each(|controller| controller.note_admission());
            }
            self.is_open = true;
        }
    }

    /// Leaves the line that the request is in. What it was charged there counts as charged.
    pub(super) fn stop_waiting(&mut self) {
        if let Some(wait) = self.wait.take() {
            let end = self.batch_end();
            let batch = self.spends[self.charged..end].iter_mut().map(|spend| &mut spend.claim);
            if wait.abandon(&mut batch.collect::<Vec<_>>()) {
                self.charged = end;
            }
        }
    }
}
