//! What a check reports: a cause, advice to paste into a shell, and what `--fix` may do about it.

use crate::config::{Driver, Family};
use crate::gpu::{PciAddress, Vendor};
use crate::sys::text::printable;
use serde::Serialize;

use super::fix::{ConfigEdit, Fix};
use crate::cli::install::InstallRequest;
use crate::cli::sys::output::{quote, sudo_clsteer};

const COMPUTE_VENDORS: [Vendor; 3] = [Vendor::Amd, Vendor::Nvidia, Vendor::Intel];

/// Something that is wrong or worth knowing. Scripts rely on the serialized fields.
#[derive(Serialize)]
pub struct Finding {
    pub id: Id,
    pub severity: Severity,
    pub cause: String,
    /// Lines to paste into a shell. Those that start with `#` are comments.
    #[serde(rename = "fix")]
    pub advice: Vec<String>,
    /// What `doctor --fix` does about it.
    #[serde(skip)]
    pub fix: Fix,
    /// Nothing is left to change, and the next login ends it.
    #[serde(skip)]
    pub awaits_login: bool,
    #[serde(skip)]
    pub tags: Tags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Problem,
    /// Worth knowing, but no reason to exit with 1.
    Note,
}

/// What a finding is about. The tables in `checks` compare these, to leave one finding per cause.
#[derive(Default)]
pub struct Tags {
    /// The vendors whose GPUs programs lose to it.
    pub vendors: Vec<Vendor>,
    /// The environment variables that are at fault.
    pub env_vars: Vec<String>,
    /// It comes from the settings of a service, a menu entry or a Flatpak.
    pub is_about_launcher: bool,
    /// It is left out if another finding explains any of these.
    pub symptoms: Vec<Symptom>,
}

/// What a check has seen that may only follow from another finding.
#[derive(Clone, PartialEq)]
pub enum Symptom {
    /// Programs lack GPUs or fail, and the check cannot say why.
    UnknownCause,
    /// No OpenCL driver that we load ourselves has a device.
    NoDevice,
    /// No OpenCL driver shows this GPU.
    MissingGpu(PciAddress),
    /// A rule is meant to leave this GPU, but OpenCL has no device for it.
    RuleLacksGpu(PciAddress),
    /// HIP or CUDA fails or has no GPU. Each shares a runtime with its vendor's OpenCL.
    RuntimeFails(Vendor),
    /// A library works better without this environment variable.
    HarmfulVariable(String),
    /// An API does not get from the rules what the user would expect.
    UnexpectedResult,
    /// The rules do not reach an API, for want of an installation.
    NeedsInstall,
    /// The loader may start AMD's driver before clsteer.
    LoadOrder,
    /// HIP's first device is an iGPU.
    IgpuFirst,
    /// `HSA_OVERRIDE_GFX_VERSION` is set for nothing.
    NeedlessOverride,
}

impl Severity {
    pub fn problem_if(condition: bool) -> Self {
        if condition { Self::Problem } else { Self::Note }
    }
}

impl Finding {
    pub fn new(id: Id, severity: Severity, cause: impl Into<String>) -> Self {
        Self {
            id,
            severity,
            cause: cause.into(),
            advice: Vec::new(),
            fix: Fix::default(),
            awaits_login: false,
            tags: Tags::default(),
        }
    }

    pub fn problem(id: Id, cause: impl Into<String>) -> Self {
        Self::new(id, Severity::Problem, cause)
    }

    pub fn note(id: Id, cause: impl Into<String>) -> Self {
        Self::new(id, Severity::Note, cause)
    }

    pub fn is_problem(&self) -> bool {
        self.severity == Severity::Problem
    }

    /// Whether it says that some program fails or lacks a GPU, even if it is only a note.
    pub fn says_programs_fail(&self) -> bool {
        use Id::*;
        matches!(
            self.id,
            ApiFails
                | KernelDoesNotBuild
                | MixedIsas
                | RocblasLacksIsa
                | NoUnversionedLoader
                | NoPermission
                | MissingDeviceNode
                | IncompatibleOverride
                | VariableHidesGpus
                | StartedBeforeDriver
                | FlatpakWithoutDriver
        )
    }

