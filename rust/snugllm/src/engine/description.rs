//! Reads `programs.json`: all that a packed folder says of its text model. Python's
//! `engine/programs.py` writes it.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;
use snugllm_core::Attention;
use snugllm_cpu::program::Program;

use crate::{Error, Result, Rotary};

pub(super) const FILE: &str = "programs.json";
const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Envelope<'a> {
    version: u64,
    /// Of `content`, as it is written.
    crc32: u32,
    #[serde(borrow)]
    content: &'a RawValue,
}

#[derive(Deserialize)]
pub(super) struct Description {
    pub vocab_size: usize,
    pub max_position: usize,
    pub long_after: Option<usize>,
    pub has_wide_keys: bool,
    pub kv_groups: Vec<KvGroup>,
    pub state_floats: usize,
    pub rotaries: HashMap<String, Rotary>,
    pub decoder: Traced,
    pub head: Traced,
    pub weights: Weights,
    pub costs: Costs,
    pub text: Text,
}

#[derive(Deserialize)]
pub(super) struct KvGroup {
    pub num_layers: usize,
    pub num_kv_heads: usize,
    pub head_size: usize,
    pub window: Option<usize>,
    pub token_bytes: usize,
}

impl KvGroup {
    pub fn attention(&self) -> Attention {
        self.window.map_or(Attention::Full, Attention::Window)
    }
}

#[derive(Deserialize)]
pub(super) struct Traced {
    pub program: Program,
    pub inputs: Vec<String>,
    pub measures: Vec<String>,
    /// The first column of the output, and the one after its last.
    pub columns: (usize, usize),
}

/// An extent's number, and a byte within it.
pub(super) type Place = (usize, usize);

#[derive(Deserialize)]
pub(super) struct Weights {
    pub files: Vec<String>,
    pub extents: Vec<Extent>,
    pub formats: Vec<Format>,
    /// Each with its format's number, its shape and the place of any column order.
    pub matrices: Vec<(Place, usize, [usize; 2], Option<Place>)>,
    /// Each with its length.
    pub vectors: Vec<(Place, usize)>,
}

#[derive(Deserialize)]
pub(super) struct Extent {
    pub file: usize,
    pub offset: u64,
    pub num_bytes: usize,
    pub piece_bytes: usize,
    pub checksums: Vec<u32>,
    pub may_be_paged: bool,
}

#[derive(Deserialize)]
pub(super) struct Format {
    pub kind: String,
    pub group_size: usize,
    pub scale_type: String,
    pub has_zeros: bool,
    pub has_offsets: bool,
    pub subgroup_size: usize,
    pub table: Option<[i8; 16]>,
}

/// In bytes, as the Python planner prices them.
#[derive(Deserialize)]
pub(super) struct Costs {
    /// The tokenizer, and the programs with their lists of weights.
    pub runtime: usize,
    /// The peak while those are read, before any weight.
    pub opening: usize,
    pub thread: usize,
    pub weights: usize,
    /// The part of the weights that may stay on disk.
    pub pageable: usize,
    pub least_pool: usize,
    /// From the smallest.
    pub steps: Vec<Step>,
    /// Longer ones, which pay only if weights are on disk.
    #[serde(default)]
    pub paged_steps: Vec<Step>,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Step {
    pub num_tokens: usize,
    pub logits_rows: usize,
    pub num_bytes: usize,
    /// The part of those that paged weights may borrow while steps are short.
    #[serde(default)]
    pub arena_bytes: usize,
}

#[derive(Deserialize)]
pub(super) struct Text {
    pub eos_token_ids: Vec<u32>,
    /// The file, and its CRC-32.
    pub tokenizer: Option<(String, u32)>,
    pub special_ids: Vec<u32>,
    pub chat: Option<Chat>,
}

#[derive(Deserialize)]
pub(super) struct Chat {
    pub template: String,
    pub takes_parts: bool,
    pub variables: HashMap<String, String>,
    /// What a message may not spell.
    pub control_tokens: Vec<String>,
    /// Those that an earlier reply may.
    pub reply_marks: Vec<String>,
}

impl Description {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let text = std::fs::read_to_string(&path).map_err(|source| match source.kind() {
            std::io::ErrorKind::NotFound => Error::NotPacked(folder.into()),
            _ => Error::Read { path: path.clone(), source },
        })?;
        let envelope: Envelope = serde_json::from_str(&text).map_err(|it| damaged(&path, it))?;
        if envelope.version != VERSION {
            return Err(Error::OtherVersion { path, found: envelope.version, expected: VERSION });
        }
        if crc32fast::hash(envelope.content.get().as_bytes()) != envelope.crc32 {
            return Err(damaged(&path, "it fails its checksum"));
        }
        serde_json::from_str(envelope.content.get()).map_err(|error| damaged(&path, error))
    }
}

pub(super) fn damaged(path: &Path, reason: impl ToString) -> Error {
    Error::Damaged { path: path.into(), reason: reason.to_string() }
}

/// A file of the folder itself, whatever name the description gives.
pub(super) fn file_in(folder: &Path, name: &str) -> Result<std::path::PathBuf> {
    match Path::new(name).file_name() {
        Some(own) if own == name => Ok(folder.join(own)),
        _ => Err(damaged(&folder.join(FILE), format!("{name:?} is no file name"))),
    }
}
