//! Turns a machine file into a directory: a sysfs tree, and a fake driver for each library.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

pub struct Staged {
    /// In the order of the machine file.
    pub libraries: Vec<PathBuf>,
    pub variables: BTreeMap<String, String>,
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn blocks<'a>(machine: &'a Table, name: &str) -> &'a [Value] {
    machine.get(name).map_or(&[], |blocks| blocks.as_array().unwrap())
}

fn hex_parts(value: &Value) -> Vec<u64> {
    value
        .as_str()
        .unwrap()
        .split([':', '.'])
        .map(|part| u64::from_str_radix(part, 16).unwrap())
        .collect()
}

pub fn stage(machine: &Table, fake_driver: &Path, root: &Path) -> Staged {
    let sysfs = root.join("sys");
    blocks(machine, "kfd").iter().for_each(|node| write_node(node, &sysfs));
    blocks(machine, "pci").iter().for_each(|device| write_pci(device, &sysfs));

    let mut libraries = Vec::new();
    let platforms = blocks(machine, "platform");
    for library in platforms.iter().map(|platform| &platform["library"]) {
        let path = root.join("lib").join(library.as_str().unwrap().trim_start_matches(['/', '~']));
        if libraries.contains(&path) {
            continue;
        }
        let own: Vec<Value> =
            platforms.iter().filter(|platform| platform["library"] == *library).cloned().collect();
        let spec = Table::from_iter([("platform".to_owned(), own.into())]);
        write(Path::new(&format!("{}.toml", path.display())), spec.to_string());
        // A copy, as a link would be the same library to the dynamic linker.
        fs::copy(fake_driver, &path).unwrap();
        libraries.push(path);
    }
    let environment =
        machine.get("environment").into_iter().flat_map(|table| table.as_table().unwrap());
    let mut variables: BTreeMap<_, _> = environment
        .map(|(name, value)| (name.clone(), value.as_str().unwrap().to_owned()))
        .collect();
    variables.insert("CLSTEER_SYSFS".into(), sysfs.display().to_string());
    Staged { libraries, variables }
}

fn write_node(node: &Value, sysfs: &Path) {
    let number = |key| node.get(key).map_or(0, |value| value.as_integer().unwrap() as u64);
    let parts = |key| node.get(key).map_or(vec![0; 4], hex_parts);
    let (address, id) = (parts("address"), parts("id"));
    let is_gpu = node.get("address").is_some();
    let properties = [
        ("cpu_cores_count", if is_gpu { 0 } else { 16 }),
        ("simd_count", 2 * number("compute_units")),
        ("simd_per_cu", if is_gpu { 2 } else { 0 }),
        ("gfx_target_version", number("gfx_target_version")),
        ("vendor_id", id[0]),
        ("device_id", id[1]),
        ("location_id", address[1] << 8 | address[2] << 3 | address[3]),
        ("domain", address[0]),
        ("drm_render_minor", number("render_minor")),
        ("unique_id", parts("unique_id")[0]),
    ];
    let path = sysfs.join(format!("class/kfd/kfd/topology/nodes/{}/properties", number("node")));
    write(&path, properties.map(|(key, value)| format!("{key} {value}\n")).concat());
}

fn write_pci(device: &Value, sysfs: &Path) {
    let directory = sysfs.join("bus/pci/devices").join(device["address"].as_str().unwrap());
    let file = |name: &str, text: String| write(&directory.join(name), text + "\n");
    let id = hex_parts(&device["id"]);
    file("class", "0x030000".into());
    file("vendor", format!("{:#06x}", id[0]));
    file("device", format!("{:#06x}", id[1]));
    if let Some(revision) = device.get("revision") {
        file("revision", format!("{:#04x}", revision.as_integer().unwrap()));
    }
    if let Some(vram) = device.get("vram") {
        file("mem_info_vram_total", vram.to_string());
    }
    match device.get("integrated").and_then(Value::as_bool) {
        Some(true) => file("hwmon/hwmon0/in1_label", "vddnb".into()),
        Some(false) => file("board_info", "type : cem".into()),
        None => {}
    }
}
