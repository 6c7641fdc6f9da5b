//! Something that is wrong or worth knowing, and what to do about it.

use std::path::{Path, PathBuf};

use clsteer::config::{Driver, Family, Key};
use clsteer::gpu::Vendor;
use clsteer::sys::text::printable;
use console::style;
use serde::Serialize;

use crate::sys::output::{quote, sudo_clsteer, wrapped};
use crate::sys::unit_name::UnitName;
use crate::systemd::drop_in;
use crate::systemd::unit::Manager;

const COMPUTE_VENDORS: [Vendor; 3] = [Vendor::Amd, Vendor::Nvidia, Vendor::Intel];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Problem,
    /// Worth knowing, and no reason to exit 1.
    Note,
}

/// A part of a fix that `doctor --fix` can carry out, as it touches only what is clsteer's own.
#[derive(Clone, PartialEq)]
pub enum Remedy {
    Add(Key, Vec<String>),
    /// In this file, or else in the one that `--fix` edits.
    Replace(Key, Vec<String>, Option<PathBuf>),
    /// `install --flatpak`
    Flatpak,
    Install {
        prefix: Option<PathBuf>,
        exclusive: bool,
    },
    /// Writes an `.icd` file for this driver.
    Register(PathBuf),
    /// Gives a service the drop-in, and perhaps a block that hides the iGPUs.
    Steer {
        name: UnitName,
        manager: Manager,
        hides_igpus: bool,
    },
}

impl Remedy {
    pub const INSTALL: Self = Self::Install { prefix: None, exclusive: false };

    /// The file or the prefix that it changes, unless that is the system's.
    pub fn users_path(&self) -> Option<&Path> {
        match self {
            Self::Replace(_, _, path) | Self::Install { prefix: path, .. } => path.as_deref(),
            _ => None,
        }
        .filter(|path| !path.starts_with("/etc/clsteer"))
    }

    /// `--fix` restarts nothing itself.
    pub fn restart_command(&self) -> Option<String> {
        let Self::Steer { name, manager, .. } = self else { return None };
        Some(drop_in::restart_command(name, *manager))
    }
}

/// Scripts rely on the serialized fields, and on each `id`.
#[derive(Serialize)]
pub struct Finding {
    pub id: Id,
    pub severity: Severity,
    pub cause: String,
    /// Lines to paste into a shell; those that start with `#` explain.
    pub fix: Vec<String>,
    #[serde(skip)]
    pub remedies: Vec<Remedy>,
    /// The variables that the fix changes.
    #[serde(skip)]
    pub blamed: Vec<String>,
    /// Nothing is left to change, and the next login ends it.
    #[serde(skip)]
    pub awaits_login: bool,
    /// It is why GPUs of these vendors are missing.
    #[serde(skip)]
    explained: Vec<Vendor>,
}

impl Finding {
    pub fn problem(id: Id, cause: impl Into<String>) -> Self {
        Self {
            id,
            severity: Severity::Problem,
            cause: cause.into(),
            fix: Vec::new(),
            remedies: Vec::new(),
            blamed: Vec::new(),
            awaits_login: false,
            explained: Vec::new(),
        }
    }

    pub fn note(id: Id, cause: impl Into<String>) -> Self {
        Self { severity: Severity::Note, ..Self::problem(id, cause) }
    }

    /// A harmless finding also loses its remedies, so that `--fix` changes nothing for it.
    pub fn only_a_note_if(mut self, is_harmless: bool) -> Self {
        if is_harmless {
            self.severity = Severity::Note;
            self.remedies.clear();
        }
        self
    }

    pub fn is_problem(&self) -> bool {
        self.severity == Severity::Problem
    }

    /// Adds a command to the fix.
    pub fn run(mut self, command: impl AsRef<str>) -> Self {
        self.fix.push(printable(command.as_ref()));
        self
    }

    /// Adds an explanation to the fix.
    pub fn say(self, comment: impl AsRef<str>) -> Self {
        self.run(format!("# {}", comment.as_ref()))
    }

    pub fn remedy(mut self, remedy: Remedy) -> Self {
        self.remedies.push(remedy);
        self
    }

