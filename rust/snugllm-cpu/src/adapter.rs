//! A low-rank adapter: for some of a model's matrices, two thin ones whose product is added.
//!
//! Both are held in panels of 16 outputs, one to a lane, with one run for each input. A panel of
//! bytes begins with an f16 scale for each output.

use half::f16;

use crate::Result;
use crate::error::ensure;
use crate::simd::{LANES, prefetch_outer};
use snugllm_store::Pages;

pub(crate) const HIGHEST_RANK: usize = 512;

/// How an adapter's factors are held.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    F32,
    F16,
    I8,
}

/// The bytes before a panel's runs, whose elements have this size.
pub(crate) const fn header_bytes(size: usize) -> usize {
    if size == 1 { 2 * LANES } else { 0 }
}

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
    pub(crate) precision: Precision,
    sites: Vec<Option<Site>>,
}

impl Adapter {
    /// Reserves `bytes` for the factors of `num_sites` matrices.
    pub fn new(num_sites: usize, bytes: usize, precision: Precision) -> Result<Self> {
        Ok(Self { pages: Pages::reserve(bytes)?, used: 0, precision, sites: vec![None; num_sites] })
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
        let size = match self.precision {
            Precision::F32 => 4,
            Precision::F16 => 2,
            Precision::I8 => 1,
        };
        let panel_bytes = header_bytes(size) + inputs * LANES * size;
        let (start, len) = (self.used, (values.len() / inputs).div_ceil(LANES) * panel_bytes);
        ensure!(len <= self.pages.len() - start, "the adapter outgrows its bytes");
        self.used += len;
        // Trained factors are often below f16's normal range, so the largest is brought to 2^14.
        let peak = largest(values);
        let exponent = if size < 4 && peak > 0.0 { peak.log2().ceil() - 14.0 } else { 0.0 };
        let unit = 2f32.powi(exponent.max(-60.0) as i32);
        // SAFETY: the bytes lie within the pages, and `&mut self` keeps readers away.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.at(start).cast_mut(), len) };
        for (row, values) in values.chunks_exact(inputs).enumerate() {
            let (panel, lane) = (&mut bytes[row / LANES * panel_bytes..], row % LANES);
            let (scales, runs) = panel.split_at_mut(header_bytes(size));
            let mut step = unit;
            if self.precision == Precision::I8 {
                let scale = f16::from_f32(largest(values) / unit / 127.0);
                scales[2 * lane..][..2].copy_from_slice(&scale.to_ne_bytes());
                step *= scale.to_f32();
            }
            for (input, value) in values.iter().map(|value| value / step).enumerate() {
                let place = &mut runs[(input * LANES + lane) * size..][..size];
                match self.precision {
                    Precision::F32 => place.copy_from_slice(&value.to_ne_bytes()),
                    Precision::F16 => place.copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
                    Precision::I8 => place[0] = value.round() as i8 as u8,
                }
            }
        }
        Ok((start, unit))
    }
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, x| peak.max(x.abs()))
}
