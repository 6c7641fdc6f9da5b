//! Our own table of AMD's chips and boards, for machines where KFD does not tell.
//!
//! docs/identity.md names the tables that it was checked against.

use super::ids::{PciId, Vendor};
use super::isa::Isa;

/// One of AMD's chips, as its PCI id tells it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chip {
    /// Its PCI device ids.
    devices: &'static [u16],
    pub isa: Option<Isa>,
    pub integrated: bool,
    max_compute_units: Option<u32>,
    /// The names that Mesa and amdgpu-pro put in a device's name.
    code_names: &'static [&'static str],
}

/// A board that needs its compute units to be told from its siblings.
pub struct Board {
    device: u16,
    /// `None` stands for any. A row for one revision counts only where the revision is known.
    revision: Option<u8>,
    pub compute_units: u32,
    pub name: &'static str,
}

const APU: bool = true;
const CARD: bool = false;

#[rustfmt::skip]
static CHIPS: &[Chip] = &[
    // GCN 1
    chip(isa("gfx600"), CARD, Some(32), &["tahiti"], &[
        0x6780, 0x6784, 0x6788, 0x678a, 0x6790, 0x6791, 0x6792, 0x6798, 0x6799, 0x679a, 0x679b,
        0x679e, 0x679f,
    ]),
    chip(isa("gfx601"), CARD, Some(20), &["pitcairn"], &[
        0x6800, 0x6801, 0x6802, 0x6806, 0x6808, 0x6809, 0x6810, 0x6811, 0x6816, 0x6817, 0x6818,
        0x6819, 0x684c,
    ]),
    chip(isa("gfx601"), CARD, Some(10), &["verde", "capeverde"], &[
        0x6820, 0x6821, 0x6822, 0x6823, 0x6824, 0x6825, 0x6826, 0x6827, 0x6828, 0x6829, 0x682a,
        0x682b, 0x682c, 0x682d, 0x682f, 0x6830, 0x6831, 0x6835, 0x6837, 0x6838, 0x6839, 0x683b,
        0x683d, 0x683f,
    ]),
    chip(isa("gfx602"), CARD, Some(6), &["oland"], &[
        0x6600, 0x6601, 0x6602, 0x6603, 0x6604, 0x6605, 0x6606, 0x6607, 0x6608, 0x6610, 0x6611,
        0x6613, 0x6617, 0x6620, 0x6621, 0x6623, 0x6631,
    ]),
    chip(isa("gfx602"), CARD, Some(6), &["hainan"], &[
        0x6660, 0x6663, 0x6664, 0x6665, 0x6666, 0x6667, 0x666f,
    ]),
    // GCN 2
    chip(isa("gfx700"), APU, Some(8), &["kaveri", "spectre", "spooky"], &[
        0x1304, 0x1305, 0x1306, 0x1307, 0x1309, 0x130a, 0x130b, 0x130c, 0x130d, 0x130e, 0x130f,
        0x1310, 0x1311, 0x1312, 0x1313, 0x1315, 0x1316, 0x1317, 0x1318, 0x131b, 0x131c, 0x131d,
    ]),
    chip(isa("gfx701"), CARD, Some(44), &["hawaii"], &[
        0x67a0, 0x67a1, 0x67a2, 0x67a8, 0x67a9, 0x67aa, 0x67b0, 0x67b1, 0x67b8, 0x67b9, 0x67ba,
        0x67be,
    ]),
    chip(isa("gfx703"), APU, Some(2), &["kabini", "kalindi", "mullins"], &[
        0x9830, 0x9831, 0x9832, 0x9833, 0x9834, 0x9835, 0x9836, 0x9837, 0x9838, 0x9839, 0x983a,
        0x983b, 0x983c, 0x983d, 0x983e, 0x983f, 0x9850, 0x9851, 0x9852, 0x9853, 0x9854, 0x9855,
        0x9856, 0x9857, 0x9858, 0x9859, 0x985a, 0x985b, 0x985c, 0x985d, 0x985e, 0x985f,
    ]),
    chip(isa("gfx704"), CARD, Some(14), &["bonaire"], &[
        0x6640, 0x6641, 0x6646, 0x6647, 0x6649, 0x664d, 0x6650, 0x6651, 0x6658, 0x665c, 0x665d,
        0x665f,
    ]),
    // GCN 3 and 4
    chip(isa("gfx801"), APU, Some(8), &["carrizo", "bristol"], &[
        0x9870, 0x9874, 0x9875, 0x9876, 0x9877,
    ]),
    chip(isa("gfx802"), CARD, Some(6), &["topaz", "iceland"], &[
        0x6900, 0x6901, 0x6902, 0x6903, 0x6907,
    ]),
    chip(isa("gfx802"), CARD, Some(32), &["tonga"], &[
        0x6920, 0x6921, 0x6928, 0x6929, 0x692b, 0x692f, 0x6930, 0x6938, 0x6939, 0x693b,
    ]),
    chip(isa("gfx803"), CARD, Some(64), &["fiji"], &[0x7300, 0x730f]),
    chip(isa("gfx803"), CARD, Some(36), &["polaris10", "ellesmere"], &[
        0x67c0, 0x67c1, 0x67c2, 0x67c4, 0x67c7, 0x67c8, 0x67c9, 0x67ca, 0x67cc, 0x67cf, 0x67d0,
        0x67d4, 0x67df, 0x6fdf,
    ]),
    chip(isa("gfx803"), CARD, Some(16), &["polaris11", "baffin"], &[
        0x67e0, 0x67e1, 0x67e3, 0x67e7, 0x67e8, 0x67e9, 0x67eb, 0x67ef, 0x67ff,
    ]),
    chip(isa("gfx803"), CARD, Some(10), &["polaris12", "lexa"], &[
        0x6980, 0x6981, 0x6985, 0x6986, 0x6987, 0x698f, 0x6995, 0x6997, 0x699f,
    ]),
    chip(isa("gfx803"), CARD, Some(24), &["vegam"], &[0x694c, 0x694e, 0x694f]),
    chip(isa("gfx810"), APU, Some(3), &["stoney"], &[0x98e4]),
    // GCN 5
    chip(isa("gfx900"), CARD, Some(64), &["vega10"], &[
        0x6860, 0x6861, 0x6862, 0x6863, 0x6864, 0x6867, 0x6868, 0x6869, 0x686a, 0x686b, 0x686c,
        0x686d, 0x686e, 0x686f, 0x687f,
    ]),
    chip(isa("gfx902"), APU, Some(11), &["raven", "raven2", "picasso"], &[0x15d8, 0x15dd]),
    chip(None, APU, Some(24), &[], &[0x15ff]),
    chip(isa("gfx904"), CARD, Some(20), &["vega12"], &[0x69a0, 0x69a1, 0x69a2, 0x69a3, 0x69af]),
    chip(isa("gfx906"), CARD, Some(64), &["vega20"], &[
        0x66a0, 0x66a1, 0x66a2, 0x66a3, 0x66a4, 0x66a7, 0x66af,
    ]),
    chip(isa("gfx90c"), APU, Some(8), &["renoir"], &[0x15e7, 0x1636, 0x1638, 0x164c]),
    // CDNA
    chip(isa("gfx908"), CARD, Some(120), &["arcturus", "mi100"], &[0x7388, 0x738c, 0x738e, 0x7390]),
    chip(isa("gfx90a"), CARD, Some(110), &["aldebaran", "mi200"], &[
        0x7408, 0x740c, 0x740f, 0x7410,
    ]),
    chip(isa("gfx942"), APU, Some(228), &[], &[0x74a0]),
    chip(isa("gfx942"), CARD, Some(304), &[], &[
        0x74a1, 0x74a2, 0x74a5, 0x74a8, 0x74a9, 0x74b5, 0x74b6, 0x74b9, 0x74bd,
    ]),
    chip(isa("gfx950"), CARD, Some(256), &[], &[0x75a0, 0x75a3, 0x75a8, 0x75b0, 0x75b3]),
    // RDNA 1
    chip(isa("gfx1010"), CARD, Some(40), &["navi10"], &[
        0x7310, 0x7312, 0x7318, 0x7319, 0x731a, 0x731b, 0x731e, 0x731f,
    ]),
    chip(isa("gfx1011"), CARD, Some(40), &["navi12"], &[0x7360, 0x7362]),
    chip(isa("gfx1012"), CARD, Some(24), &["navi14"], &[0x7340, 0x7341, 0x7347, 0x734f]),
    chip(None, APU, None, &[], &[0x13e9]),
    chip(isa("gfx1013"), APU, Some(40), &["cyan_skillfish"], &[
        0x13db, 0x13f9, 0x13fa, 0x13fb, 0x13fc, 0x13fe, 0x143f,
    ]),
    // RDNA 2
    chip(isa("gfx1030"), CARD, Some(80), &["navi21", "sienna_cichlid"], &[
        0x73a0, 0x73a1, 0x73a2, 0x73a3, 0x73a5, 0x73a8, 0x73a9, 0x73ab, 0x73ac, 0x73ad, 0x73ae,
        0x73af, 0x73bf,
    ]),
    chip(isa("gfx1031"), CARD, Some(40), &["navi22", "navy_flounder"], &[
        0x73c0, 0x73c1, 0x73c3, 0x73ce, 0x73da, 0x73db, 0x73dc, 0x73dd, 0x73de, 0x73df,
    ]),
    chip(isa("gfx1032"), CARD, Some(32), &["navi23", "dimgrey_cavefish"], &[
        0x73e0, 0x73e1, 0x73e2, 0x73e3, 0x73e8, 0x73e9, 0x73ea, 0x73eb, 0x73ec, 0x73ed, 0x73ef,
        0x73ff,
    ]),
    chip(isa("gfx1033"), APU, Some(8), &["vangogh"], &[0x1435, 0x163f]),
    chip(isa("gfx1034"), CARD, Some(16), &["navi24", "beige_goby"], &[
        0x7420, 0x7421, 0x7422, 0x7423, 0x7424, 0x743f,
    ]),
    chip(isa("gfx1035"), APU, Some(12), &["rembrandt", "yellow_carp"], &[0x164d, 0x1681]),
    chip(isa("gfx1036"), APU, Some(2), &["raphael", "mendocino", "raphael_mendocino"], &[
        0x13c0, 0x1506, 0x164e,
    ]),
    // RDNA 3 and 3.5
    chip(isa("gfx1100"), CARD, Some(96), &["navi31"], &[
        0x7448, 0x7449, 0x744a, 0x744b, 0x744c, 0x745e,
    ]),
    chip(isa("gfx1101"), CARD, Some(60), &["navi32"], &[0x7460, 0x7461, 0x7470, 0x747e]),
    chip(isa("gfx1102"), CARD, Some(32), &["navi33"], &[
        0x73f0, 0x7480, 0x7481, 0x7483, 0x7487, 0x7489, 0x748b, 0x7499, 0x749f,
    ]),
    chip(isa("gfx1103"), APU, Some(12), &["phoenix", "phoenix2", "gfx1103_r1", "gfx1103_r2"], &[
        0x15bf, 0x15c8, 0x164f, 0x1900, 0x1901,
    ]),
    chip(isa("gfx1150"), APU, Some(16), &["strix1"], &[0x150e]),
    chip(isa("gfx1151"), APU, Some(40), &["strix_halo"], &[0x1586]),
    chip(isa("gfx1152"), APU, Some(8), &["krackan1"], &[0x1114]),
    chip(isa("gfx1153"), APU, Some(4), &["krackan2"], &[0x1902]),
    // RDNA 4
    chip(isa("gfx1200"), CARD, Some(32), &["navi44"], &[0x7590]),
    chip(isa("gfx1201"), CARD, Some(64), &["navi48"], &[0x7550, 0x7551]),
];

