//! Keeping this process's concurrency slots from expiring. A thread runs only while it has some.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::io::{Io, block_on};
use super::lock::{PerProcess, generation};
use super::remote::threads::{NativeThreads, repeat};
use super::{Action, Backend, Charge, Order, Request, Store, apply_all};
use crate::algorithm::{LEASE, Op};
use crate::clock::{self, Micros};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::Rule;

/// The process's generation, above the 48 bits that name it as a holder.
static HOLDER: AtomicU64 = AtomicU64::new(0);
/// For the stores that Rust reaches by itself, and for those that it reaches through Python.
static HELD: LazyLock<[PerProcess<HeldSlots>; 2]> = LazyLock::new(Default::default);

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
struct HeldSlots {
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
    /// False from just before the store is told to free it.
    is_in_use: bool,
}

/// Has a slot's lease renewed. If it is dropped without `end`, the slot is freed a lease later.
pub struct Renewal {
    id: u64,
    held: &'static PerProcess<HeldSlots>,
    /// The process that took the slot, unless a fork copies the store too.
    taken_in: Option<u32>,
}

impl Renewal {
    /// Whether the slot is this process's to free. A forked child's copy is still its parent's.
    pub fn is_ours(&self) -> bool {
        self.taken_in.is_none_or(|process| process == generation())
    }

    /// The caller is about to free the slot, so it must not be taken back if it is found missing.
    pub fn prepare_to_end(&self) {
        self.held.with(|held| held.slots.get_mut(&self.id).map(|slot| slot.is_in_use = false));
    }

    /// The caller has freed the slot.
    pub fn end(self) {
        let _dropped_unlocked = self.held.with(|held| held.slots.remove(&self.id));
        std::mem::forget(self);
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        self.prepare_to_end();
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
        let is_copied = matches!(&self.backend, Backend::Memory(memory) if !memory.is_movable);
        let taken_in = (!is_copied).then(generation);
        let renewal = Renewal { id: NEXT_ID.fetch_add(1, Relaxed), held, taken_in };
        let order = Order {
            op: Op::Renew(taken.receipt.usage.holder()),
            tokens: 0,
            degraded: taken.degraded,
        };
        let slot = Slot {
            store: self.clone(),
            rule: [rule.clone()],
            key,
            order: [order],
            release: Order::refund(taken, slots),
            release_at: None,
            is_in_use: true,
        };
        let was_renewing = held.with(|held| {
            held.slots.insert(renewal.id, slot);
            std::mem::replace(&mut held.is_renewing, true)
        });
        if !was_renewing {
            let mut is_due = false;
            let task = move || {
                let goes_on = !std::mem::replace(&mut is_due, true) || renew(held);
                goes_on.then_some(Duration::from_micros(LEASE as u64 / 4))
            };
            if repeat(server.map_or(&NativeThreads, |server| server.threads()), task).is_err() {
                held.with(|held| held.is_renewing = false);
            }
        }
        renewal
    }
}

/// Returns false if there was nothing to renew, which ends the thread.
fn renew(held: &PerProcess<HeldSlots>) -> bool {
    let (abandoned, leases) = held.with(|held| {
        held.is_renewing = !held.slots.is_empty();
        (held.take_abandoned(), held.by_lease())
    });
    send(&abandoned);
    let (renewals, ids): (Vec<Slot>, Vec<Vec<u64>>) = leases.into_iter().unzip();
    // A renewal that fails is tried again, several times, before its lease ends.
    let answers = send(&renewals);

    // A slot that was in use both before and after its renewal must be in the store. If it is not,
    // its lease ran out while this process was paused, or the store lost it.
    let mut lost = Vec::new();
    for ((renewal, ids), answer) in renewals.iter().zip(&ids).zip(answers) {
        let Some(answer) = answer else { continue };
        let tokens =
            held.with(|held| held.in_use(ids)).saturating_sub(answer.receipt.usage.count());
        if tokens > 0 {
            lost.push(Slot { order: [Order { tokens, ..renewal.order[0] }], ..renewal.clone() });
        }
    }
    if !lost.is_empty() {
        // One of them may be freed just before it is taken back, and must then be left to expire.
        change_holder();
        send(&lost);
    }
    !(abandoned.is_empty() && renewals.is_empty())
}

impl HeldSlots {
    /// Removes the slots that are due to be freed, and gives them the order that frees them.
    fn take_abandoned(&mut self) -> Vec<Slot> {
        let now = clock::uptime();
        let due = self.slots.extract_if(|_, slot| slot.release_at.is_some_and(|at| at <= now));
        due.map(|(_, slot)| Slot { order: [slot.release], ..slot }).collect()
    }

    /// One slot for each lease, with the ids of all the slots under that lease.
    fn by_lease(&self) -> Vec<(Slot, Vec<u64>)> {
        let mut leases = HashMap::new();
        for (id, slot) in &self.slots {
            let lease = (slot.store.backend.address(), slot.key, slot.rule[0].id, slot.order);
            leases.entry(lease).or_insert_with(|| (slot.clone(), Vec::new())).1.push(*id);
        }
        leases.into_values().collect()
    }

    /// How many slots these still use.
    fn in_use(&self, ids: &[u64]) -> u64 {
        let slots = ids.iter().filter_map(|id| self.slots.get(id));
        slots.filter(|slot| slot.is_in_use).map(|slot| slot.release.tokens).sum()
    }
}

/// Sends each slot's order, in one round trip for each store. `None` is an order that failed.
fn send(slots: &[Slot]) -> Vec<Option<Outcome>> {
    let mut by_backend: HashMap<usize, (Vec<usize>, Vec<Request>)> = HashMap::new();
    for (nth, slot) in slots.iter().enumerate() {
        let (places, requests) = by_backend.entry(slot.store.backend.address()).or_default();
        let charge = Charge { rules: &slot.rule, key: slot.key, tokens: 0 };
        places.push(nth);
        requests.push(Request::new(&slot.store, Action::Each(&slot.order), &[charge]));
    }
    let mut outcomes = vec![None; slots.len()];
    for (places, requests) in by_backend.into_values() {
        let answers = block_on(apply_all(&requests, &Io::blocking()));
        for (place, answer) in places.into_iter().zip(answers) {
            outcomes[place] = answer.ok().and_then(|answer| answer.first().copied());
        }
    }
    outcomes
}
