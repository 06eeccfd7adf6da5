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

static LINES: LazyLock<PerProcess<HashMap<LineId, Line>>> = LazyLock::new(Default::default);
static LINE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A store, and a key in it.
type LineId = (usize, Digest);

/// How to wake a waiter, and the event loop that it is on, or zero for a thread.
#[derive(Clone, Default)]
pub struct Bell {
    pub ring: Option<Arc<dyn Fn() + Send + Sync>>,
    pub home: usize,
}

#[derive(Clone)]
struct Place {
    tokens: u64,
    bell: Bell,
    /// If it is charged already, when it may leave, plus the line's `gained`.
    turn: Option<Micros>,
}

impl Place {
    fn uncharged(&self) -> u128 {
        if self.turn.is_none() { self.tokens.into() } else { 0 }
    }
}

#[derive(Default)]
pub struct Line {
    places: BTreeMap<u64, Place>,
    /// The tokens of all its waiters, and of those who are not charged yet.
    pub tokens: u128,
    pub uncharged: u128,
    /// All the tokens that have stopped being among the uncharged.
    departed: u128,
    /// The largest request so far, or the maximum once the store has refused one.
    bar: u64,
    /// How much sooner every turn has come, through cancellations at the front.
    gained: Micros,
    /// When the first waiter should next be heard from, in uptime.
    expected: Micros,
    /// Tokens have come back since the first waiter last looked.
    nudged: bool,
    /// The earliest that a leaky bucket lets the next one out.
    not_before: Micros,
}

/// Bells to ring, and places to drop, once the lock is released: either may run Python code.
#[derive(Default)]
struct Afterwards {
    bells: SmallVec<[Bell; 2]>,
    gone: SmallVec<[Place; 1]>,
}

fn with_line<T>(id: LineId, work: impl FnOnce(&mut Line, &mut Afterwards) -> T) -> T {
    let mut afterwards = Afterwards::default();
    let result = LINES.with(|lines| {
        let line = lines.entry(id).or_default();
        let result = work(line, &mut afterwards);
        if line.places.is_empty() {
            lines.remove(&id);
        }
        LINE_COUNT.store(lines.len(), Relaxed);
        result
    });
    afterwards.bells.iter().filter_map(|bell| bell.ring.as_ref()).for_each(|ring| ring());
    result
}

/// Whether anybody in this process may be waiting.
#[inline(always)]
pub fn any() -> bool {
    LINE_COUNT.load(Relaxed) != 0
}

/// What `look` says of a key's line, if it has one.
pub fn inspect<T>(store: &Store, key: Digest, look: impl FnOnce(&Line) -> T) -> Option<T> {
    any().then(|| LINES.with(|lines| lines.get(&(store.backend.address(), key)).map(look)))?
}

/// Has a key's first waiter decide again, since tokens or slots have come back.
pub fn nudge(store: &Store, key: Digest) {
    if any() {
        with_line((store.backend.address(), key), |line, afterwards| {
            line.nudged = true;
            afterwards.bells.extend(line.places.values().next().map(|first| first.bell.clone()));
        });
    }
}

impl Line {
    fn insert(&mut self, number: u64, place: Place, afterwards: &mut Afterwards) {
        self.tokens += u128::from(place.tokens);
        self.uncharged += place.uncharged();
        self.bar = self.bar.max(place.tokens);
        self.places.insert(number, place);
        self.wake_next(number, afterwards);
    }

    fn remove(&mut self, number: u64, afterwards: &mut Afterwards) {
        if let Some(place) = self.places.remove(&number) {
            self.tokens -= u128::from(place.tokens);
            self.uncharged -= place.uncharged();
            afterwards.gone.push(place);
        }
    }

    /// Wakes whoever follows `number`, if it is now first or has a stranger's loop to watch.
    fn wake_next(&mut self, number: u64, afterwards: &mut Afterwards) {
        let Some((&next, place)) = self.places.range(number + 1..).next() else { return };
        let is_first = self.is_first(next);
        if is_first || self.follows_another_loop(next, place.bell.home) {
            afterwards.bells.push(place.bell.clone());
        }
        if is_first {
            self.expected = clock::uptime();
        }
    }

    fn is_first(&self, number: u64) -> bool {
        self.places.keys().next() == Some(&number)
    }

    fn follows_another_loop(&self, number: u64, home: usize) -> bool {
        let ahead = self.places.range(..number).next_back();
        ahead.is_some_and(|(_, ahead)| ![0, home].contains(&ahead.bell.home))
    }

