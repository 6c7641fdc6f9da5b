//! Model names, under which GPUs are sold, from libdrm's `amdgpu.ids` and the PCI ID Project's
//! `pci.ids`.

use std::collections::BTreeSet;
use std::io::Read;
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
    names.extend(parse_pci_ids(&read_pci_ids(wanted), wanted));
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
    lines_about(lines(bytes), 0, wanted).filter_map(parse).collect()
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
        names.extend(lines_about(vendor_section(vendor, bytes), 1, wanted).filter_map(parse));
    }
    names
}

fn first_readable(paths: &[&str]) -> Vec<u8> {
    paths.iter().find_map(|path| fs::read(Path::new(path), 16 * 1024).ok()).unwrap_or_default()
}

/// Reads `pci.ids`, or only its start if that is enough. It is sorted by vendor, and AMD's is early.
fn read_pci_ids(wanted: &BTreeSet<PciId>) -> Vec<u8> {
    const START: usize = 224 * 1024;
    let file = PCI_IDS.iter().find_map(|path| fs::open(Path::new(path)).ok());
    if let Some(file) = file.filter(|_| wanted.iter().all(|id| id.is_by(Vendor::Amd))) {
        let mut start = Vec::with_capacity(START);
        let is_read = file.take(START as u64).read_to_end(&mut start).is_ok();
        if is_read && memchr::memmem::rfind(&start, b"\n1003 ").is_some() {
            return start;
        }
    }
    first_readable(&PCI_IDS)
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', bytes).chain([bytes.len()]);
    ends.map(move |end| &bytes[std::mem::replace(&mut start, end + 1)..end])
}

/// The lines that have a wanted device id at this column. Parsing all would slow `run` down.
fn lines_about<'a>(
    lines: impl Iterator<Item = &'a [u8]>,
    column: usize,
    wanted: &BTreeSet<PciId>,
) -> impl Iterator<Item = &'a str> {
    let ids: Vec<String> = wanted.iter().map(|id| format!("{:04x}", id.device)).collect();
    let is_wanted = move |line: &&[u8]| {
        let found = line.get(column..column + 4).unwrap_or_default();
        ids.iter().any(|id| found.eq_ignore_ascii_case(id.as_bytes()))
    };
    lines.filter(is_wanted).filter_map(|line| std::str::from_utf8(line).ok())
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

fn vendor_section(vendor: u16, bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let heading = format!("\n{vendor:04x} ");
    let start = memchr::memmem::find(bytes, heading.as_bytes()).map_or(bytes.len(), |at| at + 1);
    let is_in_section =
        |line: &&[u8]| matches!(line.first(), None | Some(b'\t' | b'#' | b'\r' | b' '));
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
