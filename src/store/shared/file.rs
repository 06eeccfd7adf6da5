//! Finding, making and removing a shared store's file.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::layout::{self, Found, Layout, VERSION};
use super::membership::{self, SETUP};
use super::system::open_private;
use super::upgrade::{self, Old};
use super::{DEFAULT_BYTES, Shared, system};
use crate::store::{Seed, StoreError};

const SETUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Closing any descriptor of a file ends this process's locks on it, so each is opened only once.
/// Callers hold the GIL, or are attached to Python, so this is never held across a fork.
static OPEN: Mutex<BTreeMap<PathBuf, Weak<Shared>>> = Mutex::new(BTreeMap::new());

pub struct Opened {
    pub shared: Arc<Shared>,
    pub warnings: Vec<String>,
}

/// For each folder that may hold stores, best first, the start of the path of this user's.
pub fn folders() -> Vec<PathBuf> {
    let memory = cfg!(target_os = "linux").then(|| PathBuf::from("/dev/shm"));
    let all = memory.into_iter().chain([std::env::temp_dir()]);
    all.map(|folder| folder.join(format!("sluicegate-{}-", system::user()))).collect()
}

/// Opens the store called `name`, making it if need be, as widely shared as this machine allows.
pub fn open(name: &str, max_bytes: Option<u64>) -> Result<Opened, StoreError> {
    open_seeded(name, max_bytes, Seed::new())
}

/// The same, with the seed that the store gets if it has to be made.
pub fn open_seeded(name: &str, max_bytes: Option<u64>, seed: Seed) -> Result<Opened, StoreError> {
    let mut paths = folders();
    paths.iter_mut().for_each(|path| path.as_mut_os_string().push(name));
    // Wherever the first process had to put it, the others follow.
    paths.sort_by_key(|path| path.symlink_metadata().is_err());

    let mut open = OPEN.lock();
    open.retain(|_, shared| shared.strong_count() > 0);
    let wanted = Layout::within(max_bytes.unwrap_or(DEFAULT_BYTES));
    let mut warnings = Vec::new();
    let mut obstacles = Vec::new();
    for path in &paths {
        let shared = match open.get(path).and_then(Weak::upgrade).filter(|it| is_current(it, path))
        {
            Some(shared) => shared,
            None => match open_at(path, wanted, seed, &mut warnings) {
                Ok(shared) => Arc::new(shared),
                // Going elsewhere would split the limit with those who can use this file.
                Err(error) if path.symlink_metadata().is_ok() => {
                    return Err(StoreError(format!(
                        "cannot use the shared store {}: {error}",
                        path.display()
                    )));
                }
                Err(error) => {
                    obstacles.push(format!("{}: {error}", path.display()));
                    continue;
                }
            },
        };
        if !obstacles.is_empty() {
            warnings.push(format!(
                "sharing limits through {}, having failed at {}",
                path.display(),
                obstacles.join(", ")
            ));
        }
        if max_bytes.is_some() && !upgrade::has_size(&shared, wanted) {
            let (path, bytes) = (path.display(), shared.mapping.layout().bytes());
            warnings.push(format!(
                "{path} keeps its size of {bytes} bytes; remove it for a new max_memory to apply"
            ));
        }
        open.insert(path.clone(), Arc::downgrade(&shared));
        return Ok(Opened { shared, warnings });
    }

    let obstacles = obstacles.join(", ");
    if let Some(shared) = open.get(Path::new(name)).and_then(Weak::upgrade) {
        return Ok(Opened { shared, warnings });
    }
    let anonymous = system::anonymous_file().and_then(|file| {
        layout::format(&file, wanted, seed.secret)?;
        layout::attach_new(file, Vec::new(), wanted, seed)
    });
    let shared = Arc::new(
        anonymous.map_err(|_| StoreError(format!("cannot make a shared store: {obstacles}")))?,
    );
    warnings.push(format!(
        "sharing limits only with processes forked from this one, having failed at {obstacles}"
    ));
    open.insert(name.into(), Arc::downgrade(&shared));
    Ok(Opened { shared, warnings })
}

/// Becomes a member of each open store, so that nobody removes it as unused. It is for a forked
/// child, which would otherwise have none until its first decision.
pub fn rejoin_all() {
    OPEN.lock().values().filter_map(Weak::upgrade).for_each(|shared| _ = shared.ensure_member());
}

