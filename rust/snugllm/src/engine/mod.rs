//! Requests in, text out: a loop around [`step`](crate::step).

mod chat;
mod description;
mod loading;
mod request;
mod sizes;
mod stream;
mod vocabulary;
mod writer;

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

pub use request::{Completion, Delta, Finish, Message, Options, Prompt, RequestId, Sampling};
pub use sizes::Sizes;
use snugllm_core::{Claim, FinishReason, KvGroup, Ledger, Request, Scheduler, SchedulerConfig};
use snugllm_cpu::{Executor, Sample, Sampler};
pub use stream::Stream;

use crate::{Error, Model, Result, Runtime, Stepped};
use chat::Template;
use description::Description;
use vocabulary::Vocabulary;
use writer::Writer;

const QUEUE: &str = "queue";
const MOST_STOP_BYTES: usize = 4 << 10;

/// A request that has not ended.
struct Open {
    writer: Writer,
    /// Whether it would end for want of memory, rather than at a length that was asked for.
    is_cut_by_budget: bool,
    _memory: Claim,
}

/// A model, its caches and its threads. It works only while one of its methods runs.
///
/// [`generate`](Self::generate) and [`stream`](Self::stream) suit most programs. A server calls
/// [`submit`](Self::submit) as requests arrive, and [`step`](Self::step) in a loop:
///
/// ```
/// # use snugllm::*;
/// let mut engine = Engine::open("tests/tiny", Options::default())?;
/// let sampling = Sampling { max_tokens: 4, ignore_eos: true, ..Sampling::default() };
/// let (kept, dropped) = (engine.submit("One", &sampling)?, engine.submit("Two", &sampling)?);
/// assert_eq!(engine.step()?.len(), 2);
/// engine.cancel(dropped);
/// while engine.has_work() {
///     assert!(engine.step()?.iter().all(|delta| delta.id == kept));
/// }
/// # Ok::<(), Error>(())
/// ```
pub struct Engine {
    sizes: Sizes,
    scheduler: Scheduler,
    model: Model,
    executor: Executor,
    sampler: Sampler,
    vocabulary: Option<Vocabulary>,
    template: Option<Template>,
    eos_token_ids: Vec<u32>,
    ledger: Ledger,
    open: HashMap<u64, Open>,
    undelivered: Vec<Delta>,
    num_requests: u64,
    opened: Instant,
}

impl Engine {
    /// Opens a folder that `snugllm pack` wrote for one rank.
    ///
    /// Its programs and every piece of its weights are checked before they are used.
    ///
    /// # Errors
    /// [`Error::NotPacked`], [`Error::OtherVersion`], [`Error::Read`] or [`Error::Damaged`] for the
    /// folder. [`Error::Budget`] or [`Error::Invalid`] for the options.
    pub fn open(folder: impl AsRef<Path>, options: Options) -> Result<Self> {
        let folder = folder.as_ref();
        let mut description = Description::read(folder)?;
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let num_threads = options.num_threads.unwrap_or_else(cores);
        let sizes = Sizes::fit(&description, &options, num_threads)?;

        let groups = description.kv_groups.iter().zip(&sizes.num_blocks);
        let groups = groups.map(|(group, &count)| KvGroup::new(group.attention(), count)).collect();
        let mut config = SchedulerConfig::new(groups, sizes::BLOCK_SIZE, sizes.max_model_len);
        config.max_num_seqs = sizes.max_num_seqs;
        config.max_num_batched_tokens = sizes.max_num_batched_tokens;
        config.prefix_caching = options.prefix_caching;
        config.state_slots = sizes.state_slots;
        config.long_after = description.long_after;

        let vocabulary = Vocabulary::read(folder, &description.text)?;
        let template = description.text.chat.take().map(Template::new);
        let eos_token_ids = std::mem::take(&mut description.text.eos_token_ids);
        let (vocab_size, scheduler) = (description.vocab_size, Scheduler::new(config)?);
        let (executor, model) = loading::load(folder, description, &sizes, num_threads)?;
        Ok(Self {
            sampler: Sampler::new(executor.isa(), vocab_size)?,
            ledger: Ledger::new([(QUEUE, sizes.queue_bytes)]),
            sizes,
            scheduler,
            model,
            executor,
            vocabulary,
            template,
            eos_token_ids,
            open: HashMap::new(),
            undelivered: Vec::new(),
            num_requests: 0,
            opened: Instant::now(),
        })
    }

