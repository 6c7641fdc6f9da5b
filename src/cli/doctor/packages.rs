//! Advice on what to install: the driver that a GPU needs, and each distribution's package for it.

use crate::config::{Driver, Family};
use crate::gpu::{Gpu, PciId, Vendor};
use crate::sys::text::decimal;

use super::finding::Finding;
use super::subject::Subject;
use crate::cli::sys::output::quote;

#[derive(Clone, Copy, PartialEq)]
pub enum Package {
    Loader,
    /// The package with the link `libOpenCL.so`.
    LoaderDev,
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

/// The releases whose package of a vendor's driver is old enough to have the chips dropped since.
const WITH_ROCM_5: &[(Distribution, &str)] =
    &[(Distribution::Debian, "13"), (Distribution::Ubuntu, "24.04")];
const WITH_INTELS_OLD_DRIVER: &[(Distribution, &str)] = &[
    (Distribution::Debian, "11"),
    (Distribution::Debian, "12"),
    (Distribution::Ubuntu, "22.04"),
    (Distribution::Ubuntu, "24.04"),
];

/// The family of the distribution. A machine file that does not say counts as Debian.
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
    /// The package's name. `None` if the distribution lacks it, or has it under no fixed name.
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
            (Self::LoaderDev, Debian | Ubuntu, _) => "ocl-icd-opencl-dev",
            (Self::LoaderDev, Fedora, _) => "ocl-icd-devel",
            (Self::LoaderDev, Arch, _) => "ocl-icd",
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
            Self::LoaderDev => "the development package of the OpenCL loader",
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

fn version(subject: &Subject) -> Option<&str> {
    subject.host()?.distribution_version.as_deref()
}

/// Whether this is one of these releases.
fn is_release(releases: &[(Distribution, &str)], subject: &Subject) -> bool {
    distribution(subject).zip(version(subject)).is_some_and(|own| releases.contains(&own))
}

/// The installed packages that installing this one would remove, each with whether its driver has
/// a device. Debian's package of ROCm's driver conflicts with Mesa's and PoCL's.
fn removed_by(package: Package, subject: &Subject) -> Vec<(&'static str, bool)> {
    let name = |package: Package| {
        let is_debians = |own: &_| matches!(own, Distribution::Debian | Distribution::Ubuntu);
        package.name(distribution(subject).filter(is_debians)?, version(subject))
    };
    let rivals: &[Package] = match package {
        Package::Rocm if name(package).is_some() => &[Package::Mesa, Package::Pocl],
        Package::Mesa | Package::Pocl => &[Package::Rocm],
        _ => &[],
    };
    let if_installed = |&rival: &Package| {
        let is_its = |driver: &Driver| match rival {
            // AMD's own packages conflict with nothing.
            _ if driver.library.starts_with("/opt/") => false,
            Package::Rocm => driver.may_be_rocm(),
            Package::Mesa => driver.is(Family::Rusticl) || driver.is(Family::Clover),
            _ => driver.is(Family::Pocl),
        };
        let works = subject.unsteered.devices.iter().any(|device| is_its(&device.driver));
        let name = name(rival)?;
        subject.has_driver(is_its).then_some((name, works))
    };
    rivals.iter().filter_map(if_installed).collect()
}

fn removes_working_driver(package: Package, subject: &Subject) -> bool {
    removed_by(package, subject).iter().any(|&(_, works)| works)
}

/// Adds the command that installs a package, unless that would remove a working driver.
pub fn advise_installing(mut finding: Finding, package: Package, subject: &Subject) -> Finding {
    let (version, removed) = (version(subject), removed_by(package, subject));
    if let Some((rival, _)) = removed.iter().find(|&&(_, works)| works) {
        return finding.say(format!(
            "Install {}, but not the distribution's package: that removes {rival}, which works.",
            package.description()
        ));
    }
    for (rival, _) in removed {
        finding = finding.say(format!("This removes {rival}, which shows no device here."));
    }
    let command = |distribution| {
        let manager = match distribution {
            Distribution::Debian | Distribution::Ubuntu => "apt install",
            Distribution::Fedora => "dnf install",
            Distribution::Arch => "pacman -S",
        };
        Some(format!("sudo {manager} {}", package.name(distribution, version)?))
    };
    match distribution(subject).and_then(command) {
        Some(command) => finding.suggest(command),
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
    finding.say("Install the package that this names:").suggest(command)
}

/// Adds advice on this error of a driver's compiler.
pub fn advise_on_build(finding: Finding, error: &str, subject: &Subject) -> Finding {
    const HEADER: &str = "opencl-c-base.h";
    let llvm = error
        .split_once("/usr/lib/llvm-")
        .and_then(|(_, rest)| decimal::<u32>(rest.split('/').next()?));
    match (error.contains(HEADER), llvm) {
        // Only Debian's family has that directory.
        (true, Some(version)) => {
            finding.suggest(format!("sudo apt install libclang-common-{version}-dev"))
        }
        (true, None) => advise_finding_package(finding, HEADER, subject),
        (false, _) => {
            finding.say("The driver's compiler is at fault, so try another release of the driver.")
        }
    }
}

/// Whether this is the vendor's own OpenCL driver for its GPUs.
pub fn is_vendors_driver(driver: &Driver, vendor: Option<Vendor>) -> bool {
    match vendor {
        Some(Vendor::Amd) => driver.is_amd(),
        Some(Vendor::Nvidia) => driver.is(Family::Nvidia),
        // Intel's other driver is for CPUs.
        _ => driver.is(Family::Intel) && !driver.file_name().starts_with("libintelocl"),
    }
}

/// Adds how to get OpenCL on a GPU that no driver shows. A driver that is installed comes first,
/// and is never to be installed again.
pub fn advise_driver(mut finding: Finding, gpu: &Gpu, subject: &Subject) -> Finding {
    if is_too_old(gpu) {
        return finding
            .say("It is too old for the vendor's OpenCL driver, and for Mesa's rusticl.");
    }
    let gallium = match (gpu.vendor(), gpu.kernel_driver.as_deref()) {
        (Some(Vendor::Nvidia), Some("nouveau")) => Some("nouveau"),
        (Some(Vendor::Nvidia), _) => None,
        (Some(Vendor::Amd), _) => Some("radeonsi"),
        _ => Some("iris"),
    };
    let has_rusticl = subject.has_driver(|driver| driver.is(Family::Rusticl));
    let enabled = subject.env().get("RUSTICL_ENABLE").unwrap_or_default();
    let enable = |finding, gallium| {
        let list = if enabled.is_empty() { "" } else { "\"$RUSTICL_ENABLE\"," };
        let command = format!("export RUSTICL_ENABLE={list}{gallium}");
        subject.advise_changing(finding, "RUSTICL_ENABLE", &command)
    };
    match gallium {
        Some(gallium) if has_rusticl && !enabled.contains(gallium) => {
            finding.cause += ". Mesa's rusticl is installed, but off for this GPU";
            finding = enable(finding.say("Turn it on, here and in your login files:"), gallium);
            advise_vendors_driver(finding.say("Or use the vendor's own driver."), gpu, subject)
        }
        Some(gallium) if !has_rusticl && !removes_working_driver(Package::Mesa, subject) => {
            finding = advise_vendors_driver(finding, gpu, subject).say("Or use Mesa's driver:");
            enable(advise_installing(finding, Package::Mesa, subject), gallium)
        }
        _ => advise_vendors_driver(finding, gpu, subject),
    }
}

fn advise_vendors_driver(mut finding: Finding, gpu: &Gpu, subject: &Subject) -> Finding {
    let address = gpu.address;
    match gpu.kernel_driver.as_deref() {
        Some("radeon") => {
            return finding.say("ROCm needs the kernel driver amdgpu, and it has radeon.");
        }
        Some("nouveau") => {
            return finding
                .say("NVIDIA's OpenCL needs NVIDIA's own kernel driver, and it has nouveau.");
        }
        None if gpu.render_node.is_none() && !gpu.has_nvidia_driver() => {
            finding =
                finding.say(format!("It may lack a kernel driver; see `lspci -ks {address}`."));
        }
        _ => {}
    }
    let is_installed = subject.has_driver(|driver| is_vendors_driver(driver, gpu.vendor()));
    let package = match gpu.vendor() {
        Some(Vendor::Amd)
            if is_dropped_by_rocm(gpu) && (is_installed || !is_release(WITH_ROCM_5, subject)) =>
        {
            return finding.say("ROCm's OpenCL has dropped this chip. The older ROCm 5.7 has it.");
        }
        Some(Vendor::Amd) if !is_installed => Package::Rocm,
        Some(Vendor::Amd) if gpu.kfd_node.is_none() => {
            return finding.say("The kernel's compute driver does not have it, so ROCm cannot; see `dmesg | grep kfd`.");
        }
        Some(Vendor::Amd) => {
            let version = subject.host().and_then(|host| host.rocm_version.as_deref());
            let rocm = version.map_or("This ROCm".into(), |version| format!("ROCm {version}"));
            return finding
                .say(format!("{rocm} does not show it. Try a release that supports its chip."));
        }
        Some(Vendor::Nvidia) if !is_installed => Package::Nvidia,
        Some(Vendor::Nvidia) => {
            return finding
                .say("NVIDIA's driver is installed. After an upgrade it needs a reboot:")
                .suggest("nvidia-smi");
        }
        _ if needs_intels_legacy_driver(gpu)
            && (is_installed || !is_release(WITH_INTELS_OLD_DRIVER, subject)) =>
        {
            finding = finding.say("Intel's current driver has dropped this generation.");
            Package::IntelLegacy
        }
        _ if !is_installed => Package::Intel,
        _ => {
            return finding
                .say("Intel's driver is installed, but may be older than this GPU. Upgrade it.");
        }
    };
    advise_installing(finding, package, subject)
}

/// Whether its vendor's current driver no longer supports the GPU.
pub fn is_dropped(gpu: &Gpu) -> bool {
    is_dropped_by_rocm(gpu) || needs_intels_legacy_driver(gpu) || is_too_old(gpu)
}

/// Whether it is older than Vega. ROCm 6.4 offers such a GPU to HIP alone, and 7.2 to no API.
pub fn is_dropped_by_rocm(gpu: &Gpu) -> bool {
    gpu.isa.is_some_and(|isa| (1..9).contains(&isa.major))
}

/// Whether no current driver supports the GPU: AMD's before GCN, which our table of chips lacks,
/// and Intel's from Sandy Bridge to Haswell.
fn is_too_old(gpu: &Gpu) -> bool {
    const INTELS_HIGH_BYTES: [u16; 6] = [0x01, 0x04, 0x0a, 0x0c, 0x0d, 0x0f];
    let is_intels =
        |id: PciId| id.is_by(Vendor::Intel) && INTELS_HIGH_BYTES.contains(&(id.device >> 8));
    (gpu.kernel_driver.as_deref() == Some("radeon") && gpu.chip.is_none())
        || (gpu.pci_id.is_some_and(is_intels) && !needs_intels_legacy_driver(gpu))
}

/// Whether it is of Gen8 to Gen11. The ids are from `devices_base.inl` of Intel's compute-runtime
/// 24.35, the last release to support them.
fn needs_intels_legacy_driver(gpu: &Gpu) -> bool {
    const HIGH_BYTES: [u16; 12] =
        [0x16, 0x19, 0x1a, 0x31, 0x3e, 0x45, 0x4e, 0x59, 0x5a, 0x8a, 0x98, 0x9b];
    let id = gpu.pci_id.filter(|id| id.is_by(Vendor::Intel));
    id.is_some_and(|id| HIGH_BYTES.contains(&(id.device >> 8)) || id.device == 0x0a84)
}
