//! Each algorithm under every operation, on sound states and on damaged ones.
#![no_main]

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use sluicegate::algorithm::coarse::{self, COARSEST};
use sluicegate::algorithm::{self, Op};
use sluicegate::clock::{Micros, NEVER};
use sluicegate::decision::{Outcome, Receipt};
use sluicegate::rate;
use sluicegate::rule::{Kind, MAX_AMOUNT, Rule};
use sluicegate_fuzz::{Algorithm, Word};

/// Clocks count nanoseconds in 64 bits.
const LATEST: Micros = Micros::MAX / 1000;

#[derive(Arbitrary, Debug)]
enum Shape {
    Milliseconds(Word),
    Burst(Word, u8),
    Months(u8),
    Weeks(u8),
    Concurrent,
}

#[derive(Arbitrary, Debug)]
enum Event {
    Take(Word),
    /// One token in each of many microseconds, to fill a log.
    Trickle(u8),
    Owe(Word),
    Refund(u8),
    Hold(u8, Word),
    Renew(u8),
    Wait(Word),
    ChangeAmount(Word),
    Damage(u8, Word),
    Resize(u8),
    /// What a full store does to a log.
    Coarsen(u8),
    Refine(u8),
}

struct Subject {
    rule: Rule,
    state: Vec<u64>,
    now: Micros,
    is_sound: bool,
    charges: Vec<(Receipt, u64)>,
}

fn rule(Algorithm(algorithm): Algorithm, shape: &Shape, Word(amount): Word) -> Option<Rule> {
    let text = match shape {
        Shape::Milliseconds(Word(span)) => format!("{amount}/{span} ms"),
        Shape::Burst(Word(burst), span) => format!("{amount}.25/{span} s burst {burst}"),
        Shape::Months(span) => format!("{amount}/{span} months"),
        Shape::Weeks(span) => format!("{amount}/{span} calendar weeks"),
        Shape::Concurrent => format!("{amount} concurrent"),
    };
    rate::parse(&text, algorithm).ok()?.pop()
}

impl Subject {
    fn peek(&self, later: Micros, tokens: u64) -> Option<Outcome> {
        let (state, now) = (&mut self.state.clone(), self.now + later);
        Some(algorithm::step(&self.rule, state, now, Op::Peek, tokens, true)?.outcome)
    }

    /// `None` if the state was found not to hold together.
    fn apply(&mut self, op: Op, tokens: u64) -> Option<()> {
        let before = self.peek(0, tokens)?;
        let step = algorithm::step(&self.rule, &mut self.state, self.now, op, tokens, true)?;
        if step.needs_repack {
            self.state = algorithm::repack(&self.rule, &mut self.state, self.now)?;
        }
        let (outcome, after) = (step.outcome, self.peek(0, tokens)?);
        assert_eq!(outcome.fits, before.fits);
        assert!(outcome.retry_after >= 0 && outcome.reset_after >= 0, "{outcome:?}");
        assert!(step.keep_for.is_none_or(|keep_for| keep_for >= outcome.reset_after));
        self.rule.share_used(outcome.remaining);

        let spends = op == Op::Take && self.rule.kind != Kind::Concurrent
            || matches!(op, Op::Hold(_)) && self.rule.kind == Kind::Concurrent;
        if spends && outcome.fits {
            self.charges.push((outcome.receipt, tokens));
        }
        if !self.is_sound {
            return Some(());
        }
        assert_eq!(after.remaining, outcome.remaining, "what was said is what was stored");
        match op {
            _ if spends && outcome.fits => assert_eq!(after.remaining, before.remaining - tokens),
            _ if spends && self.rule.kind != Kind::HitCounter => {
                assert_eq!(after, before, "a refusal costs nothing");
                self.check_wait(outcome.retry_after, tokens)?;
            }
            Op::Refund(_) => {
                assert!((before.remaining..=before.remaining + tokens).contains(&after.remaining));
            }
            _ => assert!(after.remaining <= before.remaining),
        }
        Some(())
    }

