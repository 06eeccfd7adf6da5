//! Packing a call for `script.lua`, and reading its reply.

use redis::Value;

use crate::algorithm::Op;
use crate::clock::{Micros, NEVER};
use crate::decision::{Outcome, Receipt, Usage};
use crate::key::Digest;
use crate::rule::{Kind, MAX_AMOUNT, Rule};
use crate::store::remote::{Call, Failure, hex};
use crate::store::{Action, Outcomes};

pub const SOURCE: &str = include_str!("script.lua");
/// Raise this with any change to what is stored, and migrate keys of the versions before.
const FORMAT_VERSION: &str = "1";
const APPLY: u8 = 0;
const RESET: u8 = 1;
const PROBE: u8 = 2;
const OVERRIDE: u8 = 3;
const BACKFILL: u8 = 4;

pub struct Invocation {
    pub slot: u16,
    pub keys: Vec<String>,
    pub request: Vec<u8>,
    /// The text that each key's override is believed to have, or is to be given.
    pub overrides: Vec<String>,
}

/// The cluster slot of a key, which depends only on what is in its braces.
pub fn slot(key: Digest) -> u16 {
    slot_of(&hex(key))
}

fn slot_of(hex: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hex.as_bytes()) % 16384
}

fn key_name(prefix: &str, hex: &str, suffix: &str) -> String {
    [prefix, ":v", FORMAT_VERSION, ":{", hex, "}", suffix].concat()
}

impl Invocation {
    pub fn new(prefix: &str, call: &Call) -> Invocation {
        let (action, overrides) = match call.action {
            Action::Reset => (RESET, Vec::new()),
            Action::Override(text) => (OVERRIDE, vec![text.into()]),
            Action::Each(_) => (APPLY, Vec::new()),
            Action::Backfill(_) => (BACKFILL, Vec::new()),
            _ => (APPLY, call.charges.iter().map(|charge| charge.override_text().into()).collect()),
        };
        let mut request = header(action, call.given_time);
        if let Action::Backfill(backfill) = call.action {
            let numbers = [backfill.source, backfill.number, backfill.lasts as u64];
            request.extend(numbers.iter().flat_map(|number| (*number as f64).to_le_bytes()));
            request.push(backfill.resets.into());
        }
        let rules = (1u16..).zip(&call.charges).flat_map(|(nth_key, charge)| {
            charge.rules.iter().map(move |rule| (nth_key, rule, charge.tokens))
        });
        for (nth, (nth_key, rule, tokens)) in rules.enumerate() {
            let (op, tokens) = call.action.op(nth, rule, tokens);
            let holding = |holder| Some(Receipt { at: 0, usage: Usage::Slots { holder, held: 0 } });
            let (op, receipt) = match op {
                Op::Peek => (0, None),
                Op::Owe => (1, None),
                Op::Take => (2, None),
                Op::Hold(holder) => (3, holding(holder)),
                Op::Renew(holder) => (4, holding(holder)),
                Op::Refund(receipt) => (5, Some(receipt)),
            };
            let owed = match call.action {
                Action::Backfill(backfill) => backfill.tokens.get(nth),
                _ => None,
            };
            let (op, tokens) = match owed {
                Some(owed) if rule.kind.is_log() => (6, owed.len() as u64),
                Some(owed) => (1, owed.iter().map(|(_, tokens)| tokens).sum()),
                None => (op, tokens),
            };
            request.extend(nth_key.to_le_bytes());
            request.extend([rule.kind as u8, op]);
            request.extend(rule.id.to_le_bytes());
            let numbers = [
                tokens.min(MAX_AMOUNT + 1),
                rule.limit,
                rule.span as u64,
                rule.refill.tokens,
                rule.refill.period,
            ];
            request.extend(numbers.iter().flat_map(|number| (*number as f64).to_le_bytes()));
            for (left, tokens) in owed.filter(|_| rule.kind.is_log()).into_iter().flatten() {
                request.extend([*left as f64, *tokens as f64].map(f64::to_le_bytes).as_flattened());
            }
            if let Some(Receipt { at, usage }) = receipt {
                request.extend((at as f64).to_le_bytes());
                request
                    .extend(to_words(usage).iter().flat_map(|word| (*word as f64).to_le_bytes()));
            }
        }
        let digests: Vec<_> = call.charges.iter().map(|charge| hex(charge.key)).collect();
        let keys = digests.iter().map(|hex| key_name(prefix, hex, "")).collect();
        Invocation { slot: slot_of(&digests[0]), keys, request, overrides }
    }

