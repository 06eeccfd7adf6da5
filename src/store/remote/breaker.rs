//! Once a server fails, no caller waits for it again. A thread tries it until it is back.

use std::sync::Arc;

use super::{Call, Failure, Remote, Results, fill_gaps, still_open};
use crate::key::Digest;
use crate::store::io::Io;
use crate::store::notice::Event;

/// For each shard that is down, one of its keys and the cause. There is a thread while any is.
#[derive(Default)]
pub struct Outages(Vec<(Digest, String)>);

impl Remote {
    pub(super) async fn apply_unless_down(
        self: &Arc<Self>,
        calls: &[Call<'_>],
        io: &Io,
    ) -> Results {
        let outages = self.outages.with(|outages| outages.0.clone());
        let results = if outages.is_empty() {
            self.server.apply(calls, io).await
        } else {
            let down = |call: &Call| {
                let cause = self.cause(&outages, call.charges[0].key)?;
                Some(Err(Failure::Outage(cause.clone())))
            };
            let known: Vec<_> = calls.iter().map(down).collect();
            let up = still_open(calls, &known);
            fill_gaps(known, self.server.apply(&up, io).await).collect()
        };
        for (call, result) in calls.iter().zip(&results) {
            let key = call.charges[0].key;
            if let Err(Failure::Outage(why)) = result
                && self.cause(&outages, key).is_none()
            {
                self.trip(key, why.clone());
            }
        }
        results
    }

    fn cause<'a>(&self, outages: &'a [(Digest, String)], key: Digest) -> Option<&'a String> {
        outages.iter().find(|(down, _)| self.server.same_shard(*down, key)).map(|(_, why)| why)
    }

    pub(super) fn trip(self: &Arc<Self>, key: Digest, why: String) {
        if self.cause(&self.outages.with(|outages| outages.0.clone()), key).is_some() {
            return;
        }
        let is_first = self.outages.with(|outages| {
            outages.0.push((key, why.clone()));
            outages.0.len() == 1
        });
        if is_first {
            self.notices.failed(why);
            let remote = Arc::downgrade(self);
            let probe = move || remote.upgrade().is_none_or(|remote| remote.probe_all());
            if self.server.repeat(Box::new(probe)).is_err() {
                // With nobody to probe, callers have to.
                self.outages.with(|outages| outages.0.clear());
            }
        }
    }

    /// Returns true once every shard is back.
    fn probe_all(&self) -> bool {
        self.outages.with(|outages| outages.0.clone()).into_iter().any(|(key, _)| {
            // A misconfigured server is let back in, so that callers get its error.
            let result = self.server.probe(key);
            !matches!(result, Err(Failure::Outage(_)))
                && self.outages.with(|outages| {
                    outages.0.retain(|(down, _)| *down != key);
                    if outages.0.is_empty() && result.is_ok() {
                        self.notices.note(Event::Recovered);
                    }
                    outages.0.is_empty()
                })
        })
    }
}