/// Removes the store at `path` unless a process has it open, and says whether it did.
/// `even_if_ours` leaves this process out of that.
pub fn remove_if_unused(path: &Path, even_if_ours: bool) -> io::Result<bool> {
    if_unused(path, even_if_ours, |_| {
        upgrade::remove_successors(path);
        fs::remove_file(path)
    })
}

/// Runs `work` on the store's file while no process can open it, and says whether it did.
pub(super) fn if_unused(
    path: &Path,
    even_if_ours: bool,
    work: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<bool> {
    let open = OPEN.lock();
    if let Some(shared) = open.get(path).and_then(Weak::upgrade) {
        if !even_if_ours {
            return Ok(false);
        }
        // Becoming a member later could end the set-up lock while it is needed.
        shared.ensure_member()?;
        let file = shared.membership.file()?;
        let is_unused = system::try_claim(&file, SETUP)? && !shared.has_other_users()?;
        let done =
            if is_unused && is_at(&file, path) { work(&file).map(|()| true) } else { Ok(false) };
        return system::release(&file, SETUP).and(done);
    }
    let file = open_private(path, false)?;
    let is_unused = system::try_claim(&file, SETUP)?
        && !membership::is_in_use(&file)?
        && is_at(&file, path)
        && !upgrade::successors(path).iter().any(|it| is_in_use(it));
    if is_unused { work(&file).map(|()| true) } else { Ok(false) }
}

fn is_in_use(path: &Path) -> bool {
    open_private(path, false).and_then(|file| membership::is_in_use(&file)).unwrap_or(false)
}

fn open_at(
    path: &Path,
    wanted: Layout,
    seed: Seed,
    warnings: &mut Vec<String>,
) -> io::Result<Shared> {
    let file = lock_for_setup(path)?;
    let shared = match layout::read(&file)? {
        Found::Store(layout, secret) => layout::attach(file, vec![path.into()], layout, secret)?,
        Found::Format1(layout, secret) => {
            Old { path, file, layout, secret }.open_successor(wanted, warnings)?
        }
        Found::OtherVersion(version) => {
            return Err(io::Error::other(format!(
                "it has format version {version}, and this release reads up to {VERSION}; \
                 upgrade sluicegate, or remove the file to start afresh"
            )));
        }
        // Other processes may have it mapped, and shortening it would end them with SIGBUS.
        Found::Damaged => {
            warnings.push(format!("{} was damaged, so its limits start afresh", path.display()));
            fs::remove_file(path)?;
            return open_at(path, wanted, seed, warnings);
        }
        Found::Nothing => {
            upgrade::remove_successors(path);
            layout::format(&file, wanted, seed.secret)
                .inspect_err(|_| _ = fs::remove_file(path))?;
            layout::attach_new(file, vec![path.into()], wanted, seed)?
        }
    };
    system::release(&*shared.membership.file()?, SETUP)?;
    Ok(shared)
}

pub(super) fn lock_for_setup(path: &Path) -> io::Result<File> {
    keep_trying(|| {
        let file = open_private(path, true)?;
        Ok((system::try_claim(&file, SETUP)? && is_at(&file, path)).then_some(file))
    })
}

pub(super) fn while_locked_for_setup(
    file: &File,
    work: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    // The file lock keeps out other processes, and this keeps out other threads.
    let _open = OPEN.lock();
    keep_trying(|| Ok(system::try_claim(file, SETUP)?.then_some(())))?;
    work().and(system::release(file, SETUP))
}

fn keep_trying<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
    let deadline = Instant::now() + SETUP_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(done) = attempt()? {
            return Ok(done);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::new(ErrorKind::TimedOut, "another process has stopped while opening it"))
}

/// Whether a store that this process has open is still the whole file at `path`, or its successor.
fn is_current(shared: &Shared, path: &Path) -> bool {
    let Ok(file) = shared.membership.file() else { return false };
    let is_successor =
        || path.exists() && upgrade::successors(path).iter().any(|it| is_at(&file, it));
    (is_at(&file, path) || is_successor())
        && matches!(layout::read(&file), Ok(Found::Store(_, secret)) if secret == shared.secret)
}

fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.symlink_metadata()), (Ok(open), Ok(named)) if identity(&open) == identity(&named))
}

#[cfg(unix)]
fn identity(file: &Metadata) -> (u64, u64) {
    use std::os::unix::fs::MetadataExt;
    (file.dev(), file.ino())
}

#[cfg(windows)]
fn identity(file: &Metadata) -> Option<std::time::SystemTime> {
    file.created().ok()
}
