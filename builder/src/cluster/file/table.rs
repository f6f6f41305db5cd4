//! Reads TOML key by key and goes on after a fault, so that one run reports them all.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    mem,
    ops::Deref,
    str::FromStr,
};

use anyhow::{Result, bail};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use toml::{
    Spanned,
    de::{DeInteger, DeTable, DeValue, ValueDeserializer},
};

use crate::document::{Document, suggest};

/// A value, and its byte offset in the file.
#[derive(Clone, Debug)]
pub struct At<T> {
    pub at: usize,
    pub value: T,
}

pub fn values<T>(list: impl IntoIterator<Item = At<T>>) -> Vec<T> {
    list.into_iter().map(|item| item.value).collect()
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

pub struct Faults<'a> {
    pub document: &'a Document,
    found: RefCell<Vec<(usize, String)>>,
}

impl<'a> Faults<'a> {
    pub fn new(document: &'a Document) -> Self {
        Self { document, found: RefCell::default() }
    }

    pub fn add(&self, at: usize, message: impl Display) {
        self.found.borrow_mut().push((at, message.to_string()));
    }

    /// Fails with every fault so far, in the order of the file.
    pub fn report(&self) -> Result<()> {
        let mut found = self.found.take();
        found.sort();
        // A fault in `[defaults]` is met once for each node.
        found.dedup();
        let lines: Vec<_> = found.iter().map(|(at, fault)| format!("{}: {fault}", self.document.place(*at))).collect();
        match lines.as_slice() {
            [] => Ok(()),
            [line] => bail!("{line}"),
            _ => bail!("{} has {} faults\n{}", self.document.name, lines.len(), lines.join("\n")),
        }
    }
}

/// One value of the file, not yet looked at.
pub struct Item<'a> {
    pub faults: &'a Faults<'a>,
    /// Dotted, from the top of the file.
    key: String,
    value: Spanned<DeValue<'a>>,
}

impl<'a> Item<'a> {
    pub fn at(&self) -> usize {
        self.value.span().start
    }

    pub fn is_table(&self) -> bool {
        self.value.get_ref().is_table()
    }

    pub fn fault<T>(&self, message: impl Display) -> Option<T> {
        self.faults.add(self.at(), format_args!("`{}`: {message:#}", self.key));
        None
    }

    /// Text with its spaces and line ends as they are.
    pub fn text(&self) -> Option<&str> {
        let value = self.value.get_ref();
        let hint = if value.is_table() { "\nhint: a key with a dot in it needs quotes" } else { "" };
        let found = value.type_str();
        value.as_str().or_else(|| self.fault(format_args!("expected text in quotes, and found this {found}{hint}")))
    }

    pub fn flag(&self) -> Option<bool> {
        self.value.get_ref().as_bool().or_else(|| self.fault("write `true` or `false`, without quotes"))
    }

    /// The digits of a number or a text, as they were typed but for a prefix such as `0o`.
    pub fn digits(&self) -> Option<&str> {
        let number = self.value.get_ref().as_integer().filter(|number| [8, 10].contains(&number.radix()));
        number.map(DeInteger::as_str).or_else(|| self.text())
    }

    pub fn is_empty_list(&self) -> bool {
        self.value.get_ref().as_array().is_some_and(|items| items.is_empty())
    }

    pub fn parse_with<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Option<At<T>> {
        parse(self.text()?.trim()).map_or_else(|error| self.fault(error), |value| Some(At { at: self.at(), value }))
    }

    pub fn parse<T: FromStr<Err = anyhow::Error>>(&self) -> Option<At<T>> {
        self.parse_with(T::from_str)
    }

