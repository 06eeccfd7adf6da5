//! What each client sent, and what each candidate rate would have done with it.

use indexmap::IndexSet;

use super::line::Client;
use crate::algorithm::{self, Op};
use crate::clock::{Micros, SECOND};
use crate::decision::Outcome;
use crate::rate;
use crate::rule::{DAY, Kind, MAX_AMOUNT, MONTH, Rule, WEEK};

#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    pub requests: u64,
    /// The most requests in any one span.
    pub peak: u64,
    latest: Micros,
}

/// One rate, with every client's usage. A store would drop clients when full, and spoil the count.
pub(super) struct Trial {
    pub rules: Vec<Rule>,
    /// For each client, a state for each rule.
    states: Vec<Box<[u64]>>,
    pub was_refused: Vec<bool>,
    pub refusals: u64,
}

pub struct Traffic {
    pub(super) clients: IndexSet<Client>,
    pub(super) activity: Vec<Activity>,
    pub(super) trials: Vec<Trial>,
    /// Refuses nothing, so that its usage is a client's true rate.
    gauge: Trial,
    /// What peaks are measured over, as a rate spells it.
    pub(super) span: String,
    pub(super) first: Micros,
    pub(super) last: Micros,
    pub(super) out_of_order: u64,
}

impl Traffic {
    /// Peaks are measured over the span of the first rule.
    pub fn new(rates: Vec<Vec<Rule>>) -> Result<Traffic, String> {
        for rule in rates.iter().flatten() {
            let why = match rule.kind {
                Kind::Concurrent => "a log does not say which requests overlapped",
                _ if rule.span < SECOND => "a log's times are whole seconds; use a longer span",
                _ => continue,
            };
            return Err(format!("cannot replay {:?}: {why}", rule.text));
        }
        let span = rates.iter().flatten().next().map_or("minute".into(), span_text);
        Ok(Traffic {
            clients: IndexSet::new(),
            activity: Vec::new(),
            trials: rates.into_iter().map(Trial::new).collect(),
            gauge: Trial::new(rate::parse(&format!("{MAX_AMOUNT}/{span}"), Kind::SlidingLog)?),
            span,
            first: Micros::MAX,
            last: Micros::MIN,
            out_of_order: 0,
        })
    }

    /// Clients are numbered as they are met.
    pub(super) fn number(&mut self, client: Client) -> usize {
        let (number, is_new) = self.clients.insert_full(client);
        if is_new {
            self.activity.push(Activity::default());
            self.trials.iter_mut().chain([&mut self.gauge]).for_each(Trial::add_client);
        }
        number
    }

    pub(super) fn admit(&mut self, time: Micros, client: usize) {
        (self.first, self.last) = (self.first.min(time), self.last.max(time));
        let activity = &mut self.activity[client];
        let step_back = std::mem::replace(&mut activity.latest, time) - time;
        if step_back > 0 {
            self.out_of_order += 1;
            for trial in self.trials.iter_mut().chain([&mut self.gauge]) {
                trial.step_back(client, step_back);
            }
        }
        activity.requests += 1;
        let left = self.gauge.step(client, 0, time, Op::Take).remaining;
        activity.peak = activity.peak.max(MAX_AMOUNT - left);
        self.trials.iter_mut().for_each(|trial| trial.admit(time, client));
    }
}

impl Trial {
    fn new(rules: Vec<Rule>) -> Trial {
        Trial { rules, states: Vec::new(), was_refused: Vec::new(), refusals: 0 }
    }

    fn add_client(&mut self) {
        self.states.extend(self.rules.iter().map(fresh_state));
        self.was_refused.push(false);
    }

    /// All rules are charged, or none.
    fn admit(&mut self, time: Micros, client: usize) {
        let rules = self.rules.len();
        let mut all_fit = |op| (0..rules).all(|rule| self.step(client, rule, time, op).fits);
        if !((rules == 1 || all_fit(Op::Peek)) && all_fit(Op::Take)) {
            self.was_refused[client] = true;
            self.refusals += 1;
        }
    }

    /// Usage would move back with the clock, but in a log joined newest first it is another day's.
    fn step_back(&mut self, client: usize, step: Micros) {
        for (rule, state) in self.rules.iter().zip(&mut self.states[client * self.rules.len()..]) {
            if step >= rule.span {
                *state = fresh_state(rule);
            }
        }
    }

    fn step(&mut self, client: usize, nth: usize, time: Micros, op: Op) -> Outcome {
        let (rule, state) = (&self.rules[nth], &mut self.states[client * self.rules.len() + nth]);
        let Some(step) = algorithm::step(rule, state, time, op, 1, false) else {
            return Outcome::default();
        };
        if step.needs_repack
            && let Some(roomier) = algorithm::repack(rule, state, time)
        {
            *state = roomier.into();
        }
        step.outcome
    }
}

fn fresh_state(rule: &Rule) -> Box<[u64]> {
    vec![0; algorithm::fresh_words(rule)].into()
}

fn span_text(rule: &Rule) -> String {
    let units: &[_] = match rule.kind {
        Kind::CalendarMonths => &[(12 * MONTH, "year"), (MONTH, "month")],
        _ => &[(WEEK, "week"), (DAY, "day"), (3600 * SECOND, "hour"), (60 * SECOND, "minute")],
    };
    let found = units.iter().find(|(unit, _)| rule.span % unit == 0);
    let (unit, name) = *found.unwrap_or(&(SECOND, "second"));
    let calendar = if rule.kind == Kind::Calendar { "calendar " } else { "" };
    match rule.span == unit {
        true => format!("{calendar}{name}"),
        false => format!("{} {calendar}{name}s", rule.span as f64 / unit as f64),
    }
}
