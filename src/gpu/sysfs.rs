//! Reads what the kernel says about GPUs: the topology of AMD's compute driver (KFD), which an HSA
//! override does not touch; the PCI devices; and `/proc/driver/nvidia`.
//!
//! These types are part of the machine file (`docs/machine-files.md`). Stored files must keep
//! opening, so a stored field may be added but never renamed.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::chips::Chip;
use super::ids::{PciAddress, PciId, RenderNode, Topology, UniqueId, Uuid, Vendor};
use super::names;
use crate::sys::fs;
use crate::sys::text::{decimal, hex};

/// The raw entries from which [`super::Gpu`]s are merged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hardware {
    /// The nodes that this process can read, in node order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kfd: Vec<KfdNode>,
    /// Display controllers and accelerators, in address order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pci: Vec<PciDevice>,
    /// Empty unless names or UUIDs are needed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nvidia: Vec<NvidiaGpu>,
    /// Empty unless names are needed.
    #[serde(rename = "model", skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<ModelName>,
}

/// How much [`Hardware::read`] reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Only files that the kernel answers from memory.
    Quick,
    /// Also what NVIDIA's driver knows, which wakes a sleeping NVIDIA GPU.
    WithUuids,
    /// Also model names, which takes reading over a megabyte of id files.
    WithNames,
}

impl Hardware {
    pub fn read(sysfs: &Path, detail: Detail) -> Self {
        let root = SystemRoot::around(sysfs);
        let kfd = read_kfd_nodes(&root);
        let pci = read_pci_devices(&root, &kfd, detail != Detail::Quick);
        let mut hardware = Self { kfd, pci, ..Self::default() };
        if detail != Detail::Quick {
            hardware.nvidia = read_nvidia_gpus(&root);
        }
        if detail == Detail::WithNames {
            hardware.models = names::names_for(&hardware.ids());
        }
        hardware
    }

    pub fn ids(&self) -> BTreeSet<PciId> {
        let kfd_ids = self.kfd.iter().filter_map(|node| node.id);
        self.pci.iter().map(|device| device.id).chain(kfd_ids).collect()
    }
}

/// Whether this process may open a device file for reading and writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Allowed,
    /// By the file's permissions: the user is not in its group.
    Denied,
    /// By a device cgroup.
    Withheld,
    /// There is no such file, as in a container that was not given it.
    Missing,
}

/// A node of AMD's compute driver. A CPU node has only its number.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KfdNode {
    pub node: u32,
    /// On a partitioned GPU the function is the partition.
    pub address: Option<PciAddress>,
    pub id: Option<PciId>,
    pub gfx_target_version: Option<u32>,
    pub compute_units: Option<u32>,
    pub unique_id: Option<UniqueId>,
    #[serde(rename = "render_minor")]
    pub render_node: Option<RenderNode>,
    pub access: Option<Access>,
}

/// A display controller or an accelerator in `/sys/bus/pci/devices`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PciDevice {
    pub address: PciAddress,
    pub id: PciId,
    /// Its class is that of a processing accelerator, not of a display controller.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accelerator: bool,
    /// The PCI revision. Read only for AMD's devices.
    pub revision: Option<u8>,
    /// The memory in bytes. Read only for AMD's devices.
    pub vram: Option<u64>,
    /// What amdgpu's `board_info` and sensors suggest.
    pub integrated: Option<bool>,
    pub kernel_driver: Option<String>,
    pub numa_node: Option<u32>,
    #[serde(rename = "render_minor")]
    pub render_node: Option<RenderNode>,
    pub access: Option<Access>,
}

/// A GPU as NVIDIA's kernel driver describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NvidiaGpu {
    pub address: PciAddress,
    pub model: Option<String>,
    pub uuid: Option<Uuid>,
    /// The number in `/dev/nvidia0`.
    pub minor: Option<u32>,
    pub access: Option<Access>,
}

/// A line of `amdgpu.ids`, which has a revision, or of `pci.ids`, which has none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelName {
    pub id: PciId,
    pub revision: Option<u8>,
    pub name: String,
}

/// Where sysfs is. `dev` and `proc` are beside it, so a staged machine can have its own.
pub struct SystemRoot<'a> {
    pub sysfs: &'a Path,
    has_devices: bool,
}

impl<'a> SystemRoot<'a> {
    pub fn around(sysfs: &'a Path) -> Self {
        Self { sysfs, has_devices: sysfs.with_file_name("dev").is_dir() }
    }

