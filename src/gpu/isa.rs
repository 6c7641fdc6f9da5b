//! The instruction sets (ISAs) of AMD's GPUs, and which ISA's code runs on which chip.

use std::fmt;
use std::str::FromStr;

use super::ids::{InvalidId, stored_as_text};

/// An ISA such as gfx1030, which an HSA override writes as `10.3.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Isa {
    pub major: u8,
    pub minor: u8,
    pub step: u8,
}

impl Isa {
    const fn new(major: u32, minor: u32, step: u32) -> Option<Self> {
        // The runtime takes a major version above 63 for malformed, and then drops every GPU.
        match (major, minor, step) {
            (6..64, 0..16, 0..16) => {
                Some(Self { major: major as u8, minor: minor as u8, step: step as u8 })
            }
            _ => None,
        }
    }

    /// Parses a name such as `gfx90a`: a decimal major version, and two hexadecimal digits.
    pub const fn from_name(name: &str) -> Option<Self> {
        const fn digit(byte: u8, radix: u32) -> Option<u32> {
            (byte as char).to_digit(radix)
        }
        let (tens, ones, minor, step) = match *name.as_bytes() {
            [b'g', b'f', b'x', ones, minor, step] => (b'0', ones, minor, step),
            [b'g', b'f', b'x', tens, ones, minor, step] => (tens, ones, minor, step),
            _ => return None,
        };
        match (digit(tens, 10), digit(ones, 10), digit(minor, 16), digit(step, 16)) {
            (Some(tens), Some(ones), Some(minor), Some(step)) => {
                Self::new(10 * tens + ones, minor, step)
            }
            _ => None,
        }
    }

    /// Parses KFD's `gfx_target_version`.
    pub fn from_target_version(version: u32) -> Option<Self> {
        // Some kernels gave gfx1036 its block's version, which is no ISA.
        let version = if version == 100307 { 100306 } else { version };
        Self::new(version / 10000, version / 100 % 100, version % 100)
    }

    /// Parses the value of an HSA override, such as `9.0.10`.
    pub fn from_override(value: &str) -> Option<Self> {
        let numbers: Option<Vec<u32>> =
            value.split('.').map(|n| n.trim_start().parse().ok()).collect();
        match numbers?[..] {
            [major, minor, step] => Self::new(major, minor, step),
            _ => None,
        }
    }

    /// Guesses the ISA behind a malformed override: `gfx1100`, `1100` or `11.0`, in lower case.
    pub fn probably_meant_by(text: &str) -> Option<Self> {
        let as_name = format!("gfx{}", text.trim_start_matches("gfx")).parse().ok();
        as_name.or_else(|| Self::from_override(&format!("{text}.0")))
    }

    pub fn as_override(self) -> String {
        format!("{}.{}.{}", self.major, self.minor, self.step)
    }

    /// Whether the ISA has a target feature such as `xnack-`.
    pub fn has_feature(self, feature: &str) -> bool {
        let version = (self.major, self.minor, self.step);
        match feature.trim_end_matches(['+', '-']) {
            "xnack" => matches!(version, (8, 0, 1) | (8, 1, 0) | (9, ..) | (10, 1, _)),
            "sramecc" => matches!(version, (9, 0, 6 | 8 | 10) | (9, 4.., _)),
            _ => false,
        }
    }

    /// Whether only APUs have this ISA.
    pub fn is_apu_only(self) -> bool {
        matches!(
            (self.major, self.minor, self.step),
            (7, 0, 0 | 3)
                | (8, 0, 1)
                | (8, 1, 0)
                | (9, 0, 2 | 9 | 12)
                | (10, 1, 3)
                | (10, 3, 3 | 5 | 6)
                | (11, 0, 3)
                | (11, 5 | 7, _)
        )
    }

    /// An ISA that runtimes knew earlier, and whose code this chip runs, if only mostly.
    pub fn fallback(self) -> Option<Self> {
        isas(FALLBACKS).find(|isa| isa.compat_with(self) != Compat::None).filter(|&isa| isa != self)
    }

