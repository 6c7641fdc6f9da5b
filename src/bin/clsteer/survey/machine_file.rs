//! The machine file: what `report` writes and `--machine` reads.

use std::path::Path;

use clsteer::host::file;
use clsteer::host::text::decode;
use clsteer::inventory::Hardware;
use clsteer::opencl::model::{PlatformClaims, attach, read_model_names};
use clsteer::plan::Machine;
use serde::{Deserialize, Serialize};

use super::setup::Setup;
use crate::failure::{Failure, Result};
use crate::system::stored;

const VERSION: u32 = 1;

/// A machine, what OpenCL's drivers claim about it, and how they are set up.
pub struct Survey {
    pub machine: Machine,
    /// If not, there are no platforms, and the machine is as the kernel alone shows it.
    pub has_asked_drivers: bool,
    pub platforms: Vec<PlatformClaims>,
    /// A file written by hand may lack this.
    pub setup: Option<Setup>,
}

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    #[serde(flatten)]
    machine: &'a Machine,
    #[serde(rename = "platform", skip_serializing_if = "<[_]>::is_empty")]
    platforms: &'a [PlatformClaims],
    #[serde(flatten)]
    hardware: &'a Hardware,
    setup: &'a Option<Setup>,
}

#[derive(Deserialize)]
struct OpenClPart {
    #[serde(rename = "platform", default)]
    platforms: Vec<PlatformClaims>,
    setup: Option<Setup>,
}

impl Survey {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = file::read(path, 16 * 1024)
            .map_err(|error| Failure::usage(format!("cannot read {}: {error}", path.display())))?;
        // Part by part, as serde forgets the lines of what it flattens.
        let text = decode(&bytes);
        let OpenClPart { platforms, setup } = stored::parse(path, &text, VERSION)?;
        let machine: Machine = stored::parse(path, &text, VERSION)?;
        let mut machine = machine.on(stored::parse(path, &text, VERSION)?);
        if machine.hardware.models.is_empty() {
            read_model_names(&mut machine, &platforms);
        }
        attach(&mut machine, &platforms);
        Ok(Self { machine, has_asked_drivers: true, platforms, setup })
    }

    pub fn to_text(&self) -> Result<String> {
        let Self { machine, platforms, setup, .. } = self;
        let hardware = &machine.hardware;
        let document = Document { version: VERSION, machine, platforms, hardware, setup };
        toml::to_string(&document).map_err(Failure::new)
    }
}
