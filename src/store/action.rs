//! What a store is asked to do.

use crate::algorithm::Op;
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
            Action::Peek | Action::Reset | Action::Override(_) => (Op::Peek, rule.cost(tokens)),
        }
    }

    /// Orders go by the rules that their tokens were taken under.
    pub fn heeds_overrides(self) -> bool {
        matches!(self, Action::Take | Action::Hold(_) | Action::Peek)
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
        }
    }
}