    /// Whether code for this ISA runs on that chip.
    pub fn compat_with(self, chip: Self) -> Compat {
        if self == chip {
            return Compat::Full;
        }
        let row = COMPATIBILITY
            .iter()
            .find(|(code, chips, _)| self.is_among(code) && chip.is_among(chips));
        // Of an ISA that the table lacks, all that is known is its number.
        let is_same_series = (self.major, self.minor) == (chip.major, chip.minor);
        match row {
            Some(&(.., compat)) => compat,
            None if is_same_series && !(self.is_in_table() && chip.is_in_table()) => Compat::Full,
            None => Compat::None,
        }
    }

    fn is_in_table(self) -> bool {
        COMPATIBILITY.iter().any(|(code, chips, _)| self.is_among(code) || self.is_among(chips))
    }

    fn is_among(self, names: IsaList) -> bool {
        isas(names).any(|isa| isa == self)
    }
}

/// Parses `gfx90a`, or `gfx90a:xnack-` with features.
impl FromStr for Isa {
    type Err = InvalidId;

    fn from_str(name: &str) -> Result<Self, InvalidId> {
        name.split(':').next().and_then(Self::from_name).ok_or(InvalidId { example: "gfx1030" })
    }
}

stored_as_text!(Isa);

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "gfx{}{:x}{:x}", self.major, self.minor, self.step)
    }
}

/// Whether code for one ISA runs on a chip with another.
///
/// Compatibility has a direction: a gfx1151 runs gfx1100's code, but a gfx1100 lacks instructions
/// that the compiler uses for gfx1151. The groups in ROCr's `isa.cpp` do not tell this. They say
/// which chips run generic code such as `gfx11-generic`, and not that they run each other's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compat {
    Full,
    /// Most code runs, and people set this override on purpose, as libraries lack code for the chip.
    Partial(Needs),
    None,
}

/// What a chip lacks to run all of an ISA's code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Needs {
    Instructions,
    /// It has 1,024 vector registers for each SIMD, and the code may count on 1,536.
    /// <https://github.com/ROCm/rocm-libraries/pull/9700>
    Registers,
}

/// ISAs by their names, which read as hexadecimal numbers: 0x90a is gfx90a.
type IsaList = &'static [u16];

const RDNA_2: IsaList = &[0x1030, 0x1031, 0x1032, 0x1033, 0x1034, 0x1035, 0x1036];
const RDNA_3: IsaList = &[0x1100, 0x1101, 0x1102, 0x1103];
const RDNA_3_5: IsaList = &[0x1150, 0x1151, 0x1152, 0x1153, 0x1154];

/// Each row has some ISAs, some chips, and how well code for the first runs on the second. Code
/// always runs on its own chip, and on no other chip of the table unless a row says so.
const COMPATIBILITY: &[(IsaList, IsaList, Compat)] = &[
    (&[0x900, 0x902, 0x909, 0x90c], &[0x900, 0x902, 0x904, 0x906, 0x909, 0x90c], Compat::Full),
    (&[0x904], &[0x906], Compat::Full),
    (&[0x906, 0x908, 0x90a, 0x950], &[], Compat::Full),
    (&[0x940, 0x941, 0x942], &[0x940, 0x941, 0x942], Compat::Full),
    (&[0x1010], &[0x1011, 0x1012, 0x1013], Compat::Full),
    (&[0x1011, 0x1012], &[0x1011, 0x1012], Compat::Full),
    (RDNA_2, RDNA_2, Compat::Full),
    // On gfx1013 this override is reported to hang the GPU.
    (&[0x1030], &[0x1010, 0x1011, 0x1012], Compat::Partial(Needs::Instructions)),
    (&[0x1100, 0x1101], &[0x1100, 0x1101, 0x1151], Compat::Full),
    (
        &[0x1100, 0x1101],
        &[0x1102, 0x1103, 0x1150, 0x1152, 0x1153, 0x1154],
        Compat::Partial(Needs::Registers),
    ),
    (&[0x1102, 0x1103], RDNA_3, Compat::Full),
    (&[0x1102, 0x1103, 0x1150, 0x1152, 0x1153, 0x1154], RDNA_3_5, Compat::Full),
    (&[0x1151], &[0x1150, 0x1152, 0x1153, 0x1154], Compat::Partial(Needs::Registers)),
    (&[0x1170, 0x1171, 0x1172], &[0x1170, 0x1171, 0x1172], Compat::Full),
    (&[0x1200, 0x1201], &[0x1200, 0x1201], Compat::Full),
];

