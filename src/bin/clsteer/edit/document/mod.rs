//! Changes the rules in a config file's text, and keeps its comments, layout and line ends.

mod blocks;
mod comments;
mod keys;

use clsteer::config::{Api, Apis, Key, too_deep_at};
use toml_edit::{DocumentMut, Table};

pub use blocks::{EditError, TargetApp};
use blocks::{block_for, reset_app};
use comments::{keep_comments, take_comments_above_new_key};
use keys::{add_to_list, move_to_list, remove_rules, replace_list};

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Add(Key),
    Replace(Key),
    Reset,
}

pub struct Edit<'a> {
    pub change: Change,
    /// In the form in which they are saved.
    pub items: &'a [String],
    /// Saved beside the rule.
    pub apis: Option<&'a Apis>,
}

/// The new text.
pub fn apply(text: &str, edit: &Edit, app: Option<&TargetApp>) -> Result<String, EditError> {
    let body = text.trim_start_matches('\u{feff}');
    let byte_order_mark = &text[..text.len() - body.len()];
    if too_deep_at(body).is_some() {
        return Err(EditError::NotEditable);
    }
    let mut document: DocumentMut = body.parse().map_err(|_| EditError::NotEditable)?;
    let before = document.to_string();
    match (app, edit.change) {
        (None, _) => change_top_level(&mut document, edit),
        (Some(app), Change::Reset) => reset_app(&mut document, app)?,
        (Some(app), _) => set_rule(block_for(&mut document, app)?, edit),
    }
    let after = document.to_string();
    if after == before {
        return Ok(text.to_owned());
    }
    // toml_edit ends every line with LF.
    let line_end = if body.contains("\r\n") { "\r\n" } else { "\n" };
    Ok(format!("{byte_order_mark}{}", after.replace("\r\n", "\n").replace('\n', line_end)))
}

fn change_top_level(document: &mut DocumentMut, edit: &Edit) {
    if edit.change == Change::Reset {
        let comments = remove_rules(document.as_table_mut(), &[Key::Hide, Key::Only, Key::Show]);
        return keep_comments(document, &comments);
    }
    let length = document.len();
    set_rule(document.as_table_mut(), edit);
    if document.len() > length {
        let comments = take_comments_above_new_key(document);
        if let Some((mut key, _)) = document.iter_mut().nth(length) {
            key.leaf_decor_mut().set_prefix(comments);
        }
    }
}

fn set_rule(table: &mut Table, &Edit { change, items, apis }: &Edit) {
    match change {
        Change::Add(Key::Hide) => move_to_list(table, Key::Show, Key::Hide, items),
        Change::Add(Key::Show) => move_to_list(table, Key::Hide, Key::Show, items),
        Change::Add(key) => add_to_list(table, key.name(), items),
        Change::Replace(key) => replace_list(table, key.name(), items),
        Change::Reset => {}
    }
    match apis {
        Some(apis) if apis.len() == Api::ALL.len() => replace_list(table, "apis", &["all".into()]),
        Some(apis) => {
            replace_list(table, "apis", &Vec::from_iter(apis.iter().map(|api| api.name())))
        }
        None => {}
    }
}
