//! Changes to the environment, as lines for a shell, for Slurm, for systemd or for a container engine.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use clsteer::host::Changes;

use crate::arguments::Format;
use crate::failure::{Failure, Result};
use crate::system::shell;

const FLAGS: &str = "an engine gets flags, from `render::container`";

pub fn lines(format: Format, changes: &Changes) -> impl Iterator<Item = Result<Vec<u8>>> {
    changes.iter().map(move |(name, value)| line(format, name, value))
}

/// A `value` of `None` unsets the variable.
fn line(format: Format, name: &str, value: Option<&OsStr>) -> Result<Vec<u8>> {
    let Some(value) = value else {
        let command = match format {
            Format::Sh | Format::Slurm => "unset",
            Format::Fish => "set -e",
            // Such a file cannot unset. A container or a unit inherits nothing of ours to take back.
            Format::EnvFile | Format::Systemd => "# unset",
            Format::Docker | Format::Podman => unreachable!("{FLAGS}"),
        };
        return Ok(format!("{command} {name}\n").into());
    };
    let (start, value) = match format {
        Format::Sh => (format!("export {name}="), shell::word(value)),
        Format::Fish => (format!("set -gx {name} "), shell::fish_word(value)),
        Format::Slurm => (format!("export {name}="), rest_of_line(name, value)?),
        Format::EnvFile => (format!("{name}="), rest_of_line(name, value)?),
        Format::Systemd => (format!("{name}="), in_double_quotes(value)),
        Format::Docker | Format::Podman => unreachable!("{FLAGS}"),
    };
    Ok([start.as_bytes(), &value, b"\n"].concat())
}

/// For the formats that have no quoting.
fn rest_of_line(name: &str, value: &OsStr) -> Result<Vec<u8>> {
    if value.as_bytes().iter().any(|byte| matches!(byte, b'\n' | b'\r')) {
        return Err(Failure::usage(format!("this format cannot hold the line break in {name}")));
    }
    Ok(value.as_bytes().to_vec())
}

/// As systemd.exec(5) has it for `EnvironmentFile=`.
fn in_double_quotes(value: &OsStr) -> Vec<u8> {
    let mut quoted = vec![b'"'];
    for &byte in value.as_bytes() {
        quoted.extend(b"\"\\`$".contains(&byte).then_some(b'\\'));
        quoted.push(byte);
    }
    quoted.push(b'"');
    quoted
}
