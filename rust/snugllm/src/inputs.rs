//! Fills a decoder's inputs from a batch, the same way for every backend.

use std::borrow::Cow;

use crate::{Error, Result, Rotary};

/// The rows of one step. The fields are those of [`snugllm_core::Batch`].
#[derive(Debug, Clone, Default)]
#[expect(missing_docs, reason = "the batch describes them")]
pub struct Rows<'a> {
    pub token_ids: &'a [i32],
    pub positions: &'a [i32],
    pub rotary_positions: &'a [i32],
    pub slots: Vec<&'a [i32]>,
    pub state_reads: &'a [i32],
    pub state_writes: &'a [i32],
    pub sample_rows: &'a [i32],
    pub score_rows: &'a [i32],
    pub media_rows: &'a [i32],
    /// The embedding of each of `media_rows`.
    pub media: &'a [f32],
    /// The slot of each row's adapter, with 0 for none. Empty if no row has one.
    pub adapter_slots: &'a [i32],
}

/// What one of a decoder's inputs holds.
#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    /// Each row's token.
    TokenIds,
    /// Each row's index in its sequence.
    Positions,
    /// The rows to sample, then those to score.
    OutputRows,
    /// Where each row's keys and values go in this KV group.
    Slots(usize),
    /// The slot of recurrent state that each row goes on from.
    StateReads,
    /// The slot that takes the state after each row.
    StateWrites,
    /// The rows whose embedding comes from an encoder.
    MediaRows,
    /// Those embeddings.
    Media,
    /// The slot of each row's adapter.
    AdapterSlots,
    /// Each row's cosines and sines.
    Rotary(Rotary),
}

/// An input's values for one step.
#[derive(Debug, Clone, PartialEq)]
pub enum Filled<'a> {
    /// Row-major floats.
    Floats(Cow<'a, [f32]>),
    /// One for each row.
    Indices(Cow<'a, [i32]>),
}

impl Input {
    /// The input that a traced decoder calls `name`. Rotary tables have no fixed names.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "token_ids" => Self::TokenIds,
            "positions" => Self::Positions,
            "output_rows" => Self::OutputRows,
            "state_reads" => Self::StateReads,
            "state_writes" => Self::StateWrites,
            "media_rows" => Self::MediaRows,
            "media" => Self::Media,
            "adapter_slots" => Self::AdapterSlots,
            _ => Self::Slots(name.strip_prefix("slots.")?.parse().ok()?),
        })
    }

    /// How many rows it has in this step.
    pub fn num_rows(&self, rows: &Rows) -> usize {
        match self {
            Self::OutputRows => rows.sample_rows.len() + rows.score_rows.len(),
            Self::MediaRows | Self::Media => rows.media_rows.len(),
            _ => rows.token_ids.len(),
        }
    }

    /// Its values in this step.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the rows lack what it needs.
    pub fn fill<'a>(&self, rows: &Rows<'a>) -> Result<Filled<'a>> {
        let indices = |values: &'a [i32]| Filled::Indices(values.into());
        Ok(match self {
            Self::TokenIds => indices(rows.token_ids),
            Self::Positions => indices(rows.positions),
            Self::OutputRows => {
                Filled::Indices([rows.sample_rows, rows.score_rows].concat().into())
            }
            Self::Slots(group) => {
                let missing = || Error::Invalid(format!("KV group {group} has no slots"));
                indices(rows.slots.get(*group).ok_or_else(missing)?)
            }
            Self::StateReads => indices(rows.state_reads),
            Self::StateWrites => indices(rows.state_writes),
            Self::MediaRows => indices(rows.media_rows),
            Self::Media => Filled::Floats(rows.media.into()),
            Self::AdapterSlots if rows.adapter_slots.is_empty() => {
                Filled::Indices(vec![0; rows.token_ids.len()].into())
            }
            Self::AdapterSlots => indices(rows.adapter_slots),
            Self::Rotary(rotary) => {
                let num_axes = rows.rotary_positions.len() / rows.token_ids.len().max(1);
                Filled::Floats(rotary.table(rows.rotary_positions, num_axes.max(1))?.into())
            }
        })
    }
}
