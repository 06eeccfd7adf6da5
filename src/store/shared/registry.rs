//! Named counters that a machine's workers share, with no lock. They lie after a store's shards.
//!
//! The words are `[top, chains..., entries...]`, and an entry is `[value, next, length, name...]`.
//! It is written whole before it is linked, so a process can be killed at any point.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::{MmapMut, MmapOptions, MmapRaw};

use super::{Shared, file, layout, system};
use crate::key::{Digest, Key};

const WORDS: usize = 1 << 21;
const FIRST_ENTRY: usize = 512;
const ENTRY_HEAD: usize = 3;
/// Each counter has a cache line to itself.
const ALIGNMENT: usize = 8;

pub struct Registry {
    map: MmapRaw,
    /// The store whose file it is in, unless it is this process's own.
    shared: Option<Arc<Shared>>,
}

#[derive(Clone)]
pub enum Counter {
    Registered(Arc<Registry>, usize),
    /// The registry was full.
    Apart(Arc<AtomicU64>),
}

impl std::ops::Deref for Counter {
    type Target = AtomicU64;

    #[inline]
    fn deref(&self) -> &AtomicU64 {
        match self {
            Counter::Registered(registry, at) => &registry.words()[*at],
            Counter::Apart(value) => value,
        }
    }
}

fn start(shared: &Shared) -> usize {
    shared.mapping.layout().bytes() as usize / 8
}

/// The word at which the chain for `name` starts.
fn head_of(name: &[u8]) -> usize {
    1 + Digest::new(0, 0).of(&Key::text(name)).1 as usize % (FIRST_ENTRY - 1)
}

impl Registry {
    pub fn private() -> io::Result<Registry> {
        Ok(Registry { map: MmapMut::map_anon(WORDS * 8)?.into(), shared: None })
    }

    pub fn of(shared: &Arc<Shared>) -> io::Result<Registry> {
        // Becoming a member later could end the set-up lock while it is needed.
        shared.ensure_member()?;
        let (file, start) = (&**shared.membership.file()?, start(shared));
        let end = (start + WORDS) as u64 * 8;
        file::while_locked_for_setup(file, || match file.metadata()?.len() < end {
            true => {
                layout::reserve(file, start..start + FIRST_ENTRY).and_then(|()| file.set_len(end))
            }
            false => Ok(()),
        })?;
        let map = MmapOptions::new().offset(start as u64 * 8).len(WORDS * 8).map_raw(file)?;
        Ok(Registry { map, shared: Some(shared.clone()) })
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        system::all_as_atomics(&self.map)
    }

    /// The entries of `head` from `first` on, with their names. Any content of the words is safe,
    /// and the chain ends at an entry that does not belong in it.
    fn chain(&self, head: usize, first: u64) -> impl Iterator<Item = (usize, Vec<u8>)> {
        let entry = move |at: usize| {
            let [_, next, len, name @ ..] = self.words().get(at..).filter(|_| at != 0)? else {
                return None;
            };
            let bytes = name.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
            let name: Vec<u8> = bytes.take(len.load(Relaxed) as u16 as usize).collect();
            (head_of(&name) == head).then(|| (next.load(Relaxed) as usize, (at, name)))
        };
        std::iter::successors(entry(first as usize), move |(next, _)| entry(*next))
            .map(|(_, found)| found)
            .take(WORDS / ALIGNMENT / 64)
    }

    /// The counter of this name, which starts at zero.
    pub fn counter(self: &Arc<Self>, name: &str) -> Counter {
        match self.find_or_add(name.as_bytes()) {
            Some(at) => Counter::Registered(self.clone(), at),
            None => Counter::Apart(Arc::default()),
        }
    }

    fn find_or_add(&self, name: &[u8]) -> Option<usize> {
        let head = head_of(name);
        let mut own = None;
        loop {
            let first = self.words()[head].load(Acquire);
            if let Some((at, _)) = self.chain(head, first).find(|(_, other)| other == name) {
                return Some(at);
            }
            let at = *own.insert(own.or_else(|| self.write_entry(name))?);
            self.words()[at + 1].store(first, Relaxed);
            if self.words()[head].compare_exchange(first, at as u64, Release, Relaxed).is_ok() {
                return Some(at);
            }
        }
    }

    fn write_entry(&self, name: &[u8]) -> Option<usize> {
        let name_len = u16::try_from(name.len()).ok()?;
        let len = (ENTRY_HEAD + name.len().div_ceil(8)).next_multiple_of(ALIGNMENT);
        let top = self.words()[0].fetch_add(len as u64, Relaxed);
        let at = FIRST_ENTRY + top.min(WORDS as u64) as usize;
        let entry = self.words().get(at..at + len)?;
        if let Some(shared) = &self.shared {
            let words = start(shared) + at..start(shared) + at + len;
            layout::reserve(shared.membership.file().ok()?.as_ref(), words).ok()?;
        }
        entry[2].store(name_len.into(), Relaxed);
        for (word, bytes) in entry[ENTRY_HEAD..].iter().zip(name.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
        Some(at)
    }

    /// Each counter whose name starts with `prefix`, by the rest of its name.
    pub fn read(&self, prefix: &str) -> Vec<(String, u64)> {
        let chain = |head: usize| self.chain(head, self.words()[head].load(Acquire));
        let reading = |(at, name): (usize, Vec<u8>)| {
            let rest = String::from_utf8_lossy(name.strip_prefix(prefix.as_bytes())?).into();
            Some((rest, self.words()[at].load(Relaxed)))
        };
        (1..FIRST_ENTRY).flat_map(chain).filter_map(reading).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_that_loops_every_chain_is_not_followed_round() {
        let registry = Arc::new(Registry::private().unwrap());
        registry.words()[..1024].iter().for_each(|word| word.store(FIRST_ENTRY as u64, Relaxed));
        assert!(registry.read("").len() <= WORDS / ALIGNMENT / 64);
        registry.counter("a b").fetch_add(1, Relaxed);
        assert_eq!(registry.read("a "), [("b".into(), 1)]);
    }

    #[test]
    fn threads_that_add_the_same_names_get_the_same_counters() {
        let registry = Arc::new(Registry::private().unwrap());
        let count = || {
            (0..3000).for_each(|n| _ = registry.counter(&format!("a {n}")).fetch_add(1, Relaxed))
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(count)));
        let readings = registry.read("a ");
        assert_eq!(readings.len(), 3000);
        assert!(readings.iter().all(|(_, count)| *count == 4));
    }
}
