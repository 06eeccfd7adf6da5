//! What a store is asked to do.

use crate::algorithm::Op;
use crate::clock::Micros;
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::{Kind, Rule};

/// Tokens for one key of one limit. No two charges of a call may have the same key.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub rules: &'a [Rule],
    pub key: Digest,
    pub tokens: u64,
}

impl Charge<'_> {
    /// The override that the rules were read from. Empty if they are the limit's own.
    pub fn override_text(&self) -> &str {
        self.rules[0].overriding.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub enum Action<'a> {
    Take,
    Peek,
    /// A take that may be given back, with any concurrency slots in this holder's name.
    Hold(u64),
    /// An order for each rule of each charge, none of which can be refused.
    Each(&'a [Order]),
    Reset,
    /// Gives the one charge's key this rate, or with empty text ends its override.
    Override(&'a str),
    /// Adds to the one charge's key what a fallback has admitted. It has no outcomes.
    Backfill(&'a Backfill),
}

/// What one machine has done to one key during an outage. It can be sent any number of times: a
/// store applies it only if its `number` is above the last that it had from `source` for that key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backfill {
    /// Names the machine, in 48 bits.
    pub source: u64,
    /// Below 2^53.
    pub number: u64,
    /// For how long the store has to remember the number, through resets too.
    pub lasts: Micros,
    /// Whether the key's usage is forgotten first.
    pub resets: bool,
    /// For each rule of the charge, the tokens that it owes, with how long they still count, soonest
    /// first. A log puts each among its entries at that age. Any other rule takes their sum as it
    /// takes `Op::Owe`. A concurrency rule never owes any.
    pub tokens: Vec<Vec<(Micros, u64)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Order {
    pub op: Op,
    pub tokens: u64,
    /// It concerns tokens that a fallback granted, and so goes there.
    pub degraded: bool,
}

impl Order {
    pub fn refund(taken: &Outcome, tokens: u64) -> Order {
        Order { op: Op::Refund(taken.receipt), tokens, degraded: taken.degraded }
    }
}

impl Action<'_> {
    /// What this means for the `nth` rule of a call, whose charge is for `tokens`.
    pub fn op(self, nth: usize, rule: &Rule, tokens: u64) -> (Op, u64) {
        match self {
            Action::Each(orders) => (orders[nth].op, orders[nth].tokens),
            Action::Hold(holder) if rule.kind == Kind::Concurrent => {
                (Op::Hold(holder), rule.cost(tokens))
            }
            Action::Take | Action::Hold(_) => (Op::Take, tokens),
            Action::Peek | Action::Reset | Action::Override(_) | Action::Backfill(_) => {
                (Op::Peek, rule.cost(tokens))
            }
        }
    }

    /// Orders go by the rules that their tokens were taken under.
    pub fn heeds_overrides(self) -> bool {
        matches!(self, Action::Take | Action::Hold(_) | Action::Peek)
    }

    /// Whether nothing is lost if it is never sent. A backfill is kept until it has been answered.
    pub fn has_a_fallback(self) -> bool {
        self.heeds_overrides() || matches!(self, Action::Backfill(_))
    }

    pub fn takes(self) -> bool {
        matches!(self, Action::Take | Action::Hold(_))
    }

    pub(super) fn is_for_the_fallback(self) -> bool {
        matches!(self, Action::Each([Order { degraded: true, .. }, ..]))
    }
}

/// An [`Action`] that owns its parts.
#[derive(Clone)]
pub enum Command {
    Take,
    Peek,
    Hold(u64),
    Each(Vec<Order>),
    Reset,
    Override(String),
    Backfill(Box<Backfill>),
}

impl From<Action<'_>> for Command {
    fn from(action: Action) -> Command {
        match action {
            Action::Take => Command::Take,
            Action::Peek => Command::Peek,
            Action::Hold(holder) => Command::Hold(holder),
            Action::Each(orders) => Command::Each(orders.into()),
            Action::Reset => Command::Reset,
            Action::Override(text) => Command::Override(text.into()),
            Action::Backfill(backfill) => Command::Backfill(backfill.clone().into()),
        }
    }
}

impl Command {
    #[inline]
    pub fn action(&self) -> Action<'_> {
        match self {
            Command::Take => Action::Take,
            Command::Peek => Action::Peek,
            Command::Hold(holder) => Action::Hold(*holder),
            Command::Each(orders) => Action::Each(orders),
            Command::Reset => Action::Reset,
            Command::Override(text) => Action::Override(text),
            Command::Backfill(backfill) => Action::Backfill(backfill),
        }
    }
}
