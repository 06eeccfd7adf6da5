//! How a log's entries are stored.
//!
//! ```text
//! [ newest time | tokens used | tokens expired | shape | a ring of the older entries... ]
//! ```
//!
//! The newest entry is in the head, so that a busy key touches nothing else. An older one is the
//! low bytes of its time, which are enough because it lies within one span of the newest. Then
//! come the low bytes of a running total, so that any sum is one subtraction. A log of single
//! tokens has no totals: each token is an entry of its own, which takes 4 bytes for spans of up to
//! 71 minutes.

use super::super::{HEAD_WORDS, count, instant};
use crate::clock::Micros;

const SHAPE: usize = 3;
const MAX_CAPACITY: usize = (1 << 12) - 1;

/// A time, and the tokens that count as having come then.
pub type Entry = (Micros, u64);

/// The bytes of an entry's time, and of its total.
#[derive(Clone, Copy)]
pub struct Widths {
    pub time: usize,
    pub total: usize,
}

impl Widths {
    pub fn for_single_tokens(span: Micros) -> Widths {
        Widths { time: bytes_for(span as u64).max(4), total: 0 }
    }

    pub fn with_totals_up_to(self, tokens: u64) -> Widths {
        Widths { total: bytes_for(tokens), ..self }
    }

    /// The most that its totals can tell apart. Zero if it has none.
    #[inline(always)]
    pub fn most_tokens(self) -> u64 {
        mask(self.total)
    }

    /// The length of a state with room for this many older entries.
    pub fn words_for(self, entries: usize) -> usize {
        HEAD_WORDS + (entries.max(1) * (self.time + self.total)).div_ceil(8)
    }
}

fn bytes_for(number: u64) -> usize {
    (number.max(1).ilog2() as usize / 8 + 1).min(7)
}

#[inline(always)]
fn mask(bytes: usize) -> u64 {
    (1 << (8 * bytes)) - 1
}

/// What a log says about itself. From the low bits up, the word holds the ring's first entry and
/// its length (12 bits each), the widths (3 each), the level (3), whether it is merging (1), and
/// its rule's span and limit (15 each).
#[derive(Clone, Copy)]
pub struct Shape(u64);

impl Shape {
    const RING: u64 = (1 << 24) - 1;
    const WIDTHS: u64 = 0o77 << 24;
    const LEVEL: u64 = 7 << 30;
    const MERGING: u64 = 1 << 33;

    pub fn new(span: Micros, limit: u64) -> Shape {
        let shape = Shape(shorten(span as u64) << 34 | shorten(limit) << 49);
        shape.with_widths(Widths::for_single_tokens(span))
    }

    /// `None` for a state that has never been used.
    #[inline(always)]
    pub fn of(state: &[u64]) -> Option<Shape> {
        state.get(SHAPE).filter(|word| **word != 0).map(|word| Shape(*word))
    }

    pub fn write_to(self, state: &mut [u64]) {
        state[SHAPE] = self.0;
    }

    #[inline(always)]
    pub fn word(self) -> u64 {
        self.0
    }

    /// The ring's first entry, and its length.
    #[inline(always)]
    pub fn ring(self) -> (usize, usize) {
        (self.0 as usize & MAX_CAPACITY, self.0 as usize >> 12 & MAX_CAPACITY)
    }

    #[inline(always)]
    pub fn with_ring(self, first: usize, len: usize) -> Shape {
        Shape(self.0 & !Shape::RING | (len << 12 | first) as u64)
    }

    #[inline(always)]
    pub fn widths(self) -> Widths {
        Widths { time: (self.0 >> 24 & 7) as usize, total: (self.0 >> 27 & 7) as usize }
    }

    /// Whether its entries are 4-byte times with no totals, and nothing merges.
    #[inline(always)]
    pub fn is_plain(self) -> bool {
        self.0 & (Shape::WIDTHS | Shape::LEVEL | Shape::MERGING) == 4 << 24
    }

    pub fn with_widths(self, Widths { time, total }: Widths) -> Shape {
        Shape(self.0 & !Shape::WIDTHS | (time as u64) << 24 | (total as u64) << 27)
    }

    /// How coarse a full store has made it. Zero is not at all.
    #[inline(always)]
    pub fn level(self) -> u8 {
        ((self.0 & Shape::LEVEL) >> 30) as u8
    }

    pub fn at_level(self, level: u8) -> Shape {
        Shape(self.0 & !Shape::LEVEL | u64::from(level) << 30)
    }

    /// Whether it has reached its most entries since it was last empty.
    #[inline(always)]
    pub fn is_merging(self) -> bool {
        self.0 & Shape::MERGING != 0
    }

    pub fn merging(self, is_merging: bool) -> Shape {
        Shape(self.0 & !Shape::MERGING | if is_merging { Shape::MERGING } else { 0 })
    }

    /// Rounded down by under 0.4%. A sweep has no rule to ask.
    pub fn span(self) -> u64 {
        lengthen(self.0 >> 34)
    }

    /// Rounded down in the same way.
    pub fn limit(self) -> u64 {
        lengthen(self.0 >> 49)
    }
}