    /// Adds the command and the remedy that install clsteer, in a prefix or else in the system.
    pub fn install(self, prefix: Option<&str>, exclusive: bool) -> Self {
        let flag = if exclusive { " --exclusive" } else { "" };
        let command = match prefix {
            Some(prefix) => format!("clsteer install{flag} --prefix {}", quote(prefix)),
            None => format!("{} install{flag}", sudo_clsteer()),
        };
        self.run(command).remedy(Remedy::Install { prefix: prefix.map(Into::into), exclusive })
    }

    pub fn explaining(mut self, vendor: Option<Vendor>) -> Self {
        self.explained.extend(vendor);
        self
    }

    /// It is why the GPUs of this driver are missing. An unknown driver may be anyone's.
    pub fn explaining_driver(mut self, library: &str) -> Self {
        self.explained.extend(match Driver::for_library(library).family {
            Some(Family::Amd | Family::Rocm | Family::AmdgpuPro) => &[Vendor::Amd][..],
            Some(Family::Nvidia) => &[Vendor::Nvidia],
            Some(Family::Intel) => &[Vendor::Intel],
            Some(Family::Rusticl | Family::Clover) => &[Vendor::Amd, Vendor::Intel],
            Some(Family::Pocl | Family::Oclgrind | Family::Arm) => &[],
            None => &COMPUTE_VENDORS,
        });
        self
    }

    pub fn explaining_all(mut self) -> Self {
        self.explained.extend(COMPUTE_VENDORS);
        self
    }

    pub fn explains(&self, vendor: Option<Vendor>) -> bool {
        vendor.is_some_and(|vendor| self.explained.contains(&vendor))
    }
}

// The kinds of findings. Scripts rely on their names, which `docs/doctor.md` lists.

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Id {
    // What is installed.
    NoLoader,
    NoDriver,
    NoDevice,
    GpuWithoutDriver,
    UnregisteredDriver,
    NoUnversionedLoader,

    // What programs get.
    ApiFails,
    IgpuFirst,
    KernelDoesNotBuild,

    // `.icd` files.
    MissingLibrary,
    DoubledIcd,
    MalformedIcd,
    UnreadableIcd,
    UselessIcd,
    VendorFileIsBack,
    SetAsideDriver,
    DeadPath,

    // Drivers.
    MissingDependency,
    #[serde(rename = "old-libstdc++")]
    OldCppLibrary,
    DriverDoesNotLoad,
    DriverCrashes,
    DriverHangs,
    DriverConflict,
    GpuBreaksDriver,
    SkippedDriverLoads,

    // Device files.
    NoPermission,
    MissingDeviceNode,

    // The override.
    MalformedOverride,
    IncompatibleOverride,
    NeedlessOverride,
    IdleOverride,
    BorrowedIsa,

    // Other variables.
    ClashingFilters,
    VariableHidesGpus,
    GpuFiltered,
    VariablesNotPassedOn,

    // Rules.
    BrokenConfig,
    RuleMatchesNothing,
    RuleHidesGpus,
    AllHidden,
    Disabled,
    UnknownProgram,
    DuplicateGpu,
    UnknownAddress,

    // clsteer's installation.
    UnfinishedInstall,
    BrokenInstall,
    UnreadableInstall,
    TooLate,

    // Flatpaks.
    FlatpakNotReached,
    FlatpakStaleRules,
    FlatpakExtensionsClash,

    // clsteer's reach.
    NotInstalled,
    CondaNotReached,
    LoaderWithoutLayers,
    ApisDisagree,
    ServiceNotSteered,
}

// `doctor`'s findings as text.

pub fn finding_text(finding: &Finding) -> String {
    let label = match finding.severity {
        Severity::Problem => style("Problem: ").red().bold(),
        Severity::Note => style("Note: ").yellow().bold(),
    };
    let full_stop = if finding.cause.ends_with(['.', '?']) { "" } else { "." };
    let cause = format!("{}{full_stop}", finding.cause);
    // The wrapping must leave room for the label, but not count its colour codes.
    let room = " ".repeat(console::measure_text_width(&label.to_string()));
    let mut text = format!("{label}{}\n", wrapped(&cause, &room, "  ").trim_start());
    for line in &finding.fix {
        text += &match line.strip_prefix("# ") {
            Some(comment) => wrapped(comment, "    # ", "    # ") + "\n",
            None => format!("    {}\n", style(line).bold()),
        };
    }
    text + "\n"
}