    /// A table that other kinds of file have too. Only its first fault is found.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Option<T> {
        let report = |error| {
            let (at, message) = self.faults.document.fault(&error);
            self.faults.add(at.max(self.at()), format_args!("`{}`: {message}", self.key));
        };
        T::deserialize(ValueDeserializer::from(self.value.clone())).map_err(report).ok()
    }

    /// Configuration that is passed on to Kubernetes.
    pub fn json(self) -> Option<Value> {
        match self.value.get_ref() {
            DeValue::Table(_) => Some(self.map(|key| Ok(key.to_owned()), Self::json).into_iter().collect()),
            DeValue::Array(_) => Some(self.list().into_iter().filter_map(Self::json).collect()),
            _ => {
                let value = Value::deserialize(ValueDeserializer::from(self.value.clone())).ok();
                let plain = value.filter(|value| !value.is_object() && !value.is_null());
                plain.or_else(|| self.fault("Kubernetes has no such value: put it in quotes"))
            }
        }
    }

    /// A list of values that hold no comma, so that `"a, b"` can mean `["a", "b"]`. A repeated value counts once.
    pub fn words<T: Ord + Clone>(self, parse: impl Fn(&str) -> Result<T>) -> Vec<At<T>> {
        let (mut words, mut seen) = (Vec::new(), BTreeSet::new());
        for item in self.list() {
            let Some(text) = item.text() else { continue };
            let parts = text.trim().trim_end_matches([',', ';']).split([',', ';']).map(str::trim);
            // Spaces also stand inside values, as in `10.0.0.0 / 8`, so they part only what are values by themselves.
            let is_several = |part: &str| part.contains(' ') && part.split_whitespace().all(|word| parse(word).is_ok());
            for word in
                parts.flat_map(|part| if is_several(part) { part.split_whitespace().collect() } else { vec![part] })
            {
                let value = parse(word).map_or_else(|error| item.fault(error), Some);
                words.extend(value.filter(|value| seen.insert(value.clone())).map(|value| At { at: item.at(), value }));
            }
        }
        words
    }

    /// Like [`Item::words`], but empty unless all can be read: a part of the list would make up other faults.
    pub fn all_words<T: Ord + Clone>(self, parse: impl Fn(&str) -> Result<T>) -> Vec<At<T>> {
        let (found, before) = (&self.faults.found, self.faults.found.borrow().len());
        let words = self.words(parse);
        if found.borrow().len() == before { words } else { Vec::new() }
    }

    /// The items of a list. One value stands for a list of one.
    pub fn list(self) -> Vec<Self> {
        let Self { faults, key, value } = self;
        let span = value.span();
        match value.into_inner() {
            DeValue::Array(items) => items.into_iter().map(|value| Self { faults, key: key.clone(), value }).collect(),
            one => vec![Self { faults, key, value: Spanned::new(span, one) }],
        }
    }

    pub fn table(self) -> Option<Table<'a>> {
        let at = self.at();
        if !self.is_table() {
            let (key, found) = (&self.key, self.value.get_ref().type_str());
            return self.fault(format_args!(
                "expected a table, and found this {found}\nhint: write `[{key}]` with single brackets, or `{{ … }}`"
            ));
        }
        let DeValue::Table(entries) = self.value.into_inner() else { return None };
        Some(Table { faults: self.faults, prefix: self.key + ".", at, entries, known: Vec::new() })
    }

    /// A table whose keys the user chooses. `key` puts them in normal form.
    pub fn map<K: Ord + Display, V>(
        self,
        key: impl Fn(&str) -> Result<K>,
        mut value: impl FnMut(Self) -> Option<V>,
    ) -> BTreeMap<K, V> {
        let mut map = BTreeMap::new();
        let Some(mut table) = self.table() else { return map };
        for (name, item) in mem::take(&mut table.entries) {
            let (at, full) = (name.span().start, format!("{}{}", table.prefix, name.get_ref()));
            let value = value(Self { faults: table.faults, key: full.clone(), value: item });
            match key(name.get_ref().trim()) {
                Ok(key) if map.contains_key(&key) => {
                    table.faults.add(at, format_args!("`{full}`: `{key}` is given twice"));
                }
                Ok(key) => map.extend(value.map(|value| (key, value))),
                Err(error) => table.faults.add(at, format_args!("`{full}`: {error:#}")),
            }
        }
        map
    }
}

/// A table with fixed keys. Those that nobody has asked for when it is dropped are faults.
pub struct Table<'a> {
    pub faults: &'a Faults<'a>,
    pub at: usize,
    prefix: String,
    entries: DeTable<'a>,
    known: Vec<&'static str>,
}

impl<'a> Table<'a> {
    /// The top of the file. Past a syntax error, the meaning of the rest would be a guess.
    pub fn root(faults: &'a Faults<'a>) -> Result<Self> {
        let (entries, errors) = DeTable::parse_recoverable(&faults.document.text);
        for error in errors {
            let at = error.span().map_or(0, |span| span.start);
            faults.add(at, format_args!("{}{}", error.message().trim_end(), faults.document.pasted_text_hint(at)));
        }
        faults.report()?;
        Ok(Self { faults, at: 0, prefix: String::new(), entries: entries.into_inner(), known: Vec::new() })
    }

    pub fn get(&mut self, key: &'static str) -> Option<Item<'a>> {
        self.known.push(key);
        let value = self.entries.remove(key)?;
        Some(Item { faults: self.faults, key: format!("{}{key}", self.prefix), value })
    }

    pub fn require(&mut self, key: &'static str, example: &str) -> Option<Item<'a>> {
        let item = self.get(key);
        if item.is_none() {
            self.faults.add(self.at, format_args!("`{}{key}` is missing\nhint: add `{key} = {example}`", self.prefix));
        }
        item
    }

    pub fn parse<T: FromStr<Err = anyhow::Error>>(&mut self, key: &'static str) -> Option<At<T>> {
        self.get(key)?.parse()
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// The keys that nobody has asked for, where they are not faults.
    pub fn rest(mut self) -> Item<'a> {
        let value = Spanned::new(self.at..self.at, DeValue::Table(mem::take(&mut self.entries)));
        Item { faults: self.faults, key: self.prefix.trim_end_matches('.').to_owned(), value }
    }

    /// The table under `key`, or an empty one.
    pub fn section(&mut self, key: &'static str) -> Self {
        self.get(key).and_then(Item::table).unwrap_or_else(|| Self {
            faults: self.faults,
            at: self.at,
            prefix: format!("{}{key}.", self.prefix),
            entries: DeTable::new(),
            known: Vec::new(),
        })
    }

    /// Refuses the keys of features that Kiln does not have.
    pub fn unsupported(&mut self, features: &[(&'static str, &str)]) {
        for (key, feature) in features {
            if let Some(value) = self.entries.remove(*key) {
                let message =
                    format_args!("`{}{key}`: {feature} are not supported yet\nhint: take it out", self.prefix);
                self.faults.add(value.span().start, message);
            }
        }
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        for key in self.entries.keys() {
            let mut hint = suggest(key.get_ref(), self.known.iter().copied());
            if hint.is_empty() {
                hint = format!("\nhint: the keys here are {}", self.known.join(", "));
            }
            self.faults.add(key.span().start, format_args!("unknown key `{}{}`{hint}", self.prefix, key.get_ref()));
        }
    }
}
