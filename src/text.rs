//! Text from drivers and users: decoding it, and making it fit to show.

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

/// The known word that `word` is probably a slip of.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let allowed = match word.len() {
        0..=5 => 1,
        6..=32 => 2,
        _ => return None,
    };
    known
        .into_iter()
        .map(|candidate| (strsim::osa_distance(word, candidate), candidate))
        .filter(|&(distance, _)| distance <= allowed)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// Decodes a file as editors save it: UTF-8 or UTF-16, with or without a byte-order mark.
/// Files that were joined have such marks in the middle too.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace('\u{feff}', "")
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn is_utf16(bytes: &[u8]) -> bool {
    matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}

/// Parses hexadecimal digits and nothing else; `from_str_radix` would also take a sign.
pub fn hex<T: TryFrom<u128>>(digits: &str) -> Option<T> {
    if !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    u128::from_str_radix(digits, 16).ok()?.try_into().ok()
}

/// Whether `text` is one or more decimal digits.
pub fn is_decimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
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
