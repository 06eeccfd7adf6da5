//! Writes that can be cut short at any instruction without harm to any key.
//!
//! A change to one record first saves what it overwrites. Shortening a record first writes the
//! result in free words. A compaction notes how far it has got. Whoever takes over a shard from a
//! dead process undoes the first, and finishes the others. On the heap nobody is left to take over,
//! so the notes are skipped.

use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use super::record::{self, Access, Record, Usage};
use super::{END, HAS_DROPPED, HEADER_WORDS, INDEX, Region, SWEEP_AT, TOP, Table, join, split};
use crate::algorithm::HEAD_WORDS;
use crate::clock::Micros;

/// While compacting: the records are those before one offset and those from another on.
const GAP: usize = HAS_DROPPED + 1;
/// While shortening a record: its offset, and how many words to copy there from `TOP`.
const REDO: usize = GAP + 1;
/// While changing a record: `TOP` as it was, and the record's offset if it existed.
const UNDO: usize = REDO + 1;
/// That record's head, and the head of its state.
const SAVED: Range<usize> = UNDO + 1..UNDO + 1 + record::HEAD + HEAD_WORDS;
pub const WORDS: Range<usize> = GAP..SAVED.end;

#[inline(always)]
fn note<R: Region>(words: &mut [u64], place: usize, (high, low): (usize, usize)) {
    if R::DURABLE {
        publish(words, place, join(high, low));
    }
}

/// Writes one word after all earlier writes to `words`, and before all later ones.
///
/// A killed process stops between two instructions, so only the compiler could spoil that order.
/// It may move or drop plain stores through `&mut`, even across a fence, unless their address has
/// escaped. So the address is made to escape, and the store is volatile.
#[inline(always)]
pub fn publish(words: &mut [u64], place: usize, value: u64) {
    #[cfg(test)]
    super::tests::maybe_die();
    black_box(words.as_mut_ptr());
    compiler_fence(SeqCst);
    // SAFETY: the pointer comes from a reference, so it is valid and aligned.
    unsafe { std::ptr::write_volatile(&mut words[place], value) };
    compiler_fence(SeqCst);
}

#[inline(always)]
pub fn begin<R: Region>(words: &mut [u64], record: Option<usize>) {
    if R::DURABLE {
        // Free words follow the last record, so only damage leaves too few to copy.
        let at = record.filter(|at| at + SAVED.len() <= words.len());
        if let Some(at) = at {
            words.copy_within(at..at + SAVED.len(), SAVED.start);
        }
        note::<R>(words, UNDO, (words[TOP] as usize, at.unwrap_or(0)));
    }
}

#[inline(always)]
pub fn commit<R: Region>(words: &mut [u64]) {
    note::<R>(words, UNDO, (0, 0));
}

/// A record that is being edited. The edits count once this is dropped.
pub struct Open<'a, R: Region> {
    header: &'a mut [u64; HEADER_WORDS],
    record: &'a mut [u64],
    region: PhantomData<R>,
}

impl<'a, R: Region> Open<'a, R> {
    #[inline(always)]
    pub(super) fn new(words: &'a mut [u64], record: Range<usize>, access: Access) -> Option<Self> {
        let len = Some(record.end - record.start).filter(|len| *len >= record::MIN_WORDS)?;
        // If what follows fails, the shard is damaged and is emptied, notes and all.
        begin::<R>(words, Some(record.start));
        let (header, records) = words.split_first_chunk_mut()?;
        let record = records.get_mut(record.start.wrapping_sub(HEADER_WORDS)..)?.get_mut(..len)?;
        record[record::ACCESS] = access.0;
        Some(Open { header, record, region: PhantomData })
    }

    #[inline(always)]
    pub fn state(&mut self) -> &mut [u64] {
        &mut self.record[record::HEAD..]
    }

    #[inline(always)]
    pub fn set_usage(&mut self, usage: Usage) {
        self.record[record::USAGE] = usage.0;
    }
}

impl<R: Region> Drop for Open<'_, R> {
    #[inline(always)]
    fn drop(&mut self) {
        if R::DURABLE {
            black_box(self.record.as_mut_ptr());
        }
        commit::<R>(self.header);
    }
}

