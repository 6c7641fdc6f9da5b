//! What can still be told of a config file that is not TOML.

use crate::text::shortened;

/// Whether any line looks as if it sets `only`.
pub fn sets_only(text: &str) -> bool {
    text.split(['\n', '\r']).any(line_sets_only)
}

pub fn explain(cause: &str, line: &str, sets_only: bool) -> String {
    let effect = if sets_only { "it sets `only`, so no device is shown" } else { "it is ignored" };
    format!(
        "{}{}; the file does not parse, and {effect}",
        shortened(cause, 80),
        syntax_hint(line, cause)
    )
}

fn line_sets_only(line: &str) -> bool {
    let line = line.trim_start().to_lowercase();
    let is_key = |(start, word): (usize, &str)| {
        let (before, after) = (
            &line[..start],
            line[start + word.len()..]
                .trim_start_matches(|c: char| c.is_whitespace() || "\"'".contains(c)),
        );
        let is_first = before.trim_matches(['"', '\'']).is_empty();
        let starts_key = is_first || before.ends_with([' ', '.', ',', '{', '"', '\'']);
        (starts_key && after.starts_with('=')) || (is_first && after.starts_with([':', '[']))
    };
    let comment = line.find('#').unwrap_or(line.len());
    line[..comment].match_indices("only").any(is_key)
}

fn syntax_hint(line: &str, cause: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        " (use straight quotes, not curly ones)"
    } else if line.contains('\u{a0}') {
        " (the line has a no-break space; retype its spaces)"
    } else if cause.contains("duplicate") {
        " (put all values in one list)"
    } else if cause.contains("recurs") {
        " (values are nested too deeply)"
    } else if !line.trim_start().starts_with('[') && !line.contains(['"', '\'']) {
        " (a line is like: hide = [\"integrated\"])"
    } else {
        ""
    }
}
