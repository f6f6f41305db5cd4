//! The TOML files that users write: read as people save them, with errors that name the place and the cure.

use std::{fmt::Display, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use kiln_plumbing::{file, limit::Limited};
use serde::de::DeserializeOwned;
use tera::Tera;

/// A cluster file of 5,000 nodes takes about 1 MiB.
const MAX_BYTES: u64 = 16 << 20;

pub const SPECIAL_SPACES: [char; 4] = ['\u{a0}', '\u{200b}', '\u{202f}', '\u{3000}'];

pub struct Document {
    /// The file, as messages name it.
    pub name: String,
    /// Without a byte order mark, and with `\n` line ends.
    pub text: String,
    /// The offset of each line, so that thousands of faults are placed quickly.
    line_starts: Vec<usize>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_bytes(path.display(), &file::read_at_most(path, MAX_BYTES)?)
    }

    pub fn from_bytes(name: impl Display, bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is larger than the limit of {} MiB", MAX_BYTES >> 20);
        let text = str::from_utf8(bytes).map_err(|error| anyhow!("{name}: {error}\nhint: save the file as UTF-8"))?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Ok(Self { name: name.to_string(), text, line_starts })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let (at, message) = self.fault(&error);
            anyhow!("{}: {message}", self.place(at))
        })
    }

    /// The offset and the message of `error`, with a guess at a misspelt key or value.
    pub fn fault(&self, error: &toml::de::Error) -> (usize, String) {
        let message = error.message().trim_end();
        // serde quotes the unknown word first, and then the words that it expected.
        let mut quoted = message.split('`').skip(1).step_by(2);
        let guess = quoted.next().filter(|_| message.starts_with("unknown ")).map(|word| suggest(word, quoted));
        let at = error.span().map_or(0, |span| span.start);
        (at, format!("{message}{}", guess.unwrap_or_else(|| self.pasted_text_hint(at).into())))
    }

    /// A `hint:` line if the text at `offset` has a mark that is hard to see, as text from a web page does.
    pub fn pasted_text_hint(&self, offset: usize) -> &'static str {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        let start = self.line_starts[line - 1].max(self.text.floor_char_boundary(offset.saturating_sub(80)));
        let hint = |mark| match mark {
            _ if SPECIAL_SPACES.contains(&mark) => Some("\nhint: this line has a special space: type it anew"),
            '“' | '”' | '„' | '‘' | '’' => Some("\nhint: this line has curly quotes: write `\"`"),
            '`' => Some("\nhint: backticks are not TOML: take them out"),
            _ => None,
        };
        self.text[start..]
            .chars()
            .take(160)
            .take_while(|&c| !matches!(c, '\n' | '#'))
            .find_map(hint)
            .unwrap_or_default()
    }

    /// Where `text` first stands, for a fault found after parsing. Just the file, if it stands nowhere.
    pub fn place_of(&self, text: &str) -> String {
        self.place_after("", text)
    }

    /// Like [`Document::place_of`], searching from `heading` on.
    pub fn place_after(&self, heading: &str, text: &str) -> String {
        let start = self.text.find(heading).unwrap_or(0);
        let outside_comment =
            |&at: &usize| !self.text[..at].rsplit('\n').next().is_some_and(|line| line.trim_start().starts_with('#'));
        let find = |text: &str| self.text[start..].match_indices(text).map(|(at, _)| start + at).find(outside_comment);
        find(&format!("\"{text}\"")).or_else(|| find(text)).map_or_else(|| self.name.clone(), |at| self.place(at))
    }

    /// `FILE:LINE:COLUMN` of a byte offset in the text.
    pub fn place(&self, offset: usize) -> String {
        let offset = self.text.floor_char_boundary(offset);
        let line = self.line_starts.partition_point(|&start| start <= offset);
        format!("{}:{line}:{}", self.name, self.text[self.line_starts[line - 1]..offset].chars().count() + 1)
    }
}

/// Fills in a template, to no more than a document may hold.
pub fn render(tera: &Tera, template: &str, context: &tera::Context, escapes: bool) -> tera::TeraResult<String> {
    let mut output = Limited::new(Vec::new(), MAX_BYTES);
    tera.render_str_to(template, context, escapes, &mut output)?;
    Ok(String::from_utf8_lossy(&output.inner).into_owned())
}

/// A `hint:` line that names the choice nearest to `word`, or nothing if none is near.
pub fn suggest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let word = word.to_lowercase();
    let scored = choices.into_iter().map(|choice| (strsim::normalized_damerau_levenshtein(&word, choice), choice));
    let nearest = scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or_default(|(_, choice)| format!("\nhint: did you mean `{choice}`?"))
}

/// Such as `90s`, `30d` or `1h30m`.
pub fn duration(text: &str) -> Result<Duration> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86400)];
    let seconds = |part: &str| {
        units
            .into_iter()
            .find_map(|(unit, seconds)| part.strip_suffix(unit)?.trim().parse::<u32>().ok()?.checked_mul(seconds))
            .map(u64::from)
    };
    let text = text.trim().to_ascii_lowercase();
    let total: Option<u64> = text.split_inclusive(char::is_alphabetic).map(seconds).sum();
    Ok(Duration::from_secs(
        total.filter(|_| !text.is_empty()).context("write a number and a unit, such as 90s, 10m, 12h or 30d")?,
    ))
}
