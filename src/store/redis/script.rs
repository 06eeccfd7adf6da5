//! Packing calls for the script, and reading its replies. `script/main.lua` describes what is stored.
//!
//! Each call is one argument, and is a row of steps. A step concerns one rule, or a whole key:
//!
//! ```text
//! key's place | override | is joint | time | meter | operation | rule id | length | meter's numbers
//! ```

use redis::Value;

use crate::algorithm::{self, Op};
use crate::clock::{Micros, NEVER, SECOND};
use crate::decision::{Outcome, Receipt, Usage};
use crate::key::Digest;
use crate::rule::{Kind, MAX_AMOUNT, Rule};
use crate::store::remote::{Call, Failure, hex};
use crate::store::{Action, Backfill, Outcomes};

/// Redis gives a script no `require`, so each module becomes a branch of the function `import`.
macro_rules! script_with_modules {
    ($($name:literal),*) => {
        concat!(
            "local function import(name)\n",
            $("if name == '", $name, "' then\n", include_str!(concat!("script/", $name, ".lua")), "end\n",)*
            "end\n",
            include_str!("script/main.lua"),
        )
    };
}

pub const SOURCE: &str = script_with_modules! {
    "keep", "next_page", "new_pages", "bucket", "window", "weighted", "divide", "slots", "pages",
    "edits", "flat", "keys"
};
/// The server does nothing else while a script runs, and a longer row of calls saves little more.
pub const MOST_CALLS: usize = 32;
/// Format 2 has the names of format 1, so that releases of both count in the same keys.
const VERSION_IN_NAMES: &str = "v1";
/// In place of an override: the step is applied whatever the key has.
const ANY_OVERRIDE: &str = "*";
/// In place of a time: the step goes by the server's.
const SERVER_TIME: f64 = f64::INFINITY;
/// A caller's clock may stand still while the server's runs on.
const MARGIN_FOR_A_GIVEN_TIME: Micros = 60 * SECOND;

/// One run of the script.
pub struct Invocation {
    pub slot: u16,
    pub keys: Vec<String>,
    pub calls: Vec<Vec<u8>>,
}

/// The cluster slot of a key, which depends only on what is in its braces.
pub fn slot(key: Digest) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hex(key).as_bytes()) % 16384
}

fn key_name(prefix: &str, key: Digest, suffix: &str) -> String {
    [prefix, ":", VERSION_IN_NAMES, ":{", &hex(key), "}", suffix].concat()
}

impl Invocation {
    /// One server has to hold every key of `calls`.
    pub fn new(prefix: &str, calls: &[Call]) -> Invocation {
        let mut keys = Vec::with_capacity(calls.len());
        let pack = |call: &Call| {
            let packed = pack(call, keys.len());
            keys.extend(call.charges.iter().map(|charge| key_name(prefix, charge.key, "")));
            packed
        };
        let packed = calls.iter().map(pack).collect();
        Invocation { slot: slot(calls[0].charges[0].key), keys, calls: packed }
    }

    /// Finds out whether the server that holds `key` can take a write, and leaves nothing there.
    pub fn probe(prefix: &str, key: Digest) -> Invocation {
        let mut call = Vec::new();
        Step::on_key(0).pack_action(&mut call, "probe", &[]);
        Invocation {
            slot: slot(key),
            keys: vec![key_name(prefix, key, ":probe")],
            calls: vec![call],
        }
    }
}

/// `first_key` is the place of the call's first key among those of its invocation.
fn pack(call: &Call, first_key: usize) -> Vec<u8> {
    let (mut packed, key) = (Vec::with_capacity(128), Step::on_key(first_key));
    match call.action {
        Action::Reset => (first_key..first_key + call.charges.len())
            .for_each(|key| Step::on_key(key).pack_action(&mut packed, "reset", &[])),
        Action::Override(text) => key.pack_action(&mut packed, "override", text.as_bytes()),
        Action::Backfill(backfill) => pack_backfill(&mut packed, key, call, backfill),
        _ => pack_orders(&mut packed, call, first_key),
    }
    packed
}

