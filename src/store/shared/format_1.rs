//! Copying the usage and the overrides out of a file of format 1, which others may still be using.
//!
//! Its header, locks and memberships are those of today's format. A shard is
//! `[top, end, sweep time, gap note, undo note, 5 saved words, records...]`, and a record is
//! `[key, rule and length, expiry and share, state...]`. A log's state is the portable one, and
//! every other state is as it is today.

use std::io;

use super::Shared;
use super::system::{self, HOLDER};
use crate::algorithm::portable;
use crate::clock::{self, Micros};
use crate::key::Digest;
use crate::rate;
use crate::rule::{Kind, MAX_AMOUNT, MAX_SPAN, MIN_SPAN, Rule};
use crate::store::lock::retry;
use crate::store::table::{self, Id, Region, Table, Usage};
use crate::store::{local, overrides};

const HEADER_WORDS: usize = 10;
const RECORD_HEAD: usize = 3;
/// In place of the expiry and share.
const DEAD: u64 = 1 << 63;
/// After this long a shard's holder is taken to be dead or stopped, and its journal is read.
const LOCK_TIMEOUT: Micros = 50_000;
/// Limiters may have clocks of their own, so nothing is taken to have expired.
const LONG_AGO: Micros = Micros::MIN / 2;

/// A shard in today's format, on its way to a new file.
#[derive(Default)]
pub struct Buffer(pub Vec<u64>);

impl Region for Buffer {
    const DURABLE: bool = false;

    fn words(&mut self) -> &mut [u64] {
        &mut self.0
    }

    fn max_words(&self) -> usize {
        table::MAX_WORDS
    }

    fn resize(&mut self, _: usize, to: usize) -> bool {
        self.0.resize(to, 0);
        true
    }
}

/// All that `old` holds, as `shards` shards, and whether any of it was damaged.
pub fn read(old: &Shared, shards: usize) -> io::Result<(Vec<Buffer>, bool)> {
    let mut tables: Vec<_> = (0..shards).map(|_| Table(Buffer::default())).collect();
    let mut was_damaged = false;
    for shard in 0..old.mapping.layout().shards {
        let records = records_in(copy_shard(old, shard)?);
        was_damaged |= records.and_then(|mut records| import(&mut records, &mut tables)).is_none();
    }
    Ok((tables.into_iter().map(|table| table.0).collect(), was_damaged))
}

/// It reads through the file, since touching a hole through the mapping would take memory.
fn copy_shard(old: &Shared, shard: usize) -> io::Result<Vec<u64>> {
    let (membership, deadline) = (old.ensure_member()?, clock::uptime() + LOCK_TIMEOUT);
    let _held =
        retry(|| match old.mapping.acquire(shard, old.lock_word(shard) & !HOLDER, membership) {
            None if clock::uptime() < deadline => None,
            held => Some(held),
        });
    let (file, place) = (old.membership.file()?, old.mapping.layout().shard(shard));
    let read = |len: usize| {
        let mut words = vec![0; len.clamp(HEADER_WORDS, place.len())];
        let bytes = bytemuck::cast_slice_mut(&mut words);
        system::read_at(&file, bytes, place.start as u64 * 8).map(|_| words)
    };
    read((read(HEADER_WORDS)?[1] as usize).saturating_add(HEADER_WORDS))
}

/// A shard's records, end to end, as they stand once any write that was cut short is put right.
fn records_in(mut words: Vec<u64>) -> Option<Vec<u64>> {
    let [mut top, _, _, gap, undo, saved @ ..] = *words.first_chunk::<HEADER_WORDS>()?;
    let halves = |note: u64| ((note >> 32) as usize, note as u32 as usize);
    if let (old_top @ 1.., at) = halves(undo) {
        if at != 0 {
            words.get_mut(at + 2..at + 2 + saved.len())?.copy_from_slice(&saved);
        }
        top = old_top as u64;
    }
    let top = (top as usize).max(HEADER_WORDS);
    let (to, from) = Some(halves(gap)).filter(|(to, _)| *to != 0).unwrap_or((top, top));
    Some([words.get(HEADER_WORDS..to)?, words.get(from..top.max(from))?].concat())
}

fn import(mut records: &mut [u64], tables: &mut [Table<Buffer>]) -> Option<()> {
    while let [_, rule, ..] = *records {
        let record = records.split_off_mut(..rule as u16 as usize)?;
        let (&mut [key, rule, usage], state) = record.split_first_chunk_mut::<RECORD_HEAD>()?;
        (state.len() >= 3).then_some(())?;
        if usage == DEAD {
            continue;
        }
        // Slots that were taken under a given clock never expire either.
        if usage == Usage::OF_AN_OVERRIDE.0
            && rate::parse(&overrides::text_of(state), Kind::SlidingLog).is_ok()
        {
            let key = Digest::new(!key, rule);
            tables[local::shard_among(tables.len(), key)].put_override(key, state, LONG_AGO)?;
            continue;
        }
        // A record does not name its algorithm, but only a log has an even length above four.
        let is_log = state.len() > 4 && state.len() % 2 == 0;
        let log = if is_log {
            Some(portable::read(&rule_of(state, Usage(usage))?, state)?)
        } else {
            None
        };
        let table = &mut tables[local::shard_among(tables.len(), Digest::new(key, rule))];
        let marks = (Usage(usage), table.access(Digest::new(key, rule)));
        table.put(
            Id::of_mixed(key, rule, is_log),
            log.as_deref().unwrap_or(state),
            marks,
            LONG_AGO,
        )?;
    }
    Some(())
}

/// A log's rule, near enough to pack it by. It expires a span after its newest entry.
fn rule_of(log: &[u64], usage: Usage) -> Option<Rule> {
    let span = usage.expires().saturating_sub(log[0] as Micros).clamp(MIN_SPAN, MAX_SPAN);
    let used = log[1].wrapping_sub(log[2]);
    let limit = used.saturating_mul(1 << 16) / (u64::from(usage.share()) + 1);
    Rule::new(Kind::SlidingLog, limit.max(used).min(MAX_AMOUNT), span, String::new()).ok()
}
