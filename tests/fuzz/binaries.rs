//! The binaries that programs pass to `clCreateProgramWithBinary`.

use clsteer::opencl::Relabelling;

use super::Target;

/// The header of a code object for gfx1031, which has no sections.
const GFX1031: &str = "\x7fELF\x02\x01\x01\x40\x02\0\0\0\0\0\0\0\x03\0\u{e0}\0\x01\0\0\0\
    \0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x37\0\0\0\x40\0\x38\0\0\0\x40\0\0\0\0\0";

pub const TARGETS: &[Target] = &[Target { name: "code-object", check, seeds: &[GFX1031] }];

/// Seeds are text, so the input is also tried with its characters as single bytes.
fn check(input: &[u8]) {
    let latin_1: Vec<u8> = String::from_utf8_lossy(input).chars().map(|c| c as u8).collect();
    let [true_isa, overridden] = ["gfx1031", "gfx1030"].map(|name| name.parse().unwrap());
    let relabelling = Relabelling::new(true_isa, overridden).unwrap();
    assert!(input != GFX1031.as_bytes() || relabelling.apply(&latin_1).is_some());
    for binary in [input, &latin_1] {
        let Some(copy) = relabelling.apply(binary) else { continue };
        assert!(binary.starts_with(b"\x7fELF\x02\x01") && binary[18..20] == [0xe0, 0]);
        assert_eq!((binary[48], copy[48]), (0x37, 0x36));
        assert_eq!((&binary[..48], &binary[49..]), (&copy[..48], &copy[49..]));
    }
}
