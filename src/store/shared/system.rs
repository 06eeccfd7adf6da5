//! All of the shared store's `unsafe`: a mapping that other processes write to, and file locks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[cfg(target_os = "linux")]
use memmap2::Advice;
use memmap2::{MmapOptions, MmapRaw};

use super::layout::{self, FIRST_SHARD, Layout};
use crate::clock::recent;
use crate::store::lock::generation;

/// A store's file, mapped: its header and locks as atomics, and each shard behind its lock.
pub struct Mapping {
    map: MmapRaw,
    layout: Layout,
}

/// The part of a lock word that names its holder's membership. The rest counts the releases.
pub const HOLDER: u64 = u64::MAX << 32;

impl Mapping {
    /// The file must be as long as the layout says.
    pub fn new(file: &File, layout: Layout) -> io::Result<Mapping> {
        Ok(Mapping { map: MmapOptions::new().len(layout.bytes() as usize).map_raw(file)?, layout })
    }

    #[inline(always)]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Gives these words memory, or fails where a first touch would raise SIGBUS. `None` if the
    /// system has no such call.
    #[cfg(target_os = "linux")]
    pub fn populate(&self, words: Range<usize>) -> Option<io::Result<()>> {
        match self.map.advise_range(Advice::PopulateWrite, words.start * 8, words.len() * 8) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => None,
            result => Some(result),
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn populate(&self, _words: Range<usize>) -> Option<io::Result<()>> {
        None
    }

    #[inline(always)]
    pub fn atomics(&self) -> &[AtomicU64] {
        // SAFETY: every layout starts with these words, and the mapping is page-aligned. They are
        // never lent out in another form, and are valid whatever another process stores in them.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), FIRST_SHARD) }
    }

    /// Lends out a shard if its lock word is still `seen`: free, or held by a process that ended.
    #[inline(always)]
    pub fn acquire(&self, shard: usize, seen: u64, membership: u32) -> Option<ShardGuard<'_>> {
        assert!(shard < self.layout.shards);
        let [lock, time] = [0, 1].map(|word| &self.atomics()[layout::lock(shard) + word]);
        let range = self.layout.shard(shard);
        lock.compare_exchange(seen, u64::from(membership) << 32 | seen & !HOLDER, Acquire, Relaxed)
            .ok()?;
        recent::catch_up_with(time);
        // SAFETY: the layout keeps shards apart and inside the mapping, and any bits are valid
        // words. Every user of the file takes this lock first, and `ShardGuard` keeps it meanwhile.
        let words = unsafe {
            let start = self.map.as_mut_ptr().cast::<u64>().add(range.start);
            std::slice::from_raw_parts_mut(start, range.len())
        };
        Some(ShardGuard { words, lock, time, released: u64::from((seen as u32).wrapping_add(1)) })
    }
}

/// For a mapping that is never used in any other way.
#[inline]
pub fn all_as_atomics(map: &MmapRaw) -> &[AtomicU64] {
    // SAFETY: mappings here start on a page, and atomics are valid whatever is stored in them.
    unsafe { std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / 8) }
}

pub struct ShardGuard<'a> {
    words: &'a mut [u64],
    lock: &'a AtomicU64,
    /// The last holder's time, which the next one must not be behind.
    time: &'a AtomicU64,
    released: u64,
}

impl ShardGuard<'_> {
    #[inline(always)]
    pub fn words(&mut self) -> &mut [u64] {
        self.words
    }
}

impl Drop for ShardGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        recent::leave_in(self.time);
        self.lock.store(self.released, Release);
    }
}

/// Opens a file that only this user can have made or written to.
pub fn open_private(path: &Path, create: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(create).truncate(false);
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

        let check = |found: std::fs::Metadata| {
            let fault = match found {
                _ if found.uid() != user() => "another user owns it",
                _ if !found.is_file() || found.nlink() > 1 => "it is a link, or not a plain file",
                _ if found.mode() & 0o077 != 0 => "other users have access to it",
                _ => return Ok(()),
            };
            Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                format!("{fault}; remove it, or use another name"),
            ))
        };
        // Looking first gives the clearer error, and looking again leaves no time for a swap.
        path.symlink_metadata().map_or(Ok(()), check)?;
        let file = options.mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)?;
        check(file.metadata()?).map(|()| file)
    }
    #[cfg(windows)]
    options.open(path)
}

pub use os::*;

/// A lock on one byte that lasts as long as this value or this process, whatever is closed.
///
/// It belongs to an open file description of its own, which only a mapping refers to. A forked
/// child does not inherit that mapping, so it cannot keep its parent's lock alive.
pub struct MappedLock {
    map: Option<MmapRaw>,
    generation: u32,
}

