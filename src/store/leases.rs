//! Keeping this process's concurrency slots from expiring. A thread runs only while it has some.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use super::lock::{PerProcess, generation};
use super::remote::{Task, repeat_on_a_thread};
use super::{Action, Backend, Charge, Order, Request, Store};
use crate::algorithm::{LEASE, Op};
use crate::clock::{self, Micros};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::Rule;

/// The process's generation, above the 48 bits that name it as a holder.
static HOLDER: AtomicU64 = AtomicU64::new(0);
/// For the stores that Rust reaches by itself, and for those that it reaches through Python.
static HELD: LazyLock<[PerProcess<Held>; 2]> = LazyLock::new(Default::default);

/// The name under which this process takes slots.
pub fn holder() -> u64 {
    let this_process = u64::from(generation() as u16) << 48;
    let mut holder = HOLDER.load(Relaxed);
    if holder >> 48 << 48 != this_process {
        holder = this_process | Digest::random().1 >> 16;
        HOLDER.store(holder, Relaxed);
    }
    holder << 16 >> 16
}

/// For when a store has failed, and a slot may have been left behind there. New slots then go
/// under another name, so that the old name's lease can run out.
pub fn change_holder() {
    HOLDER.store(0, Relaxed);
}

#[derive(Default)]
struct Held {
    slots: HashMap<u64, Slot>,
    is_renewing: bool,
}

#[derive(Clone)]
struct Slot {
    store: Store,
    rule: [Rule; 1],
    key: Digest,
    order: [Order; 1],
    release: Order,
    /// Set once nobody is left to free it.
    release_at: Option<Micros>,
}

/// Has a slot's lease renewed. If it is dropped without `end`, the slot is freed a lease later.
pub struct Renewal {
    id: u64,
    held: &'static PerProcess<Held>,
}

impl Renewal {
    /// The caller has freed the slot.
    pub fn end(self) {
        let _dropped_unlocked = self.held.with(|held| held.slots.remove(&self.id));
        std::mem::forget(self);
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        let release_at = Some(clock::uptime() + LEASE);
        self.held
            .with(|held| held.slots.get_mut(&self.id).map(|slot| slot.release_at = release_at));
    }
}

impl Store {
    pub fn keep_renewing(&self, rule: &Rule, key: Digest, taken: &Outcome, slots: u64) -> Renewal {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let server =
            self.remote().map(|remote| &remote.server).filter(|server| server.needs_python());
        let held = &HELD[usize::from(server.is_some())];
        let renewal = Renewal { id: NEXT_ID.fetch_add(1, Relaxed), held };
        let order =
            Order { op: Op::Renew(taken.receipt.mark[0]), tokens: 0, stood_in: taken.stood_in };
        let slot = Slot {
            store: self.clone(),
            rule: [rule.clone()],
            key,
            order: [order],
            release: Order::refund(taken, slots),
            release_at: None,
        };
        let was_renewing = held.with(|held| {
            held.slots.insert(renewal.id, slot);
            std::mem::replace(&mut held.is_renewing, true)
        });
        if !was_renewing {
            let last = AtomicI64::new(clock::uptime());
            let task: Task = Box::new(move || {
                let is_due = clock::uptime() - last.load(Relaxed) >= LEASE / 4;
                is_due && {
                    last.store(clock::uptime(), Relaxed);
                    !renew(held)
                }
            });
            let started = match server {
                Some(server) => server.repeat(task),
                None => repeat_on_a_thread(task),
            };
            if started.is_err() {
                held.with(|held| held.is_renewing = false);
            }
        }
        renewal
    }
}

/// Returns false if there was nothing to renew, which ends the thread.
fn renew(held: &PerProcess<Held>) -> bool {
    let slots: Vec<Slot> = held.with(|held| {
        held.is_renewing = !held.slots.is_empty();
        let now = clock::uptime();
        let abandoned =
            held.slots.extract_if(|_, slot| slot.release_at.is_some_and(|at| at <= now));
        let mut slots: Vec<_> =
            abandoned.map(|(_, slot)| Slot { order: [slot.release], ..slot }).collect();
        let mut seen = HashSet::new();
        let is_new = |slot: &&Slot| {
            seen.insert((slot.store.backend.address(), slot.key, slot.rule[0].id, slot.order))
        };
        slots.extend(held.slots.values().filter(is_new).cloned());
        slots
    });
    let charges: Vec<_> =
        slots.iter().map(|slot| [Charge { rules: &slot.rule, key: slot.key, tokens: 0 }]).collect();
    let requests = slots
        .iter()
        .zip(&charges)
        .map(|(slot, charges)| (&slot.store, Action::Each(&slot.order), &charges[..]));
    let mut requests: Vec<Request> = requests.collect();
    requests.sort_by_key(|(store, ..)| store.backend.address());
    // A renewal that fails is tried again, several times, before its lease ends.
    for group in
        requests.chunk_by(|one, other| one.0.backend.address() == other.0.backend.address())
    {
        match &group[0].0.backend {
            Backend::Remote(remote) => drop(Store::apply_together(remote, group)),
            _ => group
                .iter()
                .for_each(|(store, action, charges)| drop(store.apply(*action, charges, &mut ()))),
        }
    }
    !slots.is_empty()
}
