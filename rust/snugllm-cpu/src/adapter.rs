//! A low-rank adapter: for some of a model's matrices, two thin ones whose product is added.
//!
//! Both are held in panels of 16 outputs, one to a lane, with one run for each input.

use half::f16;

use crate::Result;
use crate::error::ensure;
use crate::simd::{LANES, prefetch_outer};
use snugllm_store::Pages;

pub(crate) const HIGHEST_RANK: usize = 512;

/// What an adapter adds to one matrix: `scale * up @ down`.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    pub rank: usize,
    /// `[rank, inputs]`.
    pub down: &'a [f32],
    /// `[outputs, rank]`.
    pub up: &'a [f32],
    pub scale: f32,
}

/// Packed factors.
#[derive(Clone, Copy)]
pub(crate) struct Site {
    pub rank: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub scale: f32,
    /// Where each starts among the adapter's bytes.
    pub down: usize,
    pub up: usize,
}

pub struct Adapter {
    pages: Pages,
    used: usize,
    pub(crate) halved: bool,
    sites: Vec<Option<Site>>,
}

impl Adapter {
    /// Reserves `bytes` for the factors of `num_sites` matrices, in f16 if `halved`.
    pub fn new(num_sites: usize, bytes: usize, halved: bool) -> Result<Self> {
        Ok(Self { pages: Pages::reserve(bytes)?, used: 0, halved, sites: vec![None; num_sites] })
    }

    pub fn add(&mut self, site: usize, Factors { rank, down, up, scale }: Factors) -> Result<()> {
        ensure!(site < self.sites.len(), "there is no site {site}");
        ensure!((1..=HIGHEST_RANK).contains(&rank), "an adapter cannot have rank {rank}");
        let whole = |values: &[f32]| !values.is_empty() && values.len().is_multiple_of(rank);
        ensure!(whole(down) && whole(up), "the factors do not have rank {rank}");
        let (inputs, outputs) = (down.len() / rank, up.len() / rank);
        let ((down, down_unit), (up, up_unit)) = (self.pack(down, inputs)?, self.pack(up, rank)?);
        let scale = scale * down_unit * up_unit;
        self.sites[site] = Some(Site { rank, inputs, outputs, scale, down, up });
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.used
    }

    pub(crate) fn site(&self, index: usize) -> Option<Site> {
        // Sites are asked for in turn, and a step's weights have pushed them out of the caches.
        prefetch_outer(self.sites.as_ptr().wrapping_add(index + 3).cast());
        *self.sites.get(index)?
    }

    pub(crate) fn at(&self, offset: usize) -> *const u8 {
        self.pages.as_ptr().wrapping_add(offset)
    }

    /// Gives where the rows went, and what a stored 1 stands for.
    fn pack(&mut self, values: &[f32], inputs: usize) -> Result<(usize, f32)> {
        let size = if self.halved { 2 } else { 4 };
        let (start, len) = (self.used, (values.len() / inputs).next_multiple_of(LANES) * inputs);
        ensure!(len * size <= self.pages.len() - start, "the adapter outgrows its bytes");
        self.used += len * size;
        // Trained factors are often below f16's normal range, so the largest is brought to 2^14.
        let peak = values.iter().fold(0f32, |peak, x| peak.max(x.abs()));
        let exponent = if self.halved && peak > 0.0 { peak.log2().ceil() - 14.0 } else { 0.0 };
        let unit = 2f32.powi(exponent.max(-60.0) as i32);
        // SAFETY: the bytes lie within the pages, and `&mut self` keeps readers away.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(self.at(start).cast_mut(), len * size) };
        for (row, values) in values.chunks_exact(inputs).enumerate() {
            let first = row / LANES * inputs * LANES + row % LANES;
            for (input, &value) in values.iter().enumerate() {
                let place = &mut bytes[(first + input * LANES) * size..][..size];
                if self.halved {
                    place.copy_from_slice(&f16::from_f32(value / unit).to_ne_bytes());
                } else {
                    place.copy_from_slice(&value.to_ne_bytes());
                }
            }
        }
        Ok((start, unit))
    }
}
