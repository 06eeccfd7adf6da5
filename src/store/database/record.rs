//! One key's usage and override, and applying a call to them.

use crate::algorithm::{self, Op, portable};
use crate::clock::{Micros, SECOND};
use crate::decision::Outcome;
use crate::rule::{DAY, Kind, RULE_KINDS, Rule};
use crate::store::remote::{Call, Failure};
use crate::store::{Action, Backfill, Outcomes, all_fit};

/// A caller's clock may stand still while the server's runs on.
const MARGIN_FOR_A_GIVEN_CLOCK: Micros = 60 * SECOND;
/// Databases differ in the dates that they can hold.
const AS_GOOD_AS_FOR_EVER: Micros = 50 * 365 * DAY;

#[derive(Debug, Default, PartialEq)]
pub struct Record {
    /// By the server's clock, as are the states' expiries.
    pub written_at: Micros,
    /// Empty if the key has none.
    pub override_text: String,
    pub states: Vec<State>,
}

#[derive(Debug, PartialEq)]
pub struct State {
    pub rule_id: u64,
    pub expires: Micros,
    pub words: Vec<u64>,
}

/// A record, brought up to the present.
pub struct Update {
    pub record: Record,
    pub is_changed: bool,
}

impl Update {
    pub fn new(mut record: Record, now: Micros) -> Update {
        record.written_at = now;
        record.states.retain(|state| state.expires > now);
        Update { record, is_changed: false }
    }

    /// Applies a call that has one charge.
    pub fn apply(&mut self, call: &Call) -> Result<Outcomes, Failure> {
        let (charge, record) = (call.charges[0], &mut self.record);
        if call.action.heeds_overrides() && charge.override_text() != record.override_text {
            return Err(Failure::Overridden(vec![(charge.key, record.override_text.clone())]));
        }
        match call.action {
            Action::Reset => self.reset(),
            Action::Backfill(backfill) => self.backfill(call, backfill),
            Action::Override(text) => {
                self.is_changed |= record.override_text != text;
                record.override_text = text.into();
            }
            action if action.takes() && charge.rules.len() > 1 => {
                let peeked = self.pass(call, Action::Peek);
                return Ok(if all_fit(&peeked) { self.pass(call, action) } else { peeked });
            }
            action => return Ok(self.pass(call, action)),
        }
        Ok(Outcomes::new())
    }

    /// For how many seconds the record has to be kept. `None` means for ever.
    pub fn lifetime(&self) -> Option<u64> {
        let Record { written_at, override_text, states } = &self.record;
        let left = states.iter().map(|state| state.expires.saturating_sub(*written_at)).max();
        let left = left.unwrap_or(0);
        (override_text.is_empty() && left < AS_GOOD_AS_FOR_EVER).then(|| (left / SECOND) as u64 + 1)
    }

    /// Forgets the usage, and keeps the numbers of backfills.
    fn reset(&mut self) {
        let usage = self.record.states.extract_if(.., |state| state.rule_id % RULE_KINDS != 0);
        self.is_changed |= usage.count() > 0;
    }

    /// A machine's last number is kept in a state whose id has no kind, and so is no rule's.
    fn backfill(&mut self, call: &Call, backfill: &Backfill) {
        let (id, now) = (backfill.source * RULE_KINDS, self.record.written_at);
        let last = self.state(id).and_then(|state| state.words.first());
        if last.is_some_and(|last| *last >= backfill.number) {
            return;
        }
        self.keep(id, vec![backfill.number], backfill.lasts, call.given_time);
        if backfill.resets {
            self.reset();
        }
        for (rule, tokens) in call.charges[0].rules.iter().zip(&backfill.tokens) {
            if !rule.kind.is_log() {
                self.step(rule, call.given_time, (Op::Owe, tokens.iter().map(|it| it.1).sum()));
            } else if !tokens.is_empty() {
                let mut words = self.words(rule).unwrap_or_else(|| fresh(rule));
                let time = call.given_time.unwrap_or(now);
                let log = algorithm::backfill_log(rule, &mut words, time, tokens);
                if let Some(words) = log.and_then(|mut log| portable::write(&mut log)) {
                    self.keep(rule.id, words, rule.span, call.given_time);
                }
            }
        }
    }

    fn state(&self, id: u64) -> Option<&State> {
        self.record.states.iter().find(|state| state.rule_id == id)
    }

    /// `None` if the rule's state does not hold together.
    fn words(&self, rule: &Rule) -> Option<Vec<u64>> {
        match self.state(rule.id) {
            Some(state) if rule.kind.is_log() => portable::read(rule, &state.words),
            Some(state) => Some(state.words.clone()),
            None => Some(fresh(rule)),
        }
    }

    fn keep(&mut self, id: u64, words: Vec<u64>, keep_for: Micros, given_time: Option<Micros>) {
        let margin = given_time.map_or(SECOND, |_| MARGIN_FOR_A_GIVEN_CLOCK);
        let expires = self.record.written_at.saturating_add(keep_for).saturating_add(margin);
        self.record.states.retain(|state| state.rule_id != id);
        self.record.states.push(State { rule_id: id, expires, words });
        self.is_changed = true;
    }

    fn pass(&mut self, call: &Call, action: Action) -> Outcomes {
        let charge = call.charges[0];
        let step = |(nth, rule): (usize, &Rule)| {
            let order = action.op(nth, rule, charge.tokens);
            self.step(rule, call.given_time, order).unwrap_or_else(|| {
                // The state does not hold together, and a fresh one always does.
                self.record.states.retain(|state| state.rule_id != rule.id);
                self.step(rule, call.given_time, order).unwrap_or_default()
            })
        };
        charge.rules.iter().enumerate().map(step).collect()
    }

    fn step(
        &mut self,
        rule: &Rule,
        given_time: Option<Micros>,
        (op, tokens): (Op, u64),
    ) -> Option<Outcome> {
        // Leases are renewed in real time, whatever clock the limiter has.
        let given_time = given_time.filter(|_| rule.kind != Kind::Concurrent);
        let (time, mut words) = (given_time.unwrap_or(self.record.written_at), self.words(rule)?);
        let step = algorithm::step(rule, &mut words, time, op, tokens, true)?;
        let is_worth_keeping = self.state(rule.id).is_some() || step.outcome.reset_after > 0;
        if let Some(keep_for) = step.keep_for.filter(|_| is_worth_keeping) {
            if step.needs_repack {
                words = algorithm::repack(rule, &mut words, time)?;
            }
            if rule.kind.is_log() {
                words = portable::write(&mut words)?;
            }
            self.keep(rule.id, words, keep_for, given_time);
        }
        Some(step.outcome)
    }
}

fn fresh(rule: &Rule) -> Vec<u64> {
    vec![0; algorithm::fresh_words(rule)]
}