/// Gives the record at `old` a shorter state, with a gap after it. `None`, and no change, if the
/// free words are too few to prepare that in.
pub fn shorten<R: Region>(words: &mut [u64], old: Range<usize>, state: &[u64]) -> Option<()> {
    let (len, top, end) = (record::HEAD + state.len(), words[TOP] as usize, words[END] as usize);
    let gap = old.len().checked_sub(len).filter(|gap| *gap > 0)?;
    let head: [u64; record::HEAD] = *words.get(old.clone())?.first_chunk()?;
    let draft = words.get_mut(top..end)?.get_mut(..=len)?;
    draft[..record::HEAD].copy_from_slice(&head);
    draft[0] = record::with_len(head[0], len);
    draft[record::HEAD..len].copy_from_slice(state);
    draft[len] = gap as u64;
    note::<R>(words, REDO, (old.start, len + 1));
    words.copy_within(top..=top + len, old.start);
    note::<R>(words, REDO, (0, 0));
    Some(())
}

/// Slides the records that `keep` accepts down over the rest, and over the gaps.
pub fn compact<R: Region>(words: &mut [u64], keep: impl Fn(Record) -> bool) -> Option<()> {
    let top = words[TOP] as usize;
    // Neighbours that are kept move as one run.
    let (mut to, mut run) = (HEADER_WORDS, HEADER_WORDS..HEADER_WORDS);
    while run.end < top {
        let next = record::extent(words.get(..top)?, run.end)?;
        if record::is_live(words[next.start]) && keep(Record(&mut words[next.clone()])) {
            run.end = next.end;
        } else {
            (to, run) = (slide::<R>(words, to, run), next.end..next.end);
        }
    }
    let top = slide::<R>(words, to, run);
    close_gap::<R>(words, top);
    Some(())
}

/// Moves `from` down to `to`, and returns its new end. Where a crash would matter it goes in
/// pieces no longer than the gap, so that a piece never overwrites itself.
#[inline(always)]
fn slide<R: Region>(words: &mut [u64], mut to: usize, mut from: Range<usize>) -> usize {
    let gap = from.start - to;
    while gap > 0 && !from.is_empty() {
        note::<R>(words, GAP, (to, from.start));
        let piece = if R::DURABLE { gap.min(from.len()) } else { from.len() };
        words.copy_within(from.start..from.start + piece, to);
        to += piece;
        from.start += piece;
    }
    to + from.len()
}

fn close_gap<R: Region>(words: &mut [u64], top: usize) {
    note::<R>(words, GAP, (top, words[TOP] as usize));
    publish(words, TOP, top as u64);
    note::<R>(words, GAP, (0, 0));
}

impl<R: Region> Table<R> {
    /// Puts the records in order after the shard's last holder died. The index may be half built,
    /// so the shard is left due for a sweep.
    #[cold]
    pub fn recover(&mut self) -> Option<()> {
        let end = self.header(END);
        if end < HEADER_WORDS {
            self.clear();
            return Some(());
        }
        let words = self.0.words().get_mut(..end)?;
        let (top, at) = split(words[UNDO]);
        if top != 0 {
            if at != 0 {
                words.get(at..at + SAVED.len())?;
                words.copy_within(SAVED, at);
            }
            words[TOP] = top as u64;
            commit::<R>(words);
        }
        let top = Some(words[TOP] as usize).filter(|top| *top <= end)?;
        let (at, len) = split(words[REDO]);
        if at != 0 {
            (at + len <= top && top + len <= end).then_some(())?;
            words.copy_within(top..top + len, at);
            note::<R>(words, REDO, (0, 0));
        }
        let (to, from) = split(words[GAP]);
        if to != 0 {
            (to <= from && from <= end).then_some(())?;
            let top = slide::<R>(words, to, from..top.max(from));
            close_gap::<R>(words, top);
        }
        (words[INDEX], words[SWEEP_AT]) = (0, Micros::MIN as u64);
        Some(())
    }
}
