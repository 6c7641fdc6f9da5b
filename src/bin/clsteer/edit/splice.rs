//! Edits the text of a config file in place. Every byte outside the changed key stays as it is,
//! line ends and byte-order mark included, and comments inside it move above it.

use std::ops::Range;

use clsteer::rules::{App, Selector, Source, key_name, split_list};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Hide,
    Pin,
    Reset,
}

/// The new text, or `None` if the old one does not parse or has a form that we cannot edit.
pub fn apply(
    text: &str,
    change: Change,
    app: Option<&str>,
    selectors: &[String],
) -> Option<String> {
    let body = text.trim_start_matches('\u{feff}');
    let editor = Editor { text: body, newline: if body.contains("\r\n") { "\r\n" } else { "\n" } };
    let mut edits = editor.edits(DeTable::parse(body).ok()?.get_ref(), change, app, selectors)?;
    edits.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
    let mut new = body.to_owned();
    for (range, replacement) in edits {
        new.replace_range(range, &replacement.replace('\n', editor.newline));
    }
    DeTable::parse(&new).ok()?;
    Some(format!("{}{new}", &text[..text.len() - body.len()]))
}

type Edit = (Range<usize>, String);

/// A key, from the start of its name, and its value.
#[derive(Clone, Copy)]
struct Pair<'t, 'a> {
    start: usize,
    value: &'t Spanned<DeValue<'a>>,
}

impl<'t, 'a> Pair<'t, 'a> {
    fn find(table: &'t DeTable<'a>, name: &str) -> Option<Self> {
        let found = table.iter().find(|(key, _)| key_name(key.get_ref()) == name);
        found.map(|(key, value)| Self { start: key.span().start, value })
    }

    fn items(self) -> &'t [Spanned<DeValue<'a>>] {
        self.value.get_ref().as_array().map_or(std::slice::from_ref(self.value), |array| array)
    }

    fn strings(self) -> impl Iterator<Item = &'t str> {
        self.items().iter().filter_map(|item| item.get_ref().as_str())
    }
}

fn string(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if clsteer::text::is_unprintable(c) => format!("\\u{:04X}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn strings<'s>(texts: impl IntoIterator<Item = &'s String>) -> String {
    texts.into_iter().map(|text| string(text)).collect::<Vec<_>>().join(", ")
}

struct Editor<'s> {
    text: &'s str,
    newline: &'static str,
}

