//! Moving a store of format 1 to today's format.
//!
//! Workers of the release that wrote it may still be running, and may open it again, so it stays
//! where it is. Its content is copied once to a successor, the file `<name>@2`. When the successor
//! is an hour old and nobody has the old file open, the next process to open it puts the successor
//! in its place.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use super::file::{folders, lock_for_setup};
use super::layout::{self, Found, Layout, VERSION};
use super::{Shared, format_1, membership};
use crate::clock::{self, Micros, SECOND};
use crate::key::Digest;

const KEEP_OLD_FILE_FOR: Micros = 3600 * SECOND;

/// Where the successor of the store at `path` may be, best first.
pub fn successors(path: &Path) -> Vec<PathBuf> {
    let mut name = path.file_name().unwrap_or_default().to_owned();
    name.push(format!("@{VERSION}"));
    let mut paths: Vec<_> = folders().iter().map(|prefix| prefix.with_file_name(&name)).collect();
    paths.sort_by_key(|path| path.symlink_metadata().is_err());
    paths
}

pub fn remove_successors(path: &Path) {
    successors(path).iter().for_each(|successor| _ = fs::remove_file(successor));
}

/// Whether a store has the size that is wanted, or is a copy that had to be a little larger.
pub fn has_size(shared: &Shared, wanted: Layout) -> bool {
    let is_copy = shared.mapping.atomics()[layout::MADE_AT].load(Relaxed) != 0;
    let most = if is_copy { wanted.bytes() * 3 / 2 } else { wanted.bytes() };
    (wanted.bytes()..=most).contains(&shared.mapping.layout().bytes())
}

/// A store of format 1, locked for set-up.
pub struct Old<'a> {
    pub path: &'a Path,
    pub file: File,
    pub layout: Layout,
    pub secret: Digest,
}

impl Old<'_> {
    /// Opens the successor, making it if need be. It is returned still locked for set-up.
    pub fn open_successor(self, wanted: Layout, warnings: &mut Vec<String>) -> io::Result<Shared> {
        let mut last_error = io::Error::other("there is no folder for its successor");
        // There may be no room for both files in the first folder.
        for path in successors(self.path) {
            match self.open_successor_at(&path, wanted, warnings) {
                Ok(shared) => return Ok(shared),
                Err(error) if path.symlink_metadata().is_ok() => return Err(error),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    fn open_successor_at(
        &self,
        path: &Path,
        wanted: Layout,
        warnings: &mut Vec<String>,
    ) -> io::Result<Shared> {
        let file = lock_for_setup(path)?;
        let layout = match layout::read(&file)? {
            Found::Store(layout, secret) if secret == self.secret => layout,
            Found::Nothing => {
                self.copy_to(&file, wanted, warnings).inspect_err(|_| _ = fs::remove_file(path))?
            }
            // It is half made, or follows a store that has since been removed.
            _ => {
                fs::remove_file(path)?;
                return self.open_successor_at(path, wanted, warnings);
            }
        };
        let shared =
            layout::attach(file, vec![path.into(), self.path.into()], layout, self.secret)?;
        let made_at = shared.mapping.atomics()[layout::MADE_AT].load(Relaxed) as Micros;
        if made_at < clock::system_time() - KEEP_OLD_FILE_FOR && !membership::is_in_use(&self.file)?
        {
            // This fails if they are in different folders, and then both stay.
            _ = fs::rename(path, self.path);
        }
        Ok(shared)
    }

    fn copy_to(
        &self,
        file: &File,
        wanted: Layout,
        warnings: &mut Vec<String>,
    ) -> io::Result<Layout> {
        let old = layout::attach(self.file.try_clone()?, Vec::new(), self.layout, self.secret)?;
        // The store keeps its size. The two formats round the same `max_memory` a little
        // differently.
        let is_same_size = wanted.bytes().abs_diff(self.layout.bytes()) < self.layout.bytes() / 50;
        let layout = if is_same_size { wanted } else { Layout::within(self.layout.bytes()) };
        let (shards, was_damaged) = format_1::read(&old, layout.shards)?;
        if was_damaged {
            warnings.push(format!(
                "part of {} was damaged, so its keys start afresh",
                self.path.display()
            ));
        }
        let shards: Vec<&[u64]> = shards.iter().map(|shard| &*shard.0).collect();
        layout::format_as_copy(file, layout, &old, &shards)
    }
}
