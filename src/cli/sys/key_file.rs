//! Parses INI-style key files: systemd's units, desktop entries, and Flatpak's files.

use std::path::Path;

use crate::sys::fs;
use crate::sys::text::decode;

/// A `key=value` line.
pub struct Line {
    pub number: usize,
    /// Empty before the first heading.
    pub section: String,
    pub key: String,
    pub value: String,
}

/// A file's text, which is empty if it cannot be read.
pub fn read(path: &Path) -> String {
    decode(&fs::read(path, 1024).unwrap_or_default())
}

pub fn read_lines(path: &Path) -> Vec<Line> {
    parse(&read(path), false)
}

/// Like [`read_lines`], but a backslash continues a line, as it does only in systemd's files.
pub fn read_unit_lines(path: &Path) -> Vec<Line> {
    parse(&read(path), true)
}

/// The line that gives a key its value.
pub fn find(text: &str, section: &str, key: &str) -> Option<Line> {
    parse(text, false).into_iter().rfind(|line| line.section == section && line.key == key)
}

pub fn value(text: &str, section: &str, key: &str) -> Option<String> {
    Some(find(text, section, key)?.value)
}

/// The section that this line starts.
pub fn heading(line: &str) -> Option<&str> {
    line.trim().strip_prefix('[')?.strip_suffix(']')
}

fn parse(text: &str, continues: bool) -> Vec<Line> {
    let (mut found, mut section) = (Vec::new(), "");
    let lines = (1..).zip(text.lines().map(str::trim));
    let mut lines = lines.filter(|(_, line)| !line.starts_with(['#', ';']));
    while let Some((number, line)) = lines.next() {
        if let Some(heading) = heading(line) {
            section = heading;
        } else if let Some((key, value)) = line.split_once('=') {
            let mut value = value.trim_start().to_owned();
            // Two backslashes stand for one, and continue no line.
            while continues && (value.len() - value.trim_end_matches('\\').len()) % 2 == 1 {
                value.pop();
                value.extend([" ", lines.next().map_or("", |(_, next)| next)]);
            }
            found.push(Line { number, section: section.into(), key: key.trim().into(), value });
        }
    }
    found
}

/// Splits a value into words. systemd quotes much as a shell does.
pub fn words(value: &str) -> Vec<String> {
    shlex::split(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_continued_line_has_its_first_number_and_passes_over_comments() {
        let lines = super::parse("[Service]\n# A=0\nA = 1 \\\n; why\n 2\r\n[Install]\nB=\\", true);
        let lines: Vec<_> = lines
            .iter()
            .map(|line| (line.number, &*line.section, &*line.key, &*line.value))
            .collect();
        assert_eq!(lines, [(3, "Service", "A", "1  2"), (7, "Install", "B", " ")]);
    }
}