impl Editor<'_> {
    fn edits(
        &self,
        top: &DeTable,
        change: Change,
        app: Option<&str>,
        selectors: &[String],
    ) -> Option<Vec<Edit>> {
        let key = if change == Change::Hide { "hide" } else { "only" };
        let line = format!("{key} = [{}]\n", strings(selectors));
        let end = self.text.len();
        let Some(app) = app else {
            let items = top.iter().flat_map(|(_, value)| Pair { start: 0, value }.items());
            let headers =
                items.filter(|item| item.get_ref().is_table()).map(|item| item.span().start);
            let new_line = match headers.filter(|&start| self.is_header(start)).min() {
                Some(header) => self.insert(self.above_comments(header), &format!("{line}\n")),
                None => self.insert(end, &line),
            };
            return Some(self.change_in(top, change, key, selectors, new_line));
        };

        let blocks = Pair::find(top, "app").map_or(&[][..], Pair::items);
        let mut shadowing = None;
        for block in blocks {
            let (header, table) = (block.span().start, block.get_ref().as_table()?);
            if !self.is_header(header) {
                return None;
            }
            let Some(matcher) = Pair::find(table, "match") else { continue };
            let globs: Vec<String> = matcher.strings().map(str::to_owned).collect();
            if matches!(&globs[..], [glob] if glob.to_lowercase() == app.to_lowercase()) {
                let new_line = self.insert(self.line_end(matcher.value.span().end), &line);
                let mut edits = self.change_in(table, change, key, selectors, new_line);
                // An empty block would still keep later ones from matching.
                if change == Change::Reset && edits.len() + 1 == table.len() {
                    edits.extend([
                        self.remove(matcher),
                        self.remove_range(block.span(), String::new()),
                    ]);
                }
                return Some(edits);
            }
            if (App { globs, source: Source::default() }).matches(&[app.to_owned()]) {
                shadowing.get_or_insert(header);
            }
        }
        let block = format!("[[app]]\nmatch = {}\n{line}", string(app));
        Some(match shadowing {
            _ if change == Change::Reset => Vec::new(),
            // Only the first matching block counts.
            Some(header) => vec![self.insert(self.above_comments(header), &format!("{block}\n"))],
            None => vec![self.insert(end, &format!("{}{block}", if end > 0 { "\n" } else { "" }))],
        })
    }

    fn change_in(
        &self,
        table: &DeTable,
        change: Change,
        key: &str,
        selectors: &[String],
        new_line: Edit,
    ) -> Vec<Edit> {
        match (change, Pair::find(table, key)) {
            (Change::Reset, _) => ["hide", "only"]
                .iter()
                .filter_map(|key| Pair::find(table, key))
                .map(|pair| self.remove(pair))
                .collect(),
            (_, None) => vec![new_line],
            (Change::Hide, Some(pair)) => self.append(pair, selectors),
            (Change::Pin, Some(pair)) => {
                vec![
                    self.insert(self.line_start(pair.start), &self.comments_in(pair)),
                    (pair.value.span(), format!("[{}]", strings(selectors))),
                ]
            }
        }
    }

    fn append(&self, pair: Pair, selectors: &[String]) -> Vec<Edit> {
        let present: Vec<String> = pair
            .strings()
            .flat_map(split_list)
            .flat_map(Selector::parse)
            .map(|known| known.to_string())
            .collect();
        let added = strings(selectors.iter().filter(|selector| !present.contains(selector)));
        let span = pair.value.span();
        match pair.items().last().map(|last| last.span().end) {
            _ if added.is_empty() => Vec::new(),
            None => vec![(span.start + 1..span.start + 1, added)],
            Some(end) if end < span.end => vec![(end..end, format!(", {added}"))],
            Some(end) => {
                vec![(span.start..span.start, "[".into()), (end..end, format!(", {added}]"))]
            }
        }
    }

    fn remove(&self, pair: Pair) -> Edit {
        self.remove_range(pair.start..pair.value.span().end, self.comments_in(pair))
    }

    /// Removes the lines of a range, leaving `comments` and the comment that follows it.
    fn remove_range(&self, range: Range<usize>, comments: String) -> Edit {
        let end = self.line_end(range.end);
        let after = self.text[range.end..end].trim();
        (
            self.line_start(range.start)..end,
            if after.is_empty() { comments } else { format!("{comments}{after}\n") },
        )
    }

    /// The comments between the items of an array, a line each.
    fn comments_in(&self, pair: Pair) -> String {
        let span = pair.value.span();
        let starts =
            [span.start].into_iter().chain(pair.items().iter().map(|item| item.span().end));
        let ends = pair.items().iter().map(|item| item.span().start).chain([span.end]);
        let gaps = starts.zip(ends).filter_map(|(start, end)| self.text.get(start..end));
        gaps.flat_map(str::lines)
            .filter_map(|line| Some(format!("{}\n", &line[line.find('#')?..])))
            .collect()
    }

    /// Inserts whole lines, also at the end of a file whose last line is not ended.
    fn insert(&self, offset: usize, lines: &str) -> Edit {
        let is_mid_line = offset != self.line_start(offset);
        (offset..offset, format!("{}{lines}", if is_mid_line { "\n" } else { "" }))
    }

    fn is_header(&self, offset: usize) -> bool {
        self.text[offset..].starts_with('[')
    }

    fn line_start(&self, offset: usize) -> usize {
        self.text[..offset].rfind('\n').map_or(0, |end| end + 1)
    }

    fn line_end(&self, offset: usize) -> usize {
        self.text[offset..].find('\n').map_or(self.text.len(), |end| offset + end + 1)
    }

    /// The start of a line, or of the comments that stand right above it and so belong to it.
    fn above_comments(&self, offset: usize) -> usize {
        let start = self.line_start(offset);
        let above = self.text[..start]
            .split_inclusive('\n')
            .rev()
            .take_while(|line| line.trim_start().starts_with('#'));
        start - above.map(str::len).sum::<usize>()
    }
}
