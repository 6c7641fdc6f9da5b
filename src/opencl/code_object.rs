//! AMD's code objects: the ELF files that hold kernels for one ISA.
//! <https://llvm.org/docs/AMDGPUUsage.html#header>

#![forbid(unsafe_code)]

use elf::ElfBytes;
use elf::abi::{EM_AMDGPU, ET_DYN, ET_REL};
use elf::endian::LittleEndian;
use elf::file::Class;

use crate::gpu::{Compat, Isa};

const ELFOSABI_AMDGPU_HSA: u8 = 64;

/// The offset of `EF_AMDGPU_MACH`, the byte of a 64-bit header's `e_flags` that names the ISA.
const MACH_OFFSET: usize = 48;

/// Each ISA's `EF_AMDGPU_MACH`.
#[rustfmt::skip]
const MACHS: &[(&str, u8)] = &[
    ("gfx801", 0x28), ("gfx802", 0x29), ("gfx803", 0x2a), ("gfx805", 0x3c), ("gfx810", 0x2b),
    ("gfx900", 0x2c), ("gfx902", 0x2d), ("gfx904", 0x2e), ("gfx906", 0x2f), ("gfx909", 0x31),
    ("gfx90c", 0x32), ("gfx940", 0x40), ("gfx941", 0x4b), ("gfx942", 0x4c),
    ("gfx1010", 0x33), ("gfx1011", 0x34), ("gfx1012", 0x35), ("gfx1013", 0x42),
    ("gfx1030", 0x36), ("gfx1031", 0x37), ("gfx1032", 0x38), ("gfx1033", 0x39),
    ("gfx1034", 0x3e), ("gfx1035", 0x3d), ("gfx1036", 0x45),
    ("gfx1100", 0x41), ("gfx1101", 0x46), ("gfx1102", 0x47), ("gfx1103", 0x44),
    ("gfx1150", 0x43), ("gfx1151", 0x4a), ("gfx1152", 0x55), ("gfx1153", 0x58), ("gfx1154", 0x57),
    ("gfx1170", 0x5d), ("gfx1171", 0x5e), ("gfx1172", 0x5c),
    ("gfx1200", 0x48), ("gfx1201", 0x4e), ("gfx1250", 0x49), ("gfx1251", 0x5a),
];

/// Marks code for a GPU's native ISA as code for the ISA of its override.
///
/// From ROCm 6.4 on, the runtime refuses code for any ISA but the override's, even the chip's own.
/// It goes by the header alone.
#[derive(Clone, Copy, Debug)]
pub struct Relabelling {
    from: u8,
    to: u8,
}

impl Relabelling {
    /// `None` unless the override is compatible with the chip, and we know both ISAs.
    pub fn new(true_isa: Isa, overridden_isa: Isa) -> Option<Self> {
        let mach = |isa| Some(MACHS.iter().find(|(name, _)| name.parse() == Ok(isa))?.1);
        let is_compatible = overridden_isa.compat_with(true_isa) != Compat::None;
        is_compatible.then_some(Self { from: mach(true_isa)?, to: mach(overridden_isa)? })
    }

    /// Returns a relabelled copy of the same length, if this is a valid code object for the native ISA.
    pub fn apply(self, binary: &[u8]) -> Option<Vec<u8>> {
        let header = ElfBytes::<LittleEndian>::minimal_parse(binary).ok()?.ehdr;
        let is_code_object = header.class == Class::ELF64
            && header.e_machine == EM_AMDGPU
            && header.osabi == ELFOSABI_AMDGPU_HSA
            // ABI version 0 names its ISA in a note.
            && header.abiversion > 0
            && matches!(header.e_type, ET_DYN | ET_REL);
        (is_code_object && binary[MACH_OFFSET] == self.from).then(|| {
            let mut copy = binary.to_vec();
            copy[MACH_OFFSET] = self.to;
            copy
        })
    }
}