fn pack_orders(packed: &mut Vec<u8>, call: &Call, first_key: usize) {
    let is_joint = call.action.takes() && orders(call).nth(1).is_some();
    // The script knows only waits that end, so it is not asked to take what can never fit.
    let only_peeks =
        is_joint && orders(call).any(|(_, rule, _, tokens)| room(rule, tokens).is_none());
    for (nth_charge, rule, op, tokens) in orders(call) {
        let override_text = match call.action.heeds_overrides() {
            true => call.charges[nth_charge].override_text(),
            false => ANY_OVERRIDE,
        };
        let step =
            Step { key: first_key + nth_charge, override_text, is_joint, time: call.given_time };
        step.pack_order(packed, rule, if only_peeks { Op::Peek } else { op }, tokens);
    }
}

fn pack_backfill(packed: &mut Vec<u8>, key: Step, call: &Call, backfill: &Backfill) {
    let margin = call.given_time.map_or(SECOND, |_| MARGIN_FOR_A_GIVEN_TIME);
    let lasts = backfill.lasts.saturating_add(margin);
    let numbers = [backfill.source as f64, backfill.number as f64, lasts as f64];
    key.pack_action(packed, "backfill", numbers.map(f64::to_le_bytes).as_flattened());
    if backfill.resets {
        key.pack_action(packed, "reset", &[]);
    }
    let step = Step { time: call.given_time, ..key };
    for (rule, owed) in call.charges[0].rules.iter().zip(&backfill.tokens) {
        if rule.kind.is_log() {
            step.pack_insertion(packed, rule, owed);
        } else {
            let tokens = owed.iter().fold(0u64, |sum, (_, tokens)| sum.saturating_add(*tokens));
            step.pack_order(packed, rule, Op::Owe, tokens);
        }
    }
}

/// For each rule of a call: its charge's place, the rule, its operation and its tokens.
fn orders<'a>(call: &'a Call) -> impl Iterator<Item = (usize, &'a Rule, Op, u64)> {
    let charges = call.charges.iter().enumerate();
    let rules = charges.flat_map(|(nth, charge)| charge.rules.iter().map(move |rule| (nth, rule)));
    rules.enumerate().map(|(nth, (nth_charge, rule))| {
        let (op, tokens) = call.action.op(nth, rule, call.charges[nth_charge].tokens);
        (nth_charge, rule, op, tokens)
    })
}

/// The most that may be in use for these tokens to fit. `None` if they never can.
fn room(rule: &Rule, tokens: u64) -> Option<u64> {
    rule.limit.checked_sub(tokens).filter(|_| rule.limit > 0)
}

#[derive(Clone, Copy)]
struct Step<'a> {
    key: usize,
    /// What the key's override is believed to be.
    override_text: &'a str,
    /// Whether it is applied only if every step of its call fits.
    is_joint: bool,
    time: Option<Micros>,
}

