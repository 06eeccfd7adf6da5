//! This process's hold on a store's file: a descriptor, and a membership that shows that it is
//! alive.
//!
//! A membership is a number, and a file lock on the byte of that number. The kernel drops the lock
//! when the process ends, however it ends. It also drops it when the app closes any descriptor of
//! the file, so on Linux a second lock is kept by a mapping, which closing descriptors does not
//! affect.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::system::{self, MappedLock};
use crate::store::descriptor::Checked;
use crate::store::lock::{Striped, generation};

/// File locks go on bytes far past the end of the data. This one is held to open or remove a file.
pub const SETUP: u64 = 1 << 40;
const MEMBERS: u64 = 2 << 40;
const MAPPED_MEMBERS: u64 = MEMBERS + (1 << 32);
const ALL_MEMBERS: Range<u64> = MEMBERS..3 << 40;
/// No process ever has this membership.
pub const DEAD: u32 = u32::MAX;

pub struct Membership {
    /// Where the file can be opened again.
    paths: Vec<PathBuf>,
    /// The membership's number, below the generation of the process that took it.
    number: AtomicU64,
    open: Striped<Open>,
}

struct Open {
    file: Arc<Checked<File>>,
    mapped_lock: Option<MappedLock>,
}

/// Whether any process is a member of the file.
pub fn is_in_use(file: &File) -> io::Result<bool> {
    system::is_claimed(file, ALL_MEMBERS)
}

impl Membership {
    /// It has no number until `take` is called.
    pub fn new(file: File, paths: Vec<PathBuf>) -> Membership {
        let open = Open { file: Checked::new(file).into(), mapped_lock: None };
        Membership { paths, number: 0.into(), open: Striped::new(0, open) }
    }

    /// `None` in a forked child, until it takes a membership of its own.
    #[inline(always)]
    pub fn number(&self) -> Option<u32> {
        let number = self.number.load(Relaxed);
        ((number >> 32) as u32 == generation()).then_some(number as u32)
    }

    /// Takes the next number from `counter`, unless this process has one. That may end the
    /// process's other locks on the file.
    #[cold]
    pub fn take(&self, counter: &AtomicU64) -> io::Result<u32> {
        self.open.with(|open| {
            loop {
                if let Some(number) = self.number() {
                    return Ok(number);
                }
                let (file, next) = (self.checked(open)?, counter.fetch_add(1, Relaxed) as u32);
                if next != 0 && next != DEAD && !is_held(&file, next)? {
                    open.mapped_lock = MappedLock::new(&file, MAPPED_MEMBERS + u64::from(next));
                    if system::try_claim(&file, MEMBERS + u64::from(next))? {
                        self.number.store(u64::from(generation()) << 32 | u64::from(next), Relaxed);
                    }
                }
            }
        })
    }

    /// Whether the process that took the membership `number` is still there. It may be this one.
    pub fn is_alive(&self, number: u32) -> io::Result<bool> {
        Ok(self.number() == Some(number) || is_held(&*self.file()?, number)?)
    }

    pub fn is_any_held_but(&self, number: u32) -> io::Result<bool> {
        let [own, mapped] = [MEMBERS, MAPPED_MEMBERS].map(|first| first + u64::from(number));
        let file = self.file()?;
        let others = [MEMBERS..own, own + 1..mapped, mapped + 1..ALL_MEMBERS.end];
        others
            .into_iter()
            .try_fold(false, |any, bytes| Ok(any || system::is_claimed(&file, bytes)?))
    }

    /// The store's file, opened again if the app has closed our descriptor.
    pub fn file(&self) -> io::Result<Arc<Checked<File>>> {
        self.open.with(|open| self.checked(open))
    }

    fn checked(&self, open: &mut Open) -> io::Result<Arc<Checked<File>>> {
        if !open.file.is_ours() {
            let mut files = self.paths.iter().flat_map(|path| system::open_private(path, false));
            let file = files.find(|file| open.file.is_same_as(file)).ok_or_else(|| {
                io::Error::other("the app has closed its descriptor, and its file is gone")
            })?;
            if let Some(number) = self.number() {
                system::try_claim(&file, MEMBERS + u64::from(number))?;
            }
            open.file = Checked::new(file).into();
        }
        Ok(open.file.clone())
    }
}

fn is_held(file: &File, number: u32) -> io::Result<bool> {
    let is_claimed = |first: u64| {
        system::is_claimed(file, first + u64::from(number)..first + u64::from(number) + 1)
    };
    Ok(is_claimed(MEMBERS)? || is_claimed(MAPPED_MEMBERS)?)
}
