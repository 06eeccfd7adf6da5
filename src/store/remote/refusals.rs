//! Remembering refusals for a moment, so that one client's flood is no flood on the server.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::{Call, all_fit};
use crate::clock::{Micros, NEVER, SECOND};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::{Kind, Rule};
use crate::store::{Action, Outcomes};

const MAX_REMEMBERED: usize = 10_000;

/// By the keys of the call that was refused.
#[derive(Default)]
pub struct Refusals(HashMap<SmallVec<Digest, 2>, Refusal>);

struct Refusal {
    charges: Vec<(Vec<Rule>, u64)>,
    outcomes: Outcomes,
    at: Micros,
    is_given_time: bool,
    lasts: Micros,
}

fn keys(call: &Call) -> SmallVec<Digest, 2> {
    call.charges.iter().map(|charge| charge.key).collect()
}

impl Refusals {
    pub fn recall(&self, call: &Call, details: bool) -> Option<Outcomes> {
        if self.0.is_empty() {
            return None;
        }
        let refusal = self.0.get(&keys(call))?;
        let age = call.now() - refusal.at;
        let applies = call.charges.iter().zip(&refusal.charges).all(|(charge, (rules, tokens))| {
            // A larger cost is refused too, but has another wait. While a cost above one waits,
            // `remaining` grows; tests on a clock of their own expect to see that.
            let is_exact =
                charge.tokens == *tokens && (*tokens <= 1 || age == 0 || !refusal.is_given_time);
            charge.rules == rules && if details { is_exact } else { charge.tokens >= *tokens }
        });
        if !applies
            || !(0..refusal.lasts).contains(&age)
            || refusal.is_given_time != call.given_time.is_some()
        {
            return None;
        }
        let mut outcomes = refusal.outcomes.clone();
        for outcome in outcomes.iter_mut() {
            outcome.reset_after = (outcome.reset_after - age).max(0);
            if outcome.retry_after != NEVER {
                outcome.retry_after = (outcome.retry_after - age).max(0);
                outcome.fits = outcome.retry_after == 0;
            }
        }
        Some(outcomes)
    }

    pub fn note(&mut self, call: &Call, outcomes: Option<&Outcomes>) {
        match (call.action, outcomes) {
            (Action::Peek, _) => {}
            (Action::Take, Some(outcomes)) if !all_fit(outcomes) => {
                if self.0.len() >= MAX_REMEMBERED {
                    self.0.clear();
                }
                // A hit counter counts refusals too, which matters again once its window has
                // closed.
                let rules = call.charges.iter().flat_map(|charge| charge.rules);
                let wait = |(rule, outcome): (&Rule, &Outcome)| match rule.kind {
                    Kind::HitCounter => outcome.reset_after,
                    _ => outcome.retry_after,
                };
                let longest = rules.zip(outcomes.iter()).map(wait).max();
                let refusal = Refusal {
                    charges: call
                        .charges
                        .iter()
                        .map(|charge| (charge.rules.to_vec(), charge.tokens))
                        .collect(),
                    outcomes: outcomes.clone(),
                    at: call.now(),
                    is_given_time: call.given_time.is_some(),
                    lasts: longest.unwrap_or(0).min(SECOND),
                };
                self.0.insert(keys(call), refusal);
            }
            // The key may be part of any refusal.
            (Action::Reset | Action::Override(_), _) => self.0.clear(),
            _ if self.0.is_empty() => {}
            _ => _ = self.0.remove(&keys(call)),
        }
    }
}
