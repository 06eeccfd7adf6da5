//! The store on this machine that takes over while a remote one is out of reach.
//!
//! Each answer from the server leaves a snapshot here, and the key's first decision in an outage
//! starts from it. What is admitted then is noted too, and goes to the server as a backfill. All of
//! it is in a file, so every process of the machine has it, and it outlasts them.

mod pending;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Call;
use super::backfill::Outgoing;
use crate::algorithm::snapshot::{self, Snapshot};
use crate::algorithm::{self, LEASE, Op};
use crate::clock::{self, Clock, Micros, SECOND};
use crate::decision::{Outcome, Receipt};
use crate::key::{Digest, Key};
use crate::rule::{Kind, Rule};
use crate::store::local::{self, KeyRecords};
use crate::store::shared::Shared;
use crate::store::table::Id;
use crate::store::{Action, Backfill, Charge, Command, Outcomes, all_fit};
use pending::Pending;

/// Notes have ids that no rule has. A snapshot's is its rule's with this bit.
const SNAPSHOT: u64 = 0x10;
/// What is still being added to, and what is on its way to the server.
const UNSENT: u64 = 0x20;
const SENT: u64 = 0x30;
/// Answers can overtake each other by this much. One that is older still shows a step of the clock.
const MOST_OVERTAKEN: Micros = 5 * SECOND;

pub struct Fallback(pub Arc<Shared>);

/// What the fallback has for one key.
struct Notes<'a> {
    records: KeyRecords<'a, Shared>,
    own_key: Digest,
}

impl Fallback {
    /// A remote store's digests are no secret, so clients could crowd them into one shard.
    pub fn own_key(secret: Digest, key: Digest) -> Digest {
        secret.of(&Key::text(bytemuck::bytes_of(&[key.0, key.1]))).with_limit_tag(key.limit_tag())
    }

    fn with<T>(
        &self,
        key: Digest,
        given_time: Option<Micros>,
        work: impl FnOnce(&mut Notes) -> Option<T>,
    ) -> Option<T> {
        let (own_key, clock) = (Fallback::own_key(self.0.secret, key), Clock::at(given_time));
        work(&mut Notes { records: KeyRecords::lock(&*self.0, &clock, own_key)?, own_key })
    }

    /// Follows a call that the server has answered.
    pub fn follow(&self, call: &Call, outcomes: &Outcomes) {
        let (is_admitted, mut outcomes) = (all_fit(outcomes), outcomes.iter().enumerate());
        for charge in &call.charges {
            let own: SmallVec<_, 2> = charge.rules.iter().zip(&mut outcomes).collect();
            self.with(charge.key, call.given_time, |notes| {
                match call.action {
                    Action::Reset => notes.records.forget(),
                    Action::Override(text) => notes.records.set_override(text),
                    Action::Backfill(backfill) => notes.end_backfill(backfill),
                    Action::Each(_) => {}
                    _ => notes.records.set_override(charge.override_text()),
                }
                for (rule, (nth, outcome)) in own {
                    if snapshot::needs_own_state(rule) && (is_admitted || !call.action.takes()) {
                        notes.repeat(rule, call.action.op(nth, rule, charge.tokens), outcome);
                    }
                    notes.take_snapshot(rule, outcome, call.given_time.is_none());
                }
                Some(())
            });
        }
    }

    /// The override that the key had when a process of this machine last asked, if it had one.
    pub fn override_of(&self, key: Digest, given_time: Option<Micros>) -> Option<String> {
        let text = self.with(key, given_time, |notes| Some(notes.records.override_text()));
        text.filter(|text| !text.is_empty())
    }

    /// Brings the key's states up to its snapshots. It comes before any decision here.
    pub fn restore(&self, charge: &Charge, given_time: Option<Micros>) {
        self.with(charge.key, given_time, |notes| {
            charge.rules.iter().for_each(|rule| _ = notes.restore(rule));
            Some(())
        });
    }

    /// Notes for the server what a call that it never got has changed here.
    pub fn note_change(&self, call: &Call, outcomes: &Outcomes) {
        let changes = match call.action {
            Action::Each(_) | Action::Reset => true,
            action => action.takes() && all_fit(outcomes),
        };
        let mut outcomes = outcomes.iter().enumerate();
        for charge in call.charges.iter().filter(|_| changes) {
            let own: Vec<_> = charge.rules.iter().zip(&mut outcomes).collect();
            self.with(charge.key, call.given_time, |notes| {
                let (known, now) = (notes.pending(UNSENT), notes.records.now());
                let is_new = known.is_none();
                let mut pending = known.unwrap_or_else(|| Pending::new(charge.key));
                pending.given_time = call.given_time;
                if matches!(call.action, Action::Reset) {
                    pending.reset(now);
                }
                for (rule, (nth, outcome)) in own {
                    match call.action.op(nth, rule, charge.tokens) {
                        _ if rule.kind == Kind::Concurrent => {}
                        (Op::Take | Op::Owe, tokens) => pending.add(rule, tokens, outcome, now),
                        (Op::Refund(_), tokens) => pending.refund(rule, tokens),
                        _ => {}
                    }
                }
                if notes.keep(UNSENT, &pending) && is_new {
                    self.0.backfills()[0].fetch_add(1, Relaxed);
                }
                Some(())
            });
        }
    }

    /// Whether any key may have a backfill waiting.
    pub fn has_backfills(&self) -> bool {
        let [begun, cleared] = self.0.backfills();
        begun.load(Relaxed) != cleared.load(Relaxed)
    }

