//! Parses a config file into its layers. An error spoils only the value that has it.
//!
//! A file with errors is also searched as plain text, for a pin that was lost and for a likely fix.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;
use wildmatch::WildMatch;

use super::error::{Located, Origin, ParseError, Problem};
use super::layer::{ConfigLayer, Key, Rename, key_name, parse_rules, unless_all_wrong};
use crate::sys::text::{closest, quoted, shortened};

type Value<'a> = Spanned<DeValue<'a>>;

#[derive(Debug, Default)]
pub struct ConfigFile {
    pub top: ConfigLayer,
    pub apps: Vec<App>,
    /// Where the file seems to set a pin that could not be parsed. No device may be shown then.
    pub lost_pin: Option<Origin>,
}

impl ConfigFile {
    pub fn parse(path: &Path, text: &str, problems: &mut Vec<Problem>) -> Self {
        let mut reader = Reader {
            path: path.into(),
            line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect(),
            problems: Vec::new(),
            understood: Vec::new(),
        };
        let parsed = reader.parse(text);
        let mut file = parsed.as_ref().map_or_else(Self::default, |table| reader.file(table));
        // The parser hands over keys by name, and people read by line.
        reader.problems.sort_by_key(|problem| problem.origin.line());

        // This keeps a pin from failing open, whatever the error was. In a file with no error,
        // every pin has been parsed.
        if let Some(first) = reader.problems.first_mut() {
            let lost_pin = stray_pin_at(text, &reader.understood);
            if let Some(line) = lost_pin.map(|offset| line_at(&reader.line_ends, offset)) {
                first.effect =
                    Some(format!("the pin on line {line} is lost, so no device is shown"));
                file.lost_pin = Some(Origin::Line(reader.path.clone(), line));
            } else if parsed.is_none() {
                first.effect = Some("the file does not parse, and it is ignored".into());
            }
        }
        problems.append(&mut reader.problems);
        file
    }
}

/// An `[[app]]` block.
#[derive(Debug)]
pub struct App {
    /// The strings of `match`, as written.
    pub globs: Vec<String>,
    pub layer: ConfigLayer,
}

impl App {
    pub fn matches(&self, names: &[String]) -> bool {
        self.globs.iter().any(|written| names.iter().any(|name| app_matches(written, name)))
    }

    /// Whether it matches this name with no wildcard.
    pub fn spells_out(&self, name: &str) -> bool {
        let mut globs = self.globs.iter().flat_map(|written| app_globs(written));
        globs.any(|glob| glob.eq_ignore_ascii_case(name))
    }
}

/// The globs in one string of `match`. It is a list with commas, but a name may have a comma too.
pub fn app_globs(written: &str) -> impl Iterator<Item = &str> {
    written.split(',').map(str::trim).chain([written]).filter(|glob| !glob.trim().is_empty())
}

