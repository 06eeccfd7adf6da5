//! One limit's place in a store, and how requests are to meet it.

use std::sync::Arc;

use crate::http::fields::Styles;
use crate::key::Digest;
use crate::metrics::DecisionCounters;
use crate::metrics::adaptive::{Controller, WHOLE};
use crate::rule::Rule;
use crate::store::Store;
use crate::store::lock::Striped;

pub struct Budget {
    pub store: Arc<Store>,
    pub digest: Digest,
    /// What clients are told that it is called, and in which header fields.
    pub name: Option<String>,
    pub styles: Styles,
    /// It counts, but refuses nothing and tells the client nothing.
    pub is_shadow: bool,
    pub counters: Option<DecisionCounters>,
    pub adaptive: Option<Adaptive>,
}

impl Budget {
    /// One that only counts.
    pub fn new(store: Store, digest: Digest) -> Budget {
        let (name, styles, is_shadow, counters, adaptive) = Default::default();
        Budget { store: store.into(), digest, name, styles, is_shadow, counters, adaptive }
    }
}

/// Scales a limit's rules as its gate's controller says.
pub struct Adaptive {
    pub controller: Arc<Controller>,
    last: Striped<Option<Scaled>>,
}

struct Scaled {
    written: Arc<[Rule]>,
    scale_and_tokens: (u64, u64),
    rules: Arc<[Rule]>,
}

impl Adaptive {
    pub fn new(controller: Arc<Controller>) -> Adaptive {
        Adaptive { controller, last: Striped::default() }
    }

    /// The rules as they are in force, under which `tokens` can still fit. `None` if unscaled.
    pub fn scaled(&self, store: &Store, written: &Arc<[Rule]>, tokens: u64) -> Option<Arc<[Rule]>> {
        let scale =
            Some(self.controller.scale(store.clock.stopwatch())).filter(|it| *it < WHOLE)?;
        let scale_and_tokens = (scale, tokens);
        self.last.with(|last| {
            last.take_if(|last| {
                last.scale_and_tokens != scale_and_tokens || !Arc::ptr_eq(&last.written, written)
            });
            let last = last.get_or_insert_with(|| {
                let share = scale as f64 / WHOLE as f64;
                let rules = written.iter().map(|rule| rule.scaled(share, tokens)).collect();
                Scaled { written: written.clone(), scale_and_tokens, rules }
            });
            Some(last.rules.clone())
        })
    }
}
