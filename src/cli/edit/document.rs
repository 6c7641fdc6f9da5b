//! Changes the rules in a config file's text, and keeps its comments, layout and line ends.
//!
//! After [`apply`] come three groups of helpers: for `[[app]]` blocks, for the keys of one table,
//! and for comments. A key may have several spellings, which all count.

use crate::config::layer::key_name;
use crate::config::parse::{app_globs, app_matches, too_deep_at};
use crate::config::selector::split_list;
use crate::config::{Api, Apis, IsaRule, Key, Selector};
use crate::sys::Program;
use toml_edit::{Array, ArrayOfTables, Decor, DocumentMut, Item, RawString, Table, Value};

/// What an edit does to a table.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// Adds the items to the list of this key. Those of `override` go first, as the first match counts.
    Add(Key),
    /// Makes the items the whole list of this key.
    Replace(Key),
    /// Removes `hide`, `only`, `show` and the rules of `override`.
    Reset,
}

/// An edit of the top level of a config file, or of one `[[app]]` block.
pub struct Edit<'a> {
    pub change: Change,
    /// The values, as they are to be written.
    pub items: &'a [String],
    /// The `apis` to write beside the rule.
    pub apis: Option<&'a Apis>,
}

/// The program whose `[[app]]` block is to change.
pub struct TargetApp {
    /// As the user gave it; a new block gets this as its `match`.
    pub name: String,
    /// The paths by which the library will know the program, if we can find it.
    pub paths: Vec<String>,
}

impl TargetApp {
    /// Looks the program up on the `PATH`.
    pub fn named(name: &str) -> Self {
        let found = which::which(name).ok();
        let real = found.as_ref().and_then(|path| path.canonicalize().ok());
        let paths = found.iter().chain(&real).flat_map(|path| Program::new(path, &[]).names);
        Self { name: name.to_owned(), paths: paths.collect() }
    }
}

#[derive(Debug, PartialEq)]
pub enum EditError {
    /// The text does not parse, or has its blocks in a form that we cannot edit.
    NotEditable,
    /// The block with this glob may or may not be the one that the program has now.
    UnclearBlock(String),
}

/// Returns the text with the edit applied to the block of `app`, or else to the top level.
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
        let comments = reset_rules(document.as_table_mut());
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
        Change::Add(Key::Override) => put_overrides_first(table, items),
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

/// The array of `[[app]]` blocks, which is created if it is missing.
fn app_blocks(document: &mut DocumentMut) -> Result<&mut ArrayOfTables, EditError> {
    let mut keys = spellings(document, "app");
    let key = keys.pop().unwrap_or("app".into());
    let item = document.entry(&key).or_insert(Item::ArrayOfTables(ArrayOfTables::new()));
    match item.as_array_of_tables_mut() {
        Some(blocks) if keys.is_empty() => Ok(blocks),
        _ => Err(EditError::NotEditable),
    }
}

/// Whether the block is for this program and no other.
fn is_own_block(block: &Table, app: &TargetApp) -> bool {
    matches!(strings(block, "match")[..], [glob] if glob.to_lowercase() == app.name.to_lowercase())
}

/// The position of the block that counts for the program now: the first that matches it.
fn current_block(blocks: &ArrayOfTables, app: &TargetApp) -> Result<Option<usize>, EditError> {
    for (position, block) in blocks.iter().enumerate() {
        let written = strings(block, "match");
        let mut names = app.paths.iter().chain([&app.name]);
        if names.any(|name| written.iter().any(|glob| app_matches(glob, name))) {
            return Ok(Some(position));
        }
        if !app.paths.is_empty() {
            continue;
        }
        // With the program's path unknown, the last part of a path glob is all that we can test.
        for glob in written.into_iter().flat_map(app_globs) {
            match glob.rsplit_once('/') {
                Some((_, "*")) => return Err(EditError::UnclearBlock(glob.to_owned())),
                Some((_, file)) if app_matches(file, &app.name) => return Ok(Some(position)),
                _ => {}
            }
        }
    }
    Ok(None)
}