    fn check_wait(&self, wait: Micros, tokens: u64) -> Option<()> {
        assert_eq!(wait == NEVER, tokens > self.rule.limit || self.rule.limit == 0);
        if wait < LATEST - self.now && self.rule.kind != Kind::Concurrent {
            let fits = [self.peek(wait - 1, tokens)?.fits, self.peek(wait, tokens)?.fits];
            assert_eq!(fits, [false, true], "retry_after is true");
        }
        Some(())
    }

    /// Damage may miscount a key, but must not shut it out for long or make its waiters spin.
    fn check_waits_are_bounded(&self) -> Option<()> {
        let Rule { kind, limit, span, .. } = self.rule;
        // A bucket may be deep in debt, and a hit counter's window may be another rule's.
        let longest = if kind.is_bucket() || kind == Kind::HitCounter { NEVER } else { 2 * span };
        let left = self.peek(0, 0)?.remaining;
        for tokens in [left + 1, left + 2, limit / 2, limit] {
            let outcome = self.peek(0, tokens)?;
            assert!((0..=longest).contains(&outcome.reset_after), "{outcome:?}");
            if !outcome.fits && (1..=limit).contains(&tokens) {
                assert!((1..=longest).contains(&outcome.retry_after), "{outcome:?}");
            }
        }
        Some(())
    }

    fn undergo(&mut self, event: Event, rule_for: impl Fn(Word) -> Option<Rule>) -> Option<()> {
        match event {
            Event::Take(Word(tokens)) => self.apply(Op::Take, tokens)?,
            Event::Trickle(count) => (0..count).try_for_each(|_| {
                self.now += 1;
                self.apply(Op::Take, 1)
            })?,
            Event::Owe(Word(tokens)) => self.apply(Op::Owe, tokens.min(MAX_AMOUNT))?,
            Event::Refund(nth) if usize::from(nth) < self.charges.len() => {
                let (receipt, tokens) = self.charges.swap_remove(nth.into());
                self.apply(Op::Refund(receipt), tokens)?;
            }
            Event::Refund(_) => {}
            Event::Hold(holder, Word(slots)) => self.apply(Op::Hold(holder.into()), slots)?,
            Event::Renew(holder) => self.apply(Op::Renew(holder.into()), 0)?,
            Event::Wait(Word(time)) => {
                self.now = self.now.saturating_add(time as Micros).clamp(-LATEST, LATEST);
            }
            Event::ChangeAmount(amount) => {
                self.rule = rule_for(amount).unwrap_or_else(|| self.rule.clone());
            }
            Event::Damage(place, Word(word)) => {
                self.is_sound = false;
                let place = usize::from(place).checked_rem(self.state.len())?;
                self.state[place] = word;
                self.check_waits_are_bounded()?;
            }
            Event::Coarsen(level) if self.rule.kind.is_log() => {
                let before = self.peek(0, 0)?;
                if let Some(shorter) = coarse::coarsen(&mut self.state, level % (COARSEST + 1)) {
                    self.state = shorter;
                    assert!(!self.is_sound || self.peek(0, 0)?.remaining <= before.remaining);
                }
            }
            Event::Refine(level) if self.rule.kind.is_log() => {
                coarse::refine(&mut self.state, level);
            }
            Event::Coarsen(_) | Event::Refine(_) => {}
            Event::Resize(words) => {
                self.is_sound = false;
                self.state.resize(words.into(), 0);
            }
        }
        Some(())
    }
}

fuzz_target!(|input: (Algorithm, Shape, Word, Vec<Event>)| {
    let (algorithm, shape, amount, events) = input;
    let rule_for = |amount| rule(algorithm, &shape, amount);
    let Some(rule) = rule_for(amount) else { return };
    let state = vec![0; algorithm::fresh_words(&rule)];
    let mut subject = Subject { rule, state, now: 1 << 50, is_sound: true, charges: Vec::new() };
    let held_together = events.into_iter().try_for_each(|event| subject.undergo(event, rule_for));
    assert!(held_together.is_some() || !subject.is_sound);
});
