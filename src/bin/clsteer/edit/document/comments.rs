//! Keeps the comments around what an edit removes or adds.

use toml_edit::{Decor, DocumentMut, RawString, Table, Value};

/// A new line belongs below the comments that follow the last key, but above a block's own.
pub fn take_comments_above_new_key(document: &mut DocumentMut) -> String {
    if let Some(block) = first_block(document) {
        let above = text_of(block.decor().prefix()).replace("\r\n", "\n");
        let (loose, own) = above.split_at(above.rfind("\n\n").map_or(0, |blank| blank + 2));
        block.decor_mut().set_prefix(format!("\n{}", own.trim_start_matches('\n')));
        return loose.to_owned();
    }
    let mut comments = text_of(Some(document.trailing())).to_owned();
    if !comments.is_empty() && !comments.ends_with('\n') {
        comments.push('\n');
    }
    document.set_trailing("");
    comments
}

fn first_block(document: &mut DocumentMut) -> Option<&mut Table> {
    let blocks = document.iter_mut().filter_map(|(_, item)| item.as_array_of_tables_mut());
    blocks.filter_map(|blocks| blocks.get_mut(0)).min_by_key(|block| block.position())
}

pub fn comments_within(value: &Value) -> String {
    let Some(array) = value.as_array() else { return String::new() };
    let around_items = array.iter().flat_map(|item| [item.decor().prefix(), item.decor().suffix()]);
    around_items.chain([Some(array.trailing())]).map(comment_lines).collect()
}

pub fn text_of(raw: Option<&RawString>) -> &str {
    raw.and_then(RawString::as_str).unwrap_or_default()
}

/// The comments in some white space, a line each.
pub fn comment_lines(raw: Option<&RawString>) -> String {
    let comments = text_of(raw).lines().map(str::trim).filter(|line| !line.is_empty());
    comments.map(|comment| format!("{comment}\n")).collect()
}

pub fn prepend(decor: &mut Decor, comments: &str) {
    if !comments.is_empty() {
        decor.set_prefix(format!("{comments}{}", text_of(decor.prefix())));
    }
}

/// Puts the comments of a removed top-level key above the first block, or else at the end.
pub fn keep_comments(document: &mut DocumentMut, comments: &str) {
    match first_block(document) {
        Some(first) => prepend(first.decor_mut(), comments),
        None => keep_at_end(document, comments),
    }
}

pub fn keep_at_end(document: &mut DocumentMut, comments: &str) {
    document.set_trailing(format!("{comments}{}", text_of(Some(document.trailing()))));
}
