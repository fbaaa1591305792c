//! Text to tokens, and tokens to bytes.

use std::collections::HashSet;
use std::path::Path;

use tokenizers::{DecoderWrapper, Model, Tokenizer};

use super::description::{Text, damaged, file_in};
use crate::{Error, Result};

/// Put inside a control token's spelling, this keeps it text. The stored tokenizer drops it once it
/// has looked for those tokens.
pub(super) const GUARD: &str = "\u{FDEF}\u{FDD0}";

pub(super) struct Vocabulary {
    tokenizer: Tokenizer,
    added_ids: HashSet<u32>,
    special_ids: HashSet<u32>,
    is_byte_level: bool,
    has_byte_tokens: bool,
    /// Decoders treat the first token differently, so each is decoded after this one.
    anchor: (u32, usize),
}

impl Vocabulary {
    pub fn read(folder: &Path, text: &Text) -> Result<Option<Self>> {
        let Some((name, checksum)) = &text.tokenizer else { return Ok(None) };
        let path = file_in(folder, name)?;
        let bytes =
            std::fs::read(&path).map_err(|source| Error::Read { path: path.clone(), source })?;
        if crc32fast::hash(&bytes) != *checksum {
            return Err(damaged(&path, "it fails its checksum"));
        }
        let tokenizer = Tokenizer::from_bytes(bytes).map_err(|error| damaged(&path, error))?;
        let decoders = match tokenizer.get_decoder() {
            Some(DecoderWrapper::Sequence(all)) => all.get_decoders(),
            other => other.map_or(&[][..], std::slice::from_ref),
        };
        let anchor = tokenizer.token_to_id("a").unwrap_or(0);
        let vocabulary = Self {
            added_ids: tokenizer.get_added_tokens_decoder().into_keys().collect(),
            special_ids: text.special_ids.iter().copied().collect(),
            is_byte_level: decoders.iter().any(|it| matches!(it, DecoderWrapper::ByteLevel(_))),
            has_byte_tokens: decoders
                .iter()
                .any(|it| matches!(it, DecoderWrapper::ByteFallback(_))),
            anchor: (anchor, tokenizer.decode(&[anchor], false).map_or(0, |text| text.len())),
            tokenizer,
        };
        snugllm_store::trim_heap();
        Ok(Some(vocabulary))
    }

    /// A raw prompt. One that begins with the start token does not get another.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, true).map_err(unreadable)?;
        let (ids, is_added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let is_doubled =
            matches!((ids, is_added), ([first, second, ..], [1, ..]) if first == second);
        Ok(ids[usize::from(is_doubled)..].to_vec())
    }

    /// What a chat template wrote.
    pub fn encode_guarded(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode(text, false).map_err(unreadable)?;
        let mut ids = Vec::with_capacity(encoding.len());
        for (&id, &(start, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            if !(self.added_ids.contains(&id)
                && text.get(start..end).is_some_and(|it| it.contains(GUARD)))
            {
                ids.push(id);
                continue;
            }
            // Some tokenizers reach the token even without looking for it: by a merge, say.
            for letter in self.tokenizer.id_to_token(id).unwrap_or_default().chars() {
                let pieces = self.tokenizer.get_model().tokenize(&letter.to_string());
                ids.extend(pieces.map_err(unreadable)?.iter().map(|piece| piece.id));
            }
        }
        Ok(ids)
    }

    /// What a token adds to an answer, which may be part of a character.
    pub fn bytes_of(&self, id: u32) -> Vec<u8> {
        let Some(token) =
            self.tokenizer.id_to_token(id).filter(|_| !self.special_ids.contains(&id))
        else {
            return Vec::new();
        };
        if self.is_byte_level {
            let bytes = token.chars().map(byte_for).collect::<Option<_>>();
            return bytes.filter(|_| !self.added_ids.contains(&id)).unwrap_or(token.into());
        }
        let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) if self.has_byte_tokens => vec![byte],
            _ => {
                let text = self.tokenizer.decode(&[self.anchor.0, id], false).unwrap_or_default();
                text.as_bytes().get(self.anchor.1..).unwrap_or_default().to_vec()
            }
        }
    }
}

/// Byte-level BPE writes each unprintable byte as a character from U+0100 on, in order.
fn byte_for(letter: char) -> Option<u8> {
    let mut unprintable = (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]);
    u8::try_from(letter).ok().or_else(|| unprintable.nth(letter as usize - 0x100))
}

fn unreadable(error: tokenizers::Error) -> Error {
    Error::Invalid(format!("the prompt cannot be tokenized: {error}"))
}
