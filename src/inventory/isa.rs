//! The instruction sets of AMD's GPUs.

use std::fmt;
use std::str::FromStr;

use super::ids::{Misspelt, stored_as_text};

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

    /// Takes a name such as `gfx90a`: a decimal major version, and two hexadecimal digits.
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

    /// Takes KFD's `gfx_target_version`.
    pub fn from_target_version(version: u32) -> Option<Self> {
        // Some kernels gave gfx1036 its block's version, which is no ISA.
        let version = if version == 100307 { 100306 } else { version };
        Self::new(version / 10000, version / 100 % 100, version % 100)
    }

    /// Takes the value of an HSA override, such as `9.0.10`.
    pub fn from_override(value: &str) -> Option<Self> {
        let numbers: Option<Vec<u32>> =
            value.split('.').map(|n| n.trim_start().parse().ok()).collect();
        match numbers?[..] {
            [major, minor, step] => Self::new(major, minor, step),
            _ => None,
        }
    }

    /// Takes the slips `gfx1100`, `1100` and `11.0`, in lower case.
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
}

/// Takes `gfx90a`, or `gfx90a:xnack-` with features.
impl FromStr for Isa {
    type Err = Misspelt;

    fn from_str(name: &str) -> Result<Self, Misspelt> {
        name.split(':').next().and_then(Self::from_name).ok_or(Misspelt { example: "gfx1030" })
    }
}

stored_as_text!(Isa);

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "gfx{}{:x}{:x}", self.major, self.minor, self.step)
    }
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
}
