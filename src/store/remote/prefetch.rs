//! Taking a hot key's tokens from the server in batches, to spend them here.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Call, Remote, Results, all_fit, fill_gaps, still_open};
use crate::clock::{self, Micros, SECOND};
use crate::key::Digest;
use crate::store::io::Io;
use crate::store::{Action, Charge, Outcomes};

const MAX_STASHES: usize = 10_000;
const LONGEST_FETCH: Micros = 10 * SECOND;

#[derive(Default)]
pub struct Stashes {
    by_key: HashMap<(Digest, u64), Stash>,
    purged_at: Micros,
}

/// Tokens that the server has charged, and that nobody has spent yet.
#[derive(Default)]
struct Stash {
    tokens: u64,
    outcomes: Outcomes,
    /// From then on, losing the tokens costs the key nothing.
    counted_until: Micros,
    /// One batch is fetched at a time, or else many callers could each leave a batch unspent.
    /// This is the uptime at which to give up on it, since its caller may have been cancelled.
    fetching_until: Micros,
    /// When a batch last did not fit. For a second after, none is tried.
    refused_at: Option<Micros>,
}

impl Stash {
    fn is_fetching(&self) -> bool {
        clock::uptime() < self.fetching_until
    }
}

/// Tokens are good only under the rules that they were charged to.
fn id(call: &Call) -> (Digest, u64) {
    let charge = call.charges[0];
    (
        charge.key,
        charge.rules.iter().fold(0, |hash, rule| (hash ^ rule.id).rotate_left(17) ^ rule.limit),
    )
}

impl Stashes {
    pub fn spend(&mut self, call: &Call) -> Option<Outcomes> {
        let stash = self.by_key.get_mut(&id(call)).filter(|stash| stash.tokens > 0)?;
        stash.tokens = stash.tokens.checked_sub(call.charges[0].tokens)?;
        let mut outcomes = stash.outcomes.clone();
        outcomes.iter_mut().for_each(|outcome| outcome.remaining += stash.tokens);
        Some(outcomes)
    }

    /// How many tokens to ask for, if more than the call's own.
    fn order(&mut self, call: &Call) -> Option<u64> {
        match call.action {
            Action::Take if call.charges[0].tokens < call.prefetch => {}
            Action::Reset | Action::Override(_) => {
                self.by_key.retain(|(key, _), _| *key != call.charges[0].key);
                return None;
            }
            _ => return None,
        }
        let now = call.now();
        if self.by_key.len() >= MAX_STASHES && now.abs_diff(self.purged_at) >= SECOND as u64 {
            self.purged_at = now;
            self.by_key.retain(|_, stash| {
                stash.is_fetching() || (stash.tokens > 0 && now < stash.counted_until)
            });
        }
        if self.by_key.len() >= MAX_STASHES && !self.by_key.contains_key(&id(call)) {
            return None;
        }
        let stash = self.by_key.entry(id(call)).or_default();
        let wanted = call.prefetch.saturating_sub(stash.tokens);
        let near_the_limit = stash.refused_at.is_some_and(|at| (at..at + SECOND).contains(&now));
        (wanted > call.charges[0].tokens && !near_the_limit && !stash.is_fetching()).then(|| {
            stash.fetching_until = clock::uptime() + LONGEST_FETCH;
            wanted
        })
    }

    fn deliver(&mut self, call: &Call, batch: Option<(u64, &Outcomes)>) -> Option<Outcomes> {
        let stash = self.by_key.entry(id(call)).or_default();
        stash.fetching_until = 0;
        let (tokens, outcomes) = batch?;
        if !all_fit(outcomes) {
            stash.refused_at = Some(call.now());
            return None;
        }
        (stash.tokens, stash.outcomes) = (stash.tokens + tokens, outcomes.clone());
        stash.counted_until =
            call.now() + outcomes.iter().map(|outcome| outcome.reset_after).max()?;
        self.spend(call)
    }
}

impl Remote {
    pub(super) async fn apply_prefetching(
        self: &Arc<Self>,
        calls: &[Call<'_>],
        io: &Io,
    ) -> Results {
        let (mut askers, mut batches) = (Vec::new(), Vec::new());
        for (nth, call) in calls.iter().enumerate() {
            if let Some(tokens) = self.stashes.with(|stashes| stashes.order(call)) {
                askers.push(nth);
                batches.push(call.with(call.action, Charge { tokens, ..call.charges[0] }));
            }
        }
        let fetched = self.apply_unless_down(&batches, io).await;
        let mut results = vec![None; calls.len()];
        for ((nth, batch), result) in askers.into_iter().zip(&batches).zip(fetched) {
            let answer = result.as_ref().ok().map(|outcomes| (batch.charges[0].tokens, outcomes));
            let spent = self.stashes.with(|stashes| stashes.deliver(&calls[nth], answer));
            results[nth] = result.map(|_| spent).transpose();
        }

        // Near the limit a batch does not fit, and each call goes by itself.
        for (call, result) in calls.iter().zip(&mut results).filter(|(_, result)| result.is_none())
        {
            *result = self.recall(call, true).map(Ok);
        }
        let alone = still_open(calls, &results);
        fill_gaps(results, self.apply_remembering(&alone, io).await).collect()
    }
}
