//! Once a server fails, no caller waits for it again. A thread tries it until it is back.

use std::sync::Arc;
use std::time::Duration;

use super::threads::{repeat, within};
use super::{Call, Failure, Remote, Results, fill_gaps, still_open};
use crate::clock::{self, Micros, SECOND};
use crate::key::Digest;
use crate::store::StoreError;
use crate::store::io::Io;
use crate::store::notice::Event;

/// Opening a store takes several round trips, so it is given this many time-outs.
const TIMEOUTS_TO_OPEN: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1500);
/// A server that fails again sooner than this after recovering is still in the same outage.
const STABLE_AFTER: Micros = 2 * SECOND;

#[derive(Default)]
pub struct Outages {
    /// For each shard that is down, one of its keys and the cause.
    down: Vec<(Digest, String)>,
    is_probing: bool,
    /// The mean time from one probe to the next.
    pause: Duration,
    recovered_at: Micros,
}

impl Outages {
    /// The pauses double, and vary so that a fleet's probes do not all come at once.
    fn next_pause(&mut self) -> Duration {
        self.pause = (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.pause.mul_f64(0.5 + Digest::random().1 as f64 / u64::MAX as f64)
    }
}

impl Remote {
    /// Fails only if the server is misconfigured: an app has to start while its store is down.
    pub fn check(self: &Arc<Self>) -> Result<(), StoreError> {
        let (any_key, remote, later) = (Digest::PUBLIC, self.clone(), self.clone());
        // A slow probe goes on, and no second one starts beside it.
        self.outages.with(|outages| outages.is_probing = true);
        let probed = within(
            self.server.threads(),
            TIMEOUTS_TO_OPEN * self.server.timeout(),
            move || remote.server.probe(any_key),
            move |result| {
                later.note_probe(any_key, result);
                later.start_probing();
            },
        );
        match probed {
            Ok(None) => {
                self.trip(any_key, &Failure::timed_out().at(&self.server.name()));
            }
            Ok(Some(Err(Failure::Misconfigured(why)))) => return Err(StoreError(why)),
            Ok(Some(Err(failure))) | Err(failure) => {
                self.trip(any_key, &failure);
                self.start_probing();
            }
            Ok(Some(Ok(()))) => {
                self.outages.with(|outages| outages.is_probing = false);
                self.resume_backfilling();
            }
        }
        Ok(())
    }

    pub(super) async fn apply_unless_down(
        self: &Arc<Self>,
        calls: &[Call<'_>],
        io: &Io,
    ) -> Results {
        let down = self.outages.with(|outages| outages.down.clone());
        let results = if down.is_empty() {
            self.apply_after_backlog(calls, io).await
        } else {
            let failed = |call: &Call| {
                let cause = self.cause(&down, call.charges[0].key)?;
                Some(Err(Failure::Outage(cause.clone())))
            };
            let known: Vec<_> = calls.iter().map(failed).collect();
            let up = still_open(calls, &known);
            fill_gaps(known, self.apply_after_backlog(&up, io).await).collect()
        };
        for (call, result) in calls.iter().zip(&results) {
            let key = call.charges[0].key;
            if let Err(failure) = result
                && self.cause(&down, key).is_none()
            {
                self.trip(key, failure);
            }
        }
        results
    }

    pub(super) fn is_down(&self, key: Digest) -> bool {
        self.cause(&self.outages.with(|outages| outages.down.clone()), key).is_some()
    }

    fn cause<'a>(&self, down: &'a [(Digest, String)], key: Digest) -> Option<&'a String> {
        down.iter().find(|(other, _)| self.server.same_shard(*other, key)).map(|(_, why)| why)
    }

    /// Marks the key's shard as down, if `failure` is an outage.
    fn trip(self: &Arc<Self>, key: Digest, failure: &Failure) {
        let Some(why) = failure.outage() else { return };
        if self.is_down(key) {
            return;
        }
        let (is_first, was_probing) = self.outages.with(|outages| {
            outages.down.push((key, why.clone()));
            (outages.down.len() == 1, std::mem::replace(&mut outages.is_probing, true))
        });
        if is_first {
            self.notices.failed(why.clone());
        }
        if !was_probing {
            self.start_probing();
        }
    }

    /// The caller has set `is_probing`, which the thread clears as it ends.
    fn start_probing(self: &Arc<Self>) {
        // A server that keeps failing just after its probes is tried no more often for that.
        let mut must_wait = self.outages.with(|outages| {
            if clock::uptime() - outages.recovered_at > STABLE_AFTER {
                outages.pause = Duration::ZERO;
            }
            !outages.pause.is_zero()
        });
        let remote = Arc::downgrade(self);
        let probe = move || {
            let remote = remote.upgrade()?;
            if !std::mem::take(&mut must_wait) {
                for (key, _) in remote.outages.with(|outages| outages.down.clone()) {
                    remote.note_probe(key, remote.server.probe(key));
                }
            }
            remote.outages.with(|outages| {
                outages.is_probing = !outages.down.is_empty();
                let pause = outages.next_pause();
                outages.is_probing.then_some(pause)
            })
        };
        if repeat(self.server.threads(), probe).is_err() {
            // With nobody to probe, callers have to.
            self.outages.with(|outages| *outages = Outages::default());
        }
    }

    /// A misconfigured server is let back in, so that callers get its error.
    fn note_probe(self: &Arc<Self>, key: Digest, result: Result<(), Failure>) {
        if result.as_ref().is_err_and(|failure| failure.outage().is_some()) {
            return;
        }
        self.outages.with(|outages| {
            let was_down = outages.down.extract_if(.., |(down, _)| *down == key).count() > 0;
            outages.recovered_at = clock::uptime();
            if was_down && outages.down.is_empty() && result.is_ok() {
                self.notices.note(Event::Recovered);
            }
        });
        self.resume_backfilling();
    }
}
