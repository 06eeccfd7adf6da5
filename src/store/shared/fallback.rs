//! The files of remote stores' fallbacks. One outlasts the processes that use it, so that a short
//! job or a restarted worker finds its counts there.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use super::layout::{self, Found, VERSION};
use super::{Shared, file};
use crate::key::Digest;
use crate::store::StoreError;

const STEM: &str = "fallback-for.";
/// Files that nobody has open are kept only among this many that were opened last.
const MOST_KEPT: usize = 16;

/// `remote` tells the store from others, and is the same in every process.
pub fn open(remote: u64, max_bytes: Option<u64>) -> Result<Arc<Shared>, StoreError> {
    let name = |remote: u64| format!("{STEM}{remote:016x}.{VERSION}");
    // Errors are passed over, since another process may be doing the same.
    for (nth, path) in newest_first().iter().enumerate() {
        if path.to_string_lossy().ends_with(&name(remote)) {
            _ = file::if_unused(path, false, drop_metrics);
        } else if nth + 1 >= MOST_KEPT {
            _ = file::remove_if_unused(path, false);
        }
    }
    // If the machine's file cannot be used, this process and its forks count by themselves.
    let alone = |_| file::open(&name(Digest::random().1), max_bytes);
    let shared = file::open(&name(remote), max_bytes).or_else(alone)?.shared;
    _ = shared.membership.file().and_then(|file| file.set_modified(SystemTime::now()));
    Ok(shared)
}

fn newest_first() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for prefix in file::folders() {
        let start = format!("{}{STEM}", prefix.display());
        let files = prefix.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
        let all = files.map(|file| file.path());
        paths.extend(all.filter(|path| path.to_string_lossy().starts_with(&start)));
    }
    paths.sort_by_cached_key(|path| Reverse(path.metadata().and_then(|it| it.modified()).ok()));
    paths
}

/// A gate's metrics lie after the shards, and last only as long as its app runs.
fn drop_metrics(file: &File) -> io::Result<()> {
    match layout::read(file)? {
        Found::Store(layout, _) => file.set_len(layout.bytes()),
        _ => Ok(()),
    }
}