    /// Each key that has a backfill waiting, with the time of its clock if that is the caller's.
    pub fn keys_to_backfill(&self) -> Vec<(Digest, Option<Micros>)> {
        let [begun, cleared] = self.0.backfills();
        let before = begun.load(Relaxed);
        let notes = local::find_notes(&*self.0, pending::MARK);
        let all = notes.iter().filter_map(|words| Pending::decode(words));
        let keys: Vec<_> = all.map(|pending| (pending.key, pending.given_time)).collect();
        if keys.is_empty() {
            cleared.store(before, Relaxed);
        }
        keys
    }

    /// Whether the key has changed since a backfill that is still to be answered.
    pub fn has_two_backfills(&self, key: Digest, given_time: Option<Micros>) -> bool {
        self.with(key, given_time, |notes| notes.pending(SENT).and(notes.pending(UNSENT))).is_some()
    }

    /// The key's next backfill. It stays the same until `follow` has seen the server's answer.
    pub fn next_backfill(&self, key: Digest, given_time: Option<Micros>) -> Option<Outgoing> {
        self.with(key, given_time, |notes| {
            let pending = notes.pending(SENT).or_else(|| {
                let mut pending = notes.pending(UNSENT)?;
                pending.number = clock::uptime() as u64;
                notes.records.remove(notes.id(UNSENT));
                notes.keep(SENT, &pending);
                // A search may be under way, and miss a note that moves.
                self.0.backfills()[0].fetch_add(1, Relaxed);
                Some(pending)
            })?;
            let source = Fallback::own_key(self.0.secret, Digest::PUBLIC).1 >> 16;
            let (backfill, rules) = pending.backfill(source, notes.records.now());
            Some(Outgoing { command: Command::Backfill(backfill.into()), rules, key, given_time })
        })
    }
}

impl Notes<'_> {
    fn id(&self, note: u64) -> Id {
        Id::of_note(self.own_key, note)
    }

    /// Does to this machine's own state what the server has done to the key's.
    fn repeat(&mut self, rule: &Rule, (op, tokens): (Op, u64), outcome: &Outcome) {
        let op = match op {
            Op::Peek => return,
            Op::Take => Op::Owe,
            Op::Hold(holder) => Op::Renew(holder),
            Op::Refund(receipt) => {
                let age = outcome.receipt.at - receipt.at;
                // The take was noted here a little after the server made it, or a little before.
                Op::Refund(Receipt {
                    at: self.records.now() - age - age.min(SECOND / 1000),
                    ..receipt
                })
            }
            op => op,
        };
        self.records.step(rule, (op, tokens));
    }

    fn take_snapshot(&mut self, rule: &Rule, outcome: &Outcome, may_be_overtaken: bool) {
        let (id, at) = (self.id(rule.id | SNAPSHOT), outcome.receipt.at);
        let later = at + 1..at + MOST_OVERTAKEN;
        let last = self.records.read(id).get(4).map(|at| *at as Micros);
        if may_be_overtaken && last.is_some_and(|last| later.contains(&last)) {
            return;
        }
        let ([a, b, c, d], keep_for) = snapshot::of(rule, outcome, self.records.time_for(rule));
        if keep_for > 0 {
            let share = rule.share_used(outcome.remaining.min(rule.limit));
            self.records.write(id, &[a, b, c, d, at as u64], keep_for, share);
        } else if self.pending(UNSENT).is_none() {
            self.records.remove(id);
            self.records.remove(Id::new(self.own_key, rule));
        }
    }

    fn restore(&mut self, rule: &Rule) -> Option<()> {
        let (id, own) = (self.id(rule.id | SNAPSHOT), Id::new(self.own_key, rule));
        let snapshot: Snapshot = *self.records.read(id).first_chunk()?;
        self.records.remove(id);
        let (now, time) = (self.records.now(), self.records.time_for(rule));
        let pending = [SENT, UNSENT].map(|note| self.pending(note));
        let unsent = pending.iter().flatten().map(|pending| pending.tokens(rule, now)).sum();
        let mut state = self.records.read(own).to_vec();
        let mut state = snapshot::restore(rule, snapshot, &mut state, unsent, time)?;
        let outcome = algorithm::step(rule, &mut state, time, Op::Peek, 0, true)?.outcome;
        let keep_for = outcome.reset_after.max(LEASE);
        self.records.write(own, &state, keep_for, rule.share_used(outcome.remaining));
        Some(())
    }

    /// `None` if there is none, or nothing in it counts any more.
    fn pending(&mut self, note: u64) -> Option<Pending> {
        let (id, now) = (self.id(note), self.records.now());
        let pending = Pending::decode(self.records.read(id))?;
        if pending.ends() <= now {
            self.records.remove(id);
            return None;
        }
        Some(pending)
    }

    /// Returns whether anything in it still counts.
    fn keep(&mut self, note: u64, pending: &Pending) -> bool {
        let (id, keep_for) = (self.id(note), pending.ends().saturating_sub(self.records.now()));
        match keep_for {
            1.. => self.records.write(id, &pending.encode(), keep_for, u16::MAX),
            _ => self.records.remove(id),
        }
        keep_for > 0
    }

    fn end_backfill(&mut self, backfill: &Backfill) {
        if self.pending(SENT).is_some_and(|sent| sent.number == backfill.number) {
            self.records.remove(self.id(SENT));
        }
    }
}
