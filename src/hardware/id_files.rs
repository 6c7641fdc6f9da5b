//! Model names from libdrm's `amdgpu.ids` and the PCI ID Project's `pci.ids`.

use std::collections::BTreeSet;
use std::path::Path;

use crate::host::file;
use crate::machine::{AMD, Machine, ModelName, PciId};
use crate::sort;
use crate::text::hex;

/// AMD's own packages bring the newer list.
const AMDGPU_IDS: [&str; 3] = [
    "/opt/amdgpu/share/libdrm/amdgpu.ids",
    "/usr/local/share/libdrm/amdgpu.ids",
    "/usr/share/libdrm/amdgpu.ids",
];
const PCI_IDS: [&str; 3] =
    ["/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids"];

/// The files' lines about this machine's AMD GPUs. Other vendors' drivers give model names.
pub fn names_for(machine: &Machine) -> Vec<ModelName> {
    let devices = machine.platforms.iter().flat_map(|platform| &platform.devices);
    let claimed = devices.filter(|device| device.is_by(AMD)).filter_map(|device| device.pcie_id);
    let hardware = &machine.hardware;
    let found = hardware
        .pci
        .iter()
        .map(|device| device.id)
        .chain(hardware.kfd.iter().filter_map(|node| node.id));
    let wanted: BTreeSet<u16> =
        sort::into_tree(found.filter(|id| id.vendor == AMD).map(|id| id.device).chain(claimed));
    if wanted.is_empty() {
        return Vec::new();
    }
    let mut names = parse_amdgpu_ids(&first_readable(&AMDGPU_IDS), &wanted);
    names.extend(parse_pci_ids(&first_readable(&PCI_IDS), &wanted));
    names
}

fn first_readable(paths: &[&str]) -> Vec<u8> {
    paths.iter().find_map(|path| file::read(Path::new(path), 16 * 1024).ok()).unwrap_or_default()
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &str> {
    bytes.split(|&byte| byte == b'\n').filter_map(|line| std::str::from_utf8(line).ok())
}

fn entry(
    device: &str,
    revision: Option<u8>,
    name: &str,
    wanted: &BTreeSet<u16>,
) -> Option<ModelName> {
    let device = hex(device).filter(|device| wanted.contains(device))?;
    let name = Some(name.trim()).filter(|name| !name.is_empty())?.to_owned();
    Some(ModelName { id: PciId { vendor: AMD, device }, revision, name })
}

/// Lines such as `744C,<tab>C8,<tab>AMD Radeon RX 7900 XTX`.
pub fn parse_amdgpu_ids(bytes: &[u8], wanted: &BTreeSet<u16>) -> Vec<ModelName> {
    let parse = |line: &str| {
        let mut fields = line.splitn(3, ',').map(str::trim);
        entry(fields.next()?, Some(hex(fields.next()?)?), fields.next()?, wanted)
    };
    lines(bytes).filter_map(parse).collect()
}

/// Lines such as `<tab>744c  Navi 31 [Radeon RX 7900 XT/7900 XTX]`, under AMD's own line.
pub fn parse_pci_ids(bytes: &[u8], wanted: &BTreeSet<u16>) -> Vec<ModelName> {
    let parse = |line: &str| {
        let (device, name) = line.strip_prefix('\t')?.split_once(' ')?;
        entry(device, None, name, wanted)
    };
    let section = lines(bytes).skip_while(|line| !line.starts_with("1002 ")).skip(1);
    let in_section = |line: &&str| line.trim().is_empty() || line.starts_with(['\t', '#']);
    section.take_while(in_section).filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_amds_devices_and_neither_subsystems_nor_other_vendors() {
        let text = b"1001  A\n\t73ff  Wrong\n1002  AMD\n# note\n\t73ff  Navi 23 [RX]\r\n\t\t73ff 0001  Sub\n1003  B\n\t73ff  Wrong\n";
        let names = parse_pci_ids(text, &BTreeSet::from([0x73ff]));
        assert_eq!(names.iter().map(|line| &line.name).collect::<Vec<_>>(), ["Navi 23 [RX]"]);
    }
}
