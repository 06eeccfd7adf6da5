//! The format of a shared store's file: a page of header, a page of locks, then the shards.
//!
//! Words are 64 bits, in the machine's byte order. `table` and `algorithm` describe a shard's.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::membership::{self, Membership};
use super::system::{self, Mapping};
use super::{Memory, Shared};
use crate::clock::{self, Micros};
use crate::key::{Digest, Key};
use crate::store::local::{self, MAX_SHARDS, Seed};
use crate::store::table;

const MAGIC: u64 = u64::from_le_bytes(*b"sluicegt");
/// Raise this with any change to what is stored, and migrate files of the versions before.
pub const VERSION: u64 = 2;

const PAGE: usize = 512;
pub const FIRST_SHARD: usize = 2 * PAGE;
/// `[magic, version, shards, words in each, secret, secret, check]`, which never change.
const FIXED_WORDS: usize = 7;
const BOOT_ID: usize = FIXED_WORDS;
const BOOT_TIME: usize = BOOT_ID + 1;
pub const NEXT_MEMBER: usize = BOOT_TIME + 1;
/// The live records that have been dropped.
pub const DROPPED: usize = NEXT_MEMBER + 1;
/// The exact logs that have been made coarse.
pub const COARSENED: usize = DROPPED + 1;
/// When it was copied from a file of an earlier format, if it was.
pub const MADE_AT: usize = COARSENED + 1;
/// In a fallback: how many backfills have been begun, and that number when none was last found.
pub const BACKFILLS: [usize; 2] = [MADE_AT + 1, MADE_AT + 2];

/// Each lock has a cache line to itself, and the word after it holds a time.
#[inline(always)]
pub fn lock(shard: usize) -> usize {
    PAGE + 8 * shard
}

#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub shards: usize,
    shard_words: usize,
}

impl Layout {
    pub fn within(bytes: u64) -> Layout {
        let shards = local::shard_count(bytes);
        Layout::of(shards, (bytes / 8 - FIRST_SHARD as u64) / shards as u64)
    }

    fn of(shards: usize, most_words: u64) -> Layout {
        let words = most_words.min(table::MAX_WORDS as u64);
        // An odd number of cache lines puts each shard's header in another set of the cache.
        Layout { shards, shard_words: 8 * ((words as usize / 8 - 1) | 1) }
    }

    #[inline(always)]
    pub fn shard(self, shard: usize) -> Range<usize> {
        let start = FIRST_SHARD + shard * self.shard_words;
        start..start + self.shard_words
    }

    pub fn bytes(self) -> u64 {
        self.shard(self.shards).start.next_multiple_of(PAGE) as u64 * 8
    }

    fn header(self, version: u64, secret: Digest) -> [u64; FIXED_WORDS] {
        let sizes = [self.shards as u64, self.shard_words as u64];
        let check = secret.of(&Key::text(bytemuck::bytes_of(&sizes))).0;
        [MAGIC, version, sizes[0], sizes[1], secret.0, secret.1, check]
    }
}

pub enum Found {
    Store(Layout, Digest),
    Format1(Layout, Digest),
    Nothing,
    Damaged,
    OtherVersion(u64),
}

pub fn read(file: &File) -> io::Result<Found> {
    let bytes = file.metadata()?.len();
    let mut header = [0; FIXED_WORDS];
    system::read_at(file, bytemuck::bytes_of_mut(&mut header), 0)?;
    let [magic, version, shards, shard_words, secret @ .., _] = header;
    let secret = Digest::new(secret[0], secret[1]);
    let layout = Layout { shards: shards as usize, shard_words: shard_words as usize };
    let is_whole = shards.is_power_of_two()
        && shards <= MAX_SHARDS as u64
        && (PAGE as u64..=table::MAX_WORDS as u64).contains(&shard_words)
        && header == layout.header(version, secret)
        && bytes >= layout.bytes();
    Ok(match bytes {
        0 => Found::Nothing,
        _ if is_whole && version == VERSION => Found::Store(layout, secret),
        _ if is_whole && version == 1 => Found::Format1(layout, secret),
        16.. if magic == MAGIC && !(1..=VERSION).contains(&version) => Found::OtherVersion(version),
        _ => Found::Damaged,
    })
}

/// Makes an empty file an empty store.
pub fn format(file: &File, layout: Layout, secret: Digest) -> io::Result<()> {
    allocate(file, layout).and_then(|()| seal(file, layout, secret))
}

