//! The text of a config file to its sources. One mistake spoils only the value that has it.

use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use wildmatch::WildMatch;

use super::source::{Key, Rename, Source, parse_rules};
use super::{Origin, Problem, Sourced, Template, unparsed};
use crate::sort;
use crate::text::{closest, quoted};

type Value<'a> = Spanned<DeValue<'a>>;

#[derive(Debug, Default)]
pub struct ConfigFile {
    pub top: Source,
    pub apps: Vec<App>,
    /// The file does not parse and seems to pin, so no device may be shown.
    pub has_unreadable_pin: bool,
}

#[derive(Debug)]
pub struct App {
    pub globs: Vec<String>,
    pub source: Source,
}

impl App {
    pub fn matches(&self, names: &[String]) -> bool {
        let mut globs = self.globs.iter().map(|glob| WildMatch::new(&glob.to_lowercase()));
        globs.any(|glob| names.iter().any(|name| glob.matches(&name.to_lowercase())))
    }
}

/// A key's name as we know it: `Skip_Drivers` is `skip-drivers`.
pub fn key_name(written: &str) -> String {
    written.to_lowercase().replace('_', "-")
}

impl ConfigFile {
    pub fn parse(path: &Path, text: &str, problems: &mut Vec<Problem>) -> Self {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let first_new = problems.len();
        let mut reader = Reader { path: path.into(), line_ends, problems };
        let mut file = Self::default();
        match DeTable::parse(text) {
            Ok(table) => {
                file.top = reader.source(table.get_ref(), "app");
                let blocks = entries(table.get_ref(), "app")
                    .flat_map(|value| reader.blocks("app", value))
                    .collect::<Vec<_>>();
                file.apps = blocks
                    .into_iter()
                    .filter_map(|(origin, block)| reader.app(origin, block))
                    .collect();
            }
            Err(error) => {
                file.has_unreadable_pin = unparsed::sets_only(text);
                let offset = error.span().map_or(0, |span| span.start);
                let line = text.lines().nth(reader.line(offset) - 1).unwrap_or_default();
                reader.report(
                    offset,
                    unparsed::explain(error.message(), line, file.has_unreadable_pin),
                );
            }
        }
        // The parser hands over keys by name; people read by line.
        sort::by_key(&mut problems[first_new..], |problem| {
            if let Origin::Line(_, line) = problem.origin { line } else { 0 }
        });
        file
    }
}

fn entries<'t, 'a>(
    table: &'t DeTable<'a>,
    name: &'static str,
) -> impl Iterator<Item = &'t Value<'a>> {
    table.iter().filter(move |(key, _)| key_name(key.get_ref()) == name).map(|(_, value)| value)
}

/// The items of an array, or the one value that stands in its place.
fn items<'t, 'a>(value: &'t Value<'a>) -> &'t [Value<'a>] {
    value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array)
}

struct Reader<'p> {
    path: Arc<Path>,
    line_ends: Vec<usize>,
    problems: &'p mut Vec<Problem>,
}

