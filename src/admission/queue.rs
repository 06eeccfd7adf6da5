//! This process's waiters for each key, in order of arrival. Only the first keeps a timer.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;

use crate::clock::{self, Micros};
use crate::key::Digest;
use crate::store::Store;
use crate::store::lock::PerProcess;

/// A first waiter that is this late is on an event loop that has stopped.
pub const OVERDUE: Micros = 250_000;

static QUEUES: LazyLock<PerProcess<HashMap<QueueId, Queue>>> = LazyLock::new(Default::default);
static QUEUE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A store, and a key in it.
type QueueId = (usize, Digest);

/// How to wake a waiter, and the event loop that it is on, or zero for a thread.
#[derive(Clone, Default)]
pub struct Waker {
    pub wake: Option<Arc<dyn Fn() + Send + Sync>>,
    pub event_loop: usize,
    /// For a signal handler, since the waiter that it interrupted cannot leave before it.
    pub goes_first: bool,
}

#[derive(Clone)]
struct Waiter {
    tokens: u64,
    waker: Waker,
    /// If it is charged already, when it may leave, plus the queue's `gained`.
    turn: Option<Micros>,
}

impl Waiter {
    fn uncharged(&self) -> u128 {
        if self.turn.is_none() { self.tokens.into() } else { 0 }
    }
}

#[derive(Default)]
pub struct Queue {
    waiters: BTreeMap<u64, Waiter>,
    /// The tokens of all its waiters, and of those who are not charged yet.
    pub tokens: u128,
    pub uncharged: u128,
    /// All the tokens that have stopped being among the uncharged.
    departed: u128,
    /// A newcomer may ask the store at once if it asks for at least this many tokens. It is the
    /// largest request so far, or the maximum once the store has refused one.
    threshold: u64,
    /// How much sooner every turn has come, through cancellations at the front.
    gained: Micros,
    /// When the first waiter should next be heard from, in uptime.
    expected: Micros,
    /// Tokens have come back since the first waiter last looked.
    was_notified: bool,
    /// The earliest that a leaky bucket lets the next one out.
    not_before: Micros,
}

/// Wakers to call, and waiters to drop, once the lock is released: either may run Python code.
#[derive(Default)]
struct Afterwards {
    wakers: SmallVec<Waker, 2>,
    gone: SmallVec<Waiter, 1>,
}

fn with_queue<T>(id: QueueId, work: impl FnOnce(&mut Queue, &mut Afterwards) -> T) -> T {
    let mut afterwards = Afterwards::default();
    let result = QUEUES.with(|queues| {
        let queue = queues.entry(id).or_default();
        let result = work(queue, &mut afterwards);
        if queue.waiters.is_empty() {
            queues.remove(&id);
        }
        QUEUE_COUNT.store(queues.len(), Relaxed);
        result
    });
    afterwards.wakers.iter().filter_map(|waker| waker.wake.as_ref()).for_each(|wake| wake());
    result
}

/// Whether anybody in this process may be waiting.
#[inline(always)]
pub fn any() -> bool {
    QUEUE_COUNT.load(Relaxed) != 0
}

/// What `look` says of a key's queue, if it has one.
pub fn inspect<T>(store: &Store, key: Digest, look: impl FnOnce(&Queue) -> T) -> Option<T> {
    any().then(|| QUEUES.with(|queues| queues.get(&(store.backend.address(), key)).map(look)))?
}

/// Has a key's first waiter decide again, since tokens or slots have come back.
pub fn notify(store: &Store, key: Digest) {
    if any() {
        with_queue((store.backend.address(), key), |queue, afterwards| {
            queue.was_notified = true;
            afterwards
                .wakers
                .extend(queue.waiters.values().next().map(|first| first.waker.clone()));
        });
    }
}

impl Queue {
    fn insert(&mut self, number: u64, waiter: Waiter, afterwards: &mut Afterwards) {
        self.tokens += u128::from(waiter.tokens);
        self.uncharged += waiter.uncharged();
        self.threshold = self.threshold.max(waiter.tokens);
        self.waiters.insert(number, waiter);
        self.wake_next(number, afterwards);
    }

    fn remove(&mut self, number: u64, afterwards: &mut Afterwards) {
        if let Some(waiter) = self.waiters.remove(&number) {
            self.tokens -= u128::from(waiter.tokens);
            self.uncharged -= waiter.uncharged();
            afterwards.gone.push(waiter);
        }
    }

    /// Wakes whoever follows `number`, if it is now first or has another event loop to watch.
    fn wake_next(&mut self, number: u64, afterwards: &mut Afterwards) {
        let Some((&next, waiter)) = self.waiters.range(number + 1..).next() else { return };
        let is_first = self.is_first(next);
        if is_first || self.follows_another_loop(next, waiter.waker.event_loop) {
            afterwards.wakers.push(waiter.waker.clone());
        }
        if is_first {
            self.expected = clock::uptime();
        }
    }

    fn is_first(&self, number: u64) -> bool {
        self.waiters.keys().next() == Some(&number)
    }

    fn follows_another_loop(&self, number: u64, event_loop: usize) -> bool {
        let ahead = self.waiters.range(..number).next_back();
        ahead.is_some_and(|(_, ahead)| ![0, event_loop].contains(&ahead.waker.event_loop))
    }

