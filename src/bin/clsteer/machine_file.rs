//! The machine file: what `report` writes and `--machine` reads.

use std::path::Path;

use clsteer::host::file;
use clsteer::machine::{DriverEnvironment, Hardware, Machine, PlatformClaims};
use clsteer::text::{decode, shortened};
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::survey::Setup;

const VERSION: u32 = 1;

/// A machine, and how OpenCL is set up on it. A file written by hand may lack the latter.
pub struct Survey {
    pub machine: Machine,
    pub setup: Option<Setup>,
}

#[derive(Serialize, Deserialize)]
struct Document {
    version: u32,
    #[serde(default)]
    environment: DriverEnvironment,
    #[serde(default, rename = "platform", skip_serializing_if = "Vec::is_empty")]
    platforms: Vec<PlatformClaims>,
    #[serde(flatten)]
    hardware: Hardware,
    setup: Option<Setup>,
}

/// Read first, as a later version may have another shape.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// Parses a TOML file of ours that states its `version`. The error has the line, and is short.
pub fn parse_versioned<T: serde::de::DeserializeOwned>(
    path: &Path,
    text: &str,
    known: u32,
) -> Result<T> {
    let mistake = |error: toml::de::Error| {
        let line = text
            .bytes()
            .take(error.span().map_or(0, |span| span.start))
            .filter(|&byte| byte == b'\n')
            .count()
            + 1;
        Failure::usage(format!("{}:{line}: {}", path.display(), shortened(error.message(), 120)))
    };
    let Versioned { version } = toml::from_str(text).map_err(mistake)?;
    if !(1..=known).contains(&version) {
        return Err(Failure::usage(format!(
            "{} is of version {version}, and this clsteer knows only {known}; upgrade clsteer",
            path.display()
        )));
    }
    toml::from_str(text).map_err(mistake)
}

impl Survey {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let Document { environment, platforms, hardware, setup, .. } =
            parse_versioned(path, &decode(bytes), VERSION)?;
        Ok(Self { machine: Machine { environment, platforms, hardware }, setup })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |error| Failure::usage(format!("cannot read {}: {error}", path.display()));
        let mut survey = Self::parse(path, &file::read(path, 16 * 1024).map_err(unreadable)?)?;
        if survey.machine.hardware.models.is_empty() {
            survey.machine.hardware.models =
                clsteer::hardware::id_files::names_for(&survey.machine);
        }
        Ok(survey)
    }

    pub fn into_text(self) -> Result<String> {
        let Machine { environment, platforms, hardware } = self.machine;
        toml::to_string(&Document {
            version: VERSION,
            environment,
            platforms,
            hardware,
            setup: self.setup,
        })
        .map_err(Failure::new)
    }
}