pub fn app_matches(written: &str, name: &str) -> bool {
    let name = name.to_lowercase();
    app_globs(&written.to_lowercase()).any(|glob| WildMatch::new(glob).matches(&name))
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

fn line_at(line_ends: &[usize], offset: usize) -> usize {
    line_ends.partition_point(|&end| end < offset) + 1
}

/// One `[[app]]` or `[[rename]]`.
struct Block<'t, 'a> {
    offset: usize,
    table: &'t DeTable<'a>,
}

struct Reader {
    path: Arc<Path>,
    line_ends: Vec<usize>,
    problems: Vec<Problem>,
    /// The `only` keys that count, and all strings that were read as values.
    understood: Vec<Range<usize>>,
}

impl Reader {
    fn origin(&self, offset: usize) -> Origin {
        Origin::Line(self.path.clone(), line_at(&self.line_ends, offset))
    }

    fn report(&mut self, offset: usize, error: ParseError) {
        self.problems.push(Problem::new(self.origin(offset), error));
    }

    fn parse<'a>(&mut self, text: &'a str) -> Option<DeTable<'a>> {
        if let Some(offset) = too_deep_at(text) {
            let cause = format!("values nest deeper than {} levels", MAX_DEPTH);
            self.report(offset, ParseError::new(cause));
            return None;
        }
        match DeTable::parse(text) {
            Ok(table) => Some(table.into_inner()),
            Err(error) => {
                let offset = error.span().map_or(0, |span| span.start);
                let line =
                    text.lines().nth(line_at(&self.line_ends, offset) - 1).unwrap_or_default();
                self.report(offset, explain_syntax_error(error.message(), line));
                None
            }
        }
    }

    fn file(&mut self, table: &DeTable) -> ConfigFile {
        let mut file = ConfigFile { top: self.layer(table, "app"), ..ConfigFile::default() };
        for value in entries(table, "app") {
            for block in self.blocks("app", value) {
                file.apps.extend(self.app(&block));
            }
        }
        file
    }

    /// Reads the keys that the top level and `[[app]]` share; `own_key` is the caller's to read.
    fn layer(&mut self, table: &DeTable, own_key: &'static str) -> ConfigLayer {
        let mut layer = ConfigLayer::default();
        for (written, value) in table {
            let (name, offset) = (key_name(written.get_ref()), written.span().start);
            match Key::named(&name) {
                Some(Key::Only) if layer.only.is_some() => {
                    let error = ParseError::new("`only` is set twice");
                    self.report(offset, error.with_hint("put all values in one list"));
                }
                // A pin whose value is wrong still pins: to nothing.
                Some(Key::Only) => {
                    self.understood.push(written.span());
                    let strings = self.strings(&name, value);
                    layer.set(Key::Only, self.origin(offset), &strings, &mut self.problems);
                }
                Some(Key::Rename) => {
                    let blocks = self.blocks("rename", value);
                    let renames: Vec<_> = blocks.iter().filter_map(|it| self.rename(it)).collect();
                    if !renames.is_empty() || items(value).is_empty() {
                        layer.renames = Some(renames);
                    }
                }
                Some(key) => {
                    let strings = self.strings(&name, value);
                    if !strings.is_empty() || items(value).is_empty() {
                        layer.set(key, self.origin(offset), &strings, &mut self.problems);
                    }
                }
                None if name == own_key => {}
                None => {
                    let known = Key::ALL.iter().map(|key| key.name()).chain([own_key]);
                    self.report_unknown_key(offset, &name, &known.collect::<Vec<_>>());
                }
            }
        }
        layer
    }

    fn report_unknown_key(&mut self, offset: usize, name: &str, known: &[&str]) {
        let meant = match name {
            "pin" if known.contains(&"only") => Some("only"),
            "name" if known.contains(&"match") => Some("match"),
            _ => closest(name, known.iter().copied()),
        };
        // In a [[rename]] block, `names` is more likely a typo for `name`.
        let hint = if Key::named(name).is_some_and(|key| key != Key::Names) {
            "move it above the first [[...]] line".into()
        } else if let Some(key) = meant {
            format!("did you mean `{key}`?")
        } else {
            format!("there are {}", known.join(", "))
        };
        self.report(
            offset,
            ParseError::new(format!("unknown key {}", quoted(name))).with_hint(hint),
        );
    }

    fn strings<'t>(&mut self, key: &str, value: &'t Value) -> Vec<Located<&'t str>> {
        let mut strings = Vec::new();
        for item in items(value) {
            let offset = item.span().start;
            if let DeValue::String(text) = item.get_ref() {
                self.understood.push(item.span());
                strings.push(Located { value: text.as_ref(), origin: self.origin(offset) });
            } else {
                let found = item.get_ref().type_str();
                let cause = format!("`{key}` takes text in quotes, not this {found}");
                self.report(offset, ParseError::new(cause));
            }
        }
        strings
    }

    fn strings_under<'t>(
        &mut self,
        table: &'t DeTable,
        key: &'static str,
    ) -> Vec<Located<&'t str>> {
        entries(table, key).flat_map(|value| self.strings(key, value)).collect()
    }

    fn blocks<'t, 'a>(&mut self, name: &str, value: &'t Value<'a>) -> Vec<Block<'t, 'a>> {
        let mut blocks = Vec::new();
        for item in items(value) {
            let offset = item.span().start;
            match item.get_ref().as_table() {
                Some(table) => blocks.push(Block { offset, table }),
                None => {
                    let error = ParseError::new(format!("`{name}` is a block"));
                    self.report(
                        offset,
                        error.with_hint(format!("start it with a line [[{name}]]")),
                    );
                }
            }
        }
        blocks
    }

    fn app(&mut self, block: &Block) -> Option<App> {
        let (problems_before, understood_before) = (self.problems.len(), self.understood.len());
        let layer = self.layer(block.table, "match");
        let mut globs: Vec<String> =
            self.strings_under(block.table, "match").iter().map(|glob| glob.value.into()).collect();
        globs.retain(|written| app_globs(written).next().is_some());
        if !globs.is_empty() {
            return Some(App { globs, layer });
        }
        // The block is for no program, so nothing in it counts.
        self.understood.truncate(understood_before);
        if self.problems.len() == problems_before {
            self.report(
                block.offset,
                ParseError::new("[[app]] needs a line like: match = \"ffmpeg*\""),
            );
        }
        None
    }

    fn rename(&mut self, block: &Block) -> Option<Rename> {
        const KEYS: [&str; 2] = ["device", "name"];
        let problems_before = self.problems.len();
        for (written, _) in block.table {
            let name = key_name(written.get_ref());
            if !KEYS.contains(&name.as_str()) {
                self.report_unknown_key(written.span().start, &name, &KEYS);
            }
        }
        let [devices, names] = KEYS.map(|key| self.strings_under(block.table, key));
        if devices.is_empty() || names.len() != 1 {
            if self.problems.len() == problems_before {
                self.report(
                    block.offset,
                    ParseError::new("[[rename]] needs a `device` and one `name`"),
                );
            }
            return None;
        }
        let origin = names[0].origin.clone();
        match names[0].value.parse() {
            Ok(value) => Some(Rename {
                devices: unless_all_wrong(&mut self.problems, |found| {
                    parse_rules(&devices, found)
                })?,
                name: Located { value, origin },
            }),
            Err(error) => {
                self.problems.push(Problem::new(origin, error));
                None
            }
        }
    }
}