    /// Where a path such as `/dev/kfd` really is.
    pub fn locate(&self, absolute: &str) -> PathBuf {
        self.sysfs.with_file_name(absolute.trim_start_matches('/'))
    }

    /// Checks access to a device file without opening it, which would wake a sleeping GPU. The
    /// kernel applies a device cgroup to access(2) too. `None` if there is no `dev` to look in.
    pub fn access(&self, device_file: &str) -> Option<Access> {
        if !self.has_devices {
            return None;
        }
        Some(match access(&self.locate(device_file), AccessFlags::R_OK | AccessFlags::W_OK) {
            Ok(()) => Access::Allowed,
            Err(Errno::EPERM) => Access::Withheld,
            Err(Errno::EACCES) => Access::Denied,
            Err(_) => Access::Missing,
        })
    }
}

/// The text of a sysfs or procfs file. The kernel gives all of it in one read, of at most a page.
pub fn attribute(path: &Path) -> Option<String> {
    let mut page = [0; 4096];
    let length = fs::open_without_waiting(path).ok()?.read(&mut page).ok()?;
    std::str::from_utf8(&page[..length]).ok().map(str::to_owned)
}

/// The entries of a directory whose names parse as a `Name`, sorted by that.
pub fn entries_named<Name: FromStr + Ord>(directory: &Path) -> Vec<(Name, PathBuf)> {
    let named = |path: PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, path));
    let mut found: Vec<(Name, PathBuf)> = fs::entries(directory).filter_map(named).collect();
    found.sort_by(|(a, _), (b, _)| a.cmp(b));
    found
}

fn read_kfd_nodes(root: &SystemRoot) -> Vec<KfdNode> {
    let mut nodes = Vec::new();
    for (number, directory) in entries_named(&root.sysfs.join("class/kfd/kfd/topology/nodes")) {
        // A node that a device cgroup denies cannot be read, and the runtime skips it too.
        let Some(properties) = attribute(&directory.join("properties")) else { continue };
        let mut node = parse_kfd_node(number, &properties);
        node.access = node.render_node.and_then(|file| root.access(&file.to_string()));
        nodes.push(node);
    }
    nodes
}

/// A node's `properties`: lines of a key and a decimal number.
struct KfdProperties<'a>(Vec<(&'a str, &'a str)>);

impl KfdProperties<'_> {
    fn number<T: TryFrom<u64>>(&self, key: &str) -> Option<T> {
        let (_, value) = self.0.iter().find(|(own, _)| *own == key)?;
        value.trim().parse::<u64>().ok()?.try_into().ok()
    }

    /// The kernel writes 0 for what it does not know.
    fn known<T: TryFrom<u64>>(&self, key: &str) -> Option<T> {
        self.number::<u64>(key).filter(|&value| value > 0)?.try_into().ok()
    }

    fn address(&self) -> Option<PciAddress> {
        // Old kernels do not give the domain.
        let domain = self.number("domain").unwrap_or(0);
        Some(PciAddress { domain, topology: Topology::from_packed(self.number("location_id")?) })
    }

    fn id(&self) -> Option<PciId> {
        Some(PciId { vendor: self.known("vendor_id")?, device: self.known("device_id")? })
    }

    fn compute_units(&self) -> Option<u32> {
        let units = self.known::<u32>("simd_count")? / self.known::<u32>("simd_per_cu")?;
        (units > 0).then_some(units)
    }
}

pub fn parse_kfd_node(node: u32, text: &str) -> KfdNode {
    let properties = KfdProperties(text.lines().filter_map(|line| line.split_once(' ')).collect());
    let is_cpu = properties.known::<u32>("simd_count").is_none();
    if is_cpu {
        return KfdNode { node, ..KfdNode::default() };
    }
    KfdNode {
        node,
        address: properties.address(),
        id: properties.id(),
        gfx_target_version: properties.known("gfx_target_version"),
        compute_units: properties.compute_units(),
        unique_id: properties.known("unique_id").map(UniqueId),
        render_node: properties.known("drm_render_minor").map(RenderNode),
        access: None,
    }
}

const DISPLAY_CLASS: u32 = 0x03;
const ACCELERATOR_CLASS: u32 = 0x12;