    /// Adds a command to the advice.
    pub fn suggest(mut self, command: impl AsRef<str>) -> Self {
        self.advice.push(printable(command.as_ref()));
        self
    }

    /// Adds a comment to the advice.
    pub fn say(self, comment: impl AsRef<str>) -> Self {
        self.suggest(format!("# {}", comment.as_ref()))
    }

    /// Adds `sudo clsteer doctor --fix` to the advice.
    pub fn suggest_fix(self) -> Self {
        self.suggest(format!("{} doctor --fix", sudo_clsteer()))
    }

    /// Adds an installation to the advice and to the fix, in a prefix or else in the system.
    pub fn install(self, prefix: Option<&str>, exclusive: bool) -> Self {
        let flag = if exclusive { " --exclusive" } else { "" };
        let command = match prefix {
            Some(prefix) => format!("clsteer install{flag} --prefix {}", quote(prefix)),
            None => format!("{} install{flag}", sudo_clsteer()),
        };
        let request = InstallRequest {
            prefix: prefix.map(Into::into),
            exclusive,
            ..InstallRequest::default()
        };
        self.suggest(command).fix_by_install(request)
    }

    pub fn fix_by_edit(mut self, edit: ConfigEdit) -> Self {
        self.fix.edit = Some(edit);
        self
    }

    pub fn fix_by_install(mut self, request: InstallRequest) -> Self {
        self.fix.install = Some(request);
        self
    }

    /// Tags it as the reason why GPUs of these vendors are missing.
    pub fn affects(mut self, vendors: impl IntoIterator<Item = Vendor>) -> Self {
        self.tags.vendors.extend(vendors);
        self
    }

    pub fn affects_all(self) -> Self {
        self.affects(COMPUTE_VENDORS)
    }

    /// Tags it as the reason why this driver's GPUs are missing. An unknown driver may be any vendor's.
    pub fn affects_driver(self, library: &str) -> Self {
        match Driver::for_library(library).family {
            Some(Family::Amd | Family::Rocm | Family::AmdgpuPro) => self.affects([Vendor::Amd]),
            Some(Family::Nvidia) => self.affects([Vendor::Nvidia]),
            Some(Family::Intel) => self.affects([Vendor::Intel]),
            Some(Family::Rusticl | Family::Clover) => self.affects([Vendor::Amd, Vendor::Intel]),
            Some(Family::Pocl | Family::Oclgrind | Family::Arm) => self,
            None => self.affects_all(),
        }
    }

    /// Tags it with the environment variable that is at fault.
    pub fn about_env_var(mut self, name: &str) -> Self {
        self.tags.env_vars.push(name.to_owned());
        self
    }

    /// Tags it with what another finding may explain.
    pub fn symptoms(mut self, symptoms: impl IntoIterator<Item = Symptom>) -> Self {
        self.tags.symptoms.extend(symptoms);
        self
    }
}

impl Tags {
    pub fn has_vendor(&self, vendor: Vendor) -> bool {
        self.vendors.contains(&vendor)
    }

    pub fn has_env_var(&self, name: &str) -> bool {
        self.env_vars.iter().any(|own| own == name)
    }
}

/// The kinds of findings. Scripts rely on their serialized names, which `docs/doctor.md` lists.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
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
    MixedIsas,
    RocblasLacksIsa,
    CudaOrder,

    // A process or a service.
    Confined,
    StartedBeforeDriver,
    UncheckedLibrary,
    ProcessNotSteered,

    // `.icd` files.
    MissingLibrary,
    DoubledIcd,
    MalformedIcd,
    UnreadableIcd,
    UselessIcd,
    VendorFileIsBack,
    #[serde(rename = "set-aside-driver")]
    DivertedDriver,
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
    #[serde(rename = "borrowed-isa")]
    PartlyCompatibleIsa,

    // Other environment variables.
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
    #[serde(rename = "too-late")]
    LoadOrder,

    // Flatpaks.
    FlatpakNotReached,
    FlatpakWithoutDriver,
    FlatpakStaleRules,
    FlatpakExtensionsClash,

    // clsteer's reach.
    NotInstalled,
    CondaNotReached,
    LoaderWithoutLayers,
    ApisDisagree,
    ServiceNotSteered,
}
