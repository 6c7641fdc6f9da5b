//! Machines and rules for the unit tests of this folder.

use std::path::Path;

use super::machine::Machine;
use crate::config::{ConfigFile, Rules};
use crate::gpu::sysfs::NvidiaGpu;
use crate::gpu::{Hardware, KfdNode, PciAddress, UniqueId, Uuid};
use crate::sys::{Env, EnvDiff};

/// A Radeon RX 7900 XTX (gfx1100), whose unique id is `abc`.
pub const CARD: &str = "03:00.0";
/// A Raphael iGPU (gfx1036).
pub const IGPU: &str = "15:00.0";
pub const NVIDIA: &str = "41:00.0";

pub fn at(address: &str) -> PciAddress {
    address.parse().unwrap()
}

/// A machine with these of [`CARD`], [`IGPU`] and [`NVIDIA`], in KFD's order after one CPU node.
pub fn machine(gpus: &[&str], variables: &str) -> Machine {
    let mut hardware = Hardware { kfd: vec![KfdNode::default()], ..Hardware::default() };
    for &gpu in gpus {
        let address = at(gpu);
        if gpu == NVIDIA {
            let uuid = Some(Uuid([0x11; 16]));
            hardware.nvidia.push(NvidiaGpu {
                address,
                model: None,
                uuid,
                minor: None,
                access: None,
            });
            continue;
        }
        let (id, version) = if gpu == CARD { ("1002:744c", 110000) } else { ("1002:164e", 100306) };
        hardware.kfd.push(KfdNode {
            node: hardware.kfd.len() as u32,
            address: Some(address),
            id: id.parse().ok(),
            gfx_target_version: Some(version),
            unique_id: (gpu == CARD).then_some(UniqueId(0xabc)),
            ..KfdNode::default()
        });
    }
    Machine::new(hardware, &env(variables))
}

/// Parses `NAME=value` words.
pub fn env(variables: &str) -> Env {
    let mut env = Env::default();
    for (name, value) in variables.split(' ').filter_map(|word| word.split_once('=')) {
        env.set(name, value);
    }
    env
}

/// The changes as `NAME=value` words, and `-NAME` for a variable that is unset.
pub fn words(changes: &EnvDiff) -> String {
    let words = changes.iter().map(|(name, value)| match value {
        Some(value) => format!("{name}={}", value.to_string_lossy()),
        None => format!("-{name}"),
    });
    words.collect::<Vec<_>>().join(" ")
}

/// The rules of these files, highest first.
pub fn rules(files: &[&str]) -> Rules {
    let mut rules = Rules::default();
    for text in files {
        let file = ConfigFile::parse(Path::new("test"), text, &mut Vec::new());
        rules.lost_pin = rules.lost_pin.or(file.lost_pin);
        rules.add_lower(file.top);
    }
    rules
}
