//! Where the limiters that have no store keep their usage.
//!
//! It is on the heap while the program has one process. When the program gains another, the usage
//! moves to a file that they share. Records keep their digests and times as they move, so every
//! process of a program needs the same seed. Those that join later read it from the file.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use super::lasting::{Lasting, OtherSize};
use super::lock::generation;
use super::shared::{self, Shared};
use super::{DEFAULT_MEMORY_BYTES, Memory, Seed, StoreError, memory};
use crate::key::{Digest, Key};

/// Source code has fewer statements that make limiters, so any more are made up at run time.
const MAX_STATEMENTS: usize = 1 << 16;
/// Few enough limiters to stay in the cache while they are moved.
const MOVED_TOGETHER: usize = 8192;

/// Which other limiters have the same budget as a new one.
pub enum Identity<'a> {
    /// Only its copies.
    Unique,
    /// All that have this name.
    Named(&'a str),
    /// Those that this statement makes in other processes, as they import the same module.
    Imported(Key<'a>),
    /// The same for the main script, which a child imports only as it starts.
    InMainScript(Key<'a>),
    /// The limiter with this digest.
    CopyOf(Digest),
}

#[derive(Default)]
pub struct Program {
    seed: Option<Seed>,
    /// The generation of the process that chose the seed, if this one is it or was forked from it.
    seeded_in: Option<u32>,
    /// This process's generation, a digest of its own, and how many unique limiters it has made.
    unique: Option<(u32, Digest, u64)>,
    made_by_statement: HashMap<Digest, u64>,
    lasting: Lasting,
    stores: Stores,
}

#[derive(Default)]
struct Stores {
    on_the_heap: Vec<Weak<Memory>>,
    files: Option<Files>,
}

/// One file for each `max_memory`.
struct Files {
    name: String,
    default_bytes: u64,
    /// `None` is a file that could not be opened.
    open: BTreeMap<u64, Option<Arc<Shared>>>,
    warnings: Vec<String>,
}

impl Program {
    /// A new limiter's digest and store.
    pub fn add(
        &mut self,
        identity: Identity,
        max_bytes: Option<u64>,
    ) -> Result<(Digest, Arc<Memory>), OtherSize> {
        let seed = *self.seed.get_or_insert_with(|| {
            self.seeded_in = Some(generation());
            Seed::new()
        });
        let mut lasting = |digest| {
            let make = |size| self.stores.add(seed, size, true);
            Ok((digest, self.lasting.store_for(digest, max_bytes, make)?))
        };
        let (digest, may_exist_elsewhere) = match identity {
            Identity::Named(name) => return lasting(seed.secret.of(&Key::text(name.as_bytes()))),
            Identity::CopyOf(digest) => return lasting(digest),
            Identity::Imported(statement) => (self.next_of(seed.secret.of(&statement)), true),
            // A server's workers all run its main script, but make unrelated limiters under it.
            Identity::InMainScript(statement) if self.seeded_in == Some(generation()) => {
                (self.next_of(seed.secret.of(&statement)), false)
            }
            Identity::InMainScript(_) | Identity::Unique => (None, false),
        };
        let size = max_bytes.unwrap_or(DEFAULT_MEMORY_BYTES);
        let memory = self.stores.add(seed, size, may_exist_elsewhere);
        Ok((digest.unwrap_or_else(|| self.next_unique()), memory))
    }

    /// Moves every limiter's usage to the shared store called `name`, or to one beside it.
    /// `default_bytes` is its size for the limiters that have no `max_memory`.
    pub fn share(&mut self, name: &str, default_bytes: u64) {
        let files = self.stores.files.get_or_insert_with(|| {
            let (open, warnings) = Default::default();
            Files { name: name.into(), default_bytes, open, warnings }
        });
        let proposed = self.seed.unwrap_or_else(Seed::new);
        let found = files.of_size(DEFAULT_MEMORY_BYTES, proposed).map_or(proposed, |it| it.seed());
        let seed = *self.seed.get_or_insert_with(|| {
            self.seeded_in = (found.secret == proposed.secret).then(generation);
            found
        });
        for batch in std::mem::take(&mut self.stores.on_the_heap).chunks(MOVED_TOGETHER) {
            files.take_in(&batch.iter().filter_map(Weak::upgrade).collect::<Vec<_>>(), seed);
        }
    }

    /// The name of the shared store that holds the limiters of this size, once there is one.
    pub fn file_name(&self, max_bytes: u64) -> Option<String> {
        self.stores.files.as_ref().map(|files| files.name_for(max_bytes))
    }

    /// What has to be logged.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let files = self.stores.files.as_mut();
        files.map(|files| std::mem::take(&mut files.warnings)).unwrap_or_default()
    }

    /// A loop or a function may make many limiters in one statement, so they are numbered.
    fn next_of(&mut self, statement: Digest) -> Option<Digest> {
        let made = match self.made_by_statement.len() {
            ..MAX_STATEMENTS => self.made_by_statement.entry(statement).or_default(),
            _ => self.made_by_statement.get_mut(&statement)?,
        };
        *made += 1;
        Some(numbered(statement, *made))
    }

    fn next_unique(&mut self) -> Digest {
        let (_, root, made) = match &mut self.unique {
            Some(unique) if unique.0 == generation() => unique,
            inherited => inherited.insert((generation(), Digest::random(), 0)),
        };
        *made += 1;
        numbered(*root, *made)
    }
}

fn numbered(root: Digest, nth: u64) -> Digest {
    root.of(&Key::text(&nth.to_le_bytes()[..]))
}

impl Stores {
    /// A store that no other process can know of yet starts on the heap, even in a shared program.
    fn add(&mut self, seed: Seed, max_bytes: u64, may_exist_elsewhere: bool) -> Arc<Memory> {
        let memory = Arc::new(Memory::movable(max_bytes, seed));
        if let (Some(files), true) = (&mut self.files, may_exist_elsewhere) {
            files.take_in(std::slice::from_ref(&memory), seed);
            return memory;
        }
        if self.on_the_heap.len() == self.on_the_heap.capacity() {
            self.on_the_heap.retain(|memory| memory.strong_count() > 0);
            self.on_the_heap.reserve(self.on_the_heap.len());
        }
        self.on_the_heap.push(Arc::downgrade(&memory));
        memory
    }
}

impl Files {
    fn name_for(&self, max_bytes: u64) -> String {
        match max_bytes {
            DEFAULT_MEMORY_BYTES => self.name.clone(),
            _ => format!("{}-{max_bytes}", self.name),
        }
    }

    fn of_size(&mut self, max_bytes: u64, seed: Seed) -> Option<Arc<Shared>> {
        if let Some(file) = self.open.get(&max_bytes) {
            return file.clone();
        }
        let bytes = if max_bytes == DEFAULT_MEMORY_BYTES { self.default_bytes } else { max_bytes };
        let file = match shared::open_seeded(&self.name_for(max_bytes), Some(bytes), seed) {
            Ok(opened) => {
                self.warnings.extend(opened.warnings);
                Some(opened.shared)
            }
            Err(StoreError(why)) => {
                self.warnings.push(format!("each process counts by itself: {why}"));
                None
            }
        };
        self.open.entry(max_bytes).or_insert(file).clone()
    }

    fn take_in(&mut self, memories: &[Arc<Memory>], seed: Seed) {
        for same_size in memories.chunk_by(|one, next| one.max_bytes == next.max_bytes) {
            if let Some(file) = self.of_size(same_size[0].max_bytes, seed) {
                memory::move_to(&file, same_size);
            }
        }
    }
}
