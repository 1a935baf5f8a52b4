//! Flags and file entries as one set of texts, each of which knows where it came from.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Error, Result, anyhow};

use super::{Args, file, values};

/// Turns one text into a value, or says what is wrong and what to write.
pub(super) type Parser<T> = fn(&str) -> Result<T, String>;

#[derive(Debug)]
struct Source {
    /// The flag, or the file and line.
    origin: String,
    values: Vec<String>,
}

/// The text of every setting that was given.
#[derive(Debug)]
pub(super) struct Sources {
    given: BTreeMap<&'static str, Source>,
    /// The keys of the file for which a flag gives something else.
    pub overruled: Vec<&'static str>,
}

impl Sources {
    /// Reads the file, if there is one, and lays the flags over it.
    pub(super) fn gather(args: &Args) -> Result<Self> {
        let flags = args.settings();
        let mut sources = BTreeMap::<_, Source>::new();
        if let Some(path) = &args.config {
            let keys: Vec<_> = flags.iter().map(|&(key, _)| key).collect();
            for file::Entry { key, line, values } in file::read(path, &keys)? {
                let origin = format!("{}, line {line}, `{key}`", path.display());
                sources.insert(key, Source { origin, values });
            }
        }
        let mut overruled = Vec::new();
        for (key, values) in flags.into_iter().filter(|(_, values)| !values.is_empty()) {
            if sources.get(key).is_some_and(|file| file.values != values) {
                overruled.push(key);
            }
            let origin = format!("--{key}");
            sources.insert(key, Source { origin, values });
        }
        Ok(Self {
            given: sources,
            overruled,
        })
    }

    /// An error that points at where `key` was set.
    pub(super) fn blame(&self, key: &str, problem: impl Display) -> Error {
        match self.given.get(key) {
            Some(source) => anyhow!("{}: {problem}", source.origin),
            None => anyhow!("--{key}: {problem}"),
        }
    }

    fn values(&self, key: &str) -> &[String] {
        self.given.get(key).map_or(&[], |source| &source.values)
    }

    /// A setting that takes one value.
    pub(super) fn one<T>(&self, key: &str, parse: Parser<T>) -> Result<Option<T>> {
        match self.values(key) {
            [] => Ok(None),
            [text] if text.trim().is_empty() => Err(self.blame(
                key,
                "the value is empty; give one, or leave the setting out",
            )),
            [text] => parse(text.trim())
                .map(Some)
                .map_err(|problem| self.blame(key, problem)),
            _ => Err(self.blame(key, "this takes one value, not a list")),
        }
    }

    /// A setting that takes one value, or `false` for none.
    pub(super) fn unless_off<T>(&self, key: &str, parse: Parser<T>) -> Result<Option<T>> {
        match self.values(key) {
            [text] if values::yes_or_no(text.trim()) == Some(false) => Ok(None),
            _ => self.one(key, parse),
        }
    }

    /// A setting that takes a list, whose items may also share one text.
    pub(super) fn list<T>(&self, key: &str, parse: Parser<T>) -> Result<Vec<T>> {
        let items = self.values(key).iter().flat_map(|text| split_items(text));
        items
            .map(|item| parse(&item).map_err(|problem| self.blame(key, problem)))
            .collect()
    }
}

/// Splits at commas, semicolons and spaces, except for spaces beside a sign that joins two parts.
fn split_items(text: &str) -> Vec<String> {
    const JOINING: [char; 3] = ['/', '=', '-'];
    let mut items: Vec<String> = Vec::new();
    for part in text.split([',', ';']) {
        let first = items.len();
        for word in part.split_whitespace() {
            match items[first..].last_mut() {
                Some(last) if last.ends_with(JOINING) || word.starts_with(JOINING) => {
                    last.push_str(word);
                }
                _ => items.push(word.to_owned()),
            }
        }
    }
    items
}
