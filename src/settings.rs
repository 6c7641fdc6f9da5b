//! The variables and the configuration, read once in a process.

#![forbid(unsafe_code)]

use log::warn;
use once_cell::race::OnceBox;

use crate::config::{Problem, Rules, Source};
use crate::host::{Program, Variables, messages};

pub struct Settings {
    /// As they were at start-up, when the drivers read theirs.
    pub variables: Variables,
    pub rules: Rules,
}

static SETTINGS: OnceBox<Settings> = OnceBox::new();

/// For the command's probing child, which gets its rules from its parent.
pub fn preset(settings: Settings) {
    assert!(SETTINGS.set(Box::new(settings)).is_ok(), "the settings have been read already");
}

/// Threads that come at once each read the files, and one result is kept. None waits for another,
/// so a forked child cannot wait for a thread that it does not have.
pub fn get() -> &'static Settings {
    if let Some(settings) = SETTINGS.get() {
        return settings;
    }
    let is_first = SETTINGS.set(Box::new(read())).is_ok();
    let settings = SETTINGS.get().expect("it was just set");
    if is_first {
        for line in Problem::summarize(&settings.rules.problems) {
            warn!("{line}");
        }
    }
    settings
}

fn read() -> Settings {
    let variables = Variables::of_process();
    messages::set_filter(&variables);
    let rules = Rules::load(Source::default(), &variables, Program::of_process);
    Settings { variables, rules }
}
