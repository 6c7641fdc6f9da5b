//! The GPUs and accelerators on the PCI buses.

use std::path::Path;

use super::{attribute, sorted_entries};
use crate::machine::{AMD, PciAddress, PciDevice, PciId};
use crate::text::hex;

const DISPLAY_CLASS: u32 = 0x03;
const ACCELERATOR_CLASS: u32 = 0x12;

/// The cards, and the addresses that cannot be told from cards.
// Only files that the kernel answers from memory: reading `config` would wake a sleeping GPU.
pub(super) fn read(sysfs: &Path) -> (Vec<PciDevice>, Vec<PciAddress>) {
    let (mut cards, mut unreadable) = (Vec::new(), Vec::new());
    for (address, directory) in sorted_entries(&sysfs.join("bus/pci/devices"), PciAddress::parse) {
        let class = number::<u32>(&directory, "class");
        if class.is_some_and(|class| !matches!(class >> 16, DISPLAY_CLASS | ACCELERATOR_CLASS)) {
            continue;
        }
        match read_card(address, &directory).filter(|_| class.is_some()) {
            Some(card) => cards.push(card),
            None => unreadable.push(address),
        }
    }
    (cards, unreadable)
}

fn read_card(address: PciAddress, directory: &Path) -> Option<PciDevice> {
    let id = PciId { vendor: number(directory, "vendor")?, device: number(directory, "device")? };
    let mut device = PciDevice { address, id, revision: None, vram: None, integrated: None };
    if id.vendor == AMD {
        device.revision = number(directory, "revision");
        let vram = attribute(&directory.join("mem_info_vram_total"));
        device.vram = vram.and_then(|text| text.trim().parse::<i64>().ok()?.try_into().ok());
        device.integrated = is_integrated(directory);
    }
    Some(device)
}

fn number<T: TryFrom<u128>>(directory: &Path, file: &str) -> Option<T> {
    hex(attribute(&directory.join(file))?.trim().strip_prefix("0x")?)
}

/// amdgpu gives `board_info` only to cards, and a second voltage sensor only to APUs.
fn is_integrated(directory: &Path) -> Option<bool> {
    if directory.join("board_info").exists() {
        return Some(false);
    }
    let sensors = directory.join("hwmon").read_dir().ok()?.next()?.ok()?.path();
    let has = |label: &str| sensors.join(label).exists();
    if has("in1_label") { Some(true) } else { has("in0_label").then_some(false) }
}
