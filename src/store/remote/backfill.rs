//! Sending the server what it has missed: the fallback's backfills, and this process's refunds.
//!
//! What a key has waiting goes ahead of its next call, so that the call is decided on the whole
//! count. A thread sends it for the keys that make no call.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::threads::repeat;
use super::{Call, Failure, Remote, Results};
use crate::clock::{self, Micros, SECOND};
use crate::key::Digest;
use crate::rule::Rule;
use crate::store::io::{Io, block_on};
use crate::store::{Charge, Command, Order};

/// Few, since other processes of the machine send backfills too, and may pick the same keys.
const KEYS_IN_ONE_TRIP: usize = 50;
/// Only what was under way as an outage began has refunds, so this is far more than there will be.
const MAX_REFUNDED_KEYS: usize = 10_000;
const FIRST_PAUSE: Micros = SECOND / 2;
const LONGEST_PAUSE: Micros = 8 * SECOND;
const LOOK_EVERY: Duration = Duration::from_millis(50);
const LONGEST_WAIT_AT_EXIT: Micros = SECOND;

/// A call on one key that no caller waits for.
pub struct Outgoing {
    pub command: Command,
    pub rules: Vec<Rule>,
    pub key: Digest,
    pub given_time: Option<Micros>,
}

impl Outgoing {
    fn call(&self) -> Call<'_> {
        let charges = [Charge { rules: &self.rules, key: self.key, tokens: 0 }].into();
        Call { action: self.command.action(), charges, given_time: self.given_time, prefetch: 0 }
    }
}

#[derive(Default)]
pub struct Backlog {
    /// Unlike a backfill, a refund would count again if it were sent again.
    refunds: HashMap<Digest, Vec<Outgoing>>,
    has_a_thread: bool,
    /// The uptime at which the thread goes on, and its last pause, which grows while it fails.
    retry_at: Micros,
    pause: Micros,
}

/// A key, with the time of its clock if that is the caller's.
type KeyAt = (Digest, Option<Micros>);

