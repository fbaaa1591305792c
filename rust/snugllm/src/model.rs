//! Runs a batch: the decoder, then the head and the sampler over slices of rows.

use std::collections::HashMap;
use std::ops::Range;

use memmap2::MmapMut;
use snugllm_cpu::{Batch, Executor, Hooks, Inputs, Logprobs, Sample, Sampler};

use crate::{Error, Filled, Input, Result, Rows};

/// How to call a traced decoder.
#[derive(Debug, Clone)]
pub struct Decoder {
    /// Its number among the executor's programs.
    pub program: usize,
    /// Its float inputs in their order, and its index inputs in theirs.
    pub inputs: Vec<Input>,
    /// For each of its row counts, an input that has so many rows.
    pub measures: Vec<Input>,
    /// Of the buffer that it returns.
    pub output_width: usize,
    /// The columns of that buffer that hold the final hidden state.
    pub hidden: Range<usize>,
}

/// What a model runs on.
pub struct Runtime<'a> {
    /// Holds the model's programs.
    pub executor: &'a mut Executor,
    /// `None` on a rank that only contributes its columns of the logits.
    pub sampler: Option<&'a mut Sampler>,
    /// The decoder's.
    pub hooks: &'a mut (dyn Hooks + Send),
    /// The head's.
    pub head_hooks: &'a mut (dyn Hooks + Send),
}

/// One batch, with all that its caller adds.
#[derive(Default)]
pub struct Work<'a> {
    /// What the decoder reads.
    pub rows: Rows<'a>,
    /// What its attention sees.
    pub batch: Batch<'a>,
    /// The sequence of each row to sample.
    pub sample_sequences: &'a [u64],
    /// By index among those rows, the tokens allowed, as [`Sampler::sample`] takes them.
    pub token_masks: HashMap<usize, &'a [u32]>,
    /// The token that follows each row to score.
    pub score_targets: &'a [u32],
    /// How many of the likeliest tokens to report beside each.
    pub score_counts: &'a [u32],
}

impl Work<'_> {
    fn is_draft(&self, sample: usize) -> bool {
        sample > 0 && self.sample_sequences[sample - 1] == self.sample_sequences[sample]
    }

    fn input_token(&self, sample: usize) -> Option<i32> {
        self.rows.token_ids.get(self.rows.sample_rows[sample] as usize).copied()
    }
}

/// What a batch gave.
#[derive(Debug, Default)]
pub struct Output {
    /// For each row to sample. `None` where no token was left, the logits are not finite, or the
    /// row is a [draft](snugllm_core::Scheduler::propose) that does not stand.
    pub samples: Vec<Option<Sample>>,
    /// For each row to score.
    pub scores: Vec<Logprobs>,
}

/// A decoder and a head, and the room for a slice of logits.
#[derive(Debug)]
pub struct Model {
    decoder: Decoder,
    head: usize,
    vocab_size: usize,
    max_logits_rows: usize,
    /// A mapping of its own is committed on use, and goes back to the OS whole.
    logits: Option<MmapMut>,
    logits_bytes: usize,
}

impl Model {
    /// `head` is the number of the program that turns hidden states into logits, which are
    /// computed for at most `max_logits_rows` rows at a time.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a size is zero or out of range.
    pub fn new(
        decoder: Decoder,
        head: usize,
        vocab_size: usize,
        max_logits_rows: usize,
    ) -> Result<Self> {
        let logits = vocab_size.checked_mul(max_logits_rows).and_then(|count| count.checked_mul(4));
        if decoder.hidden.is_empty() || decoder.hidden.end > decoder.output_width {
            return Err(Error::Invalid("the hidden state is not in the decoder's output".into()));
        }
        if logits.is_none_or(|bytes| bytes == 0) {
            return Err(Error::Invalid(format!("{max_logits_rows} rows of {vocab_size} logits")));
        }
        Ok(Self { decoder, head, vocab_size, max_logits_rows, logits: None, logits_bytes: 0 })
    }