impl Step<'_> {
    fn on_key(key: usize) -> Step<'static> {
        Step { key, override_text: ANY_OVERRIDE, is_joint: false, time: None }
    }

    fn pack_action(self, packed: &mut Vec<u8>, action: &str, details: &[u8]) {
        self.pack(packed, "key", action, 0, |packed| packed.extend(details));
    }

    fn pack_order(self, packed: &mut Vec<u8>, rule: &Rule, op: Op, tokens: u64) {
        let (room, is_slots) = (room(rule, tokens), rule.kind == Kind::Concurrent);
        let (name, ceiling) = match op {
            Op::Refund(_) => ("refund", None),
            Op::Renew(_) if is_slots => ("renew", None),
            _ if tokens == 0 => ("peek", None),
            Op::Hold(_) if is_slots => ("take", room),
            _ if is_slots => ("peek", None),
            Op::Take if rule.kind == Kind::HitCounter => ("take", Some(u64::MAX)),
            Op::Take => ("take", room),
            Op::Owe => ("take", Some(MAX_AMOUNT)),
            Op::Peek | Op::Hold(_) | Op::Renew(_) => ("peek", None),
        };
        // Leases are renewed in real time, whatever clock the limiter has.
        let step = Step { time: self.time.filter(|_| !is_slots), ..self };
        step.pack(packed, meter(rule.kind), name, rule.id, |packed| {
            put_numbers(packed, rule, tokens.min(MAX_AMOUNT + 1), room, ceiling);
            match op {
                Op::Hold(holder) | Op::Renew(holder) => put(packed, [holder as f64]),
                Op::Refund(Receipt { usage, .. }) if is_slots => {
                    put(packed, [usage.holder() as f64])
                }
                Op::Refund(Receipt { at, usage: Usage::Bucket { used, credit, refunded } }) => {
                    put(packed, [at as f64, used as f64, credit as f64, refunded as f64]);
                }
                Op::Refund(Receipt { at, .. }) => put(packed, [at as f64, 0.0, 0.0, 0.0]),
                _ if is_slots => put(packed, [0.0]),
                _ => {}
            }
        });
    }

    /// Puts tokens among a log's entries. Each is given with the time for which it still counts.
    fn pack_insertion(self, packed: &mut Vec<u8>, rule: &Rule, owed: &[(Micros, u64)]) {
        // As with any debt, the sum stops growing before doubles would lose count.
        let (mut allowed, mut entries) = (MAX_AMOUNT + 1, Vec::new());
        for &(left, tokens) in owed.iter().rev().filter(|(left, _)| *left > 0) {
            let tokens = tokens.min(allowed);
            allowed -= tokens;
            entries.extend((tokens > 0).then(|| [(rule.span - left).max(0) as f64, tokens as f64]));
        }
        if !entries.is_empty() {
            self.pack(packed, meter(rule.kind), "insert", rule.id, |packed| {
                put_numbers(packed, rule, entries.len() as u64, None, Some(MAX_AMOUNT));
                entries.iter().for_each(|entry| put(packed, *entry));
            });
        }
    }

    fn pack(
        self,
        packed: &mut Vec<u8>,
        meter: &str,
        op: &str,
        id: u64,
        pack_rest: impl FnOnce(&mut Vec<u8>),
    ) {
        packed.extend((self.key as u32 + 1).to_le_bytes());
        put_text(packed, self.override_text);
        packed.push(self.is_joint.into());
        put(packed, [self.time.map_or(SERVER_TIME, |time| time as f64)]);
        put_text(packed, meter);
        put_text(packed, op);
        packed.extend(id.to_le_bytes());
        packed.extend([0; 4]);
        let start = packed.len();
        pack_rest(packed);
        let length = (packed.len() - start) as u32;
        packed[start - 4..start].copy_from_slice(&length.to_le_bytes());
    }
}

/// The numbers that every meter reads, and then those of this rule's.
fn put_numbers(
    packed: &mut Vec<u8>,
    rule: &Rule,
    tokens: u64,
    room: Option<u64>,
    ceiling: Option<u64>,
) {
    let room = room.map_or(f64::INFINITY, |room| room as f64);
    let ceiling = ceiling.map_or(-1.0, |ceiling| ceiling as f64);
    put(packed, [rule.span as f64, tokens as f64, room, ceiling]);
    match rule.kind {
        Kind::SlidingLog | Kind::SlidingCounter => {
            let (slice, most) = (algorithm::slice(rule), algorithm::max_entries(rule.kind));
            put(packed, [slice as f64, most as f64]);
        }
        Kind::TokenBucket | Kind::LeakyBucket => {
            let is_leaky = f64::from(rule.kind == Kind::LeakyBucket);
            put(packed, [rule.refill.tokens as f64, rule.refill.period as f64, is_leaky]);
        }
        Kind::WeightedCounter => put(packed, [0.0]),
        Kind::FlooredCounter => put(packed, [(rule.span - 1) as f64]),
        Kind::FixedWindow => put_text(packed, "epoch"),
        Kind::Calendar => put_text(packed, "calendar"),
        Kind::CalendarMonths => put_text(packed, "months"),
        Kind::HitCounter => put_text(packed, "first hit"),
        Kind::Concurrent => {}
    }
}