impl Reader<'_> {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }

    fn origin(&self, offset: usize) -> Origin {
        Origin::Line(self.path.clone(), self.line(offset))
    }

    fn report(&mut self, offset: usize, message: String) {
        self.problems.push(Problem { origin: self.origin(offset), message });
    }

    /// Reads the keys that the top level and `[[app]]` share; `own_key` is the caller's to read.
    fn source(&mut self, table: &DeTable, own_key: &'static str) -> Source {
        let mut source = Source::default();
        for (written, value) in table {
            let (name, offset) = (key_name(written.get_ref()), written.span().start);
            if let Some(&(key, ..)) = Key::ALL.iter().find(|known| known.1 == name) {
                let reported = self.problems.len();
                let strings = self.strings(&name, value);
                // A pin whose value is wrong still pins: to nothing.
                if key == Key::Only || !strings.is_empty() || self.problems.len() == reported {
                    source.set(key, self.origin(offset), &strings, self.problems);
                }
            } else if name == "rename" {
                let blocks = self.blocks("rename", value);
                source.renames = Some(
                    blocks
                        .into_iter()
                        .filter_map(|(offset, block)| self.rename(offset, block))
                        .collect(),
                );
            } else if name != own_key {
                let known = Key::ALL.iter().map(|known| known.1).chain(["rename", own_key]);
                self.report_unknown_key(offset, &name, &known.collect::<Vec<_>>());
            }
        }
        source
    }

    fn report_unknown_key(&mut self, offset: usize, name: &str, known: &[&str]) {
        let meant = match name {
            "pin" if known.contains(&"only") => Some("only"),
            "name" if known.contains(&"match") => Some("match"),
            _ => closest(name, known.iter().copied()),
        };
        let hint = match meant {
            _ if Key::ALL.iter().any(|key| key.1 == name) && name != "names" => {
                "move it above the first [[...]] line".into()
            }
            Some(key) => format!("did you mean `{key}`?"),
            None => format!("there are {}", known.join(", ")),
        };
        self.report(offset, format!("unknown key {}; {hint}", quoted(name)));
    }

    fn strings<'t>(&mut self, key: &str, value: &'t Value) -> Vec<Sourced<&'t str>> {
        let mut strings = Vec::new();
        for item in items(value) {
            let offset = item.span().start;
            match item.get_ref() {
                DeValue::String(text) => {
                    strings.push(Sourced { value: text.as_ref(), origin: self.origin(offset) })
                }
                other => self.report(
                    offset,
                    format!("`{key}` takes text in quotes, not this {}", other.type_str()),
                ),
            }
        }
        strings
    }

    fn strings_of<'t>(&mut self, table: &'t DeTable, key: &'static str) -> Vec<Sourced<&'t str>> {
        entries(table, key).flat_map(|value| self.strings(key, value)).collect()
    }

    /// The tables of `[[name]]`, each with its offset.
    fn blocks<'t, 'a>(
        &mut self,
        name: &str,
        value: &'t Value<'a>,
    ) -> Vec<(usize, &'t DeTable<'a>)> {
        let mut blocks = Vec::new();
        for item in items(value) {
            match item.get_ref().as_table() {
                Some(table) => blocks.push((item.span().start, table)),
                None => self.report(
                    item.span().start,
                    format!("`{name}` is a block; start it with a line [[{name}]]"),
                ),
            }
        }
        blocks
    }

    fn app(&mut self, offset: usize, block: &DeTable) -> Option<App> {
        let reported = self.problems.len();
        let source = self.source(block, "match");
        let globs: Vec<String> =
            self.strings_of(block, "match").iter().map(|glob| glob.value.to_owned()).collect();
        if globs.is_empty() && self.problems.len() == reported {
            self.report(offset, "[[app]] needs a line like: match = \"ffmpeg*\"".into());
        }
        (!globs.is_empty()).then_some(App { globs, source })
    }

    fn rename(&mut self, offset: usize, block: &DeTable) -> Option<Rename> {
        const KEYS: [&str; 2] = ["device", "name"];
        let reported = self.problems.len();
        for (written, _) in block {
            let name = key_name(written.get_ref());
            if !KEYS.contains(&name.as_str()) {
                self.report_unknown_key(written.span().start, &name, &KEYS);
            }
        }
        let [devices, names] = KEYS.map(|key| self.strings_of(block, key));
        let ([_, ..], [Sourced { value, origin }]) = (&devices[..], &names[..]) else {
            if self.problems.len() == reported {
                self.report(offset, "[[rename]] needs a `device` and one `name`".into());
            }
            return None;
        };
        let origin = origin.clone();
        match Template::parse(value) {
            Ok(value) => Some(Rename {
                devices: parse_rules(&devices, self.problems),
                name: Sourced { value, origin },
            }),
            Err(message) => {
                self.problems.push(Problem { origin, message });
                None
            }
        }
    }
}