    /// Sends away the waiters of a loop that has stopped. If it runs again, they come back.
    fn pass_a_stopped_loop(&mut self, event_loop: usize, afterwards: &mut Afterwards) {
        let stopped = self.waiters.values().next().map_or(0, |first| first.waker.event_loop);
        if ![0, event_loop].contains(&stopped) && clock::uptime() > self.expected + OVERDUE {
            let theirs =
                self.waiters.iter().filter(|(_, waiter)| waiter.waker.event_loop == stopped);
            let (numbers, wakers): (Vec<u64>, Vec<Waker>) =
                theirs.map(|(number, waiter)| (*number, waiter.waker.clone())).unzip();
            afterwards.wakers.extend(wakers);
            numbers.iter().for_each(|number| self.remove(*number, afterwards));
            numbers.iter().for_each(|number| self.wake_next(*number, afterwards));
        }
    }
}

pub enum Position {
    First {
        turn: Option<Micros>,
        was_notified: bool,
    },
    /// If `is_watching`, it has to look again within [`OVERDUE`].
    Behind {
        is_watching: bool,
    },
}

/// One waiter's place. Dropping it lets the next one go on.
pub struct Entry {
    queue: QueueId,
    number: u64,
    waiter: Waiter,
    /// The queue's uncharged and departed tokens, once it had joined.
    depth: u128,
}

/// A number that is later than every earlier one.
pub fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
    NEXT.fetch_add(1, Relaxed)
}

/// A number that comes before all the others.
pub fn first_number() -> u64 {
    static FIRST: AtomicU64 = AtomicU64::new(1 << 62);
    FIRST.fetch_sub(1, Relaxed) - 1
}

impl Entry {
    /// Also says whether it may ask the store at once: nobody ahead has been refused or asks for
    /// more, so it cannot be admitted where they are not.
    pub fn join(
        store: &Store,
        key: Digest,
        number: u64,
        tokens: u64,
        waker: &Waker,
    ) -> (Entry, bool) {
        let waiter = Waiter { tokens, waker: waker.clone(), turn: None };
        let mut entry = Entry { queue: (store.backend.address(), key), number, waiter, depth: 0 };
        let may_ask;
        (may_ask, entry.depth) =
            entry.with(|queue, _| (queue.threshold <= tokens, queue.uncharged + queue.departed));
        (entry, may_ask)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Queue, &mut Afterwards) -> T) -> T {
        with_queue(self.queue, |queue, afterwards| {
            if !queue.waiters.contains_key(&self.number) {
                queue.insert(self.number, self.waiter.clone(), afterwards);
                queue.expected = queue.expected.max(clock::uptime());
            }
            work(queue, afterwards)
        })
    }

    pub fn key(&self) -> Digest {
        self.queue.1
    }

    /// At least this many uncharged tokens are ahead of it or its own.
    pub fn queued(&self) -> u128 {
        let left =
            self.with(|queue, _| self.depth.saturating_sub(queue.departed).min(queue.uncharged));
        left.max(self.waiter.tokens.into())
    }

    pub fn set_waker(&mut self, waker: &Waker, number: u64) {
        if number != self.number {
            self.with(|queue, afterwards| queue.remove(self.number, afterwards));
        }
        (self.waiter.waker, self.number) = (waker.clone(), number);
        self.with(|queue, afterwards| self.update(queue, afterwards));
    }

    fn update(&self, queue: &mut Queue, afterwards: &mut Afterwards) {
        queue.remove(self.number, afterwards);
        queue.insert(self.number, self.waiter.clone(), afterwards);
    }

    /// From now on, newcomers wait for those ahead of them. Returns whether it is first.
    pub fn close_queue(&self) -> bool {
        self.with(|queue, _| {
            queue.threshold = u64::MAX;
            queue.is_first(self.number)
        })
    }

    pub fn book(&mut self, turn: Micros) {
        self.waiter.turn = Some(turn + self.with(|queue, _| queue.gained));
        self.with(|queue, afterwards| {
            queue.threshold = u64::MAX;
            queue.departed += u128::from(self.waiter.tokens);
            self.update(queue, afterwards);
        });
    }

    pub fn position(&self) -> Position {
        self.with(|queue, afterwards| {
            let event_loop = self.waiter.waker.event_loop;
            queue.pass_a_stopped_loop(event_loop, afterwards);
            if !queue.is_first(self.number) {
                return Position::Behind {
                    is_watching: queue.follows_another_loop(self.number, event_loop),
                };
            }
            let turn = queue.waiters[&self.number].turn;
            let turn = turn.map(|turn| (turn - queue.gained).max(queue.not_before));
            Position::First { turn, was_notified: std::mem::take(&mut queue.was_notified) }
        })
    }

    /// For the first waiter, before it sleeps.
    pub fn expect_in(&self, sleep: Micros) {
        self.with(|queue, _| queue.expected = clock::uptime() + sleep);
    }

    pub fn hold_the_next_until(&self, time: Micros) {
        self.with(|queue, _| queue.not_before = time);
    }

    /// Moves every booked turn behind this one forward, into the time that it gives up.
    pub fn give_up(&self, time: Micros) {
        self.with(|queue, _| match queue.is_first(self.number) {
            true => queue.gained += time,
            false => (queue.waiters.range_mut(self.number..))
                .filter_map(|(_, waiter)| waiter.turn.as_mut())
                .for_each(|turn| *turn -= time),
        });
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        with_queue(self.queue, |queue, afterwards| {
            queue.departed += self.waiter.uncharged();
            queue.remove(self.number, afterwards);
            queue.wake_next(self.number, afterwards);
        });
    }
}