/// The first chips of their families, which a runtime supports before the others. A chip falls back
/// to the first of them that it is compatible with.
const FALLBACKS: IsaList = &[0x900, 0x1010, 0x1030, 0x1100, 0x1150, 0x1200];

fn isas(names: IsaList) -> impl Iterator<Item = Isa> {
    names.iter().map(|name| {
        let [high, low] = name.to_be_bytes();
        Isa { major: (high >> 4) * 10 + (high & 15), minor: low >> 4, step: low & 15 }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_spellings_name_one_isa() {
        for (version, value, name) in [
            (90010, "9.0.10", "gfx90a"),
            (100307, "10.3.6", "gfx1036"),
            (120001, "12.0.1", "gfx1201"),
        ] {
            let isa = Isa::from_target_version(version).unwrap();
            assert_eq!((isa.to_string().as_str(), isa.as_override().as_str()), (name, value));
            assert_eq!(format!("{name}:xnack-").parse(), Ok(isa));
            assert_eq!(Isa::from_override(value), Some(isa));
        }
        for odd in ["gfx", "gfx11", "gfx+900", "gfx9é", "Hawaii"] {
            assert!(odd.parse::<Isa>().is_err(), "{odd}");
        }
    }

    fn isa(name: &str) -> Isa {
        name.parse().unwrap()
    }

    #[test]
    fn compatibility_has_a_direction() {
        use Compat::{Full, None as No, Partial};
        for (first, second, forwards, backwards) in [
            ("gfx906", "gfx906", Full, Full),
            ("gfx900", "gfx90c", Full, Full),
            ("gfx900", "gfx906", Full, No),
            ("gfx90a", "gfx906", No, No),
            ("gfx90a", "gfx90c", No, No),
            ("gfx940", "gfx90a", No, No),
            ("gfx950", "gfx942", No, No),
            ("gfx1010", "gfx1012", Full, No),
            ("gfx1030", "gfx1036", Full, Full),
            ("gfx1030", "gfx1012", Partial(Needs::Instructions), No),
            ("gfx1030", "gfx1013", No, No),
            ("gfx1100", "gfx1036", No, No),
            ("gfx1100", "gfx1103", Partial(Needs::Registers), Full),
            ("gfx1100", "gfx1150", Partial(Needs::Registers), No),
            ("gfx1100", "gfx1151", Full, No),
            ("gfx1150", "gfx1151", Full, Partial(Needs::Registers)),
            ("gfx1100", "gfx1170", No, No),
            // The table lacks the second of each of these.
            ("gfx1201", "gfx1250", No, No),
            ("gfx1201", "gfx1209", Full, Full),
            ("gfx1100", "gfx1159", No, No),
            ("gfx1201", "gfx1300", No, No),
        ] {
            let (first, second) = (isa(first), isa(second));
            assert_eq!(first.compat_with(second), forwards, "{first} on {second}");
            assert_eq!(second.compat_with(first), backwards, "{second} on {first}");
        }
    }

    #[test]
    fn a_fallback_is_the_first_of_the_family() {
        for (chip, fallback) in [
            ("gfx909", Some("gfx900")),
            ("gfx1012", Some("gfx1010")),
            ("gfx1013", Some("gfx1010")),
            ("gfx1103", Some("gfx1100")),
            ("gfx1150", Some("gfx1100")),
            ("gfx1151", Some("gfx1100")),
            ("gfx1159", Some("gfx1150")),
            ("gfx1010", None),
            ("gfx1170", None),
            ("gfx801", None),
        ] {
            assert_eq!(isa(chip).fallback(), fallback.map(isa), "{chip}");
        }
    }
}