/// Finds or creates the program's own block. Only the first matching block counts, so a new one
/// goes before the one that the program shares with others, and starts as a copy of it.
fn block_for<'d>(
    document: &'d mut DocumentMut,
    app: &TargetApp,
) -> Result<&'d mut Table, EditError> {
    let end_comments = raw_text(Some(document.trailing())).to_owned();
    let blocks = app_blocks(document)?;
    let position = current_block(blocks, app)?;
    match position.and_then(|position| Some((position, blocks.get(position)?))) {
        Some((_, block)) if is_own_block(block, app) => {}
        Some((position, shared)) => {
            let own = copy_for(shared, app);
            if let Some(shared) = blocks.get_mut(position) {
                let above = raw_text(shared.decor().prefix()).trim_start().to_owned();
                shared.decor_mut().set_prefix(format!("\n{above}"));
            }
            blocks.insert(position, own);
        }
        None => {
            let mut own = Table::from_iter([("match", app.name.as_str())]);
            own.set_position(Some(isize::MAX));
            if !end_comments.is_empty() {
                own.decor_mut().set_prefix(format!("{}\n\n", end_comments.trim_end()));
            }
            blocks.push(own);
            document.set_trailing("");
        }
    }
    let blocks = app_blocks(document)?;
    blocks.get_mut(position.unwrap_or(blocks.len() - 1)).ok_or(EditError::NotEditable)
}

/// Copies a shared block, to match only this program.
fn copy_for(shared: &Table, app: &TargetApp) -> Table {
    let mut own = Table::from_iter([("match", app.name.as_str())]);
    // Tables are written in the order of their positions, and for equal ones in the array's.
    own.set_position(shared.position());
    for (key, item) in shared.iter().filter(|(key, _)| key_name(key) != "match") {
        let mut item = item.clone();
        for rename in item.as_array_of_tables_mut().into_iter().flat_map(ArrayOfTables::iter_mut) {
            rename.set_position(shared.position());
        }
        own[key] = item;
    }
    own
}

/// Removes the rules of the edit commands from the program's block, and the block itself if
/// only its `match` is left.
fn reset_app(document: &mut DocumentMut, app: &TargetApp) -> Result<(), EditError> {
    let blocks = app_blocks(document)?;
    let has_this_glob = |block: &Table| {
        let mut globs = strings(block, "match").into_iter().flat_map(app_globs);
        globs.any(|glob| glob.to_lowercase() == app.name.to_lowercase())
    };
    let own = blocks.iter().position(|block| is_own_block(block, app));
    let position = match own.or(blocks.iter().position(has_this_glob)) {
        Some(position) => Some(position),
        None => current_block(blocks, app)?,
    };
    let Some(position) = position else { return Ok(()) };
    let block = blocks.get_mut(position).ok_or(EditError::NotEditable)?;
    let mut comments = reset_rules(block);
    let mut next = position + 1;
    // An empty block would still keep later ones from matching.
    if block.len() == 1 {
        let header = comment_lines(block.decor().prefix()) + &comment_lines(block.decor().suffix());
        let around_match: String =
            spellings(block, "match").iter().map(|key| remove_key(block, key)).collect();
        comments = header + &around_match + &comments;
        blocks.remove(position);
        next = position;
    }
    match blocks.get_mut(next) {
        Some(next) => prepend(next.decor_mut(), &comments),
        None => keep_at_end(document, &comments),
    }
    Ok(())
}

/// The keys of a table that we read as `name`, as they are written.
fn spellings(table: &Table, name: &str) -> Vec<String> {
    table.iter().map(|(key, _)| key.to_owned()).filter(|key| key_name(key) == name).collect()
}

/// The strings of every key that we read as `name`.
fn strings<'t>(table: &'t Table, name: &str) -> Vec<&'t str> {
    let mut strings = Vec::new();
    for key in spellings(table, name) {
        match table[key.as_str()].as_array() {
            Some(array) => strings.extend(array.iter().filter_map(Value::as_str)),
            None => strings.extend(table[key.as_str()].as_str()),
        }
    }
    strings
}

/// A selector as we would write it. Other text stays as it is.
fn normalized(text: &str) -> String {
    text.parse().map_or(text.to_owned(), |selector: Selector| selector.to_string())
}