impl Remote {
    pub(super) async fn apply_after_backlog(
        self: &Arc<Self>,
        calls: &[Call<'_>],
        io: &Io,
    ) -> Results {
        if !self.has_a_backlog() {
            return self.apply_and_follow(calls, io).await;
        }
        let keys_of = |call: &Call| {
            call.charges.iter().map(|it| (it.key, call.given_time)).collect::<Vec<_>>()
        };
        let mut keys: Vec<_> = calls.iter().flat_map(keys_of).collect();
        keys.sort_by_key(|(key, _)| (key.0, key.1));
        keys.dedup_by_key(|(key, _)| *key);
        // A key's second backfill can go only once its first has been answered.
        let mut behind = keys.clone();
        behind.retain(|(key, time)| self.fallback.has_two_backfills(*key, *time));
        self.send_ahead(&behind, &[], io).await;
        let (_, results) = self.send_ahead(&keys, calls, io).await;
        if results.iter().any(Result::is_ok) {
            self.start_backfilling();
        }
        results
    }

    /// Sends what `keys` have waiting and then `calls`, in one round trip. Returns whether the
    /// server has taken all of the former, and the results of the latter.
    async fn send_ahead(&self, keys: &[KeyAt], calls: &[Call<'_>], io: &Io) -> (bool, Results) {
        let mut waiting = Vec::new();
        for &(key, time) in keys {
            waiting.extend(self.backlog.with(|it| it.refunds.remove(&key)).into_iter().flatten());
            waiting.extend(self.fallback.next_backfill(key, time));
        }
        let mut results = {
            let own = calls.iter().map(|call| Call { charges: call.charges[..].into(), ..*call });
            let all: Vec<_> = waiting.iter().map(Outgoing::call).chain(own).collect();
            self.apply_and_follow(&all, io).await
        };
        let (own, mut has_sent_all) = (results.split_off(waiting.len()), true);
        for (outgoing, result) in waiting.into_iter().zip(results) {
            has_sent_all &= result.is_ok();
            if let (Command::Each(_), Err(Failure::Outage(_))) = (&outgoing.command, result) {
                self.keep_refund(outgoing);
            }
        }
        (has_sent_all, own)
    }

    async fn apply_and_follow(&self, calls: &[Call<'_>], io: &Io) -> Results {
        if calls.is_empty() {
            return Results::new();
        }
        let results = self.server.apply(calls, io).await;
        for (call, result) in calls.iter().zip(&results) {
            result.iter().for_each(|outcomes| self.fallback.follow(call, outcomes));
        }
        results
    }

    /// For tokens or slots that the server has granted, and whose refund it certainly never got.
    pub fn refund_later(&self, rule: &Rule, key: Digest, order: Order, given_time: Option<Micros>) {
        let (command, rules) = (Command::Each(vec![order]), vec![rule.clone()]);
        self.keep_refund(Outgoing { command, rules, key, given_time });
    }

    fn keep_refund(&self, refund: Outgoing) {
        self.backlog.with(|backlog| {
            if backlog.refunds.len() < MAX_REFUNDED_KEYS {
                backlog.refunds.entry(refund.key).or_default().push(refund);
            }
        });
    }

    fn has_a_backlog(&self) -> bool {
        self.fallback.has_backfills() || self.backlog.with(|backlog| !backlog.refunds.is_empty())
    }

    /// For when the server is back, so that the thread need not wait out its pause.
    pub(super) fn resume_backfilling(self: &Arc<Self>) {
        self.backlog.with(|backlog| backlog.retry_at = 0);
        self.start_backfilling();
    }

    fn start_backfilling(self: &Arc<Self>) {
        let claim = |backlog: &mut Backlog| !std::mem::replace(&mut backlog.has_a_thread, true);
        if !(self.has_a_backlog() && self.backlog.with(claim)) {
            return;
        }
        let remote = Arc::downgrade(self);
        let task = move || {
            let remote = remote.upgrade()?;
            if remote.backlog.with(|backlog| backlog.retry_at <= clock::uptime()) {
                let (has_sent_all, has_more) = (remote.send_backlog(), remote.has_a_backlog());
                remote.backlog.with(|backlog| {
                    let longer = if has_sent_all { 0 } else { 2 * backlog.pause };
                    backlog.pause = longer.clamp(FIRST_PAUSE, LONGEST_PAUSE);
                    backlog.retry_at = clock::uptime() + backlog.pause;
                    backlog.has_a_thread = has_more;
                });
                has_more.then_some(())?;
            }
            Some(LOOK_EVERY)
        };
        if repeat(self.server.threads(), task).is_err() {
            self.backlog.with(|backlog| backlog.has_a_thread = false);
        }
    }

    /// Returns whether the server has taken it all. A failure here trips no breaker, since it may
    /// be one key's, and no caller has waited for it.
    fn send_backlog(&self) -> bool {
        let mut keys = self.fallback.keys_to_backfill();
        let start = Digest::random().1 as usize % keys.len().max(1);
        keys.rotate_left(start);
        let mut refunded: Vec<_> = self.backlog.with(|backlog| {
            backlog.refunds.iter().map(|(key, refunds)| (*key, refunds[0].given_time)).collect()
        });
        refunded.append(&mut keys);
        let mut has_passed_over_any = false;
        for keys in refunded.chunks(KEYS_IN_ONE_TRIP) {
            let up: Vec<_> = keys.iter().copied().filter(|(key, _)| !self.is_down(*key)).collect();
            has_passed_over_any |= up.len() < keys.len();
            if !block_on(self.send_ahead(&up, &[], &Io::blocking())).0 {
                return false;
            }
        }
        !has_passed_over_any
    }

    /// Gives the thread a moment, so that a short job leaves less for the next one.
    pub fn wait_for_backfills(&self) {
        let end = clock::uptime() + LONGEST_WAIT_AT_EXIT;
        let is_sending = |it: &mut Backlog| it.has_a_thread && it.retry_at <= clock::uptime();
        while self.backlog.with(is_sending)
            && clock::uptime() < end
            && self.server.threads().sleep(LOOK_EVERY / 5).is_ok()
        {}
    }
}
