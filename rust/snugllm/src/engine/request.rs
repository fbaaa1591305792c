//! What a caller asks for, and what comes back.

use serde::{Deserialize, Serialize};
use snugllm_cpu::SamplerSettings;

/// How to run a model. What is `None` is fitted to the budget and the machine.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The most bytes that the engine adds to the process. Experts and large lookup tables that do
    /// not fit stay on disk. With none, every weight is in memory and the KV cache may take 4 GiB.
    pub memory_budget: Option<usize>,
    /// The most tokens in a prompt and its answer together.
    pub max_model_len: Option<usize>,
    /// The most requests that run at once. 32 by default.
    pub max_num_seqs: usize,
    /// Compute threads.
    pub num_threads: Option<usize>,
    /// Whether to reuse the keys of earlier prompts that began alike. On by default.
    pub prefix_caching: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memory_budget: None,
            max_model_len: None,
            max_num_seqs: 32,
            num_threads: None,
            prefix_caching: true,
        }
    }
}

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Message {
    /// `system`, `user`, `assistant`, or another that the model's template knows.
    pub role: String,
    /// It stays text, even where it spells a control token.
    pub content: String,
}

impl Message {
    /// A message with this role and content.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// What to continue.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    /// Raw text, in which control tokens count as such.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
    /// A conversation, to which the model adds a turn.
    Chat(Vec<Message>),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

/// How to choose tokens, and when to stop. The fields mean what they do in vLLM.
///
/// The default is greedy, until the model ends its answer.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// Keeps the likeliest tokens, up to this share of the probability.
    pub top_p: f64,
    /// Keeps so many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Drops the tokens that have less than this share of the likeliest one's probability.
    pub min_p: f64,
    /// Taken from the logit of each token that the answer already has.
    pub presence_penalty: f64,
    /// The same, for each time that it has it.
    pub frequency_penalty: f64,
    /// Above 1, discourages the tokens of the prompt and the answer.
    pub repetition_penalty: f64,
    /// With none, a request takes the next of the engine's own.
    pub seed: Option<u64>,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that do the same.
    pub stop_token_ids: Vec<u32>,
    /// Goes on past the model's own end of text.
    pub ignore_eos: bool,
    /// Reports each token's logprob.
    pub logprobs: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_tokens: usize::MAX,
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            seed: None,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            logprobs: false,
        }
    }
}

impl Sampling {
    pub(super) fn settings(&self, prompt: &[u32], id: RequestId) -> SamplerSettings {
        SamplerSettings {
            prompt_token_ids: prompt.to_vec(),
            seed: self.seed.unwrap_or(!id.0),
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
            num_logprobs: self.logprobs.then_some(0),
            ..SamplerSettings::default()
        }
    }
}

/// Names a request within one engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// Why an answer ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, or it met a stop string or token.
    Stop,
    /// It reached `max_tokens`, `max_model_len` or the model's own limit.
    Length,
    /// It filled a context that was fitted to memory. A larger budget would let it go on.
    FittedContext,
    /// Its step failed, for this reason. Other requests go on, and it can be sent again.
    Failed(String),
}

/// What one step added to a request.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Delta {
    /// The request.
    pub id: RequestId,
    /// `None` if the request has failed.
    pub token_id: Option<u32>,
    /// If it was asked for.
    pub logprob: Option<f32>,
    /// Never part of a character, nor text that a stop string may yet take back.
    pub text: String,
    /// On the request's last delta.
    pub finish: Option<Finish>,
}

/// A whole answer.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// Without special tokens.
    pub text: String,
    /// With any that stopped it.
    pub token_ids: Vec<u32>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub finish: Finish,
}

impl Completion {
    pub(super) fn new() -> Self {
        Self {
            text: String::new(),
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            finish: Finish::Length,
        }
    }

    pub(super) fn add(&mut self, delta: Delta) {
        self.text += &delta.text;
        self.token_ids.extend(delta.token_id);
        self.logprobs.extend(delta.logprob);
        self.finish = delta.finish.unwrap_or(Finish::Length);
    }
}