    /// What it settled on.
    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// The tokens that the model would read.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit).
    pub fn tokenize(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let vocabulary = || self.vocabulary.as_ref().ok_or(Error::NoTokenizer);
        let room_for = |num_bytes: usize| self.claim(num_bytes.saturating_mul(sizes::TEXT_BYTES));
        match prompt {
            Prompt::Tokens(ids) => Ok(ids.clone()),
            Prompt::Text(text) => room_for(text.len()).and_then(|_room| vocabulary()?.encode(text)),
            Prompt::Chat(messages) => {
                let length = |each: &Message| each.role.len() + each.content.len() + 8;
                drop(room_for(messages.iter().map(length).sum())?);
                let (vocabulary, none) =
                    (vocabulary()?, || Error::Chat("the model has none".into()));
                let text = self.template.as_ref().ok_or_else(none)?.render(messages)?;
                room_for(text.len()).and_then(|_room| vocabulary.encode_guarded(&text))
            }
        }
    }

    /// Queues a request.
    ///
    /// # Errors
    /// [`Error::Busy`] if it must wait for others to end. [`Error::TooLong`], [`Error::TooLarge`],
    /// [`Error::Chat`], [`Error::NoTokenizer`] or [`Error::Invalid`] if it can never run.
    pub fn submit(&mut self, prompt: impl Into<Prompt>, sampling: &Sampling) -> Result<RequestId> {
        self.add(&prompt.into(), sampling)
    }

