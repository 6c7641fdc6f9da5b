//! Model names, under which GPUs are sold, from libdrm's `amdgpu.ids` and the PCI ID Project's
//! `pci.ids`.

use std::collections::BTreeSet;
use std::path::Path;

use super::ids::{PciId, Vendor};
use super::sysfs::ModelName;
use crate::sys::fs;
use crate::sys::text::hex;

/// Where to look, best first: AMD's own packages bring the newer list.
const AMDGPU_IDS: [&str; 3] = [
    "/opt/amdgpu/share/libdrm/amdgpu.ids",
    "/usr/local/share/libdrm/amdgpu.ids",
    "/usr/share/libdrm/amdgpu.ids",
];
const PCI_IDS: [&str; 3] =
    ["/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids"];

/// Reads the lines about these ids from both files.
pub fn names_for(wanted: &BTreeSet<PciId>) -> Vec<ModelName> {
    if wanted.is_empty() {
        return Vec::new();
    }
    let mut names = parse_amdgpu_ids(&first_readable(&AMDGPU_IDS), wanted);
    names.extend(parse_pci_ids(&first_readable(&PCI_IDS), wanted));
    names
}

/// What libdrm calls every card that it does not know, and many APUs.
pub const GENERIC: &str = "AMD Radeon Graphics";

/// libdrm's name for exactly this board. It does not list every revision, so with an unknown
/// revision even a name that all its lines share would be a guess.
pub fn board_name(names: &[ModelName], id: PciId, revision: Option<u8>) -> Option<String> {
    let revision = Some(revision?);
    let line = names.iter().find(|line| line.id == id && line.revision == revision)?;
    Some(line.name.clone())
}

/// The name in `pci.ids`, which often covers several boards: `Navi 23 [Radeon RX 6600/6600 XT]`
/// becomes `AMD Radeon RX 6600/6600 XT`.
pub fn chip_name(names: &[ModelName], id: PciId) -> Option<String> {
    let line = names.iter().find(|line| line.id == id && line.revision.is_none())?;
    let name = match line.name.split_once('[') {
        Some((_chip, boards)) => boards.trim_end_matches(']'),
        None => &line.name,
    };
    let brand = match Vendor::with_id(id.vendor) {
        Some(Vendor::Amd) => "AMD ",
        Some(Vendor::Nvidia) => "NVIDIA ",
        Some(Vendor::Intel) => "Intel ",
        _ => "",
    };
    Some(format!("{brand}{}", name.strip_prefix(brand).unwrap_or(name)))
}

/// Lines such as `744C,<tab>C8,<tab>AMD Radeon RX 7900 XTX`.
pub fn parse_amdgpu_ids(bytes: &[u8], wanted: &BTreeSet<PciId>) -> Vec<ModelName> {
    let parse = |line: &str| {
        let mut fields = line.splitn(3, ',').map(str::trim);
        let id = PciId { vendor: Vendor::Amd.id(), device: hex(fields.next()?)? };
        let revision = hex(fields.next()?)?;
        if_wanted(id, Some(revision), fields.next()?, wanted)
    };
    lines(bytes).filter_map(parse).collect()
}

/// Lines such as `<tab>744c  Navi 31 [Radeon RX 7900 XT/7900 XTX]`, under their vendor's line. The
/// file is large, so only the sections of the wanted vendors are read.
pub fn parse_pci_ids(bytes: &[u8], wanted: &BTreeSet<PciId>) -> Vec<ModelName> {
    let vendors: BTreeSet<u16> = wanted.iter().map(|id| id.vendor).collect();
    let mut names = Vec::new();
    for vendor in vendors {
        let parse = |line: &str| {
            let (device, name) = line.strip_prefix('\t')?.split_once(' ')?;
            if_wanted(PciId { vendor, device: hex(device)? }, None, name, wanted)
        };
        names.extend(vendor_section(vendor, bytes).filter_map(parse));
    }
    names
}

fn first_readable(paths: &[&str]) -> Vec<u8> {
    paths.iter().find_map(|path| fs::read(Path::new(path), 16 * 1024).ok()).unwrap_or_default()
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &str> {
    bytes.split(|&byte| byte == b'\n').filter_map(|line| std::str::from_utf8(line).ok())
}

fn if_wanted(
    id: PciId,
    revision: Option<u8>,
    name: &str,
    wanted: &BTreeSet<PciId>,
) -> Option<ModelName> {
    let name = name.trim();
    (wanted.contains(&id) && !name.is_empty()).then(|| ModelName {
        id,
        revision,
        name: name.into(),
    })
}

fn vendor_section(vendor: u16, bytes: &[u8]) -> impl Iterator<Item = &str> {
    let heading = format!("\n{vendor:04x} ");
    let start = memchr::memmem::find(bytes, heading.as_bytes()).map_or(bytes.len(), |at| at + 1);
    let is_in_section = |line: &&str| line.trim().is_empty() || line.starts_with(['\t', '#']);
    lines(&bytes[start..]).skip(1).take_while(is_in_section)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_wanted_devices_and_neither_subsystems_nor_other_vendors() {
        let text = b"1001  A\n\t73ff  Wrong\n1002  AMD\n# note\n\t73ff  Navi 23 [RX]\r\n\t\t73ff 0001  Sub\n1003  B\n\t73ff  Wrong\n";
        let names = parse_pci_ids(text, &BTreeSet::from(["1002:73ff".parse().unwrap()]));
        assert_eq!(names.iter().map(|line| &line.name).collect::<Vec<_>>(), ["Navi 23 [RX]"]);
    }
}
