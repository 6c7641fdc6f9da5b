//! Finds the lines of the usual shell and login files that set an environment variable. The files
//! are only read, never run.

use std::path::PathBuf;

use crate::sys::text::decode;
use crate::sys::{Env, fs};
use serde::{Deserialize, Serialize};

use super::sources::conda_prefix;

/// The system's files. A directory stands for the files in it.
const SYSTEM_FILES: [&str; 13] = [
    "/etc/environment",
    "/etc/environment.d",
    "/etc/security/pam_env.conf",
    "/etc/profile",
    "/etc/profile.d",
    "/etc/bash.bashrc",
    "/etc/bashrc",
    "/etc/zshenv",
    "/etc/zsh/zshenv",
    "/etc/zsh/zprofile",
    "/etc/zsh/zshrc",
    "/etc/fish/config.fish",
    "/etc/fish/conf.d",
];
const HOME_FILES: [&str; 16] = [
    ".pam_environment",
    ".config/environment.d",
    ".config/plasma-workspace/env",
    ".xprofile",
    ".xsessionrc",
    ".profile",
    ".bash_profile",
    ".bash_login",
    ".bashrc",
    ".bashrc.d",
    ".zshenv",
    ".zprofile",
    ".zshrc",
    ".config/fish/config.fish",
    ".config/fish/conf.d",
    ".config/fish/fish_variables",
];

/// A line that sets an environment variable. It is a `[[setup.host.assignment]]` of a machine file.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub name: String,
    pub file: String,
    pub line: usize,
}

/// Finds the lines that may have given the wanted environment variables their values in `env`.
pub fn find(env: &Env, is_wanted: impl Fn(&str) -> bool) -> Vec<Assignment> {
    let (home, conda) = (env.home(), conda_prefix(env));
    let mut places = Vec::from(SYSTEM_FILES.map(PathBuf::from));
    places.extend(home.iter().flat_map(|home| HOME_FILES.map(|name| home.join(name))));
    places.extend(conda.map(|prefix| prefix.join("etc/conda/activate.d")));
    let files =
        |place: PathBuf| if place.is_dir() { fs::sorted_entries(&place) } else { vec![place] };

    let mut found = Vec::new();
    for path in places.into_iter().flat_map(files) {
        let text = decode(&fs::read(&path, 1024).unwrap_or_default());
        for (line, content) in (1..).zip(text.lines()) {
            for (name, value) in set_by(content) {
                let is_seen = |seen| plain(value).is_none_or(|value| value == seen);
                if is_wanted(name) && env.get(name).is_some_and(is_seen) {
                    let (name, file) = (name.to_owned(), path.display().to_string());
                    found.push(Assignment { name, file, line });
                }
            }
        }
    }
    found
}

/// The files and lines that set this variable, such as `/home/ada/.profile:3`.
pub fn places(assignments: &[Assignment], name: &str) -> Option<String> {
    let matching = assignments.iter().filter(|found| found.name == name);
    let places: Vec<_> = matching.map(|found| format!("{}:{}", found.file, found.line)).collect();
    (!places.is_empty()).then(|| places.join(" and "))
}

/// The word without its quotes, if it is made of letters, digits and dots.
fn plain(word: &str) -> Option<String> {
    let is_plain = |text: &String| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
    // fish stores a dot as an escape.
    let [text] = shlex::split(&word.replace(r"\x2e", "."))?.try_into().ok()?;
    Some(text).filter(is_plain)
}

/// Parses the assignments in one line, as each name and the first word of its value.
fn set_by(line: &str) -> Vec<(&str, &str)> {
    let code = line.split('#').next().unwrap_or_default();
    let mut found = Vec::new();
    for command in code.split([';', '&', '|']) {
        let mut words: Vec<&str> = command.split_whitespace().collect();
        words.retain(|word| !matches!(*word, "then" | "else" | "and" | "or"));
        let mut operands = words.iter().copied().skip(1).filter(|word| !word.starts_with('-'));
        match words[..] {
            ["export" | "declare" | "typeset", ..] => {
                found.extend(operands.filter_map(|word| word.split_once('=')));
            }
            ["set", "-e" | "--erase" | "-q" | "--query", ..] => {}
            // These are fish's and csh's.
            ["set" | "setenv", ..] => {
                found.extend(
                    operands.next().map(|name| (name, operands.next().unwrap_or_default())),
                );
            }
            // This is fish's own store.
            ["SETUVAR", ..] => found.extend(operands.next().and_then(|word| word.split_once(':'))),
            [name, value, ..] => {
                let pam_value = value.strip_prefix("DEFAULT=").or(value.strip_prefix("OVERRIDE="));
                found.extend(pam_value.map(|value| (name, value)));
            }
            // With more words it would hold for one command alone.
            [assignment] => found.extend(assignment.split_once('=')),
            [] => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::{plain, set_by};

    #[test]
    fn each_shells_assignments_count_and_other_mentions_do_not() {
        let read =
            |line| Vec::from_iter(set_by(line).into_iter().map(|(name, word)| (name, plain(word))));
        for line in [
            "A=1.0",
            "A=\"1.0\" # why",
            "  export A='1.0'",
            "[ -d /x ] && export A=1.0",
            "if true; then declare -x A=1.0; fi",
            "set -gx A 1.0",
            "SETUVAR --export A:1\\x2e0",
            "A DEFAULT=1.0",
        ] {
            assert_eq!(read(line), [("A", Some("1.0".into()))], "{line}");
        }
        for line in ["export A='1 2'", "A=$B", "A=\"$(b)\"", "export A=`b`"] {
            assert_eq!(read(line), [("A", None)], "{line}");
        }
        for line in ["# export A=1", "unset A", "set -e A", "A=1 program", "alias x='A=1 y'", ""] {
            assert_eq!(read(line), [], "{line}");
        }
    }
}