/// Reads the display controllers and accelerators, and their render nodes. It never reads a
/// device's `config`, which would wake a sleeping GPU.
///
/// What KFD's `nodes` tell is not read again. The sensors tell a chip's kind, and are read for a
/// chip in our table only if `with_all_sensors`.
fn read_pci_devices(
    root: &SystemRoot,
    nodes: &[KfdNode],
    with_all_sensors: bool,
) -> Vec<PciDevice> {
    let mut devices = Vec::new();
    for (address, directory) in entries_named(&root.sysfs.join("bus/pci/devices")) {
        let Some(mut device) = read_card(address, &directory) else { continue };
        let node = nodes.iter().find(|node| node.address == Some(address));
        (device.render_node, device.access) = match node {
            Some(node) if node.render_node.is_some() => (node.render_node, node.access),
            _ => render_node(&directory, root),
        };
        if device.id.is_by(Vendor::Amd) && (with_all_sensors || Chip::with_id(device.id).is_none())
        {
            device.integrated = is_integrated(&directory);
        }
        devices.push(device);
    }
    devices
}

fn render_node(directory: &Path, root: &SystemRoot) -> (Option<RenderNode>, Option<Access>) {
    let node = entries_named::<RenderNode>(&directory.join("drm")).pop().map(|(node, _)| node);
    (node, node.and_then(|file| root.access(&file.to_string())))
}

fn read_card(address: PciAddress, directory: &Path) -> Option<PciDevice> {
    let class = hex_attribute::<u32>(directory, "class")? >> 16;
    if class != DISPLAY_CLASS && class != ACCELERATOR_CLASS {
        return None;
    }
    let id = PciId {
        vendor: hex_attribute(directory, "vendor")?,
        device: hex_attribute(directory, "device")?,
    };
    let mut device = PciDevice {
        address,
        id,
        accelerator: class == ACCELERATOR_CLASS,
        revision: None,
        vram: None,
        integrated: None,
        kernel_driver: kernel_driver(directory),
        // It is -1 on a machine without NUMA.
        numa_node: decimal_attribute(directory, "numa_node"),
        render_node: None,
        access: None,
    };
    if id.is_by(Vendor::Amd) {
        device.revision = hex_attribute(directory, "revision");
        // A machine file, being TOML, cannot hold a larger number.
        let vram: Option<i64> = decimal_attribute(directory, "mem_info_vram_total");
        device.vram = vram.map(i64::unsigned_abs);
    }
    Some(device)
}

fn hex_attribute<T: TryFrom<u128>>(directory: &Path, name: &str) -> Option<T> {
    hex(attribute(&directory.join(name))?.trim().strip_prefix("0x")?)
}

fn decimal_attribute<T: std::str::FromStr>(directory: &Path, name: &str) -> Option<T> {
    decimal(attribute(&directory.join(name))?.trim())
}

fn kernel_driver(directory: &Path) -> Option<String> {
    Some(directory.join("driver").read_link().ok()?.file_name()?.to_str()?.to_owned())
}

/// Whether an AMD GPU is an APU. amdgpu gives `board_info` only to cards, and a second voltage
/// sensor only to APUs.
fn is_integrated(directory: &Path) -> Option<bool> {
    if directory.join("board_info").exists() {
        return Some(false);
    }
    let sensors = fs::entries(&directory.join("hwmon")).next()?;
    if sensors.join("in1_label").exists() {
        Some(true)
    } else if sensors.join("in0_label").exists() {
        Some(false)
    } else {
        None
    }
}

fn read_nvidia_gpus(root: &SystemRoot) -> Vec<NvidiaGpu> {
    let mut gpus = Vec::new();
    for (address, directory) in entries_named(&root.locate("/proc/driver/nvidia/gpus")) {
        let mut gpu = parse_nvidia_gpu(
            address,
            &attribute(&directory.join("information")).unwrap_or_default(),
        );
        gpu.access = gpu.minor.and_then(|minor| root.access(&format!("/dev/nvidia{minor}")));
        // The first CUDA program creates the file, unless this is a container's or a sandbox's
        // `/dev`, which lacks `kmsg` too.
        gpu.access
            .take_if(|access| *access == Access::Missing && root.locate("/dev/kmsg").exists());
        gpus.push(gpu);
    }
    gpus
}

/// Parses lines such as `Model: <tab> NVIDIA H200`. Until the GPU has first been started, its model
/// is `Unknown` and its UUID is all question marks.
pub fn parse_nvidia_gpu(address: PciAddress, information: &str) -> NvidiaGpu {
    let value = |key: &str| {
        information.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
    };
    NvidiaGpu {
        address,
        model: value("Model").filter(|model| !matches!(*model, "" | "Unknown")).map(str::to_owned),
        uuid: value("GPU UUID").and_then(|uuid| uuid.strip_prefix("GPU-")?.parse().ok()),
        minor: value("Device Minor").and_then(decimal),
        access: None,
    }
}
