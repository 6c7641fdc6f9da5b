//! Text from drivers and users: decoding it, parsing numbers in it, and escaping it for a terminal.

#![forbid(unsafe_code)]

/// Replaces whatever could steer a terminal or break a line with a visible escape.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Control characters, and Unicode's line separators and direction overrides.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The printable start of `text`, at most `limit` characters and an ellipsis.
pub fn shortened(text: &str, limit: usize) -> String {
    let start: String = text.chars().take(limit + 1).collect();
    let shown = printable(&start);
    match shown.char_indices().nth(limit) {
        Some((end, _)) => format!("{}...", &shown[..end]),
        None => shown,
    }
}

/// A piece of input as a message quotes it.
pub fn quoted(text: &str) -> String {
    format!("`{}`", shortened(text, 48))
}

/// The known word that `word` is probably a typo of.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let allowed = match word.len() {
        0..=5 => 1,
        6..=32 => 2,
        _ => return None,
    };
    let length = word.chars().count();
    known
        .into_iter()
        // These are far cheaper than the distance, which is at least as large.
        .filter(|candidate| candidate.chars().count().abs_diff(length) <= allowed)
        .filter(|candidate| word.chars().filter(|&c| !candidate.contains(c)).nth(allowed).is_none())
        .map(|candidate| (strsim::osa_distance(word, candidate), candidate))
        .filter(|&(distance, _)| distance <= allowed)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// Decodes a file as editors save it: UTF-8, or UTF-16 with a byte-order mark. Files that were
/// joined have such marks in the middle too.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace('\u{feff}', "")
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Parses hexadecimal digits and nothing else; `from_str_radix` would also take a sign.
pub fn hex<T: TryFrom<u128>>(digits: &str) -> Option<T> {
    if !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    u128::from_str_radix(digits, 16).ok()?.try_into().ok()
}

/// Parses decimal digits and nothing else.
pub fn decimal<T: std::str::FromStr>(digits: &str) -> Option<T> {
    if digits.bytes().all(|byte| byte.is_ascii_digit()) { digits.parse().ok() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_shown_and_never_sent() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn a_quotation_stays_short_however_much_it_must_escape() {
        assert_eq!(quoted(&"\x01".repeat(100_000)).len(), 53);
        assert_eq!(quoted("short"), "`short`");
    }
}
