//! The lock and the takeover, between real processes: this test program, started again.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::*;
use crate::clock::Clock;
use crate::rule::{DAY, Kind, Rule};
use crate::store::{Action, Charge, MIN_BYTES, Outcomes, local};

const NAME: &str = "SLUICEGATE_TEST_STORE";
const LIMIT: u64 = 1_000_000;

/// A store of one shard, whose file is removed afterwards.
struct Subject {
    name: String,
    shared: Arc<Shared>,
}

impl Subject {
    fn new() -> Subject {
        let name = format!("test-{:x}", Digest::random().1);
        Subject { shared: open(&name, Some(MIN_BYTES)).unwrap().shared, name }
    }

    /// Starts a process that runs the ignored test `role`, and waits until it is under way.
    fn start(&self, role: &str) -> Process {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", role])
            .env(NAME, &self.name)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let said = BufReader::new(child.stderr.as_mut().unwrap()).lines().next();
        assert_eq!(said.unwrap().unwrap(), "ready");
        Process(child)
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        for prefix in folders() {
            _ = std::fs::remove_file(format!("{}{}", prefix.display(), self.name));
        }
    }
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn parents_store() -> Option<Arc<Shared>> {
    Some(open(&std::env::var(NAME).ok()?, None).unwrap().shared)
}

/// Takes `tokens` for each of `keys`, all or nothing, and returns what each has then used.
fn take(shared: &Shared, keys: &[u8], tokens: u64) -> Result<Vec<u64>, StoreError> {
    let rules = &[Rule::new(Kind::SlidingLog, LIMIT, DAY, String::new()).unwrap()];
    let digest = |key| shared.secret.of(&crate::key::Key::text(vec![key]));
    let charges: Vec<_> =
        keys.iter().map(|key| Charge { rules, key: digest(*key), tokens }).collect();
    let mut outcomes = Outcomes::new();
    local::wait_for(shared, || {
        local::try_apply(shared, &Clock::Steady, Action::Take, &charges, &mut outcomes)
            .map_err(|_| Busy(0))
    })?;
    Ok(outcomes.iter().map(|outcome| LIMIT - outcome.remaining).collect())
}

#[test]
#[ignore = "a role for another test's process"]
fn role_holding_the_lock() {
    let Some(shared) = parents_store() else { return };
    let _held = shared.try_lock(0).ok().unwrap();
    eprintln!("ready");
    std::io::stdin().lines().count();
}

#[test]
#[ignore = "a role for another test's process"]
fn role_taking_50_000() {
    let Some(shared) = parents_store() else { return };
    eprintln!("ready");
    (0..50_000).for_each(|_| _ = take(&shared, &[0], 1).unwrap());
}

#[test]
#[ignore = "a role for another test's process"]
fn role_growing_and_resetting_logs() {
    let Some(shared) = parents_store() else { return };
    eprintln!("ready");
    for round in 0..=u64::MAX {
        let key = 100 + (round % 8) as u8;
        if take(&shared, &[key], 1).unwrap()[0] > 50 + u64::from(key) % 7 {
            let digest = shared.secret.of(&crate::key::Key::text(vec![key]));
            local::wait_for(&*shared, || shared.try_lock(0)).unwrap().forget(digest);
        }
    }
}

#[test]
fn a_shard_has_one_holder_and_each_release_changes_its_word() {
    let Subject { shared, .. } = &Subject::new();
    let (before, held) = (shared.lock_word(0), shared.try_lock(0).ok().unwrap());
    assert!(shared.try_lock(0).is_err());
    drop(held);
    assert_eq!(shared.lock_word(0), before + 1);
    assert!(shared.try_lock(0).is_ok());
}

#[test]
fn threads_and_processes_lose_no_count() {
    let subject = Subject::new();
    let processes = [(); 2].map(|()| subject.start("role_taking_50_000"));
    let spend = || (0..50_000).for_each(|_| _ = take(&subject.shared, &[0], 1).unwrap());
    std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(spend)));
    for mut process in processes {
        assert!(process.0.wait().unwrap().success());
    }
    assert_eq!(take(&subject.shared, &[0], 0).unwrap(), [200_000]);
}

#[test]
fn a_living_holder_keeps_its_shard_and_a_dead_one_loses_it() {
    let subject = Subject::new();
    take(&subject.shared, &[0], 7).unwrap();
    let holder = subject.start("role_holding_the_lock");
    assert_eq!(take(&subject.shared, &[0], 1).unwrap_err().0, STALLED);
    drop(holder);
    assert_eq!(take(&subject.shared, &[0], 1).unwrap(), [8]);
}

#[test]
fn a_slow_thread_of_this_process_is_not_taken_for_dead() {
    let Subject { shared, .. } = &Subject::new();
    let _held = shared.try_lock(0).ok().unwrap();
    assert_eq!(take(shared, &[0], 1).unwrap_err().0, STALLED);
}

#[test]
fn a_kill_at_any_instruction_harms_no_other_key() {
    let subject = Subject::new();
    let (keys, mut random) = (Vec::from_iter(0..5), fastrand::Rng::with_seed(1));
    let mut takeovers = 0;
    for round in 1..=60 {
        let victim = subject.start("role_growing_and_resetting_logs");
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..3000)));
        drop(victim);
        takeovers += u32::from(subject.shared.lock_word(0) & HOLDER != 0);
        assert_eq!(take(&subject.shared, &keys, 1).unwrap(), [round; 5]);
    }
    assert!(takeovers > 0 && !subject.shared.notices.any());
}
