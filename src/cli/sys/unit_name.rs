//! The name of a systemd service.

use std::fmt;
use std::str::FromStr;

const SUFFIX: &str = ".service";
/// The name must fit into a file name, also as the instance of the helper unit.
const MAX_LENGTH: usize = 230;

/// A service's name. It has only the characters that systemd allows, so no `/`, `%`, `$` or space.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnitName(String);

impl UnitName {
    /// Parses a name that has its suffix. `None` for any unit but a service.
    pub fn from_file_name(name: &str) -> Option<Self> {
        name.ends_with(SUFFIX).then(|| name.parse().ok())?
    }

    /// The name without `.service`.
    pub fn stem(&self) -> &str {
        &self.0
    }

    /// The part before the `@`, or the whole stem.
    pub fn prefix(&self) -> &str {
        self.0.split_once('@').map_or(&self.0, |(prefix, _)| prefix)
    }

    pub fn is_template(&self) -> bool {
        self.instance() == Some("")
    }

    /// The template of an instance. `None` for any other unit.
    pub fn template(&self) -> Option<Self> {
        self.instance().filter(|instance| !instance.is_empty())?;
        Some(Self(format!("{}@", self.prefix())))
    }

    fn instance(&self) -> Option<&str> {
        Some(self.0.split_once('@')?.1)
    }
}

impl FromStr for UnitName {
    type Err = &'static str;

    /// The suffix is optional.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let stem = text.strip_suffix(SUFFIX).unwrap_or(text);
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
        if stem.is_empty()
            || stem.len() > MAX_LENGTH
            || stem.starts_with(['-', '@', '.'])
            || !stem.chars().all(is_allowed)
        {
            return Err(
                "no service can have this name; `systemctl list-unit-files` lists the services",
            );
        }
        Ok(Self(stem.to_owned()))
    }
}

impl fmt::Display for UnitName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{SUFFIX}", self.0)
    }
}
