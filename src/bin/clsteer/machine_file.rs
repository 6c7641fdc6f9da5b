//! The machine file: what `report` writes and `--machine` reads.

use std::path::Path;

use clsteer::host::file;
use clsteer::machine::{Hardware, Machine};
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

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    #[serde(flatten)]
    machine: &'a Machine,
    #[serde(flatten)]
    hardware: &'a Hardware,
    setup: &'a Option<Setup>,
}

#[derive(Deserialize)]
struct SetupPart {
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
    fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        // Part by part, as serde forgets the lines of what it flattens.
        let text = decode(bytes);
        let SetupPart { setup } = parse_versioned(path, &text, VERSION)?;
        let hardware = parse_versioned(path, &text, VERSION)?;
        Ok(Self { machine: Machine { hardware, ..parse_versioned(path, &text, VERSION)? }, setup })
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

    pub fn to_text(&self) -> Result<String> {
        let Self { machine, setup } = self;
        toml::to_string(&Document { version: VERSION, machine, hardware: &machine.hardware, setup })
            .map_err(Failure::new)
    }
}