    /// Ends a request, and frees its memory. False if it has ended already.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.undelivered.retain(|delta| delta.id != id);
        self.close(id.0)
    }

    /// Whether [`step`](Self::step) has anything to do.
    pub fn has_work(&self) -> bool {
        !(self.open.is_empty() && self.undelivered.is_empty())
    }

    /// Takes every request that fits one step further. A long prompt takes several to give a token.
    ///
    /// # Errors
    /// Only if the engine cannot go on. A step that fails ends its own requests with
    /// [`Finish::Failed`].
    pub fn step(&mut self) -> Result<Vec<Delta>> {
        self.advance()?;
        Ok(std::mem::take(&mut self.undelivered))
    }

    /// Gives back the prefix cache and the working space, until the next step needs them.
    ///
    /// # Errors
    /// Only if the engine cannot go on.
    pub fn release_memory(&mut self) -> Result<()> {
        let released = self.scheduler.reset_prefix_cache();
        for (group, blocks) in released.blocks.iter().enumerate() {
            self.executor.release_blocks(group, blocks)?;
        }
        self.executor.release_states(&released.state_slots);
        self.executor.trim();
        self.model.trim();
        self.sampler.trim();
        snugllm_store::trim_heap();
        Ok(())
    }

    fn claim(&self, num_bytes: usize) -> Result<Claim> {
        let mut claim = self.ledger.claim(QUEUE).ok_or(Error::Busy)?;
        claim.grow(num_bytes, 0).map_err(|it| match it.is_passing() {
            true => Error::Busy,
            false => Error::TooLarge { needed_bytes: it.needed_bytes, limit_bytes: it.limit_bytes },
        })?;
        Ok(claim)
    }

    fn add(&mut self, prompt: &Prompt, sampling: &Sampling) -> Result<RequestId> {
        let (tokens, limit) = (self.tokenize(prompt)?, self.sizes.max_model_len);
        let invalid = |reason: String| Err(Error::Invalid(reason));
        if tokens.len() >= limit {
            return Err(Error::TooLong { num_tokens: tokens.len(), limit });
        }
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= self.sampler.vocab_size()) {
            return invalid(format!("the prompt's token {id} is not in the vocabulary"));
        }
        let stop_bytes: usize = sampling.stop.iter().map(|it| it.len() + size_of::<String>()).sum();
        if stop_bytes > MOST_STOP_BYTES || sampling.stop.iter().any(String::is_empty) {
            return invalid(format!(
                "stop strings may not be empty, nor pass {MOST_STOP_BYTES} bytes"
            ));
        }
        if !sampling.stop.is_empty() && self.vocabulary.is_none() {
            return Err(Error::NoTokenizer);
        }
        let (id, room) = (RequestId(self.num_requests), limit - tokens.len());
        let num_tokens =
            tokens.len() + room.min(sampling.max_tokens) + sampling.stop_token_ids.len();
        let open = Open {
            writer: Writer::new(sampling.stop.clone()),
            is_cut_by_budget: self.sizes.is_fitted && room < sampling.max_tokens,
            _memory: self.claim(sizes::request_bytes(num_tokens) + 2 * stop_bytes)?,
        };
        let settings = sampling.settings(&tokens, id);
        let mut request = Request::new(id.0, tokens, sampling.max_tokens.min(room));
        request.stop_token_ids.extend(&sampling.stop_token_ids);
        request.stop_token_ids.extend(self.eos_token_ids.iter().filter(|_| !sampling.ignore_eos));
        let added = self.sampler.add(id.0, settings).map_err(|it| it.to_string());
        if let Err(reason) =
            added.and_then(|()| self.scheduler.add(request).map_err(|it| it.to_string()))
        {
            self.sampler.remove(id.0);
            return invalid(reason);
        }
        self.open.insert(id.0, open);
        self.num_requests += 1;
        Ok(id)
    }

    fn advance(&mut self) -> Result<()> {
        let (executor, sampler) = (&mut self.executor, Some(&mut self.sampler));
        let mut runtime = Runtime { executor, sampler, hooks: &mut (), head_hooks: &mut () };
        let now = self.opened.elapsed().as_secs_f64();
        match crate::step(&mut self.scheduler, &mut self.model, &mut runtime, &HashMap::new(), now)
        {
            Ok(Stepped::Done { batch, output, finished }) => {
                for (id, sample) in batch.sample_sequences.into_iter().zip(output.samples) {
                    let reason = finished.iter().find(|it| it.sequence == id).map(|it| it.reason);
                    match sample {
                        Some(sample) => self.deliver(id, sample, reason),
                        None => self.fail(id, "the model's logits are not finite".into()),
                    }
                }
            }
            // No request here has media, or a prompt to score.
            Ok(Stepped::Idle | Stepped::Scheduled(_)) => {}
            Err(error) if self.scheduler.num_in_flight() > 0 => {
                self.scheduler
                    .roll_back()
                    .into_iter()
                    .for_each(|id| self.fail(id, error.to_string()));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn deliver(&mut self, id: u64, sample: Sample, reason: Option<FinishReason>) {
        let Some(open) = self.open.get_mut(&id) else { return };
        let vocabulary = self.vocabulary.as_ref().filter(|_| reason != Some(FinishReason::Stop));
        let bytes = vocabulary.map(|it| it.bytes_of(sample.token_id)).unwrap_or_default();
        let (text, has_stopped) = open.writer.push(&bytes, reason.is_some());
        let finish = match reason {
            Some(FinishReason::Length) if !has_stopped && open.is_cut_by_budget => {
                Some(Finish::FittedContext)
            }
            Some(FinishReason::Length) if !has_stopped => Some(Finish::Length),
            _ => (has_stopped || reason.is_some()).then_some(Finish::Stop),
        };
        if finish.is_some() {
            self.close(id);
        }
        let logprob = sample.logprobs.and_then(|found| found.values.first().copied());
        self.undelivered.push(Delta {
            id: RequestId(id),
            token_id: Some(sample.token_id),
            logprob,
            text,
            finish,
        });
    }

    fn fail(&mut self, id: u64, reason: String) {
        self.close(id);
        let (id, finish) = (RequestId(id), Some(Finish::Failed(reason)));
        self.undelivered.push(Delta {
            id,
            token_id: None,
            logprob: None,
            text: String::new(),
            finish,
        });
    }

    fn close(&mut self, id: u64) -> bool {
        self.scheduler.abort(id);
        self.sampler.remove(id);
        self.open.remove(&id).is_some()
    }
}