    /// Sends away the waiters of a loop that has stopped. If it runs again, they come back.
    fn pass_a_stopped_loop(&mut self, home: usize, afterwards: &mut Afterwards) {
        let stopped = self.places.values().next().map_or(0, |first| first.bell.home);
        if ![0, home].contains(&stopped) && clock::uptime() > self.expected + OVERDUE {
            let theirs = self.places.iter().filter(|(_, place)| place.bell.home == stopped);
            let (numbers, bells): (Vec<u64>, Vec<Bell>) =
                theirs.map(|(number, place)| (*number, place.bell.clone())).unzip();
            afterwards.bells.extend(bells);
            numbers.iter().for_each(|number| self.remove(*number, afterwards));
            numbers.iter().for_each(|number| self.wake_next(*number, afterwards));
        }
    }
}

pub enum Standing {
    First {
        turn: Option<Micros>,
        nudged: bool,
    },
    /// If `watching`, it has to look again within [`OVERDUE`].
    Behind {
        watching: bool,
    },
}

/// One waiter's place. Dropping it lets the next one go on.
pub struct Spot {
    line: LineId,
    number: u64,
    place: Place,
    /// The line's uncharged and departed tokens, once it had joined.
    depth: u128,
}

/// A number that is later than every earlier one.
pub fn take_a_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Spot {
    /// Also says whether it may ask the store at once: nobody ahead has been refused or asks for
    /// more, so it cannot be admitted where they are not.
    pub fn join(store: &Store, key: Digest, number: u64, tokens: u64, bell: &Bell) -> (Spot, bool) {
        let place = Place { tokens, bell: bell.clone(), turn: None };
        let mut spot = Spot { line: (store.backend.address(), key), number, place, depth: 0 };
        let may_ask;
        (may_ask, spot.depth) =
            spot.with(|line, _| (line.bar <= tokens, line.uncharged + line.departed));
        (spot, may_ask)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Line, &mut Afterwards) -> T) -> T {
        with_line(self.line, |line, afterwards| {
            if !line.places.contains_key(&self.number) {
                line.insert(self.number, self.place.clone(), afterwards);
                line.expected = line.expected.max(clock::uptime());
            }
            work(line, afterwards)
        })
    }

    pub fn key(&self) -> Digest {
        self.line.1
    }

    /// At least this many uncharged tokens are ahead of it or its own.
    pub fn queued(&self) -> u128 {
        let left =
            self.with(|line, _| self.depth.saturating_sub(line.departed).min(line.uncharged));
        left.max(self.place.tokens.into())
    }

    pub fn set_bell(&mut self, bell: &Bell) {
        self.place.bell = bell.clone();
        self.with(|line, afterwards| self.update(line, afterwards));
    }

    fn update(&self, line: &mut Line, afterwards: &mut Afterwards) {
        line.remove(self.number, afterwards);
        line.insert(self.number, self.place.clone(), afterwards);
    }

    /// From now on, newcomers wait for those ahead of them. Returns whether it is first.
    pub fn close_line(&self) -> bool {
        self.with(|line, _| {
            line.bar = u64::MAX;
            line.is_first(self.number)
        })
    }

    pub fn book(&mut self, turn: Micros) {
        self.place.turn = Some(turn + self.with(|line, _| line.gained));
        self.with(|line, afterwards| {
            line.bar = u64::MAX;
            line.departed += u128::from(self.place.tokens);
            self.update(line, afterwards);
        });
    }

    pub fn standing(&self) -> Standing {
        self.with(|line, afterwards| {
            let home = self.place.bell.home;
            line.pass_a_stopped_loop(home, afterwards);
            if !line.is_first(self.number) {
                return Standing::Behind { watching: line.follows_another_loop(self.number, home) };
            }
            let turn = line.places[&self.number].turn;
            let turn = turn.map(|turn| (turn - line.gained).max(line.not_before));
            Standing::First { turn, nudged: std::mem::take(&mut line.nudged) }
        })
    }

    /// For the first waiter, before it sleeps.
    pub fn expect_in(&self, pause: Micros) {
        self.with(|line, _| line.expected = clock::uptime() + pause);
    }

    pub fn hold_the_next_until(&self, time: Micros) {
        self.with(|line, _| line.not_before = time);
    }

    /// Moves every booked turn behind this one forward, into the time that it gives up.
    pub fn give_up(&self, time: Micros) {
        self.with(|line, _| match line.is_first(self.number) {
            true => line.gained += time,
            false => (line.places.range_mut(self.number..))
                .filter_map(|(_, place)| place.turn.as_mut())
                .for_each(|turn| *turn -= time),
        });
    }
}

impl Drop for Spot {
    fn drop(&mut self) {
        with_line(self.line, |line, afterwards| {
            line.departed += self.place.uncharged();
            line.remove(self.number, afterwards);
            line.wake_next(self.number, afterwards);
        });
    }
}
