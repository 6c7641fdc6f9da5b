//! Finds, makes and empties the `[[app]]` block of one program.

use clsteer::config::{Key, app_globs, app_matches, key_name};
use clsteer::host::Program;
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table};

use super::comments::{comment_lines, keep_at_end, prepend, text_of};
use super::keys::{remove_key, remove_rules, spellings, strings_of};

/// The program whose `[[app]]` block is to change.
pub struct TargetApp {
    /// As the user gave it; a new block gets this as its `match`.
    pub name: String,
    /// The paths by which the library will know the program, if we can find it.
    pub paths: Vec<String>,
}

impl TargetApp {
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
    matches!(strings_of(block, "match")[..], [glob] if glob.to_lowercase() == app.name.to_lowercase())
}

/// The position of the block that counts for the program now: the first that matches it.
fn current_block(blocks: &ArrayOfTables, app: &TargetApp) -> Result<Option<usize>, EditError> {
    for (position, block) in blocks.iter().enumerate() {
        let written = strings_of(block, "match");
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

/// The program's own block. Only the first matching block counts, so a new one goes before the one
/// that the program shares with others, and starts as a copy of it.
pub fn block_for<'d>(
    document: &'d mut DocumentMut,
    app: &TargetApp,
) -> Result<&'d mut Table, EditError> {
    let end_comments = text_of(Some(document.trailing())).to_owned();
    let blocks = app_blocks(document)?;
    let position = current_block(blocks, app)?;
    match position.and_then(|position| Some((position, blocks.get(position)?))) {
        Some((_, block)) if is_own_block(block, app) => {}
        Some((position, shared)) => {
            let own = copy_for(shared, app);
            if let Some(shared) = blocks.get_mut(position) {
                let above = text_of(shared.decor().prefix()).trim_start().to_owned();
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

pub fn reset_app(document: &mut DocumentMut, app: &TargetApp) -> Result<(), EditError> {
    let blocks = app_blocks(document)?;
    let has_this_glob = |block: &Table| {
        let mut globs = strings_of(block, "match").into_iter().flat_map(app_globs);
        globs.any(|glob| glob.to_lowercase() == app.name.to_lowercase())
    };
    let own = blocks.iter().position(|block| is_own_block(block, app));
    let position = match own.or(blocks.iter().position(has_this_glob)) {
        Some(position) => Some(position),
        None => current_block(blocks, app)?,
    };
    let Some(position) = position else { return Ok(()) };
    let block = blocks.get_mut(position).ok_or(EditError::NotEditable)?;
    let mut comments = remove_rules(block, &[Key::Hide, Key::Only, Key::Show]);
    let mut next = position + 1;
    // An empty block would still keep later ones from matching.
    if block.len() == 1 {
        let header = comment_lines(block.decor().prefix()) + &comment_lines(block.decor().suffix());
        let of_match: String =
            spellings(block, "match").iter().map(|key| remove_key(block, key)).collect();
        comments = header + &of_match + &comments;
        blocks.remove(position);
        next = position;
    }
    match blocks.get_mut(next) {
        Some(next) => prepend(next.decor_mut(), &comments),
        None => keep_at_end(document, &comments),
    }
    Ok(())
}