/// Adds the items to the list `to`, and takes them out of `from`. If that empties `from` it is
/// removed, as an empty `show` would still replace that of a file with lower priority.
fn move_to_list(table: &mut Table, from: Key, to: Key, items: &[String]) {
    add_to_list(table, to.name(), items);
    let present = strings(table, from.name()).into_iter().flat_map(split_list).map(str::to_owned);
    let (taken, kept): (Vec<_>, Vec<_>) =
        present.partition(|text| items.contains(&normalized(text)));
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

/// Adds the items that the list lacks. A single value becomes an array.
fn add_to_list(table: &mut Table, name: &str, items: &[String]) {
    let present: Vec<String> =
        strings(table, name).into_iter().flat_map(split_list).map(normalized).collect();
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

/// Puts the items at the start of `override`. They replace `keep`, and any rule with the same selector.
fn put_overrides_first(table: &mut Table, items: &[String]) {
    let name = Key::Override.name();
    let present = Vec::from_iter(strings(table, name).into_iter().flat_map(split_list));
    let selector = |text: &str| text.parse().ok().map(|rule: IsaRule| rule.gpus);
    let mut list: Vec<String> = Vec::new();
    for text in items.iter().map(String::as_str).chain(present.iter().copied()) {
        let own = selector(text);
        let is_replaced = own.is_some() && list.iter().any(|earlier| selector(earlier) == own);
        if !is_replaced && !is_keep(text) {
            list.push(text.to_owned());
        }
    }
    if list != present {
        replace_list(table, name, &list);
    }
}

fn is_keep(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("keep")
}

/// Removes what the edit commands write, as [`remove_rules`] does. None writes `override = "keep"`.
fn reset_rules(table: &mut Table) -> String {
    let mut keys = vec![Key::Hide, Key::Only, Key::Show];
    if !strings(table, Key::Override.name()).into_iter().any(is_keep) {
        keys.push(Key::Override);
    }
    remove_rules(table, &keys)
}

/// Sets the list, and keeps the comments of the old one above it.
fn replace_list(table: &mut Table, name: &str, items: &[String]) {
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
        let above = raw_text(key.leaf_decor().prefix()).to_owned();
        key.leaf_decor_mut().set_prefix(above + &comments);
    }
}

/// Removes these keys, and moves their comments to the next key. Returns the comments that no key
/// follows.
fn remove_rules(table: &mut Table, unwanted: &[Key]) -> String {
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

/// Removes a key, and returns the comments above, within and after it.
fn remove_key(table: &mut Table, key: &str) -> String {
    let Some((key, item)) = table.remove_entry(key) else { return String::new() };
    let mut comments = raw_text(key.leaf_decor().prefix()).trim_end_matches([' ', '\t']).to_owned();
    if let Some(value) = item.as_value() {
        comments += &comments_within(value);
        comments += &comment_lines(value.decor().suffix());
    }
    comments
}

/// Removes and returns the comments that belong above a new top-level key: those that follow the
/// last key, except those of the first block.
fn take_comments_above_new_key(document: &mut DocumentMut) -> String {
    if let Some(block) = first_block(document) {
        let above = raw_text(block.decor().prefix()).replace("\r\n", "\n");
        let (loose, own) = above.split_at(above.rfind("\n\n").map_or(0, |blank| blank + 2));
        block.decor_mut().set_prefix(format!("\n{}", own.trim_start_matches('\n')));
        return loose.to_owned();
    }
    let mut comments = raw_text(Some(document.trailing())).to_owned();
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

/// The comments between an array's brackets, a line each.
fn comments_within(value: &Value) -> String {
    let Some(array) = value.as_array() else { return String::new() };
    let around_items = array.iter().flat_map(|item| [item.decor().prefix(), item.decor().suffix()]);
    around_items.chain([Some(array.trailing())]).map(comment_lines).collect()
}

fn raw_text(raw: Option<&RawString>) -> &str {
    raw.and_then(RawString::as_str).unwrap_or_default()
}

/// The comments in some white space, a line each.
fn comment_lines(raw: Option<&RawString>) -> String {
    let comments = raw_text(raw).lines().map(str::trim).filter(|line| !line.is_empty());
    comments.map(|comment| format!("{comment}\n")).collect()
}

fn prepend(decor: &mut Decor, comments: &str) {
    if !comments.is_empty() {
        decor.set_prefix(format!("{comments}{}", raw_text(decor.prefix())));
    }
}

/// Puts the comments of a removed top-level key above the first block, or else at the end.
fn keep_comments(document: &mut DocumentMut, comments: &str) {
    match first_block(document) {
        Some(first) => prepend(first.decor_mut(), comments),
        None => keep_at_end(document, comments),
    }
}

fn keep_at_end(document: &mut DocumentMut, comments: &str) {
    document.set_trailing(format!("{comments}{}", raw_text(Some(document.trailing()))));
}