/// A number as 6 bits of exponent and 9 of mantissa.
fn shorten(number: u64) -> u64 {
    let exponent = number.max(1).ilog2().saturating_sub(8);
    u64::from(exponent) << 9 | number >> exponent
}

fn lengthen(bits: u64) -> u64 {
    count((bits & 511) << (bits >> 9 & 63))
}

/// A state, open for reading and editing. Entry 0 is the oldest, and entry `older()` the newest.
pub struct Entries<'a> {
    state: &'a mut [u64],
    widths: Widths,
    capacity: usize,
    first: usize,
    older: usize,
    expired: u64,
    pub shape: Shape,
    pub newest: Micros,
    pub used: u64,
}

impl<'a> Entries<'a> {
    #[inline(always)]
    pub fn open(state: &'a mut [u64], shape: Shape) -> Option<Self> {
        let widths = shape.widths();
        let (&[newest, used, expired, _], ring) = state.split_first_chunk()?;
        let capacity = (ring.len() * 8).checked_div(widths.time + widths.total)?;
        let (first, older) = shape.ring();
        let (newest, used) = (instant(newest), count(used));
        (first < capacity && older <= capacity && capacity <= MAX_CAPACITY).then_some(Entries {
            state,
            widths,
            capacity,
            first,
            older,
            expired,
            shape,
            newest,
            used,
        })
    }

    /// `open`, for a state that has been used and so has a shape of its own.
    pub fn of(state: &'a mut [u64]) -> Option<Self> {
        let shape = Shape::of(state)?;
        Entries::open(state, shape)
    }

    /// Makes a state of these entries, oldest first, with room for `capacity` older ones.
    pub fn pack(shape: Shape, capacity: usize, entries: &[Entry]) -> Option<Vec<u64>> {
        let mut state = vec![0; shape.widths().words_for(capacity)];
        let mut packed = Entries::open(&mut state, shape.with_ring(0, 0))?;
        for &(time, tokens) in entries {
            packed.close_newest();
            (packed.newest, packed.used) = (time, packed.used + tokens);
        }
        packed.save();
        Some(state)
    }

    /// The same entries in the same widths, with room for `capacity` older ones.
    pub fn resized(&self, shape: Shape, capacity: usize) -> Vec<u64> {
        let mut state = vec![0; self.widths.words_for(capacity.max(self.older))];
        let stride = self.widths.time + self.widths.total;
        let ring = &bytemuck::cast_slice(&self.state[HEAD_WORDS..])[..self.capacity * stride];
        let (wrapped, from_first) = ring.split_at(self.first * stride);
        let bytes: &mut [u8] =
            &mut bytemuck::cast_slice_mut(&mut state[HEAD_WORDS..])[..self.older * stride];
        let (start, rest) = bytes.split_at_mut(from_first.len().min(bytes.len()));
        start.copy_from_slice(&from_first[..start.len()]);
        rest.copy_from_slice(&wrapped[..rest.len()]);
        let shape = shape.with_widths(self.widths);
        Entries { state: &mut state, first: 0, shape, ..*self }.save();
        state
    }

    #[inline(always)]
    pub fn save(self) {
        let shape = self.shape.with_ring(self.first, self.older).0;
        self.state[..HEAD_WORDS].copy_from_slice(&[
            self.newest as u64,
            self.used,
            self.expired,
            shape,
        ]);
    }

    #[inline(always)]
    pub fn older(&self) -> usize {
        self.older
    }

    #[inline(always)]
    pub fn has_totals(&self) -> bool {
        self.widths.total > 0
    }

    /// How many entries the ring would hold if the newest were moved there too.
    #[inline(always)]
    pub fn needed(&self) -> u64 {
        if self.has_totals() { self.older as u64 + 1 } else { self.used }
    }

