//! The keys that a file, an `[[app]]` block, a variable or a flag can set.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Hide,
    Show,
    Only,
    Order,
    Apis,
    Names,
    Override,
    SkipGpus,
    SkipDrivers,
    EmptyPlatforms,
    /// It holds blocks, so only a file can set it.
    Rename,
}

/// A key's name as we know it: `Skip_Drivers` is `skip-drivers`.
pub fn key_name(written: &str) -> String {
    written.to_lowercase().replace('_', "-")
}

impl Key {
    pub const ALL: [Self; 11] = [
        Self::Hide,
        Self::Show,
        Self::Only,
        Self::Order,
        Self::Apis,
        Self::Names,
        Self::Override,
        Self::SkipGpus,
        Self::SkipDrivers,
        Self::EmptyPlatforms,
        Self::Rename,
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|key| key.name() == name)
    }

    /// As a file has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hide => "hide",
            Self::Show => "show",
            Self::Only => "only",
            Self::Order => "order",
            Self::Apis => "apis",
            Self::Names => "names",
            Self::Override => "override",
            Self::SkipGpus => "skip-gpus",
            Self::SkipDrivers => "skip-drivers",
            Self::EmptyPlatforms => "empty-platforms",
            Self::Rename => "rename",
        }
    }

    pub fn variable(self) -> Option<&'static str> {
        match self {
            Self::Hide => Some("CLSTEER_HIDE"),
            Self::Show => Some("CLSTEER_SHOW"),
            Self::Only => Some("CLSTEER_ONLY"),
            Self::Order => Some("CLSTEER_ORDER"),
            Self::Apis => Some("CLSTEER_APIS"),
            Self::Names => Some("CLSTEER_NAMES"),
            Self::Override => Some("CLSTEER_OVERRIDE"),
            Self::SkipGpus => Some("CLSTEER_SKIP_GPUS"),
            Self::SkipDrivers => Some("CLSTEER_SKIP_DRIVERS"),
            Self::EmptyPlatforms | Self::Rename => None,
        }
    }

    /// Whether the values of all sources count. Otherwise only the highest source's does.
    pub fn adds_up(self) -> bool {
        matches!(self, Self::Hide | Self::SkipGpus | Self::SkipDrivers)
    }

    /// A blank variable or flag counts as unset. But an empty pin means no devices, as with the
    /// vendors' variables.
    pub fn is_set_by(self, value: &str) -> bool {
        self == Self::Only || !value.trim().is_empty()
    }
}
