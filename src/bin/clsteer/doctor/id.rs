//! The kinds of findings. Scripts rely on their names, which `docs/doctor.md` lists.

use serde::Serialize;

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