/// Makes an empty file a store with these shards, and with the secret and the clock of `old`. It is
/// larger than `least` only if the shards need that.
pub fn format_as_copy(
    file: &File,
    least: Layout,
    old: &Shared,
    shards: &[&[u64]],
) -> io::Result<Layout> {
    let needed = shards.iter().map(|shard| shard.len() + shard.len() / 16).max().unwrap_or(0);
    let layout =
        if needed > least.shard_words { Layout::of(least.shards, needed as u64) } else { least };
    allocate(file, layout)?;
    for (nth, shard) in shards.iter().enumerate() {
        write(file, layout.shard(nth).start, shard)?;
    }
    for word in [BOOT_ID, BOOT_TIME, DROPPED] {
        write(file, word, &[old.mapping.atomics()[word].load(Relaxed)])?;
    }
    write(file, MADE_AT, &[clock::system_time() as u64])?;
    seal(file, layout, old.secret).map(|()| layout)
}

fn allocate(file: &File, layout: Layout) -> io::Result<()> {
    file.set_len(layout.bytes())?;
    reserve(file, 0..FIRST_SHARD)?;
    let mut starts = (0..layout.shards).map(|shard| layout.shard(shard).start);
    starts.try_for_each(|start| reserve(file, start..start + table::HEADER_WORDS))
}

/// The header goes in last, so a half-made file counts as damaged.
fn seal(file: &File, layout: Layout, secret: Digest) -> io::Result<()> {
    write(file, 0, &layout.header(VERSION, secret))
}

fn write(file: &File, at: usize, words: &[u64]) -> io::Result<()> {
    system::write_at(file, bytemuck::cast_slice(words), at as u64 * 8)
}

/// Zeroes words through the file. On a full disk that is an error, where the first touch through
/// the mapping would be a SIGBUS.
pub fn reserve(file: &File, words: Range<usize>) -> io::Result<()> {
    static ZEROS: [u64; 16 * PAGE] = [0; 16 * PAGE];
    let mut starts = words.clone().step_by(ZEROS.len());
    starts.try_for_each(|at| write(file, at, &ZEROS[..ZEROS.len().min(words.end - at)]))
}

/// Maps a store, and becomes a member of it. The caller holds the set-up lock.
pub fn attach(
    file: File,
    paths: Vec<PathBuf>,
    layout: Layout,
    secret: Digest,
) -> io::Result<Shared> {
    let mapping = Mapping::new(&file, layout)?;
    let words = mapping.atomics();
    // Stored times are Unix times, so after a reboot only their link to the uptime is stale.
    let boot_id = boot_id();
    let rebooted = boot_id.is_none_or(|id| id != words[BOOT_ID].load(Relaxed));
    let is_sane = (words[BOOT_TIME].load(Relaxed) as Micros).unsigned_abs() < 1 << 53;
    if !is_sane || (rebooted && !membership::is_in_use(&file)?) {
        words[BOOT_TIME].store(clock::boot_time() as u64, Relaxed);
        for lock in (0..layout.shards).map(|shard| &words[lock(shard)]) {
            if lock.load(Relaxed) & system::HOLDER != 0 {
                lock.store(u64::from(membership::DEAD) << 32, Relaxed);
            }
        }
        words[BOOT_ID].store(boot_id.unwrap_or(0), Relaxed);
    }
    let shared = Shared {
        secret,
        fallback: Memory::new(layout.bytes()).into(),
        boot_time: words[BOOT_TIME].load(Relaxed) as Micros,
        membership: Membership::new(file, paths),
        mapping,
        stalled: Default::default(),
        has_failed_to_lock: false.into(),
        notices: Default::default(),
    };
    shared.ensure_member()?;
    Ok(shared)
}

/// The same for a store that has just been formatted, which takes its boot time from `seed`.
pub fn attach_new(
    file: File,
    paths: Vec<PathBuf>,
    layout: Layout,
    seed: Seed,
) -> io::Result<Shared> {
    let shared = attach(file, paths, layout, seed.secret)?;
    shared.mapping.atomics()[BOOT_TIME].store(seed.boot_time as u64, Relaxed);
    Ok(Shared { boot_time: seed.boot_time, ..shared })
}

fn boot_id() -> Option<u64> {
    let id = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    Some(Digest::new(0, 0).of(&Key::text(id)).0)
}
