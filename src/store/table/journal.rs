//! Writes that can be cut short at any instruction without harm to any key.
//!
//! A change to one record first saves what it overwrites. A compaction notes how far it has got.
//! Whoever takes over a shard from a dead process undoes the one, finishes the other and rebuilds
//! the index. On the heap nobody is left to take over, and the notes are skipped.

use std::hint::black_box;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use super::*;
use crate::algorithm::HEAD_WORDS;

/// While compacting: the records are those before one offset and those from another on.
const GAP: usize = SWEEP_AT + 1;
/// While changing a record: `TOP` as it was, and the record's offset if it existed.
const UNDO: usize = GAP + 1;
/// That record's worth and the head of its state.
const SAVED: Range<usize> = UNDO + 1..UNDO + 2 + HEAD_WORDS;
pub const JOURNAL: Range<usize> = GAP..SAVED.end;

#[inline(always)]
fn note<R: Region>(words: &mut [u64], place: usize, (high, low): (usize, usize)) {
    if R::DURABLE {
        publish(words, place, (high as u64) << 32 | low as u64);
    }
}

/// Writes one word after all earlier writes to `words`, and before all later ones.
///
/// A killed process stops between two instructions, so only the compiler could spoil that order.
/// It may move or drop plain stores through `&mut`, even across a fence, unless their address has
/// escaped. So the address is made to escape, and the store is volatile.
#[inline(always)]
fn publish(words: &mut [u64], place: usize, value: u64) {
    #[cfg(test)]
    tests::maybe_die();
    black_box(words.as_mut_ptr());
    compiler_fence(SeqCst);
    // SAFETY: the pointer comes from a reference, so it is valid and aligned.
    unsafe { std::ptr::write_volatile(&mut words[place], value) };
    compiler_fence(SeqCst);
}

fn read_note(word: u64) -> (usize, usize) {
    ((word >> 32) as usize, word as u32 as usize)
}

#[inline(always)]
pub fn begin<R: Region>(words: &mut [u64], record: Option<usize>) {
    if R::DURABLE {
        // The index follows the records, so there are always this many words to copy.
        let at = record.filter(|at| at + 2 + SAVED.len() <= words.len());
        if let Some(at) = at {
            words.copy_within(at + 2..at + 2 + SAVED.len(), SAVED.start);
        }
        note::<R>(words, UNDO, (words[TOP] as usize, at.unwrap_or(0)));
    }
}

#[inline(always)]
pub fn commit<R: Region>(words: &mut [u64]) {
    note::<R>(words, UNDO, (0, 0));
}

/// Slides the records that `keep` accepts down over the rest.
pub fn compact<R: Region>(words: &mut [u64], keep: impl Fn(&[u64]) -> bool) -> Option<()> {
    let top = words[TOP] as usize;
    let (mut to, mut from) = (HEADER_WORDS, HEADER_WORDS);
    while from < top {
        let record = record_at(words.get(..top)?, from)?;
        if keep(&words[record.clone()]) {
            to = slide::<R>(words, to, record.clone());
        }
        from = record.end;
    }
    close_gap::<R>(words, to);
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
    /// Puts the shard in order after its last holder died.
    #[cold]
    pub fn recover(&mut self) -> Option<()> {
        let words = self.0.words();
        let end = split(words)?.0.len();
        if end == 0 {
            self.clear();
            return Some(());
        }
        let (top, at) = read_note(words[UNDO]);
        if top != 0 {
            if at != 0 {
                words.get(at + 2..at + 2 + SAVED.len())?;
                words.copy_within(SAVED, at + 2);
            }
            words[TOP] = top as u64;
            commit::<R>(words);
        }
        let (to, from) = read_note(words[GAP]);
        let top = words[TOP] as usize;
        if to != 0 {
            (to <= from && from <= end && top <= end).then_some(())?;
            let top = slide::<R>(words, to, from..top.max(from));
            close_gap::<R>(words, top);
        }
        self.reindex()
    }
}
