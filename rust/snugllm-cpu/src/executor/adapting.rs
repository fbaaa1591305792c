//! Gives each row of a product its own adapter.

use std::sync::OnceLock;

use super::run::Run;
use crate::kernels::linear;
use crate::kernels::low_rank::LowRank;
use crate::kernels::part::Part;
use crate::kernels::rows;
use crate::matrix::Matrix;
use crate::program::Op;
use crate::simd::dispatch;
use crate::view::View;
use crate::weights::Weights;
use crate::{Error, Result};

impl Weights {
    fn adapter(&self, slot: usize, sites: &[(usize, usize)], x: View) -> Result<LowRank<'_>> {
        let adapter = self.adapters[slot].as_ref();
        LowRank::new(
            adapter.ok_or_else(|| Error::Invalid("a slot is empty".into()))?,
            sites,
            x.width,
        )
    }
}

impl<'a> Run<'a> {
    /// The slot of each row's adapter, for a `LowRank` op with these inputs.
    fn slots(
        &self,
        slots: usize,
        picks: Option<usize>,
    ) -> Result<impl Fn(usize) -> usize + use<'a>> {
        let slots = self.indices(slots, 0..self.weights.adapters.len().max(1) as i32)?;
        let picks = picks.map(|it| self.indices(it, 0..slots.len() as i32)).transpose()?;
        Ok(move |row: usize| slots[picks.map_or(row, |picks| picks[row] as usize)] as usize)
    }

    /// A product in memory. If `next` adds a small adapter to its one row, one thread works that
    /// out while the others go on.
    pub(super) fn product(
        &mut self,
        parts: &[Part],
        [x, out]: [View; 2],
        (next, upcoming): (Option<&Op>, Option<&Matrix>),
    ) -> Result<()> {
        if let Some(&Op::LowRank { x: input, out: total, ref sites, slots, picks, .. }) = next
            && let [input, total] = self.views([input, total])
            && x.rows == 1
            && (input.rows, input.as_ptr(), input.width) == (1, x.as_ptr(), x.width)
            && let slot @ 1.. = self.slots(slots, picks)?(0)
        {
            let (weights, isa, terms) = (self.weights, self.context.isa, OnceLock::new());
            linear::linear_beside(&mut self.context, parts, [x, out], upcoming, &|| {
                // The next op meets any fault again, and reports it.
                if let Some(small) = weights.adapter(slot, sites, x).ok().filter(LowRank::is_small)
                {
                    terms.get_or_init(|| small.terms(isa, x, total.width));
                }
            });
            self.adapted = terms.into_inner();
        } else {
            linear::linear(&mut self.context, parts, x, out, upcoming);
        }
        Ok(())
    }

    pub(super) fn add_adapters(
        &mut self,
        sites: &[(usize, usize)],
        (slots, picks): (usize, Option<usize>),
        [x, out]: [View; 2],
    ) -> Result<()> {
        if let Some(terms) = self.adapted.take() {
            // SAFETY: only this thread is running.
            let sums = unsafe { out.row_mut(0) };
            dispatch!(self.context.isa, s => rows::add_weighted(s, 1.0, &terms, sums));
            return Ok(());
        }
        let slot = self.slots(slots, picks)?;
        let mut rows: Vec<_> = (0..x.rows).filter(|&row| slot(row) > 0).collect();
        rows.sort_by_key(|&row| slot(row));
        for rows in rows.chunk_by(|&a, &b| slot(a) == slot(b)) {
            self.weights.adapter(slot(rows[0]), sites, x)?.add(&mut self.context, rows, x, out);
        }
        Ok(())
    }
}
