//! What several fuzz targets need.

pub mod calls;

use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use cpu_time::ThreadTime;
use sluicegate::rule::Kind;

/// What a plain rule means. The last two are the drop-in modules'.
#[derive(Clone, Copy, Debug)]
pub struct Algorithm(pub Kind);

impl Arbitrary<'_> for Algorithm {
    fn arbitrary(input: &mut Unstructured) -> arbitrary::Result<Self> {
        use Kind::*;
        let kinds = [
            SlidingLog,
            SlidingCounter,
            WeightedCounter,
            FixedWindow,
            TokenBucket,
            LeakyBucket,
            HitCounter,
            FlooredCounter,
        ];
        input.choose(&kinds).copied().map(Algorithm)
    }
}

/// A number of any magnitude, or just below zero. Plain random words are nearly all huge.
#[derive(Clone, Copy, Debug)]
pub struct Word(pub u64);

impl Arbitrary<'_> for Word {
    fn arbitrary(input: &mut Unstructured) -> arbitrary::Result<Self> {
        let (shape, small): (u8, u8) = input.arbitrary()?;
        Ok(Word(match shape >> 6 {
            0 => u16::from_be_bytes([shape, small]).into(),
            1 => u64::from(small) << (shape % 64),
            2 => u64::from(!small).wrapping_neg() >> (shape % 64),
            _ => input.arbitrary()?,
        }))
    }
}

/// Fails if `work` takes far more processor time than reading `bytes` a few times over would.
pub fn in_linear_time<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let start = ThreadTime::now();
    let result = work();
    let (took, most) = (start.elapsed(), Duration::from_micros(100_000 + 2 * bytes as u64));
    assert!(took < most, "{bytes} bytes took {took:?}");
    result
}
