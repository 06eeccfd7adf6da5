//! What a state machine asks of whoever drives it.

use super::queue::Waker;
use crate::clock::{Micros, NEVER, SECOND};
use crate::store::{Answer, Request, StoreError};

/// How late a sleeper usually wakes.
const WAKING: Micros = 200;
/// An event loop rounds its timers up to this.
const LOOP_TICK: Micros = 1000;
/// Only a waker ends a sleep as long as this.
const ENDLESS: Micros = NEVER / 2;
/// Far below the longest time-out that any platform takes.
const LONGEST_SLEEP: Micros = 3600 * SECOND;

pub enum Step {
    /// Make this call, and poll with its answer.
    Call(Request),
    /// Poll again after this, or when the waker is called. Polling sooner does no harm.
    Sleep(Sleep),
    /// Whether the caller is admitted. If not, nothing is left charged.
    Done(bool),
}

pub trait Machine {
    /// `answer` is that of the last `Step::Call`, or `None` if the call was not made. `now` is the
    /// uptime. After an error, nothing is left charged.
    fn poll(&mut self, answer: Option<Answer>, now: Micros) -> Result<Step, StoreError>;

    /// From now on it never sleeps, and its calls only give back what it has taken.
    fn cancel(&mut self);

    fn set_waker(&mut self, waker: Waker);

    /// Whether it is a waiter, whose calls must not overtake those of earlier ones.
    fn is_waiting(&self) -> bool;
}

#[derive(Clone, Copy, Debug)]
pub struct Sleep {
    pub time: Micros,
    /// Waking later than this would lower the rate.
    pub slack: Micros,
}

impl Sleep {
    pub fn at_least(time: Micros) -> Sleep {
        Sleep { time, slack: NEVER }
    }

    /// What to set a timer to. Where a timer would end late enough to lower the rate, it is set
    /// short. The rest is spent in rounds of the event loop or, if this is `None`, in spinning.
    pub fn timer(self, is_on_a_loop: bool) -> Option<Micros> {
        let time = self.time.clamp(0, LONGEST_SLEEP);
        let tick = if is_on_a_loop { LOOP_TICK } else { 1 };
        if self.time >= ENDLESS {
            Some(NEVER)
        } else if (-time).rem_euclid(tick) + WAKING <= self.slack {
            Some(time)
        } else {
            (time > WAKING || is_on_a_loop).then(|| (time - WAKING).max(0) / tick * tick)
        }
    }
}
