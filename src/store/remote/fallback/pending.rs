//! What a fallback has done to one key, until the server has it.
//!
//! ```text
//! [ MARK | key | key | limit tag | number | end of a reset | given time | rule... ]
//! rule: [ kind | id | limit | span | refill | refill | entries | end, tokens | end, tokens... ]
//! ```

use crate::clock::{Micros, SECOND};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rate;
use crate::rule::{Kind, MAX_AMOUNT, Rule};
use crate::store::Backfill;

/// A state starts with a time, and this is none.
pub const MARK: u64 = 0xb0 << 56;
const NO_TIME: Micros = Micros::MIN;
/// A reset that reaches the server late also forgets what other machines have added meanwhile.
const RESET_LASTS: Micros = 60 * SECOND;
/// Tokens that stop counting in the same slice of a window are one entry. So one can come back
/// late by a sixteenth of the window, and never early.
const SLICES: Micros = 16;
const MAX_ENTRIES: usize = 40;

#[derive(Debug, PartialEq)]
pub struct Pending {
    pub key: Digest,
    /// Zero until it is first sent.
    pub number: u64,
    /// The time of the last change, if the clock is the caller's.
    pub given_time: Option<Micros>,
    reset_ends: Micros,
    rules: Vec<(Rule, Vec<Entry>)>,
}

/// When tokens stop counting, and how many.
type Entry = (Micros, u64);

impl Pending {
    pub fn new(key: Digest) -> Pending {
        Pending { key, number: 0, given_time: None, reset_ends: NO_TIME, rules: Vec::new() }
    }

    /// When the last of it stops counting.
    pub fn ends(&self) -> Micros {
        let last = self.rules.iter().filter_map(|(_, entries)| entries.last());
        last.fold(self.reset_ends, |ends, entry| ends.max(entry.0))
    }

    pub fn reset(&mut self, now: Micros) {
        (self.reset_ends, self.rules) = (now + RESET_LASTS, Vec::new());
    }

    /// `outcome` is that of taking the tokens.
    pub fn add(&mut self, rule: &Rule, tokens: u64, outcome: &Outcome, now: Micros) {
        let mut entries = self.take_entries(rule);
        entries.retain(|(end, _)| *end > now);
        let longest =
            if rule.kind.is_bucket() { rule.refill.time_for(rule.limit.into()) } else { rule.span };
        let (end, slice) = (now.saturating_add(outcome.reset_after), (longest / SLICES).max(1));
        let is_full = entries.len() >= MAX_ENTRIES;
        match entries.last_mut() {
            _ if tokens == 0 => {}
            Some(last) if is_full || end.div_euclid(slice) <= last.0.div_euclid(slice) => {
                *last = (end.max(last.0), last.1.saturating_add(tokens).min(MAX_AMOUNT));
            }
            _ => entries.push((end, tokens.min(MAX_AMOUNT))),
        }
        self.rules.retain(|(_, entries)| entries.last().is_some_and(|(end, _)| *end > now));
        self.rules.push((rule.clone(), entries));
    }

    /// The newest tokens come back first.
    pub fn refund(&mut self, rule: &Rule, mut tokens: u64) {
        let mut entries = self.take_entries(rule);
        while let Some((end, held)) = entries.pop_if(|_| tokens > 0) {
            entries.extend((held > tokens).then(|| (end, held - tokens)));
            tokens = tokens.saturating_sub(held);
        }
        self.rules.push((rule.clone(), entries));
    }

    fn take_entries(&mut self, rule: &Rule) -> Vec<Entry> {
        let known = self.rules.iter().position(|(known, _)| known.id == rule.id);
        known.map(|known| self.rules.swap_remove(known).1).unwrap_or_default()
    }

    /// How many tokens still count under `rule`.
    pub fn tokens(&self, rule: &Rule, now: Micros) -> u64 {
        let own = self.rules.iter().filter(|(known, _)| known.id == rule.id);
        own.flat_map(|(rule, entries)| still_counting(rule, entries, now)).map(|it| it.1).sum()
    }

    /// What the server is to be sent at `now`, and the rules of its charge.
    pub fn backfill(&self, source: u64, now: Micros) -> (Backfill, Vec<Rule>) {
        let left = |(rule, entries): &(Rule, Vec<Entry>)| {
            (rule.clone(), still_counting(rule, entries, now))
        };
        let (mut rules, mut tokens): (Vec<_>, Vec<_>) =
            self.rules.iter().map(left).filter(|(_, entries)| !entries.is_empty()).unzip();
        if rules.is_empty() {
            (rules, tokens) = (rate::any()[..1].into(), vec![Vec::new()]);
        }
        let (lasts, resets) = (self.ends() - now, self.reset_ends > now);
        (Backfill { source, number: self.number, lasts, resets, tokens }, rules)
    }

    pub fn encode(&self) -> Vec<u64> {
        let times = [self.reset_ends, self.given_time.unwrap_or(NO_TIME)].map(|time| time as u64);
        let (key, tag) = (self.key, self.key.limit_tag().into());
        let mut words = vec![MARK, key.0, key.1, tag, self.number, times[0], times[1]];
        for (rule, entries) in &self.rules {
            words.extend(rule.to_words());
            words.push(entries.len() as u64);
            words.extend(entries.iter().flat_map(|(end, tokens)| [*end as u64, *tokens]));
        }
        words
    }