    /// Whether the newest entry can be moved to the ring.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.needed() <= self.capacity as u64
            && (!self.has_totals() || self.used <= self.widths.most_tokens())
    }

    #[inline(always)]
    pub fn time(&self, nth: usize) -> Micros {
        if nth >= self.older {
            return self.newest;
        }
        let stored = self.stored_time(nth);
        self.newest - ((self.newest as u64).wrapping_sub(stored) & mask(self.widths.time)) as Micros
    }

    /// The tokens in the first `entries` entries.
    #[inline(always)]
    pub fn tokens_in(&self, entries: usize) -> u64 {
        let tokens = match entries {
            _ if entries > self.older => self.used,
            1.. if self.has_totals() => {
                let total =
                    self.read(self.start_of(entries - 1) + self.widths.time, self.widths.total);
                total.wrapping_sub(self.expired) & mask(self.widths.total)
            }
            _ => entries as u64,
        };
        tokens.min(self.used)
    }

    #[inline(always)]
    pub fn tokens_in_newest(&self) -> u64 {
        self.used - self.tokens_in(self.older)
    }

    /// Each time once, with its tokens, oldest first.
    pub fn list(&self) -> Vec<Entry> {
        let (mut list, mut before) = (Vec::<Entry>::with_capacity(self.older + 1), 0);
        for nth in 0..=self.older {
            let (time, through) = (self.time(nth), self.tokens_in(nth + 1).max(before));
            match list.last_mut() {
                _ if through == before => {}
                Some((last, tokens)) if *last == time => *tokens += through - before,
                _ => list.push((time, through - before)),
            }
            before = through;
        }
        list
    }

    /// How many of the older entries pass a test that only the first few do. The answer is usually
    /// small, so the search starts at the front.
    #[inline(always)]
    pub fn count_while(&self, passes: impl Fn(usize) -> bool) -> usize {
        let (mut low, mut high) = (0, 0);
        while high < self.older && passes(high) {
            (low, high) = (high + 1, 2 * high + 1);
        }
        high = high.min(self.older);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if passes(middle) { (middle + 1, high) } else { (low, middle) };
        }
        low
    }

    /// Moves the newest entry to the ring, so that a later one can begin. With no room its tokens
    /// stay, and so move forwards in time, which never over-admits.
    #[inline(always)]
    pub fn close_newest(&mut self) {
        if self.used == 0 || self.older == self.capacity || !self.has_room() {
            return;
        }
        loop {
            self.set_time(self.older, self.newest);
            self.set_total(self.older, self.used);
            self.older += 1;
            if self.has_totals() || self.older as u64 >= self.used {
                return;
            }
        }
    }

    #[inline(always)]
    pub fn drop_oldest(&mut self, entries: usize) {
        let tokens = self.tokens_in(entries);
        (self.used, self.expired) = (self.used - tokens, self.expired.wrapping_add(tokens));
        (self.first, self.older) = (self.place_of(entries), self.older - entries);
    }

    /// Empties it, after which it is exact again.
    #[inline(always)]
    pub fn clear(&mut self) {
        (self.used, self.first, self.older) = (0, 0, 0);
        self.shape = self.shape.at_level(0).merging(false);
    }

    /// Takes up to `tokens` from those that came at the time of entry `nth`, the first of that
    /// time.
    pub fn remove(&mut self, nth: usize, tokens: u64) {
        let time = self.time(nth);
        let after = self.count_while(|other| self.time(other) <= time).max(nth);
        let through = self.tokens_in(after + usize::from(time == self.newest));
        let held = through.saturating_sub(self.tokens_in(nth));
        let tokens = tokens.min(held);
        // No entry is left empty, so that a log has the same entries in either form.
        let emptied = if self.has_totals() { u64::from(tokens == held) } else { tokens };
        let gone = (after - nth).min(emptied as usize);
        for later in nth..self.older - gone {
            self.set_total(later, self.tokens_in(later + gone + 1).wrapping_sub(tokens));
            self.set_time(later, self.stored_time(later + gone) as Micros);
        }
        self.older -= gone;
        self.used -= tokens;
        while self.older > 0 && self.tokens_in_newest() == 0 {
            (self.newest, self.older) = (self.time(self.older - 1), self.older - 1);
        }
    }

    /// Moves every entry back in time, so that the newest is at `now`.
    #[inline(always)]
    pub fn move_back_to(&mut self, now: Micros) {
        for nth in 0..self.older {
            self.set_time(nth, self.time(nth) - (self.newest - now));
        }
        self.newest = now;
    }

    #[inline(always)]
    fn stored_time(&self, nth: usize) -> u64 {
        self.read(self.start_of(nth), self.widths.time)
    }

    #[inline(always)]
    fn set_time(&mut self, nth: usize, time: Micros) {
        self.write(self.start_of(nth), self.widths.time, time as u64);
    }

    #[inline(always)]
    fn set_total(&mut self, nth: usize, tokens_through: u64) {
        if self.has_totals() {
            let total = self.expired.wrapping_add(tokens_through);
            self.write(self.start_of(nth) + self.widths.time, self.widths.total, total);
        }
    }

    #[inline(always)]
    fn place_of(&self, nth: usize) -> usize {
        let place = self.first + nth;
        if place >= self.capacity { place - self.capacity } else { place }
    }

    #[inline(always)]
    fn start_of(&self, nth: usize) -> usize {
        8 * HEAD_WORDS + self.place_of(nth) * (self.widths.time + self.widths.total)
    }

    /// A field of any width is the top of the eight bytes that end with it, and the head comes
    /// first, so those are always inside the state.
    #[inline(always)]
    fn read(&self, start: usize, width: usize) -> u64 {
        let bytes: &[u8] = &bytemuck::cast_slice(self.state)[..start + width];
        bytes.last_chunk().map_or(0, |word| u64::from_le_bytes(*word) >> 1 >> (63 - 8 * width))
    }

    #[inline(always)]
    fn write(&mut self, start: usize, width: usize, value: u64) {
        let bytes: &mut [u8] = &mut bytemuck::cast_slice_mut(self.state)[..start + width];
        if let Some(word) = bytes.last_chunk_mut() {
            let others = u64::from_le_bytes(*word) & u64::MAX >> (8 * width);
            *word = (others | value << 1 << (63 - 8 * width)).to_le_bytes();
        }
    }
}
