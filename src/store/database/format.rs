//! A record as the value that a database holds.
//!
//! In every format a value is the format's version in one byte, a body, and a checksum of both.
//! The body of format 1 is LEB128 numbers: the time of writing; the override's length, then its
//! text; and for each state its rule's id, its expiry, its length, its length without trailing
//! zeros, and those words. Each word is the zigzag difference from the word two before it, which
//! makes a log a quarter of its size.

use siphasher::sip::SipHasher13;

use super::record::{Record, State};
use crate::clock::Micros;

/// Raise this with any change to what is stored, and go on reading the versions before.
const VERSION: u8 = 1;
/// Far more than any algorithm needs.
const MAX_WORDS: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Damaged,
    Newer(u8),
}

pub fn encode(record: &Record) -> Vec<u8> {
    let mut value = Vec::with_capacity(128);
    value.push(VERSION);
    put(&mut value, record.written_at as u64);
    put(&mut value, record.override_text.len() as u64);
    value.extend(record.override_text.as_bytes());
    for State { rule_id, expires, words } in &record.states {
        let used = words.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
        for number in [*rule_id, *expires as u64, words.len() as u64, used as u64] {
            put(&mut value, number);
        }
        for nth in 0..used {
            let difference = words[nth].wrapping_sub(two_before(words, nth)) as i64;
            put(&mut value, (difference << 1 ^ difference >> 63) as u64);
        }
    }
    value.extend(checksum(&value));
    value
}

pub fn decode(value: &[u8]) -> Result<Record, Unreadable> {
    let whole = value.split_last_chunk().filter(|(content, sum)| checksum(content) == **sum);
    match whole.and_then(|(content, _)| content.split_first()) {
        Some((&VERSION, body)) => decode_body(body).ok_or(Unreadable::Damaged),
        Some((&version, _)) if version > VERSION => Err(Unreadable::Newer(version)),
        _ => Err(Unreadable::Damaged),
    }
}

fn decode_body(mut body: &[u8]) -> Option<Record> {
    let body = &mut body;
    let written_at = take(body)? as Micros;
    let text_length = take(body)? as usize;
    let override_text = str::from_utf8(body.split_off(..text_length)?).ok()?.into();
    let mut states = Vec::new();
    while !body.is_empty() {
        let [rule_id, expires, length, used] = [take(body)?, take(body)?, take(body)?, take(body)?];
        if length > MAX_WORDS || used > length {
            return None;
        }
        let mut words = vec![0; length as usize];
        for nth in 0..used as usize {
            let zigzag = take(body)?;
            let difference = zigzag >> 1 ^ (zigzag & 1).wrapping_neg();
            words[nth] = two_before(&words, nth).wrapping_add(difference);
        }
        states.push(State { rule_id, expires: expires as Micros, words });
    }
    Some(Record { written_at, override_text, states })
}

fn two_before(words: &[u64], nth: usize) -> u64 {
    nth.checked_sub(2).map_or(0, |earlier| words[earlier])
}

fn checksum(content: &[u8]) -> [u8; 8] {
    SipHasher13::new().hash(content).to_le_bytes()
}

fn put(value: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        value.push(number as u8 | 0x80);
        number >>= 7;
    }
    value.push(number as u8);
}

fn take(body: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *body.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_record(chance: &mut fastrand::Rng) -> Record {
        let states = (0..chance.usize(..4)).map(|_| State {
            rule_id: chance.u64(..),
            expires: chance.i64(..),
            words: (0..chance.usize(..9))
                .map(|_| chance.u64(..).unbounded_shr(chance.u32(..90)))
                .collect(),
        });
        let states = states.collect();
        Record {
            written_at: chance.i64(..),
            override_text: "5/µs".repeat(chance.usize(..2)),
            states,
        }
    }

    #[test]
    fn a_record_comes_back_whole_and_any_damage_is_noticed() {
        let mut chance = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let record = any_record(&mut chance);
            let mut value = encode(&record);
            assert_eq!(decode(&value), Ok(record));
            let place = chance.usize(..value.len());
            assert_eq!(decode(&value[..place]), Err(Unreadable::Damaged));
            value[place] ^= chance.u8(1..);
            assert_eq!(decode(&value), Err(Unreadable::Damaged));
            // Not even with a checksum that is right may it panic.
            decode_body(&value[1..]);
        }
    }

    #[test]
    fn a_newer_format_is_not_damage() {
        let value = [&[2, 99][..], &checksum(&[2, 99])].concat();
        assert_eq!(decode(&value), Err(Unreadable::Newer(2)));
    }
}
