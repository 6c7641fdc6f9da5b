//! Builds `tests/kfd_sim`, and writes the files that only it and AMD's runtime read.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::hardware::{Chip, Hardware, Node, hex_parts};
use super::sysfs::{topology, write_table};
use super::write;

/// Compiles the simulator into this directory, and gives the library's path.
pub fn build(directory: &Path) -> PathBuf {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kfd_sim");
    let entries = [&sources, &sources.join("interpreter")].map(|path| path.read_dir().unwrap());
    let files = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
    // Another process may have the library mapped, so it is replaced and never rewritten.
    let scratch = tempfile::tempdir_in(directory).unwrap();
    let (new, library) = (scratch.path().join("new"), directory.join("libkfd_sim.so"));
    let status = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
        .args(["-shared", "-fPIC", "-pthread", "-O1", "-g", "-Wall", "-Wextra", "-Werror"])
        // Fortified headers define some of the functions that the simulator replaces.
        .args(["-D_GNU_SOURCE", "-U_FORTIFY_SOURCE"])
        .arg("-idirafter")
        .arg(sources.join("include"))
        .args(files.filter(|path| path.extension().is_some_and(|extension| extension == "c")))
        .args(["-ldl", "-lm", "-o"])
        .arg(&new)
        .status();
    assert!(status.unwrap().success(), "the simulator does not build; it needs libdrm's headers");
    std::fs::rename(new, &library).unwrap();
    library
}

/// Adds the devices, and each node's memory, caches and links, to the tree in `directory`.
pub fn complete_tree(hardware: &Hardware, directory: &Path) {
    let topology = topology(&directory.join("sys"));
    let node_directory = |node: &Node| topology.join(format!("nodes/{}", node.node));
    write(&directory.join("dev/kfd"), "");
    write(&topology.join("generation_id"), format!("{}\n", hardware.kfd.len()));
    let platform = [("platform_oem", 0), ("platform_id", 0), ("platform_rev", 0)];
    write_table(&topology.join("system_properties"), platform);

    for cpu in hardware.kfd.iter().filter(|node| !node.is_gpu()) {
        write_memory(&node_directory(cpu), SYSTEM_HEAP, 32_755_916_800, 64, 4800);
        for (nth, gpu) in hardware.gpu_nodes().enumerate() {
            write_link(&node_directory(cpu), nth, cpu, gpu);
        }
    }
    for gpu in hardware.gpu_nodes() {
        let chip = gpu.chip().unwrap_or_else(|| panic!("chips.toml lacks {:?}", gpu.id));
        let card = hardware.card_of(gpu).expect("each GPU node needs its [[pci]]");
        let memory = chip.node_memory.or(card.vram).expect("each [[pci]] needs its vram");
        write_memory(&node_directory(gpu), VRAM_HEAP, memory, chip.memory_width, chip.memory_clock);
        write_caches(&node_directory(gpu), gpu, chip);
        write_link(&node_directory(gpu), 0, gpu, &hardware.kfd[0]);
        let [_vendor, device] = hex_parts(Some(&card.id));
        write_table(
            &directory.join(format!("dev/dri/renderD{}", gpu.render_minor)),
            [
                ("marketing_name", chip.board.clone()),
                ("device_id", device.to_string()),
                ("revision", card.revision.unwrap_or(0).to_string()),
                ("family", chip.family.to_string()),
                ("is_apu", u8::from(card.integrated == Some(true)).to_string()),
            ],
        );
    }
}

const SYSTEM_HEAP: u64 = 0;
const VRAM_HEAP: u64 = 1;

fn write_memory(node: &Path, heap: u64, size: u64, width: u64, clock: u64) {
    write_table(
        &node.join("mem_banks/0/properties"),
        [("heap_type", heap), ("size_in_bytes", size), ("width", width), ("mem_clk_max", clock)],
    );
}

/// A real node lists an L1 cache for each compute unit. One of each level is enough.
fn write_caches(node: &Path, gpu: &Node, chip: &Chip) {
    const GPU_DATA_CACHE: u64 = 9;
    for (nth, &size) in (0..).zip(&chip.caches) {
        write_table(
            &node.join(format!("caches/{nth}/properties")),
            [
                ("processor_id_low", gpu.first_simd()),
                ("level", nth + 1),
                ("size", size),
                ("cache_line_size", 128),
                ("type", GPU_DATA_CACHE),
                ("sibling_map", 1),
            ],
        );
    }
}

/// A PCIe link. Its figures are invented.
fn write_link(node: &Path, nth: usize, from: &Node, to: &Node) {
    const PCI_EXPRESS: u64 = 2;
    const ENABLED: u64 = 1;
    const NON_COHERENT: u64 = 2;
    write_table(
        &node.join(format!("io_links/{nth}/properties")),
        [
            ("type", PCI_EXPRESS),
            ("node_from", from.node),
            ("node_to", to.node),
            ("weight", 20),
            ("min_bandwidth", 312),
            ("max_bandwidth", 32000),
            ("flags", if from.is_gpu() { ENABLED } else { ENABLED | NON_COHERENT }),
        ],
    );
}