/// The models to which amdgpu.ids and pci.ids give one name, or a vague one.
static BOARDS: &[Board] = &[
    board(0x679b, None, 32, "AMD Radeon HD 7990"),
    board(0x67b0, Some(0x00), 44, "AMD Radeon R9 290X"),
    board(0x67b0, Some(0x80), 44, "AMD Radeon R9 390X"),
    board(0x67b0, Some(0x00), 40, "AMD Radeon R9 290"),
    board(0x67b1, Some(0x00), 40, "AMD Radeon R9 290"),
    board(0x67b1, Some(0x80), 40, "AMD Radeon R9 390"),
    board(0x67b9, None, 44, "AMD Radeon R9 295X2"),
    board(0x67df, Some(0xc7), 36, "AMD Radeon RX 480"),
    board(0x67df, Some(0xcf), 32, "AMD Radeon RX 470"),
    board(0x687f, None, 64, "AMD Radeon RX Vega 64"),
    board(0x687f, None, 56, "AMD Radeon RX Vega 56"),
    board(0x7300, Some(0xc8), 64, "AMD Radeon R9 Fury X"),
    board(0x7300, Some(0xcb), 56, "AMD Radeon R9 Fury"),
    board(0x740c, None, 110, "AMD Instinct MI250X"),
    board(0x740c, None, 104, "AMD Instinct MI250"),
];