    /// `None` if the words are no such note. They come from shared memory, so may be anything.
    pub fn decode(words: &[u64]) -> Option<Pending> {
        let (&[MARK, first, second, tag, number, reset_ends, time], mut rest) =
            words.split_first_chunk()?
        else {
            return None;
        };
        let sane = |time: u64| (time as Micros).clamp(-1 << 61, 1 << 61);
        let mut rules = Vec::new();
        while let Some((&[rule @ .., count], after)) = rest.split_first_chunk::<7>() {
            let (entries, after) =
                after.split_at_checked(2 * count.min(MAX_ENTRIES as u64) as usize)?;
            let entry = |&[end, tokens]: &[u64; 2]| (sane(end), tokens.min(MAX_AMOUNT));
            rules
                .push((Rule::from_words(rule)?, entries.as_chunks().0.iter().map(entry).collect()));
            rest = after;
        }
        Some(Pending {
            key: Digest::new(first, second).with_limit_tag(tag as u16),
            number: number % (1 << 53),
            given_time: (time as Micros != NO_TIME).then(|| sane(time)),
            reset_ends: if reset_ends as Micros == NO_TIME { NO_TIME } else { sane(reset_ends) },
            rules,
        })
    }
}

/// How long each entry still counts, and how much of it does.
fn still_counting(rule: &Rule, entries: &[Entry], now: Micros) -> Vec<Entry> {
    let share = |tokens: u64, part: Micros, whole: u64| {
        (u128::from(tokens) * part as u128).div_ceil(whole.into()).min(MAX_AMOUNT.into()) as u64
    };
    let mut sum = 0;
    let left = entries.iter().filter(|(end, _)| *end > now).map(|&(end, tokens)| {
        let left = end - now;
        let tokens = match rule.kind {
            Kind::WeightedCounter | Kind::FlooredCounter => {
                share(tokens, left.min(rule.span), rule.span as u64)
            }
            // No more is in a bucket than drains from it in that time.
            Kind::TokenBucket | Kind::LeakyBucket => {
                tokens.min(share(rule.refill.tokens, left, rule.refill.period).saturating_sub(sum))
            }
            _ => tokens,
        };
        let tokens = tokens.min(MAX_AMOUNT - sum);
        sum += tokens;
        (left, tokens)
    });
    left.filter(|(_, tokens)| *tokens > 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{self, Op};

    /// An hour of takes, ten times as many as fit, and the state that they leave.
    fn after_an_hour(rule: &Rule, chance: &mut fastrand::Rng) -> (Pending, Vec<u64>, Micros) {
        let (mut pending, mut now) = (Pending::new(Digest::PUBLIC.with_limit_tag(7)), 0);
        let mut state = vec![0; algorithm::fresh_words(rule)];
        while now < 3600 * SECOND {
            now += chance.i64(0..SECOND / 5);
            let step = algorithm::step(rule, &mut state, now, Op::Take, 1, true).unwrap();
            if step.needs_repack {
                state = algorithm::repack(rule, &mut state, now).unwrap();
            }
            pending.add(rule, step.outcome.fits.into(), &step.outcome, now);
        }
        (pending, state, now)
    }

    #[test]
    fn a_long_outage_is_backfilled_with_what_still_counts() {
        let mut chance = fastrand::Rng::with_seed(1);
        for kind in [Kind::SlidingLog, Kind::WeightedCounter, Kind::FixedWindow, Kind::TokenBucket]
        {
            let rule = &rate::parse("64/minute", kind).unwrap()[0];
            let (pending, mut state, end) = after_an_hour(rule, &mut chance);
            let mut earlier = 64;
            for now in (0..35).map(|slice| end + slice * rule.span / SLICES) {
                let left = algorithm::step(rule, &mut state, now, Op::Peek, 0, true).unwrap();
                let (used, owed) = (64 - left.outcome.remaining, pending.tokens(rule, now));
                // Each end is late by a slice at most, in which four tokens come back.
                assert!(used <= owed + 1 && owed <= earlier + 4, "{kind:?}: {owed} for {used}");
                earlier = used;
            }
            assert!(pending.ends() < end + 125 * SECOND);
        }
    }

    #[test]
    fn a_note_comes_back_whole_and_no_damage_makes_it_panic() {
        let mut chance = fastrand::Rng::with_seed(2);
        let rule = &rate::parse("64/minute", Kind::TokenBucket).unwrap()[0];
        let (pending, _, now) = after_an_hour(rule, &mut chance);
        assert_eq!(Pending::decode(&pending.encode()).as_ref(), Some(&pending));
        for _ in 0..20_000 {
            let mut words = pending.encode();
            let place = chance.usize(..words.len());
            words[place] = chance.u64(..).unbounded_shr(chance.u32(..70));
            if let Some(mut damaged) = Pending::decode(&words) {
                damaged.add(rule, 1, &Outcome::default(), now);
                damaged.backfill(0, now);
            }
        }
    }
}