fn put<const N: usize>(packed: &mut Vec<u8>, numbers: [f64; N]) {
    packed.extend(numbers.map(f64::to_le_bytes).as_flattened());
}

fn put_text(packed: &mut Vec<u8>, text: &str) {
    packed.extend(text.as_bytes());
    packed.push(0);
}

fn meter(kind: Kind) -> &'static str {
    match kind {
        Kind::SlidingLog | Kind::SlidingCounter => "log",
        Kind::TokenBucket | Kind::LeakyBucket => "bucket",
        Kind::WeightedCounter | Kind::FlooredCounter => "weighted",
        Kind::FixedWindow | Kind::Calendar | Kind::CalendarMonths | Kind::HitCounter => "window",
        Kind::Concurrent => "slots",
    }
}

/// The result of each call of an invocation. `None` if the reply is not one to these calls.
pub fn results(calls: &[Call], reply: Value) -> Option<Vec<Result<Outcomes, Failure>>> {
    let replies = match reply {
        reply if calls.len() == 1 => vec![reply],
        Value::Array(replies) if replies.len() == calls.len() => replies,
        _ => return None,
    };
    let mut keys_before = 0;
    let read = |(call, reply): (&Call, Value)| {
        let first_key = keys_before;
        keys_before += call.charges.len();
        match reply {
            Value::BulkString(reply) => outcomes(call, &reply).map(Ok),
            Value::Array(overrides) => {
                overridden(call, overrides.get(first_key..keys_before)?).map(Err)
            }
            Value::ServerError(error) => Some(Err((&error).into())),
            _ => None,
        }
    };
    calls.iter().zip(replies).map(read).collect()
}

fn overridden(call: &Call, overrides: &[Value]) -> Option<Failure> {
    let by_key = call.charges.iter().zip(overrides).map(|(charge, text)| match text {
        Value::BulkString(text) => Some((charge.key, String::from_utf8_lossy(text).into_owned())),
        _ => None,
    });
    by_key.collect::<Option<_>>().map(Failure::Overridden)
}

fn outcomes(call: &Call, reply: &[u8]) -> Option<Outcomes> {
    if matches!(call.action, Action::Reset | Action::Override(_) | Action::Backfill(_)) {
        return Some(Outcomes::new());
    }
    let (numbers, []) = reply.as_chunks() else { return None };
    let mut numbers = numbers.iter().map(|bytes| f64::from_le_bytes(*bytes) as Micros);
    let read = |(_, rule, op, tokens)| outcome(rule, op, tokens, &mut || numbers.next());
    let outcomes = orders(call).map(read).collect();
    numbers.next().map_or(outcomes, |_| None)
}

fn outcome(
    rule: &Rule,
    op: Op,
    tokens: u64,
    next: &mut impl FnMut() -> Option<Micros>,
) -> Option<Outcome> {
    let (at, used, wait, reset_after) = (next()?, next()? as u64, next()?, next()?);
    let mut delay = 0;
    let usage = match rule.kind {
        Kind::SlidingLog | Kind::SlidingCounter => Usage::Log { oldest_expires_in: next()? },
        Kind::TokenBucket | Kind::LeakyBucket => {
            let usage = Usage::Bucket { used, credit: next()? as u64, refunded: next()? as u64 };
            delay = next()?;
            usage
        }
        Kind::WeightedCounter | Kind::FlooredCounter => {
            Usage::Weighted { current: next()? as u64, previous: next()? as u64, left: next()? }
        }
        Kind::Concurrent => Usage::Slots { holder: next()? as u64, held: next()? as u64 },
        _ => Usage::Window { used },
    };
    let retry_after = room(rule, tokens).map_or(NEVER, |_| wait);
    Some(Outcome {
        fits: retry_after == 0,
        remaining: rule.limit.saturating_sub(used),
        retry_after,
        reset_after,
        delay: if op == Op::Take { delay } else { 0 },
        receipt: Receipt { at, usage },
        degraded: false,
    })
}