    /// Finds out whether the server that holds `key` can take a write, and leaves nothing there.
    pub fn probe(prefix: &str, key: Digest) -> Invocation {
        Invocation {
            slot: slot(key),
            keys: vec![key_name(prefix, &hex(key), ":probe")],
            overrides: Vec::new(),
            request: header(PROBE, None),
        }
    }
}

fn header(action: u8, given_time: Option<Micros>) -> Vec<u8> {
    let mut request = Vec::with_capacity(128);
    request.extend([action, given_time.is_some().into()]);
    request.extend((given_time.unwrap_or(0) as f64).to_le_bytes());
    request
}

/// `None` if the reply is not one to this call.
pub fn result(call: &Call, reply: Value) -> Option<Result<Outcomes, Failure>> {
    if let Value::BulkString(reply) = reply {
        return outcomes(call, &reply).map(Ok);
    }
    let texts: Vec<Vec<u8>> = redis::from_redis_value(reply).ok()?;
    let texts = texts.iter().map(|text| String::from_utf8_lossy(text).into_owned());
    let by_key: Vec<_> = call.charges.iter().map(|charge| charge.key).zip(texts).collect();
    (by_key.len() == call.charges.len()).then_some(Err(Failure::Overridden(by_key)))
}

fn outcomes(call: &Call, reply: &[u8]) -> Option<Outcomes> {
    let rules = call.charges.iter().flat_map(|charge| charge.rules);
    let expected = match call.action {
        Action::Reset | Action::Override(_) | Action::Backfill(_) => 0,
        _ => 64 * rules.clone().count(),
    };
    let read = |(packed, rule): (&[u8; 64], &Rule)| {
        let numbers: [[u8; 8]; 8] = bytemuck::cast(*packed);
        let [remaining, retry_after, reset_after, delay, at, words @ ..] =
            numbers.map(|bytes| f64::from_le_bytes(bytes) as Micros);
        Outcome {
            fits: retry_after == 0,
            remaining: remaining as u64,
            retry_after: if retry_after < 0 { NEVER } else { retry_after },
            reset_after,
            delay,
            receipt: Receipt { at, usage: from_words(rule.kind, words.map(|word| word as u64)) },
            degraded: false,
        }
    };
    (reply.len() == expected).then(|| reply.as_chunks().0.iter().zip(rules).map(read).collect())
}

/// The script keeps a usage as three numbers. Only buckets and slots need theirs for a refund.
fn to_words(usage: Usage) -> [u64; 3] {
    match usage {
        Usage::Bucket { used, credit, refunded } => [used, credit, refunded],
        _ => [usage.holder(), 0, 0],
    }
}

fn from_words(kind: Kind, [first, second, third]: [u64; 3]) -> Usage {
    match kind {
        _ if kind.is_log() => Usage::Log { oldest_expires_in: first as Micros },
        _ if kind.is_bucket() => Usage::Bucket { used: first, credit: second, refunded: third },
        Kind::WeightedCounter | Kind::FlooredCounter => {
            Usage::Weighted { current: first, previous: second, left: third as Micros }
        }
        Kind::Concurrent => Usage::Slots { holder: first, held: second },
        _ => Usage::Window { used: first },
    }
}
