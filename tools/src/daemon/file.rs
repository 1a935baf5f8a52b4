//! Reads a configuration file as people type and save it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use toml::{Spanned, Value};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The optional key that names the file's format, and the only format so far.
const VERSION_KEY: &str = "version";
const VERSION: &str = "1";
/// How alike a misspelt key and a known one must be for a suggestion, from 0 to 1.
const LEAST_SIMILARITY: f64 = 0.5;

/// One key of the file.
#[derive(Debug)]
pub(super) struct Entry {
    pub key: &'static str,
    pub line: usize,
    pub values: Vec<String>,
}

/// The file's entries, each under one of `keys`.
pub(super) fn read(path: &Path, keys: &[&'static str]) -> Result<Vec<Entry>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("reading the configuration file {}", path.display()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        bail!(
            "{} is over 1 MiB, the limit for a configuration file; check that --config names the \
             right file",
            path.display()
        );
    }
    let entries = decode(&bytes).and_then(|text| parse(&text, keys));
    entries.map_err(|error| anyhow!("{}, {error}", path.display()))
}

/// The text, whichever byte order mark, line ending and kind of space an editor chose.
fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    let text = text
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{a0}', " ");
    // Another encoding does no harm in a comment, but would silently change a path.
    let is_damaged = |line: &str| {
        line.split('#')
            .next()
            .is_some_and(|code| code.contains(char::REPLACEMENT_CHARACTER))
    };
    match text.lines().position(is_damaged) {
        Some(index) => bail!(
            "line {}: this is not UTF-8; save the file as UTF-8",
            index + 1
        ),
        None => Ok(text),
    }
}

fn parse(text: &str, keys: &[&'static str]) -> Result<Vec<Entry>> {
    let line_at = |offset| {
        text.bytes()
            .take(offset)
            .filter(|&byte| byte == b'\n')
            .count()
            + 1
    };
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
        let line = line_at(error.span().map_or(0, |span| span.start));
        let source = text.lines().nth(line - 1).unwrap_or_default().trim();
        anyhow!(
            "line {line}: {} in `{source:.80}`; {}",
            error.message(),
            syntax_hint(source)
        )
    })?;
    let mut table: Vec<_> = table.into_iter().collect();
    table.sort_by_key(|(key, _)| key.span().start);

    let mut entries: Vec<Entry> = Vec::new();
    for (written, value) in table {
        let line = line_at(written.span().start);
        let written = written.into_inner();
        let name = written.trim().to_lowercase().replace('_', "-");
        let values = texts(value).ok_or_else(|| {
            anyhow!(
                "line {line}: `{written}` is a table, but all settings are top-level keys; \
                 remove the heading or the braces"
            )
        })?;
        if name == VERSION_KEY {
            if values != [VERSION] {
                bail!("line {line}: this pmd reads format version {VERSION} only; upgrade pmd");
            }
            continue;
        }
        let Some(&key) = keys.iter().find(|&&key| key == name) else {
            bail!(
                "line {line}: unknown key `{written}`; {}",
                suggestion(&name, keys)
            );
        };
        if let Some(first) = entries.iter().find(|entry| entry.key == key) {
            bail!(
                "line {line}: `{key}` is already set on line {}; keep one",
                first.line
            );
        }
        entries.push(Entry { key, line, values });
    }
    Ok(entries)
}

/// A value as the text that a flag would have had, unless it holds a table.
fn texts(value: Value) -> Option<Vec<String>> {
    match value {
        Value::Table(_) => None,
        Value::Array(items) => items
            .into_iter()
            .map(texts)
            .collect::<Option<Vec<_>>>()
            .map(|lists| lists.concat()),
        Value::String(text) => Some(vec![text.trim().to_owned()]),
        // A whole number prints without a fraction, as it would have been typed.
        Value::Float(number) => Some(vec![number.to_string()]),
        other => Some(vec![other.to_string()]),
    }
}

fn syntax_hint(source: &str) -> &'static str {
    if source.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) {
        "use plain quotes (\") rather than typographic ones"
    } else {
        "write each key once, as `key = \"text\"`, `key = 9000` or `key = [\"one\", \"two\"]`"
    }
}

fn suggestion(name: &str, keys: &[&str]) -> String {
    let scored = keys
        .iter()
        .map(|key| (strsim::normalized_damerau_levenshtein(name, key), key));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, key)) if score >= LEAST_SIMILARITY => format!("did you mean `{key}`?"),
        _ => format!("the keys are {}", keys.join(", ")),
    }
}
