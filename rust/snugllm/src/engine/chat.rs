//! Runs a chat template, so that each control token in the prompt is the template's own.

use std::collections::HashMap;
use std::fmt::Write;
use std::io;

use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::description::Chat;
use super::vocabulary::GUARD;
use crate::{Error, Message, Result};

/// Instructions that one run of a template may take: a second or two.
const FUEL: u64 = 20_000_000;
const BRACKETS: [char; 4] = ['<', '[', '>', ']'];

pub(super) struct Template {
    environment: Environment<'static>,
    chat: Chat,
    knows_developer: bool,
}

impl Template {
    /// A template that is not valid fails only the chats.
    pub fn new(mut chat: Chat) -> Self {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let fail = |reason: String| minijinja::Error::new(ErrorKind::InvalidOperation, reason);
        environment
            .add_function("raise_exception", move |reason: String| Err::<(), _>(fail(reason)));
        environment.add_function("strftime_now", move |format: String| {
            let mut text = String::new();
            write!(text, "{}", chrono::Local::now().format(&format))
                .map_err(|_| fail(format.clone()))?;
            Ok::<_, minijinja::Error>(text)
        });
        environment.add_filter("tojson", to_json);
        // Python's Jinja reads every kind of line end alike.
        let source = std::mem::take(&mut chat.template).replace("\r\n", "\n").replace('\r', "\n");
        let knows_developer = ["'developer'", "\"developer\""].iter().any(|it| source.contains(it));
        environment.set_loader(move |_| Ok(Some(source.clone())));
        chat.control_tokens.retain(|token| token.chars().count() > 1);
        Self { environment, chat, knows_developer }
    }

    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let marked = self.run(messages, |index, _| format!("snugllm{index}x"))?;
        let is_dropped = |index: &usize| !marked.contains(&format!("snugllm{index}x"));
        if let Some(index) = (0..messages.len()).find(is_dropped) {
            let role = &messages[index].role;
            return Err(Error::Chat(format!(
                "it leaves out message {index}, whose role is {role:?}"
            )));
        }
        // A template may join two harmless texts into a spelling, or cut something out of one. With
        // no brackets to work on it cannot, so that run shows which tokens are its own.
        let own = self.run(messages, |_, it| self.guard(it, |text| text.replace(BRACKETS, "?")))?;
        let text = self.run(messages, |_, it| self.guard(it, str::to_owned))?;
        let is_same = |token: &String| own.matches(token).count() == text.matches(token).count();
        if self.chat.control_tokens.iter().all(is_same) {
            return Ok(text);
        }
        let apart = |text: &str| {
            let guarded = |text: String, it: char| text.replace(it, &format!("{GUARD}{it}{GUARD}"));
            BRACKETS.into_iter().fold(text.to_owned(), guarded)
        };
        self.run(messages, |_, it| self.guard(it, apart))
    }

    /// A message's text, changed and then guarded. An earlier reply keeps the marks that it may hold.
    fn guard(&self, message: &Message, change: impl Fn(&str) -> String) -> String {
        let marks = if message.role == "assistant" { &self.chat.reply_marks[..] } else { &[] };
        let mut kept: Vec<_> =
            marks.iter().flat_map(|it| message.content.match_indices(it)).collect();
        kept.sort_unstable();
        let (mut guarded, mut done) = (String::new(), 0);
        for (start, mark) in kept.into_iter().chain([(message.content.len(), "")]) {
            let Some(text) = message.content.get(done..start) else { continue };
            let mut text = change(text);
            for token in &self.chat.control_tokens {
                if text.contains(token) {
                    let (first, rest) =
                        token.split_at(token.chars().next().map_or(0, char::len_utf8));
                    text = text.replace(token, &format!("{first}{GUARD}{rest}"));
                }
            }
            guarded.extend([&text, mark]);
            done = start + mark.len();
        }
        guarded
    }

    fn run(
        &self,
        messages: &[Message],
        text: impl Fn(usize, &Message) -> String,
    ) -> Result<String> {
        let mut shaped = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let is_renamed = message.role == "developer" && !self.knows_developer;
            let role = if is_renamed { "system" } else { &message.role };
            let text = text(index, message);
            if !role.chars().all(|letter| letter.is_alphanumeric() || letter == '_') {
                return Err(Error::Chat(format!("the role {role:?} is not a plain word")));
            }
            let content = if self.chat.takes_parts {
                Value::from(vec![context! { type => "text", text }])
            } else {
                Value::from(text)
            };
            shaped.push(context! { role, content });
        }
        let variables = self.chat.variables.iter().map(|(name, text)| (&**name, Value::from(text)));
        let mut values: HashMap<_, _> = variables.collect();
        values.extend([("messages", shaped.into()), ("add_generation_prompt", true.into())]);
        values.extend(["tools", "documents"].map(|name| (name, Value::from(()))));
        let text =
            self.environment.get_template("chat").and_then(|template| template.render(values));
        text.map_err(|error| Error::Chat(error.to_string()))
    }
}

/// As Python's `json.dumps` writes it, where the usual filter escapes HTML and leaves out spaces.
fn to_json(value: &Value, options: Kwargs) -> std::result::Result<String, minijinja::Error> {
    let mut text = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.min(64)];
            let pretty = PrettyFormatter::with_indent(&indent);
            value.serialize(&mut Serializer::with_formatter(&mut text, pretty))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut text, Spaced)),
    };
    written.map_err(|it| minijinja::Error::new(ErrorKind::BadSerialization, it.to_string()))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
