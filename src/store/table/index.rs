//! Finding a key's records, by linear probing. All of a key's rules lie on one walk.
//!
//! A slot is 32 bits: a record's offset above eight bits of its id, or zero. The index lies in a
//! gap among the records, and each sweep builds it anew.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::{INDEX, Id, split};

const TAG_BITS: u32 = 8;
/// The most words that a shard can have.
pub const MAX_WORDS: usize = 1 << (32 - TAG_BITS);

/// The words for an index of `records`, which is then at most two thirds full. A small one gets
/// more, since short walks are worth more there than the few bytes.
pub fn words_for(records: usize) -> usize {
    (3 * records + 3 * records.min(512)).div_ceil(4)
}

/// The most records that an index of `words` may have.
pub fn capacity(words: usize) -> usize {
    4 * words / 3
}

#[inline(always)]
fn place(words: &[u64]) -> Option<Range<usize>> {
    let (start, len) = split(*words.get(INDEX)?);
    Some(start..start + len)
}

/// The slot at which `key`'s walk starts.
#[inline(always)]
fn home(slots: usize, key: u64) -> usize {
    (((key >> 32) * slots as u64) >> 32) as usize
}

/// The offset of the record that is most likely `id`'s. A loop would end at a point that the
/// processor cannot predict, which costs more than looking at a few slots without a branch.
#[inline(always)]
pub fn guess(words: &[u64], id: Id) -> Option<usize> {
    let slots: &[u32] = bytemuck::cast_slice(words.get(place(words)?)?);
    let [first, second, third, fourth] = *slots.get(home(slots.len(), id.key)..)?.first_chunk()?;
    let either = |one: u32, other| select_unpredictable(one as u8 == id.tag(), one, other);
    Some((either(first, either(second, either(third, fourth))) >> TAG_BITS) as usize)
}

/// The tag and the offset of each record on `key`'s walk.
#[inline(always)]
pub fn walk(words: &[u64], key: u64) -> impl Iterator<Item = (u8, usize)> {
    let index = place(words).and_then(|place| words.get(place));
    let slots: &[u32] = bytemuck::cast_slice(index.unwrap_or_default());
    let (before, from_home) = slots.split_at(home(slots.len(), key));
    let used = from_home.iter().chain(before).take_while(|slot| **slot != 0);
    used.map(|slot| (*slot as u8, (slot >> TAG_BITS) as usize))
}

/// Points a slot to the record at `at`: that of the record which it replaces, or a free one.
#[inline(always)]
pub fn link(words: &mut [u64], id: Id, at: usize, replaced: Option<usize>) -> Option<()> {
    let place = place(words)?;
    let slots: &mut [u32] = bytemuck::cast_slice_mut(words.get_mut(place)?);
    let (before, from_home) = slots.split_at_mut(home(slots.len(), id.key));
    let is_ours = |slot: &&mut u32| **slot == 0 || Some((**slot >> TAG_BITS) as usize) == replaced;
    *from_home.iter_mut().chain(before).find(is_ours)? =
        (at as u32) << TAG_BITS | u32::from(id.tag());
    Some(())
}
