//! Driving state machines on fake time, with calls that take a while and may fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;

use super::queue::Waker;
use super::{Admission, Budget, Claim, Machine, Step};
use crate::clock::{Clock, GivenTime, Micros, NEVER, SECOND};
use crate::key::{Digest, Key};
use crate::rate;
use crate::rule::Kind;
use crate::store::{Answer, Backend, Command, Memory, OnError, Request, Store, StoreError};

pub const START: Micros = 1_000_000 * SECOND;

pub struct World {
    time: Arc<GivenTime>,
    pub budget: Arc<Budget>,
    pub random: Rng,
    pub max_latency: Micros,
    /// The share of takes that fail without reaching the store.
    pub failures: f64,
}

pub struct Caller<M> {
    pub machine: M,
    pub arrives_at: Micros,
    pub cancels_at: Micros,
    /// Whether it was admitted, and when. An error counts as a refusal.
    pub done: Option<(bool, Micros)>,
    pub calls: usize,
    due: Micros,
    in_flight: Option<Answer>,
    is_woken: Arc<AtomicBool>,
}

impl<M: Machine> Caller<M> {
    pub fn new(mut machine: M, arrives_at: Micros) -> Self {
        let is_woken = Arc::new(AtomicBool::new(false));
        let flag = is_woken.clone();
        machine.set_waker(Waker {
            wake: Some(Arc::new(move || flag.store(true, Relaxed))),
            ..Waker::default()
        });
        let (done, calls, in_flight) = Default::default();
        Caller {
            machine,
            arrives_at,
            cancels_at: NEVER,
            done,
            calls,
            due: arrives_at,
            in_flight,
            is_woken,
        }
    }

    pub fn is_admitted(&self) -> bool {
        self.done.is_some_and(|(is_admitted, _)| is_admitted)
    }

    fn next_event(&self, now: Micros) -> Micros {
        let is_woken = self.in_flight.is_none() && self.is_woken.load(Relaxed);
        if is_woken { now } else { self.due.min(self.cancels_at.max(self.arrives_at)) }
    }
}

impl World {
    pub fn new(seed: u64) -> World {
        let time = Arc::new(GivenTime::default());
        time.advance_to(START);
        let store = Store {
            backend: Backend::Memory(Memory::new(1 << 20).into()),
            clock: Clock::Given(time.clone()),
            on_error: OnError::Raise,
            prefetch: 0,
            on_error_by_key: Vec::new(),
            frees_slots: true,
            metrics: None,
        };
        let budget = Budget::new(store, Digest::random()).into();
        World { time, budget, random: Rng::with_seed(seed), max_latency: 0, failures: 0.0 }
    }

    pub fn now(&self) -> Micros {
        self.time.now()
    }

    pub fn advance(&self, time: Micros) {
        self.time.advance_to(self.now() + time);
    }

    pub fn key(&self, name: &str) -> Digest {
        self.budget.digest.of(&Key::text(name.as_bytes()))
    }

    pub fn claim(&self, rate: &str, kind: Kind, key: &str, tokens: u64) -> Claim {
        let rules = rate::parse(rate, kind).unwrap().into();
        Claim::new(self.budget.clone(), rules, self.key(key), tokens)
    }

    /// What each rule has left.
    pub fn remaining(&mut self, rate: &str, kind: Kind, key: &str) -> Vec<u64> {
        let mut peek = Admission::of_command(self.claim(rate, kind, key, 0), Command::Peek);
        self.finish(&mut peek);
        peek.claims()[0].outcomes.iter().map(|outcome| outcome.remaining).collect()
    }

    /// Runs one machine with no latency, and returns whether it was admitted.
    pub fn finish(&mut self, machine: &mut impl Machine) -> bool {
        let mut answer = None;
        loop {
            match machine.poll(answer.take(), self.now()).unwrap() {
                Step::Call(request) => answer = Some(request.apply()),
                Step::Sleep(sleep) => self.advance(sleep.time),
                Step::Done(is_admitted) => return is_admitted,
            }
        }
    }

    /// Runs them all to their ends, each event at its time.
    pub fn run<M: Machine>(&mut self, callers: &mut [Caller<M>]) {
        for _ in 0..1_000_000 {
            let now = self.now();
            let open = callers.iter_mut().filter(|caller| caller.done.is_none());
            let Some(caller) = open.min_by_key(|caller| caller.next_event(now)) else { return };
            assert!(caller.next_event(now) < NEVER / 2, "a waiter was never woken");
            self.time.advance_to(caller.next_event(now));
            self.step(caller);
        }
        panic!("the callers never came to an end");
    }

    fn step<M: Machine>(&mut self, caller: &mut Caller<M>) {
        let now = self.now();
        if caller.cancels_at <= now {
            caller.cancels_at = NEVER;
            caller.machine.cancel();
        }
        if caller.in_flight.is_some() && caller.due > now {
            return;
        }
        caller.is_woken.store(false, Relaxed);
        match caller.machine.poll(caller.in_flight.take(), now) {
            Ok(Step::Call(request)) => {
                caller.calls += 1;
                caller.in_flight = Some(self.answer(&request));
                caller.due = now + self.random.i64(0..=self.max_latency);
            }
            Ok(Step::Sleep(sleep)) => caller.due = now.saturating_add(sleep.time),
            Ok(Step::Done(is_admitted)) => caller.done = Some((is_admitted, now)),
            Err(_) => caller.done = Some((false, now)),
        }
    }

    fn answer(&mut self, request: &Request) -> Answer {
        match request.action().takes() && self.random.f64() < self.failures {
            true => Err(StoreError("it failed".into())),
            false => request.apply(),
        }
    }
}
