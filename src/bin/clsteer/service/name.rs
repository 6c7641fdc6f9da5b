//! The name of a service.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const SUFFIX: &str = ".service";
/// It must fit into a file's name, and into the helper unit's.
const LONGEST: usize = 230;

/// Without its suffix. It has only the characters that systemd allows, so no `/`, `%`, `$` or space.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct UnitName(String);

impl FromStr for UnitName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let stem = text.strip_suffix(SUFFIX).unwrap_or(text);
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
        if stem.is_empty()
            || stem.len() > LONGEST
            || stem.starts_with(['-', '@', '.'])
            || !stem.chars().all(is_allowed)
        {
            return Err("no service can have this name; `systemctl list-unit-files` shows theirs");
        }
        Ok(Self(stem.to_owned()))
    }
}

impl TryFrom<String> for UnitName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<UnitName> for String {
    fn from(name: UnitName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for UnitName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{SUFFIX}", self.0)
    }
}

impl UnitName {
    /// `None` for the name of anything but a service.
    pub fn of_file(name: &str) -> Option<Self> {
        name.ends_with(SUFFIX).then(|| name.parse().ok())?
    }

    pub fn stem(&self) -> &str {
        &self.0
    }

    /// All before the `@`.
    pub fn prefix(&self) -> &str {
        self.0.split_once('@').map_or(&self.0, |(prefix, _)| prefix)
    }

    /// Empty for a template.
    pub fn instance(&self) -> Option<&str> {
        Some(self.0.split_once('@')?.1)
    }

    pub fn is_template(&self) -> bool {
        self.instance() == Some("")
    }

    /// `None` for a unit that is no instance.
    pub fn template(&self) -> Option<Self> {
        self.instance().filter(|instance| !instance.is_empty())?;
        Some(Self(format!("{}@", self.prefix())))
    }
}
