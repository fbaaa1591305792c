//! Turns one answer's bytes into text as they arrive, and finds its stop strings.

/// Never gives out part of a character, or text that a stop string may yet take back.
pub(super) struct Writer {
    stops: Vec<String>,
    unfinished: Vec<u8>,
    held: String,
}

impl Writer {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, unfinished: Vec::new(), held: String::new() }
    }

    /// The text that these bytes make final, and whether a stop string has ended it.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> (String, bool) {
        self.unfinished.extend(bytes);
        let may_go_on = |tail: &&[u8]| {
            !is_last && std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none())
        };
        let tail = self.unfinished.utf8_chunks().last().map(|chunk| chunk.invalid());
        let whole = self.unfinished.len() - tail.filter(may_go_on).map_or(0, <[u8]>::len);
        self.held += &String::from_utf8_lossy(self.unfinished.drain(..whole).as_slice());

        let held = &self.held;
        let matches =
            self.stops.iter().filter_map(|stop| held.find(stop).map(|at| (at + stop.len(), at)));
        if let Some((_, start)) = matches.min() {
            return (held[..start].to_owned(), true);
        }
        let may_stop =
            |&at: &usize| !is_last && self.stops.iter().any(|it| it.starts_with(&held[at..]));
        let keep = held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(held.len());
        (self.held.drain(..keep).collect(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_the_same_wherever_its_bytes_are_cut() {
        let bytes = ["né 한글 ST".as_bytes(), b"\xFF", "OP STOP more".as_bytes()].concat();
        for size in 1..bytes.len() {
            let (mut writer, mut text) =
                (Writer::new(vec!["STOP".into(), "more".into()]), String::new());
            let stopped = bytes.chunks(size).any(|chunk| {
                let (new, stopped) = writer.push(chunk, false);
                text += &new;
                stopped
            });
            assert_eq!((&*text, stopped), ("né 한글 ST\u{FFFD}OP ", true));
        }
        assert_eq!(
            Writer::new(vec!["ab".into()]).push(b"a\xED", true),
            ("a\u{FFFD}".into(), false)
        );
    }
}
