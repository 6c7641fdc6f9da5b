//! What each distribution calls the packages that a fix needs.

use clsteer::host::text::decimal;

use super::finding::Finding;
use super::subject::Subject;
use crate::system::shell::quote;

#[derive(Clone, Copy, PartialEq)]
pub enum Package {
    Loader,
    /// The name `libOpenCL.so`.
    LoadersLink,
    Rocm,
    Mesa,
    Nvidia,
    Intel,
    IntelLegacy,
    Pocl,
}

#[derive(Clone, Copy, PartialEq)]
enum Distribution {
    Debian,
    Ubuntu,
    Fedora,
    Arch,
}

/// A machine file that does not say is taken for Debian's.
fn distribution(subject: &Subject) -> Option<Distribution> {
    let ids = subject.host().and_then(|host| host.distribution.as_deref()).unwrap_or("debian");
    ids.split(' ').find_map(|id| match id {
        "debian" => Some(Distribution::Debian),
        "ubuntu" => Some(Distribution::Ubuntu),
        "fedora" => Some(Distribution::Fedora),
        "arch" => Some(Distribution::Arch),
        _ => None,
    })
}

impl Package {
    /// `None` if the distribution lacks it, or has it under no fixed name.
    fn name(self, distribution: Distribution, version: Option<&str>) -> Option<&'static str> {
        use Distribution::{Arch, Debian, Fedora, Ubuntu};
        Some(match (self, distribution, version) {
            (Self::Rocm, Debian, Some("11" | "12")) | (Self::Rocm, Ubuntu, Some("22.04")) => {
                return None;
            }
            (Self::Intel, Debian, Some("13")) => return None,
            (Self::Nvidia, Ubuntu, _) | (Self::IntelLegacy, ..) => return None,
            (Self::Loader, Debian | Ubuntu, _) => "ocl-icd-libopencl1",
            (Self::Loader, Fedora | Arch, _) => "ocl-icd",
            (Self::LoadersLink, Debian | Ubuntu, _) => "ocl-icd-opencl-dev",
            (Self::LoadersLink, Fedora, _) => "ocl-icd-devel",
            (Self::LoadersLink, Arch, _) => "ocl-icd",
            (Self::Rocm, Debian | Ubuntu, _) => "rocm-opencl-icd",
            (Self::Rocm, Fedora, _) => "rocm-opencl",
            (Self::Rocm, Arch, _) => "rocm-opencl-runtime",
            (Self::Mesa, Debian | Ubuntu, _) => "mesa-opencl-icd",
            (Self::Mesa, Fedora, _) => "mesa-libOpenCL",
            (Self::Mesa, Arch, _) => "opencl-mesa",
            (Self::Nvidia, Debian, _) => "nvidia-opencl-icd",
            (Self::Nvidia, Fedora, _) => "xorg-x11-drv-nvidia-cuda",
            (Self::Nvidia, Arch, _) => "opencl-nvidia",
            (Self::Intel, Debian | Ubuntu, _) => "intel-opencl-icd",
            (Self::Intel, Fedora, _) => "intel-opencl",
            (Self::Intel, Arch, _) => "intel-compute-runtime",
            (Self::Pocl, Debian | Ubuntu, _) => "pocl-opencl-icd",
            (Self::Pocl, Fedora | Arch, _) => "pocl",
        })
    }

    fn description(self) -> &'static str {
        match self {
            Self::Loader => "the OpenCL loader ocl-icd",
            Self::LoadersLink => "the development package of the OpenCL loader",
            Self::Rocm => "ROCm's OpenCL driver, from AMD",
            Self::Mesa => "Mesa's OpenCL driver rusticl",
            Self::Nvidia => {
                "the OpenCL part of NVIDIA's driver; on Ubuntu that is libnvidia-compute-N, for \
                 your driver's version N"
            }
            Self::Intel => "Intel's compute-runtime, from its releases on GitHub",
            Self::IntelLegacy => {
                "Intel's legacy driver: intel-opencl-icd-legacy in Debian unstable, \
                 intel-compute-runtime-legacy in Arch's AUR, or intel-opencl-icd-legacy1 from the \
                 releases of Intel's compute-runtime"
            }
            Self::Pocl => "PoCL, which computes on the CPU",
        }
    }
}

pub fn advise_installing(finding: Finding, package: Package, subject: &Subject) -> Finding {
    let version = subject.host().and_then(|host| host.distribution_version.as_deref());
    let command = |distribution| {
        let manager = match distribution {
            Distribution::Debian | Distribution::Ubuntu => "apt install",
            Distribution::Fedora => "dnf install",
            Distribution::Arch => "pacman -S",
        };
        Some(format!("sudo {manager} {}", package.name(distribution, version)?))
    };
    match distribution(subject).and_then(command) {
        Some(command) => finding.run(command),
        None => finding.say(format!("Install {}.", package.description())),
    }
}

pub fn advise_finding_package(finding: Finding, file: &str, subject: &Subject) -> Finding {
    let command = match distribution(subject) {
        Some(Distribution::Debian | Distribution::Ubuntu) => {
            format!("apt-file search {}", quote(file))
        }
        Some(Distribution::Fedora) => format!("dnf provides {}", quote(format!("*/{file}"))),
        Some(Distribution::Arch) => format!("pacman -F {}", quote(file)),
        None => return finding.say(format!("Install the package that has {file}.")),
    };
    finding.say("Install the package that this names:").run(command)
}

/// `error` is the compiler's.
pub fn advise_on_build(finding: Finding, error: &str, subject: &Subject) -> Finding {
    const HEADER: &str = "opencl-c-base.h";
    let llvm = error
        .split_once("/usr/lib/llvm-")
        .and_then(|(_, rest)| decimal::<u32>(rest.split('/').next()?));
    match (error.contains(HEADER), llvm) {
        // Only Debian's family has that directory.
        (true, Some(version)) => {
            finding.run(format!("sudo apt install libclang-common-{version}-dev"))
        }
        (true, None) => advise_finding_package(finding, HEADER, subject),
        (false, _) => {
            finding.say("The driver's compiler is at fault, so try another release of the driver.")
        }
    }
}
