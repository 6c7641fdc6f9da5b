//! Changes the keys of one table, under each spelling that we read.

use clsteer::config::{Key, Selector, key_name, split_list};
use toml_edit::{Array, Item, Table, Value};

use super::comments::{comment_lines, comments_within, prepend, text_of};

/// The keys of a table that we read as `name`, as they are written.
pub fn spellings(table: &Table, name: &str) -> Vec<String> {
    table.iter().map(|(key, _)| key.to_owned()).filter(|key| key_name(key) == name).collect()
}

/// The strings of every key that we read as `name`.
pub fn strings_of<'t>(table: &'t Table, name: &str) -> Vec<&'t str> {
    let mut strings = Vec::new();
    for key in spellings(table, name) {
        match table[key.as_str()].as_array() {
            Some(array) => strings.extend(array.iter().filter_map(Value::as_str)),
            None => strings.extend(table[key.as_str()].as_str()),
        }
    }
    strings
}

fn as_saved(text: &str) -> String {
    text.parse().map_or(text.to_owned(), |selector: Selector| selector.to_string())
}

/// Adds the items to one list, and takes them out of the other. That goes if it is emptied, as an
/// empty `show` would still replace a lower file's.
pub fn move_to_list(table: &mut Table, from: Key, to: Key, items: &[String]) {
    add_to_list(table, to.name(), items);
    let present =
        strings_of(table, from.name()).into_iter().flat_map(split_list).map(str::to_owned);
    let (taken, kept): (Vec<_>, Vec<_>) = present.partition(|text| items.contains(&as_saved(text)));
    if taken.is_empty() {
        return;
    }
    if !kept.is_empty() {
        return replace_list(table, from.name(), &kept);
    }
    let comments = remove_rules(table, &[from]);
    if let Some(mut key) = spellings(table, to.name()).pop().and_then(|key| table.key_mut(&key)) {
        prepend(key.leaf_decor_mut(), &comments);
    }
}

pub fn add_to_list(table: &mut Table, name: &str, items: &[String]) {
    let present: Vec<String> =
        strings_of(table, name).into_iter().flat_map(split_list).map(as_saved).collect();
    let mut added = items.iter().filter(|item| !present.contains(item)).peekable();
    if added.peek().is_none() {
        return;
    }
    let key = spellings(table, name).pop().unwrap_or(name.into());
    match table.get_mut(&key).and_then(Item::as_value_mut) {
        Some(Value::Array(array)) => array.extend(added),
        Some(single) => {
            let decor = std::mem::take(single.decor_mut());
            let mut array = Array::from_iter([single.clone()]);
            array.extend(added);
            *single = Value::Array(array);
            *single.decor_mut() = decor;
        }
        None => table[&key] = toml_edit::value(Array::from_iter(added)),
    }
}

pub fn replace_list(table: &mut Table, name: &str, items: &[String]) {
    let mut keys = spellings(table, name);
    let key = keys.pop().unwrap_or(name.into());
    let mut comments: String = keys.iter().map(|other| remove_key(table, other)).collect();
    let mut list = Value::Array(Array::from_iter(items));
    if let Some(old) = table.get(&key).and_then(Item::as_value) {
        comments += &comments_within(old);
        *list.decor_mut() = old.decor().clone();
    }
    table[&key] = Item::Value(list);
    if let Some(mut key) = table.key_mut(&key) {
        let above = text_of(key.leaf_decor().prefix()).to_owned();
        key.leaf_decor_mut().set_prefix(above + &comments);
    }
}

/// The comments of these keys move to the next key; those with none are returned.
pub fn remove_rules(table: &mut Table, unwanted: &[Key]) -> String {
    let keys: Vec<String> = table.iter().map(|(key, _)| key.to_owned()).collect();
    let mut comments = String::new();
    for key in keys {
        if unwanted.iter().any(|unwanted| unwanted.name() == key_name(&key)) {
            comments += &remove_key(table, &key);
        } else if let Some((mut key, Item::Value(_))) = table.get_key_value_mut(&key) {
            prepend(key.leaf_decor_mut(), &std::mem::take(&mut comments));
        }
    }
    comments
}

/// Gives the comments above, within and after the key.
pub fn remove_key(table: &mut Table, key: &str) -> String {
    let Some((key, item)) = table.remove_entry(key) else { return String::new() };
    let mut comments = text_of(key.leaf_decor().prefix()).trim_end_matches([' ', '\t']).to_owned();
    if let Some(value) = item.as_value() {
        comments += &comments_within(value);
        comments += &comment_lines(value.decor().suffix());
    }
    comments
}
