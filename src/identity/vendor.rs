//! Who made a device.

use crate::machine::{AMD, DeviceClaims, INTEL, NVIDIA};

/// Our name for each vendor, its id, and how its vendor strings start.
pub const VENDORS: [(&str, u16, &[&str]); 8] = [
    ("amd", AMD, &["advanced micro devices", "authenticamd", "amd"]),
    ("nvidia", NVIDIA, &["nvidia"]),
    ("intel", INTEL, &["intel", "genuineintel"]),
    ("arm", 0x13b5, &["arm"]),
    ("qualcomm", 0x5143, &["qualcomm"]),
    ("apple", 0x106b, &["apple"]),
    ("imagination", 0x1010, &["imagination"]),
    ("broadcom", 0x14e4, &["broadcom"]),
];

/// A name from [`VENDORS`], or else the driver's string in lower case.
pub fn vendor(claims: &DeviceClaims) -> Option<String> {
    let text = claims.vendor.trim().to_lowercase();
    let by_id = VENDORS.iter().find(|(_, id, _)| claims.is_by(*id));
    let by_text =
        VENDORS.iter().find(|(.., starts)| starts.iter().any(|start| text.starts_with(start)));
    // PoCL gives Intel's id to AMD's processors.
    let known = if claims.is_card() { by_id.or(by_text) } else { by_text.or(by_id) };
    known.map(|(name, ..)| (*name).to_owned()).or((!text.is_empty()).then_some(text))
}