impl MappedLock {
    /// `None` if the system has no such locks. It ends this process's record locks on the file.
    #[cfg(target_os = "linux")]
    pub fn new(file: &File, byte: u64) -> Option<MappedLock> {
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
        let own = File::options().read(true).write(true).open(path).ok()?;
        record_lock(&own, libc::F_OFD_SETLK, libc::F_WRLCK as _, byte..byte + 1).ok()?;
        let map = MmapOptions::new().len(1).map_raw(&own).ok()?;
        map.advise(Advice::DontFork).ok()?;
        Some(MappedLock { map: Some(map), generation: generation() })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn new(_file: &File, _byte: u64) -> Option<MappedLock> {
        None
    }
}

impl Drop for MappedLock {
    fn drop(&mut self) {
        // In a forked child, something else may be mapped at that address.
        if self.generation != generation() {
            std::mem::forget(self.map.take());
        }
    }
}

/// POSIX record locks belong to a process: they end with it, and a forked child gets none.
#[cfg(unix)]
mod os {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::FileExt;

    use super::*;

    pub(super) fn record_lock(
        file: &File,
        command: libc::c_int,
        kind: libc::c_short,
        bytes: Range<u64>,
    ) -> io::Result<libc::flock> {
        // SAFETY: a flock is plain integers, for which zero is valid.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = kind;
        lock.l_start = bytes.start as _;
        lock.l_len = (bytes.end - bytes.start) as _;
        // SAFETY: the descriptor is open, and these commands only use the flock that they are
        // given.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }

    /// False if another process has the byte.
    pub fn try_claim(file: &File, byte: u64) -> io::Result<bool> {
        match record_lock(file, libc::F_SETLK, libc::F_WRLCK as _, byte..byte + 1) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            result => result.map(|_| true),
        }
    }

    pub fn release(file: &File, byte: u64) -> io::Result<()> {
        record_lock(file, libc::F_SETLK, libc::F_UNLCK as _, byte..byte + 1).map(drop)
    }

    /// Whether another process has any of the bytes.
    pub fn is_claimed(file: &File, bytes: Range<u64>) -> io::Result<bool> {
        Ok(record_lock(file, libc::F_GETLK, libc::F_WRLCK as _, bytes)?.l_type
            != libc::F_UNLCK as libc::c_short)
    }

    /// Forked processes share a descriptor's offset, so every read and write names its own.
    pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        file.read_at(bytes, offset)
    }

    pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }

    pub fn user() -> u32 {
        // SAFETY: it takes nothing, and cannot fail.
        unsafe { libc::geteuid() }
    }

    /// A file with no name, which forked children share.
    pub fn anonymous_file() -> io::Result<File> {
        #[cfg(target_os = "linux")]
        // SAFETY: the name is a C string, and a descriptor that comes back is ours alone.
        return unsafe {
            match libc::syscall(libc::SYS_memfd_create, c"sluicegate".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(std::os::fd::FromRawFd::from_raw_fd(descriptor as _)),
            }
        };
        #[cfg(not(target_os = "linux"))]
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(windows)]
mod os {
    use std::os::windows::fs::FileExt;
    use std::os::windows::io::AsRawHandle;

    use windows_sys::Win32::Foundation::ERROR_LOCK_VIOLATION;
    use windows_sys::Win32::Storage::FileSystem::{LockFile, UnlockFile};

    use super::*;

    fn set_lock(file: &File, locked: bool, bytes: Range<u64>) -> io::Result<bool> {
        let (start, len) = (bytes.start, bytes.end - bytes.start);
        let call = if locked { LockFile } else { UnlockFile };
        // SAFETY: the handle is open, and the other arguments are plain numbers.
        let done = unsafe {
            call(
                file.as_raw_handle(),
                start as u32,
                (start >> 32) as u32,
                len as u32,
                (len >> 32) as u32,
            )
        };
        match (done, io::Error::last_os_error()) {
            (0, error) if error.raw_os_error() != Some(ERROR_LOCK_VIOLATION as i32) => Err(error),
            _ => Ok(done != 0),
        }
    }

    pub fn try_claim(file: &File, byte: u64) -> io::Result<bool> {
        set_lock(file, true, byte..byte + 1)
    }

    pub fn release(file: &File, byte: u64) -> io::Result<()> {
        set_lock(file, false, byte..byte + 1).map(drop)
    }

    pub fn is_claimed(file: &File, bytes: Range<u64>) -> io::Result<bool> {
        Ok(!(set_lock(file, true, bytes.clone())? && set_lock(file, false, bytes)?))
    }

    pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        file.seek_read(bytes, offset)
    }

    pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        match file.seek_write(bytes, offset)? == bytes.len() {
            true => Ok(()),
            false => Err(io::ErrorKind::StorageFull.into()),
        }
    }

    /// The temporary folder is each user's own already.
    pub fn user() -> u32 {
        0
    }

    pub fn anonymous_file() -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
