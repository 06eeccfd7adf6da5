//! What a request's client is told of its limits.

use smallvec::SmallVec;

use super::{Admission, Claim};
use crate::http::fields::{Field, Value};
use crate::http::{Verdict, problem};

type Verdicts<'a> = SmallVec<Verdict<'a>, 4>;

impl Admission {
    /// Each rule's verdict, shadows apart. Also the verdict that speaks for them all, and its
    /// claim, whose gate's header styles and clock are used.
    #[inline]
    fn verdicts(&self) -> Option<(Verdicts<'_>, Verdict<'_>, &Claim)> {
        let (mut all, mut decisive) = (Verdicts::new(), None::<(Verdict, _)>);
        for claim in self.claims.iter().filter(|claim| !claim.budget.is_shadow) {
            let (name, has_siblings) = (claim.budget.name.as_deref(), claim.rules().len() > 1);
            for (rule, outcome) in claim.rules().iter().zip(&claim.outcomes) {
                let verdict = Verdict { name, has_siblings, rule, outcome };
                if decisive.is_none_or(|(top, _)| verdict.slack() < top.slack()) {
                    decisive = Some((verdict, claim));
                }
                all.push(verdict);
            }
        }
        decisive.map(|(top, claim)| (all, top, claim))
    }

    /// `None` if the request has met no limit.
    pub fn decisive(&self) -> Option<(Verdict<'_>, &Claim)> {
        self.verdicts().map(|(_, top, claim)| (top, claim))
    }

    /// Calls `emit` with each header field.
    #[inline]
    pub fn render<E>(&self, emit: impl FnMut(Field, Value) -> Result<(), E>) -> Result<(), E> {
        let Some((all, top, Claim { budget, .. })) = self.verdicts() else { return Ok(()) };
        budget.styles.render(&all, top, budget.store.clock.wall(), emit)
    }

    /// The `application/problem+json` body of a refusal.
    pub fn problem(&self) -> Option<String> {
        self.verdicts().map(|(all, top, claim)| problem::body(claim.budget.styles, &all, top))
    }
}