const fn chip(
    isa: Option<Isa>,
    integrated: bool,
    max_compute_units: Option<u32>,
    code_names: &'static [&'static str],
    devices: &'static [u16],
) -> Chip {
    Chip { devices, isa, integrated, max_compute_units, code_names }
}

const fn board(device: u16, revision: Option<u8>, compute_units: u32, name: &'static str) -> Board {
    Board { device, revision, compute_units, name }
}

/// The ISA of this name. A misspelt one fails the build.
const fn isa(name: &str) -> Option<Isa> {
    Some(Isa::from_name(name).expect("the table has a name like gfx1030"))
}

impl Chip {
    pub fn with_id(id: PciId) -> Option<&'static Self> {
        if !id.is_by(Vendor::Amd) {
            return None;
        }
        CHIPS.iter().find(|chip| chip.devices.contains(&id.device))
    }

    pub fn with_code_name(word: &str) -> Option<&'static Self> {
        CHIPS.iter().find(|chip| chip.code_names.contains(&word))
    }

    /// Whether the chip can have this many compute units. Some kernels report more than an APU has.
    pub fn can_have(&self, compute_units: u32) -> bool {
        self.max_compute_units.is_none_or(|max| compute_units <= max)
    }
}

impl Board {
    /// The boards that a card of this id and revision can be.
    pub fn all_with(id: PciId, revision: Option<u8>) -> Vec<&'static Self> {
        if !id.is_by(Vendor::Amd) {
            return Vec::new();
        }
        let matches = |board: &&Self| {
            board.device == id.device && (board.revision.is_none() || board.revision == revision)
        };
        BOARDS.iter().filter(matches).collect()
    }

    /// The name of the board with this id, revision and number of compute units.
    pub fn name_for(id: PciId, revision: Option<u8>, compute_units: Option<u32>) -> Option<String> {
        let boards = Self::all_with(id, revision);
        let board = boards.iter().find(|board| Some(board.compute_units) == compute_units)?;
        Some(board.name.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn amd(device: u16) -> PciId {
        PciId { vendor: Vendor::Amd.id(), device }
    }

    #[test]
    fn no_id_or_name_is_in_two_rows_and_the_rows_agree() {
        for chip in CHIPS {
            assert!(chip.devices.iter().all(|&device| Chip::with_id(amd(device)) == Some(chip)));
            assert!(chip.code_names.iter().all(|name| Chip::with_code_name(name) == Some(chip)));
            assert!(chip.integrated || !chip.isa.unwrap().is_apu_only(), "{chip:?}");
        }
        for board in BOARDS {
            let chip = Chip::with_id(amd(board.device)).unwrap();
            assert!(chip.can_have(board.compute_units), "{}", board.name);
        }
    }
}
