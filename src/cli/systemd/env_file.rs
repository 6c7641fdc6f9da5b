//! Reads the files of `EnvironmentFile=`, as systemd.exec(5) describes them.

use std::path::PathBuf;

use glob::MatchOptions;

/// Expands a pattern as systemd does, with glob(3): no wildcard matches a leading dot, and `**` is
/// `*`. So root opens no file for a unit that systemd would not.
pub fn expand(pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let mut characters: Vec<char> = pattern.chars().collect();
    characters.dedup_by(|a, b| *a == '*' && *b == '*');
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    glob::glob_with(&String::from_iter(characters), options).into_iter().flatten().flatten()
}

/// Returns each assignment's first line, name and value. A value may span lines.
pub fn parse(text: &str) -> Vec<(usize, &str, String)> {
    let (mut found, mut number, mut rest) = (Vec::new(), 1, text);
    while let Some(line) = rest.split_inclusive('\n').next() {
        let mut after = rest[line.len()..].chars();
        let is_comment = line.trim_start().starts_with(['#', ';']);
        if let Some((name, _)) = line.split_once('=').filter(|_| !is_comment) {
            after = rest[name.len() + 1..].chars();
            found.push((number, name.trim(), take_value(&mut after)));
        }
        number += rest[..rest.len() - after.as_str().len()].matches('\n').count();
        rest = after.as_str();
    }
    found
}

fn take_value(chars: &mut impl Iterator<Item = char>) -> String {
    // After a character outside quotes, a quote is plain text. Blanks at the end are not kept.
    let (mut value, mut quote, mut is_bare, mut kept) = (String::new(), None, false, 0);
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None, '\n') => break,
            (None, ' ' | '\t' | '\r') => {
                value.extend(is_bare.then_some(c));
                continue;
            }
            (None, '"' | '\'') if !is_bare => quote = Some(c),
            (Some(opening), _) if c == opening => quote = None,
            (None | Some('"'), '\\') => {
                let Some(next) = chars.next().filter(|&next| next != '\n') else { continue };
                value.extend((quote.is_some() && !"\"\\`$".contains(next)).then_some(c));
                value.push(next);
                is_bare = quote.is_none();
            }
            _ => {
                value.push(c);
                is_bare = quote.is_none();
            }
        }
        kept = value.len();
    }
    value.truncate(kept);
    value
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn a_value_ends_where_systemd_ends_it() {
        let text = "# A=0\nA='1\nB=2'\nC = x 'y' \r\nD=\"\\$\\n\" \"z\"\nE=1\\\n2\nnothing\nF=";
        let expected = [
            (2, "A", "1\nB=2"),
            (4, "C", "x 'y'"),
            (5, "D", "$\\nz"),
            (6, "E", "12"),
            (9, "F", ""),
        ];
        assert_eq!(super::parse(text), expected.map(|(at, name, value)| (at, name, value.into())));
    }

    #[test]
    fn a_pattern_matches_no_hidden_file_and_does_not_recurse() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("a/b")).unwrap();
        for name in ["a/1.env", "a/.2.env", "a/b/3.env"] {
            fs::write(root.path().join(name), "").unwrap();
        }
        let found = Vec::from_iter(super::expand(&format!("{}/**/*.env", root.path().display())));
        assert_eq!(found, [root.path().join("a/1.env")]);
    }
}
