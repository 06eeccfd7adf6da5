//! Sending the server what this machine's fallback did without it.
//!
//! A key's backfill goes ahead of its next call, so that the call is decided on the whole count. A
//! thread sends those of the keys that make no call.

use std::sync::Arc;
use std::time::Duration;

use super::fallback::Outgoing;
use super::threads::repeat;
use super::{Call, Remote, Results};
use crate::key::Digest;
use crate::store::Action;
use crate::store::io::{Io, block_on};

/// Few, since other processes of the machine send backfills too, and may pick the same keys.
const KEYS_IN_ONE_TRIP: usize = 50;
const PAUSE_AFTER_FAILING: Duration = Duration::from_secs(1);

impl Remote {
    pub(super) async fn apply_after_backfills(
        self: &Arc<Self>,
        calls: &[Call<'_>],
        io: &Io,
    ) -> Results {
        let backfills = self.backfills_for(calls);
        let results = if backfills.is_empty() {
            self.apply_and_follow(calls, io).await
        } else {
            let own = calls.iter().map(|call| Call { charges: call.charges[..].into(), ..*call });
            let all: Vec<_> = backfills.iter().map(Outgoing::call).chain(own).collect();
            self.apply_and_follow(&all, io).await.split_off(backfills.len())
        };
        if results.iter().any(Result::is_ok) {
            self.start_backfilling();
        }
        results
    }

    async fn apply_and_follow(&self, calls: &[Call<'_>], io: &Io) -> Results {
        let results = self.server.apply(calls, io).await;
        for (call, result) in calls.iter().zip(&results) {
            result.iter().for_each(|outcomes| self.fallback.follow(call, outcomes));
        }
        results
    }

    fn backfills_for(&self, calls: &[Call]) -> Vec<Outgoing> {
        if !self.fallback.has_backfills() {
            return Vec::new();
        }
        let others = calls.iter().filter(|call| !matches!(call.action, Action::Backfill(_)));
        let mut keys: Vec<_> = others
            .flat_map(|call| call.charges.iter().map(|charge| (charge.key, call.given_time)))
            .collect();
        keys.sort_by_key(|(key, _)| (key.0, key.1));
        keys.dedup_by_key(|(key, _)| *key);
        keys.into_iter().filter_map(|(key, time)| self.fallback.next_backfill(key, time)).collect()
    }

    /// Starts the thread, if there is work for it and it is not running.
    pub(super) fn start_backfilling(self: &Arc<Self>) {
        let is_running = |flag: &mut bool| std::mem::replace(flag, true);
        if !self.fallback.has_backfills() || self.is_backfilling.with(is_running) {
            return;
        }
        let (remote, mut has_failed) = (Arc::downgrade(self), false);
        let task = move || {
            let remote = remote.upgrade()?;
            if has_failed || !remote.fallback.has_backfills() {
                remote.is_backfilling.with(|flag| *flag = false);
                return None;
            }
            has_failed = !remote.send_backfills();
            // Calls that come meanwhile start no other thread, so a failure is not retried at once.
            Some(if has_failed { PAUSE_AFTER_FAILING } else { Duration::from_millis(10) })
        };
        if repeat(self.server.threads(), task).is_err() {
            self.is_backfilling.with(|flag| *flag = false);
        }
    }

    /// Returns whether the server has taken all that it was sent, and no shard is down.
    fn send_backfills(self: &Arc<Self>) -> bool {
        let mut keys = self.fallback.keys_to_backfill();
        let start = Digest::random().1 as usize % keys.len().max(1);
        keys.rotate_left(start);
        let mut has_sent_all = true;
        for keys in keys.chunks(KEYS_IN_ONE_TRIP) {
            let up: Vec<_> = keys.iter().filter(|(key, _)| !self.is_down(*key)).collect();
            let next = up.iter().filter_map(|(key, time)| self.fallback.next_backfill(*key, *time));
            let backfills: Vec<_> = next.collect();
            let calls: Vec<_> = backfills.iter().map(Outgoing::call).collect();
            let results = block_on(self.apply_unless_down(&calls, &Io::blocking()));
            has_sent_all &= up.len() == keys.len() && results.iter().all(Result::is_ok);
        }
        has_sent_all
    }
}
