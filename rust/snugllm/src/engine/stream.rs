//! Whole answers and streams, over `submit` and `step`.

use std::collections::HashMap;

use crate::{Completion, Delta, Engine, Error, Prompt, RequestId, Result, Sampling};

/// One request's deltas. Dropping it cancels the request.
pub struct Stream<'a> {
    engine: &'a mut Engine,
    id: Option<RequestId>,
}

impl Iterator for Stream<'_> {
    type Item = Result<Delta>;

    fn next(&mut self) -> Option<Self::Item> {
        let id = self.id.take()?;
        loop {
            match self.engine.step_for(|each| each == id).map(|mut own| own.pop()) {
                Ok(None) => {}
                Ok(Some(delta)) => {
                    self.id = delta.finish.is_none().then_some(id);
                    return Some(Ok(delta));
                }
                Err(error) => {
                    self.engine.cancel(id);
                    return Some(Err(error));
                }
            }
        }
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.id.map(|id| self.engine.cancel(id));
    }
}

impl Engine {
    /// Answers one prompt a token at a time.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit).
    pub fn stream(&mut self, prompt: impl Into<Prompt>, sampling: &Sampling) -> Result<Stream<'_>> {
        Ok(Stream { id: Some(self.submit(prompt, sampling)?), engine: self })
    }

    /// Answers any number of prompts, in batches, and returns the answers in their order.
    ///
    /// A prompt that is refused gets [`Finish::Failed`](crate::Finish::Failed), and the rest go on.
    ///
    /// # Errors
    /// As for [`step`](Self::step).
    pub fn generate(
        &mut self,
        prompts: impl IntoIterator<Item = impl Into<Prompt>>,
        sampling: &Sampling,
    ) -> Result<Vec<Completion>> {
        let mut prompts = prompts.into_iter().map(Into::into).peekable();
        let (mut answers, mut open) = (Vec::new(), HashMap::new());
        while prompts.peek().is_some() || !open.is_empty() {
            while let Some(prompt) =
                prompts.peek().filter(|_| open.len() < 2 * self.sizes.max_num_seqs)
            {
                let mut answer = Completion::new();
                match self.add(prompt, sampling) {
                    Ok(id) => _ = open.insert(id, answers.len()),
                    Err(Error::Busy) => break,
                    Err(error) => answer.finish = crate::Finish::Failed(error.to_string()),
                }
                answers.push(answer);
                prompts.next();
            }
            let deltas = self.step_for(|id| open.contains_key(&id));
            for delta in deltas.inspect_err(|_| open.keys().for_each(|&id| _ = self.cancel(id)))? {
                let index = open[&delta.id];
                if delta.finish.is_some() {
                    open.remove(&delta.id);
                }
                answers[index].add(delta);
            }
        }
        Ok(answers)
    }

    /// Steps once. The deltas of other requests wait for the next call of `step`.
    fn step_for(&mut self, is_wanted: impl Fn(RequestId) -> bool) -> Result<Vec<Delta>> {
        let before = self.undelivered.len();
        self.advance()?;
        Ok(self.undelivered.extract_if(before.., |delta| is_wanted(delta.id)).collect())
    }
}
