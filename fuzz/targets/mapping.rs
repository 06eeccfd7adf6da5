//! Calls on a shared store whose file is damaged between one process and the next.
#![no_main]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use sluicegate::store::shared::registry::Registry;
use sluicegate::store::{Backend, MIN_BYTES, shared};
use sluicegate_fuzz::calls::{Call, Caller, key};
use sluicegate_fuzz::{Word, in_linear_time};

/// In words. The smallest store has a page of header, a page of locks, one shard, and its registry.
const PAGE: u64 = 512;
const BOARD: u64 = MIN_BYTES / 8;
const LANDMARKS: [u64; 7] = [0, PAGE, 2 * PAGE, 2 * PAGE + 256, 3 * PAGE, BOARD, BOARD + PAGE];

#[derive(Arbitrary, Debug)]
enum Damage {
    Write {
        landmark: u8,
        offset: u8,
        word: Word,
    },
    Fill {
        landmark: u8,
        offset: u8,
        words: u16,
        word: Word,
    },
    Truncate(u16),
    /// Makes it a file of format 1 whose shard has these words, for the next process to import.
    AsFormat1(Vec<Word>),
}

#[derive(Arbitrary, Debug)]
enum Use {
    Call(Call),
    /// The same call for many keys, to fill the shard.
    Flood(Call, u8),
    /// Many calls for each of a few keys, so that their logs fill the shard and are coarsened.
    Busy(Call, u8),
    Count(u8),
}

impl Damage {
    fn apply(&self, path: &Path) -> std::io::Result<()> {
        let file = File::options().write(true).open(path)?;
        let (landmark, offset, words, Word(word)) = match *self {
            Damage::Write { landmark, offset, word } => (landmark, offset, 1, word),
            Damage::Fill { landmark, offset, words, word } => {
                (landmark, offset, words % 1024, word)
            }
            Damage::AsFormat1(ref words) => {
                let len = (10 + words.len()) as u64;
                let words = [len, len].into_iter().chain([0; 8]).chain(words.iter().map(|it| it.0));
                file.write_all_at(&Vec::from_iter(words.flat_map(u64::to_ne_bytes)), 2 * PAGE * 8)?;
                return file.write_all_at(&1u64.to_ne_bytes(), 8);
            }
            Damage::Truncate(words) => return file.set_len(u64::from(words) * 4),
        };
        let at = LANDMARKS[usize::from(landmark) % LANDMARKS.len()] + u64::from(offset);
        file.write_all_at(&word.to_ne_bytes().repeat(words.into()), at * 8)
    }
}

/// One process's time with the store.
fn use_store(name: &str, caller: &Caller, uses: &[Use], new_key: u16) {
    let store = match shared::open(name, Some(MIN_BYTES)) {
        Ok(opened) => opened.shared,
        Err(error) => return assert!(error.0.contains("format version"), "{error:?}"),
    };
    let backend = &Backend::Shared(store.clone());
    for each in uses {
        in_linear_time(MIN_BYTES as usize, || match each {
            Use::Call(call) => caller.call_by_its_key(backend, call),
            Use::Flood(call, first) => {
                let first = u16::from(*first) * 4;
                (first..first + 100).for_each(|nth| _ = caller.call(backend, key(nth), call));
            }
            Use::Busy(call, first) => {
                let keys = (0..2000).map(|nth| u16::from(*first) + nth % 10);
                keys.for_each(|nth| _ = caller.call(backend, key(nth), call));
            }
            Use::Count(name) => {
                let registry = Arc::new(Registry::of(&store).unwrap());
                registry.counter(&name.to_string()).fetch_add(1, Relaxed);
                registry.read("");
            }
        });
    }
    caller.check_is_limited(backend, key(new_key));
}

fn file_of(name: &str) -> PathBuf {
    let paths = shared::folders().into_iter().map(|start| format!("{}{name}", start.display()));
    paths.map(PathBuf::from).find(|path| path.exists()).unwrap()
}

fuzz_target!(|rounds: Vec<(Vec<Use>, Vec<Damage>)>| {
    let (name, caller) = (format!("fuzz-{}", std::process::id()), Caller::default());
    for ((uses, damage), new_key) in rounds.iter().zip(2000..) {
        use_store(&name, &caller, uses, new_key);
        damage.iter().for_each(|damage| damage.apply(&file_of(&name)).unwrap());
    }
    use_store(&name, &caller, &[], 1999);
    shared::remove_if_unused(&file_of(&name), false).unwrap();
});