/// How deep brackets may nest, and how many parts a dotted key may have. The TOML parser recurses,
/// and may be running on a small stack of the host's. No valid config comes near this.
pub const MAX_DEPTH: usize = 8;

/// The offset at which the text first nests deeper than [`MAX_DEPTH`].
pub fn too_deep_at(text: &str) -> Option<usize> {
    let (mut brackets, mut key_parts) = (0_usize, 1);
    for token in toml_parser::Source::new(text).lex() {
        match token.kind() {
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => brackets += 1,
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                brackets = brackets.saturating_sub(1);
            }
            TokenKind::Dot => key_parts += 1,
            TokenKind::Equals | TokenKind::Comma | TokenKind::Newline => key_parts = 1,
            _ => {}
        }
        if brackets > MAX_DEPTH || key_parts > MAX_DEPTH {
            return Some(token.span().start());
        }
    }
    None
}

/// The offset of the first line that seems to set a pin, leaving out the parts of the text that we
/// have understood.
fn stray_pin_at(text: &str, understood: &[Range<usize>]) -> Option<usize> {
    let mut rest = text.as_bytes().to_vec();
    for span in understood {
        rest[span.clone()].fill(b' ');
    }
    let mut offset = 0;
    for line in rest.split(|&byte| byte == b'\n' || byte == b'\r') {
        if line_seems_to_pin(&String::from_utf8_lossy(line)) {
            return Some(offset);
        }
        offset += line.len() + 1;
    }
    None
}

/// Whether a word like `only` stands where a key would: first on the line, or before an `=`.
fn line_seems_to_pin(line: &str) -> bool {
    // Curly quotes and invisible characters, as pasted from a web page, must not disguise a word.
    let is_visible = |c: &char| c.is_alphanumeric() || c.is_ascii_graphic() || c.is_whitespace();
    let line: String = before_comment(line).chars().filter(is_visible).collect();
    let line = line.to_lowercase();
    let mut pieces = line.split('=');
    // What follows the last `=` is a value.
    let value = pieces.next_back().unwrap_or_default();
    let first_word = words(if line.contains('=') { "" } else { value }).next();
    let keys = pieces.map(|piece| piece.rsplit([',', '{']).next().unwrap_or(piece));
    keys.flat_map(words).chain(first_word).any(is_like_only)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

fn is_like_only(word: &str) -> bool {
    word.starts_with("only")
        || closest(word, ["only"]).is_some()
        || matches!(word, "pin" | "pins" | "pinned")
}

fn before_comment(line: &str) -> &str {
    let is_outside_quotes =
        |start: &str| ['"', '\''].iter().all(|&quote| start.matches(quote).count() % 2 == 0);
    match line.split_once('#') {
        Some((start, _)) if is_outside_quotes(start) => start,
        _ => line,
    }
}

/// The error and its likely fix, for a line that is not TOML. `cause` is the parser's own message.
fn explain_syntax_error(cause: &str, line: &str) -> ParseError {
    let error = ParseError::new(shortened(cause, 80));
    if line.contains(['“', '”', '‘', '’']) {
        error.with_hint("use straight quotes, not curly ones")
    } else if line.contains('\u{a0}') {
        error.with_hint("the line has a no-break space; retype its spaces")
    } else if line.contains(['\u{200b}', '\u{200c}', '\u{200d}', '\u{2060}']) {
        error.with_hint("the line has an invisible character; retype it")
    } else if cause.contains("duplicate") {
        error.with_hint("put all values in one list")
    } else if line.trim_start().starts_with('[') || line.contains(['"', '\'']) {
        error
    } else if let Some(fixed) = with_quotes(line) {
        ParseError::new("text needs quotes").with_hint(format!("write {}", quoted(&fixed)))
    } else {
        error.with_hint("a line is like: hide = [\"integrated\"]")
    }
}

/// Adds the missing quotes to `hide = integrated` or `hide = [integrated, cpu]`.
fn with_quotes(line: &str) -> Option<String> {
    let (key, value) = before_comment(line).split_once('=')?;
    let (key, value) = (key.trim(), value.trim());
    if key.is_empty() || !key.chars().all(|c| c.is_ascii_alphabetic() || "-_".contains(c)) {
        return None;
    }
    let Some(list) = value.strip_prefix('[') else {
        return (!value.is_empty()).then(|| format!("{key} = \"{value}\""));
    };
    let items = list.strip_suffix(']')?.split(',').map(str::trim).filter(|item| !item.is_empty());
    let items: Vec<String> = items.map(|item| format!("\"{item}\"")).collect();
    Some(format!("{key} = [{}]", items.join(", ")))
}
