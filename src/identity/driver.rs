//! Which driver a platform or a library is, and how much we prefer it.

use crate::machine::{DriverEnvironment, PlatformClaims};
use crate::text::file_name;

/// A family, a piece of its library's file name, and a piece of its platform's name.
const SIGNS: [(&str, &str, &str); 9] = [
    ("amd", "libamdocl", "amd accelerated parallel processing"),
    ("nvidia", "libnvidia-opencl", "nvidia cuda"),
    ("intel", "libigdrcl", "intel(r)"),
    ("intel", "libintelocl", "intel(r)"),
    ("arm", "libmali", "arm platform"),
    ("rusticl", "librusticl", "rusticl"),
    ("clover", "libmesaopencl", "clover"),
    ("pocl", "libpocl", "portable computing language"),
    ("oclgrind", "liboclgrind", "oclgrind"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    /// One of [`Self::FAMILIES`], or else the library's name without `lib` and `.so`.
    /// It is `amd` while nothing tells `rocm` from `amdgpu-pro`, which share a file name.
    pub family: String,
    pub library: String,
}

impl Driver {
    pub const FAMILIES: [&str; 10] = [
        "amd",
        "rocm",
        "amdgpu-pro",
        "nvidia",
        "intel",
        "arm",
        "rusticl",
        "clover",
        "pocl",
        "oclgrind",
    ];

    /// As much as can be said before the library is loaded.
    pub fn of_library(library: &str) -> Self {
        Self::of(&PlatformClaims { library: library.to_owned(), ..PlatformClaims::default() })
    }

    pub fn of(platform: &PlatformClaims) -> Self {
        let file = file_name(&platform.library).to_lowercase();
        let name = platform.name.to_lowercase();
        let by_name = SIGNS.iter().find(|(_, _, sign)| name.starts_with(sign));
        let family = match by_name
            .or_else(|| SIGNS.iter().find(|(_, sign, _)| file.starts_with(sign)))
        {
            Some(("amd", ..)) => amd_family(platform),
            Some((family, ..)) => family,
            None => {
                file.strip_prefix("lib").unwrap_or(&file).split(".so").next().unwrap_or_default()
            }
        };
        Self { family: family.to_owned(), library: platform.library.clone() }
    }

    pub fn file_name(&self) -> &str {
        file_name(&self.library)
    }

    /// Whether this is one of AMD's own runtimes.
    pub fn is_amd(&self) -> bool {
        matches!(self.family.as_str(), "amd" | "rocm" | "amdgpu-pro")
    }

    /// Whether the driver may find its GPUs through KFD, and so obey an HSA override.
    pub fn may_be_rocm(&self) -> bool {
        matches!(self.family.as_str(), "amd" | "rocm")
    }

    /// Lower is better: vendors' own runtimes, rusticl, the rest, Clover.
    pub fn rank(&self) -> u8 {
        match self.family.as_str() {
            "amd" | "rocm" | "amdgpu-pro" | "nvidia" | "intel" | "arm" => 0,
            "rusticl" => 1,
            "clover" => 3,
            _ => 2,
        }
    }

    /// Orders drivers by preference, and never by the order in which they were found.
    pub fn preference(&self) -> impl Ord + '_ {
        (self.rank(), self.family == "amdgpu-pro", self.file_name(), &self.library)
    }

    /// The driver's own variables for choosing and ordering devices.
    pub fn filter_variables(&self) -> &'static [&'static str] {
        match self.family.as_str() {
            "amd" | "rocm" => &DriverEnvironment::AMD_FILTERS,
            "amdgpu-pro" => &DriverEnvironment::AMD_FILTERS[1..],
            "nvidia" => &DriverEnvironment::NVIDIA_FILTERS,
            _ => &[],
        }
    }
}

fn amd_family(platform: &PlatformClaims) -> &'static str {
    let card = platform
        .devices
        .iter()
        .find(|device| device.is_card() && !device.driver_version.is_empty());
    match card {
        Some(card) if card.driver_version.contains("HSA") => "rocm",
        Some(_) => "amdgpu-pro",
        None if platform.library.contains("orca") || platform.library.contains("amdgpu-pro") => {
            "amdgpu-pro"
        }
        None if platform.library.contains("/rocm") => "rocm",
        None => "amd",
    }
}
