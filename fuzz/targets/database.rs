//! Calls on a database whose one row is edited, with a checksum that is right or wrong.
#![no_main]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use siphasher::sip::SipHasher13;
use sluicegate::clock::Micros;
use sluicegate::store::database::Databases;
use sluicegate::store::database::driver::{Connection, Driver, Parker, Row, version_of};
use sluicegate::store::remote::threads::{Threads, Work};
use sluicegate::store::remote::{Failure, Remote};
use sluicegate::store::{Backend, MIN_BYTES, shared};
use sluicegate_fuzz::calls::{Call, Caller, key};
use sluicegate_fuzz::in_linear_time;

#[derive(Arbitrary, Debug)]
enum Event<'a> {
    Call(Call),
    Splice { at: u8, removed: u8, added: &'a [u8], is_sealed: bool },
}

#[derive(Clone, Default)]
struct OneRow(Arc<Mutex<Option<Row>>>);

impl OneRow {
    /// As a new process finds it.
    fn open(&self) -> Arc<Remote> {
        let server = Databases::new(vec![Box::new(self.clone())]).unwrap();
        Remote::new(Box::new(server), shared::open_fallback(0, Some(MIN_BYTES)).unwrap())
    }

    fn row(&self) -> Option<Row> {
        self.0.lock().unwrap().clone()
    }

    fn write(&self, value: Vec<u8>) {
        let version = checksum(&[version_of(&self.row()).unwrap_or_default(), &value].concat());
        *self.0.lock().unwrap() = Some(Row { value, version: version.into() });
    }
}

fn checksum(content: &[u8]) -> [u8; 8] {
    SipHasher13::new().hash(content).to_le_bytes()
}

impl Driver for OneRow {
    fn name(&self) -> &str {
        "one row"
    }

    fn max_connections(&self) -> usize {
        1
    }

    fn clock_error(&self) -> Micros {
        0
    }

    fn timeout(&self) -> Micros {
        0
    }

    fn caller(&self) -> Result<u64, Failure> {
        Ok(0)
    }

    fn connect(&self) -> Result<Box<dyn Connection>, Failure> {
        Ok(Box::new(self.clone()))
    }

    fn parker(&self) -> Result<Box<dyn Parker>, Failure> {
        Ok(Box::new(AtOnce))
    }

    fn threads(&self) -> &'static dyn Threads {
        &AtOnce
    }
}

/// Does the background's work on the spot, so that a run can be repeated.
struct AtOnce;

impl Threads for AtOnce {
    fn start(&self, work: Work, _: Duration) -> Result<(), Failure> {
        work();
        Ok(())
    }

    fn sleep(&self, _: Duration) -> Result<(), Failure> {
        panic!("a value was taken for an outage")
    }
}

impl Parker for AtOnce {
    fn park(&self, most: Duration) -> Result<(), Failure> {
        assert!(most.is_zero(), "a lone caller was made to wait");
        Ok(())
    }

    fn unpark(&self) {}
}

impl Connection for OneRow {
    fn read(&self, _: &str) -> Result<Option<Row>, Failure> {
        Ok(self.row())
    }

    fn replace(
        &self,
        _: &str,
        version: Option<&[u8]>,
        value: &[u8],
        _: Option<u64>,
    ) -> Result<(bool, Option<Row>), Failure> {
        let is_unchanged = version == version_of(&self.row());
        if is_unchanged {
            self.write(value.into());
        }
        Ok((is_unchanged, self.row()))
    }

    fn now(&self) -> Result<Option<Micros>, Failure> {
        Ok(Some(1 << 50))
    }

    fn remove_expired(&self, _: u64) -> Result<u64, Failure> {
        Ok(0)
    }

    fn is_stale(&self) -> Result<bool, Failure> {
        Ok(false)
    }
}

fuzz_target!(|events: Vec<Event>| {
    let (database, caller) = (OneRow::default(), Caller::default());
    let mut is_edited = false;
    for event in events {
        let mut value = database.row().map_or(Vec::new(), |row| row.value);
        match event {
            Event::Call(call) => {
                let remote = database.open();
                let backend = Backend::Remote(remote.clone());
                let answer = in_linear_time(value.len(), || caller.call(&backend, key(0), &call));
                assert!(is_edited || !remote.notices.any(), "its own value was unreadable");
                is_edited &= answer.is_none();
            }
            Event::Splice { at, removed, added, is_sealed } => {
                value.truncate(value.len().saturating_sub(if is_sealed { 8 } else { 0 }));
                let start = value.len().min(at.into());
                value.splice(start..value.len().min(start + usize::from(removed)), added.to_vec());
                if is_sealed {
                    value.extend(checksum(&value));
                }
                database.write(value);
                is_edited = true;
            }
        }
    }
});