    /// Writes the batch's keys and values, and samples and scores its rows.
    ///
    /// # Errors
    /// Whatever a program, a hook or the sampler reports. The batch's KV slots then hold rubbish.
    pub fn run(&mut self, runtime: &mut Runtime, work: &Work) -> Result<Output> {
        let (num_samples, num_scores) = (work.rows.sample_rows.len(), work.rows.score_rows.len());
        let given =
            [work.sample_sequences.len(), work.score_targets.len(), work.score_counts.len()];
        if given != [num_samples, num_scores, num_scores] {
            return Err(Error::Invalid("each output row needs its sequence or target".into()));
        }
        let hidden = self.decode(runtime, work)?;
        let (sampled, scored) = hidden.split_at(num_samples * self.decoder.hidden.len());
        let mut output = Output::default();
        self.each_slice(runtime, sampled, |sampler, executor, logits, rows| {
            let width = logits.len() / rows.len();
            let mut first = rows.start;
            // A draft's turn comes once the row before it has been sampled.
            for end in
                (rows.start + 1..=rows.end).filter(|&row| row == rows.end || work.is_draft(row))
            {
                let before =
                    output.samples.last().and_then(Option::as_ref).map(|it| it.token_id as i32);
                if work.is_draft(first) && before != work.input_token(first) {
                    output.samples.push(None);
                    first += 1;
                }
                let masks = work.token_masks.iter().filter(|(row, _)| (first..end).contains(row));
                let masks = masks.map(|(row, &mask)| (row - first, mask)).collect();
                let logits = &logits[(first - rows.start) * width..(end - rows.start) * width];
                let sequences = &work.sample_sequences[first..end];
                output.samples.extend(sampler.sample(
                    executor.pool(),
                    logits,
                    sequences,
                    &masks,
                )?);
                first = end;
            }
            Ok(())
        })?;
        self.each_slice(runtime, scored, |sampler, executor, logits, rows| {
            let (targets, counts) = (&work.score_targets[rows.clone()], &work.score_counts[rows]);
            output.scores.extend(sampler.score(executor.pool(), logits, targets, counts)?);
            Ok(())
        })?;
        Ok(output)
    }

    /// The most logits that have been written since the last [`trim`](Self::trim).
    pub fn logits_bytes(&self) -> usize {
        self.logits_bytes
    }

    /// Gives back the logits' pages until the next run.
    pub fn trim(&mut self) {
        (self.logits, self.logits_bytes) = (None, 0);
    }

    /// The final hidden state of each output row.
    fn decode(&self, runtime: &mut Runtime, work: &Work) -> Result<Vec<f32>> {
        let Decoder { program, inputs, measures, output_width, hidden } = &self.decoder;
        let filled = inputs.iter().map(|input| input.fill(&work.rows));
        let filled = filled.collect::<Result<Vec<_>>>()?;
        let (mut floats, mut indices) = (Vec::new(), Vec::new());
        for input in &filled {
            match input {
                Filled::Floats(values) => floats.push(&**values),
                Filled::Indices(values) => indices.push(&**values),
            }
        }
        let row_counts: Vec<_> = measures.iter().map(|input| input.num_rows(&work.rows)).collect();
        let inputs = Inputs {
            row_counts: &row_counts,
            floats: &floats,
            indices: &indices,
            batch: work.batch,
        };
        let num_rows = Input::OutputRows.num_rows(&work.rows);
        let mut out = vec![0.0; num_rows * output_width];
        (runtime.executor.run(*program, inputs, &mut out, runtime.hooks))
            .map_err(|source| Error::Program { program: *program, source })?;
        if hidden.len() < *output_width {
            out = out.chunks(*output_width).flat_map(|row| &row[hidden.clone()]).copied().collect();
        }
        Ok(out)
    }

    /// Gives `read` the logits of each run of rows in turn. Each overwrites the one before.
    fn each_slice(
        &mut self,
        runtime: &mut Runtime,
        hidden: &[f32],
        mut read: impl FnMut(&mut Sampler, &mut Executor, &[f32], Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (width, row_bytes) = (self.decoder.hidden.len(), 4 * self.vocab_size);
        for (index, slice) in hidden.chunks(self.max_logits_rows * width).enumerate() {
            let (first, count) = (index * self.max_logits_rows, slice.len() / width);
            let pages = match &mut self.logits {
                Some(pages) => pages,
                none => none.insert(MmapMut::map_anon(self.max_logits_rows * row_bytes).map_err(
                    |source| snugllm_cpu::Error::System { what: "the logits".into(), source },
                )?),
            };
            self.logits_bytes = self.logits_bytes.max(count * row_bytes);
            let logits = bytemuck::cast_slice_mut(&mut pages[..count * row_bytes]);
            let inputs = Inputs { row_counts: &[count], floats: &[slice], ..Inputs::default() };
            (runtime.executor.run(self.head, inputs, logits, runtime.head_hooks))
                .map_err(|source| Error::Program { program: self.head, source })?;
            if let Some(sampler) = &mut runtime.sampler {
                read(sampler, runtime.executor, logits, first..first + count)?;
            }
        }
        Ok(())
    }
}
