//! Stores that can only read a key's value and replace it if it is unchanged.
//!
//! The algorithms run here, on a copy of the value, so a database knows none of them.

mod connections;
pub mod driver;
mod fairness;
mod format;
mod pool;
mod record;
mod row_cache;
mod server;
mod server_clock;
mod sweeper;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::io::{BoxFuture, Io};
use super::remote::threads::Threads;
use super::remote::{Batching, Call, Failure, Results, Server};
use crate::clock::Micros;
use crate::key::{Digest, Key};
use driver::Driver;
use server::Database;

/// One server, or several that each hold a share of the keys.
pub struct Databases(Vec<Arc<Database>>);

impl Databases {
    /// `None` if there are no drivers.
    pub fn new(drivers: Vec<Box<dyn Driver>>) -> Option<Databases> {
        (!drivers.is_empty()).then(|| Databases(drivers.into_iter().map(Database::new).collect()))
    }

    /// Rendezvous hashing: the order of the servers does not matter, and a new one moves few keys.
    fn place_of(&self, key: Digest) -> usize {
        let score = |place: &usize| key.of(&Key::text(self.0[*place].driver.name().as_bytes())).1;
        match self.0.len() {
            1 => 0,
            count => (0..count).max_by_key(score).unwrap_or(0),
        }
    }

    /// Makes one write for each key.
    fn apply_by_key(&self, calls: &[Call], queued_for: Option<Micros>) -> Results {
        let key_of = |nth: &usize| calls[*nth].charges[0].key;
        let mut order: Vec<usize> = (0..calls.len()).collect();
        order.sort_by_key(|nth| (key_of(nth).0, key_of(nth).1));
        // Once a server has failed, the rest of the batch does not wait for it.
        let mut failures: Vec<Option<Failure>> = vec![None; self.0.len()];
        let mut results = vec![None; calls.len()];
        for group in order.chunk_by(|one, other| key_of(one) == key_of(other)) {
            let (key, own) = (key_of(&group[0]), group.iter().map(|nth| calls[*nth].clone()));
            let place = self.place_of(key);
            let (database, failure) = (&self.0[place], &mut failures[place]);
            let applied = match failure.clone() {
                Some(Failure::Unanswered(why)) => Err(Failure::Outage(why)),
                Some(failure) => Err(failure),
                None => database.apply(&own.collect::<Vec<_>>(), queued_for),
            };
            let answers = applied.unwrap_or_else(|why| {
                vec![Err(failure.insert(why).clone().at(&database.driver.name())); group.len()]
            });
            group.iter().zip(answers).for_each(|(nth, answer)| results[*nth] = Some(answer));
        }
        results.into_iter().flatten().collect()
    }
}

impl Server for Databases {
    fn apply<'a>(&'a self, calls: &'a [Call], io: &'a Io) -> BoxFuture<'a, Results> {
        Box::pin(async move {
            if !calls.is_empty() {
                io.on_a_thread().await;
            }
            self.apply_by_key(calls, io.queued_for)
        })
    }

    fn batching(&self) -> Batching {
        let connections = self.0.iter().map(|database| database.driver.max_connections());
        // Some batches wait to share a write, and need no connection of their own meanwhile.
        let max_in_flight = connections.map(|count| if count > 1 { 3 * count } else { 1 }).sum();
        Batching { max_in_flight, is_by_key: true }
    }

    fn probe(&self, key: Digest) -> Result<(), Failure> {
        let database = &self.0[self.place_of(key)];
        database.probe().map_err(|failure| failure.at(&database.driver.name()))
    }

    fn is_sharded(&self) -> bool {
        true
    }

    fn same_shard(&self, one: Digest, other: Digest) -> bool {
        self.place_of(one) == self.place_of(other)
    }

    fn needs_python(&self) -> bool {
        true
    }

    fn threads(&self) -> &'static dyn Threads {
        self.0[0].driver.threads()
    }

    fn timeout(&self) -> Duration {
        Duration::from_micros(self.0[0].driver.timeout() as u64)
    }

    fn name(&self) -> String {
        self.0[self.place_of(Digest::PUBLIC)].driver.name().into()
    }

    fn describe(&self) -> String {
        self.0.iter().map(|database| database.driver.identity()).collect::<Vec<_>>().join(" ")
    }

    fn has_found_damage(&self) -> bool {
        self.0.iter().any(|database| database.found_damage.swap(false, Relaxed))
    }
}
