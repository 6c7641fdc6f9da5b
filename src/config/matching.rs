//! Tests a selector against the [`Properties`] of a GPU or an OpenCL device.

use std::cmp::Ordering;

use wildmatch::WildMatch;

use super::selector::{Comparison, Keyword, Selector, Term, Test};
use super::values::Driver;
use crate::gpu::{Compat, Gpu, Isa, Kind, PciAddress, PciId, RenderNode, UniqueId, Uuid, Vendor};
use crate::sys::text::printable;

/// All that a rule can ask about a GPU or an OpenCL device. `None` is an unknown property.
///
/// The two share this type, as a device's properties are not simply those of its GPU. A CPU has no
/// GPU, and identical cards whose addresses cannot be told apart have just the properties that they
/// all share.
#[derive(Clone, Debug, Default)]
pub struct Properties {
    /// The `#` of `clsteer list`, which is known only once the drivers have been asked.
    pub index: Option<usize>,
    pub kind: Kind,
    pub vendor: Option<String>,
    /// The driver's name for it, repaired if an override made that false.
    pub name: Option<String>,
    pub model: Option<String>,
    /// The chip's native ISA.
    pub isa: Option<Isa>,
    /// The ISA that `HSA_OVERRIDE_GFX_VERSION` or its per-node form asks AMD's runtime to compile
    /// for.
    pub asked_isa: Option<Isa>,
    pub address: Option<PciAddress>,
    pub pci_id: Option<PciId>,
    pub uuid: Option<Uuid>,
    pub unique_id: Option<UniqueId>,
    pub render_node: Option<RenderNode>,
    pub numa_node: Option<u32>,
    pub compute_units: Option<u32>,
    pub memory: Option<u64>,
    /// `None` for a GPU as the kernel knows it.
    pub opencl: Option<OpenClProperties>,
}

#[derive(Clone, Debug)]
pub struct OpenClProperties {
    pub driver: Driver,
    /// A preferred driver offers the same GPU.
    pub is_duplicate: bool,
}

impl Properties {
    pub fn from_gpu(gpu: &Gpu) -> Self {
        Self {
            index: None,
            kind: gpu.kind,
            vendor: gpu.vendor().map(|vendor| vendor.name().to_owned()),
            name: gpu.isa.map(|isa| isa.to_string()),
            model: gpu.model.clone(),
            isa: gpu.isa,
            asked_isa: None,
            address: Some(gpu.address),
            pci_id: gpu.pci_id,
            uuid: match gpu.vendor() {
                Some(Vendor::Amd) => Some(Uuid(gpu.address.to_bytes())),
                _ => gpu.uuid,
            },
            unique_id: gpu.unique_id,
            render_node: gpu.render_node,
            numa_node: gpu.numa_node,
            compute_units: gpu.compute_units,
            memory: gpu.vram,
            opencl: None,
        }
    }

    /// Whether the environment asks for another ISA than the native one.
    pub fn is_overridden(&self) -> Option<bool> {
        match self.asked_isa {
            Some(asked) => Some(asked != self.isa?),
            None => Some(false),
        }
    }

    /// Whether the environment asks for an ISA whose code the chip cannot run.
    pub fn is_incompatible(&self) -> Option<bool> {
        match self.asked_isa {
            Some(asked) => Some(asked.compat_with(self.isa?) == Compat::None),
            None => Some(false),
        }
    }

    pub fn is_duplicate(&self) -> bool {
        self.opencl.as_ref().is_some_and(|opencl| opencl.is_duplicate)
    }
}

/// Selector terms to treat as true when the property is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct AssumeTrue {
    /// `driver=` and `duplicate`, which say nothing about a GPU as a whole.
    pub opencl_terms: bool,
    /// Terms that a driver could answer if it were asked, such as an index.
    pub driver_properties: bool,
}

impl AssumeTrue {
    /// For a choice among GPUs, where a selector that names one driver's device names its GPU too.
    pub const WHOLE_GPU: Self = Self { opencl_terms: true, driver_properties: false };
}

impl Selector {
    pub fn matches(&self, properties: &Properties) -> bool {
        self.0.iter().all(|term| term.holds(properties))
    }

    /// Like [`Self::matches`], but some terms about unknown properties count as true.
    pub fn may_match(&self, properties: &Properties, assume_true: AssumeTrue) -> bool {
        let is_assumed = |test: &Test| match test {
            Test::Driver(_) | Test::Is(Keyword::Duplicate) => {
                assume_true.opencl_terms && properties.opencl.is_none()
            }
            Test::Is(Keyword::Discrete | Keyword::Integrated)
            | Test::Index(_)
            | Test::Name(_)
            | Test::Vendor(_)
            | Test::ComputeUnits(..)
            | Test::Memory(..) => {
                assume_true.driver_properties && test.result(properties).is_none()
            }
            _ => false,
        };
        self.0.iter().all(|term| term.holds(properties) || is_assumed(&term.test))
    }

    /// Whether only a driver can tell if it matches a GPU with these properties from the kernel.
    pub fn needs_driver_for(&self, gpu: &Properties) -> bool {
        let with = |driver_properties| {
            self.may_match(gpu, AssumeTrue { opencl_terms: true, driver_properties })
        };
        with(true) && !with(false)
    }
}

impl Term {
    /// Whether the term is true. A term about an unknown property is false, and so is its `not`.
    pub fn holds(&self, properties: &Properties) -> bool {
        self.test.result(properties) == Some(!self.is_negated)
    }
}

impl Test {
    /// `None` if the property is unknown.
    fn result(&self, properties: &Properties) -> Option<bool> {
        Some(match self {
            Self::Is(keyword) => keyword.result(properties)?,
            Self::Address(address) => properties.address? == *address,
            Self::Id(id) => properties.pci_id? == *id,
            Self::Isa(glob) => WildMatch::new(glob).matches(&properties.isa?.to_string()),
            Self::Serial(digits) => serial(properties, digits.len())?.starts_with(digits),
            Self::Uuid(uuid) => properties.uuid? == *uuid,
            Self::RenderNode(node) => properties.render_node? == *node,
            Self::NumaNode(node) => properties.numa_node? == *node,
            Self::Index(index) => properties.index? == *index,
            Self::Name(pattern) => has_name(properties, pattern)?,
            Self::Vendor(name) if Vendor::named(name).is_some() => {
                properties.vendor.as_ref()? == name
            }
            Self::Vendor(part) => properties.vendor.as_ref()?.contains(part),
            Self::Driver(pattern) => pattern.matches(&properties.opencl.as_ref()?.driver)?,
            Self::ComputeUnits(sign, units) => sign.allows(properties.compute_units?.cmp(units)),
            Self::Memory(sign, bytes) => sign.allows(compare_memory(properties.memory?, *bytes)),
        })
    }
}

impl Keyword {
    fn result(self, properties: &Properties) -> Option<bool> {
        match self {
            Self::All => Some(true),
            Self::Gpu => Some(properties.kind.is_gpu()),
            Self::Cpu => Some(properties.kind == Kind::Cpu),
            Self::Accelerator => Some(properties.kind == Kind::Accelerator),
            Self::Discrete | Self::Integrated if properties.kind == Kind::Gpu => None,
            Self::Discrete => Some(properties.kind == Kind::Discrete),
            Self::Integrated => Some(properties.kind == Kind::Integrated),
            Self::Overridden => properties.is_overridden(),
            Self::Incompatible => properties.is_incompatible(),
            Self::Duplicate => Some(properties.opencl.as_ref()?.is_duplicate),
        }
    }
}

impl Comparison {
    fn allows(self, ordering: Ordering) -> bool {
        match self {
            Self::AtMost => ordering.is_le(),
            Self::AtLeast => ordering.is_ge(),
            Self::Less => ordering.is_lt(),
            Self::More => ordering.is_gt(),
            Self::Equal => ordering.is_eq(),
        }
    }
}

/// Compares sizes with some tolerance: a 24 GB card reports a little less, and should still be
/// `min-memory=24G`.
fn compare_memory(reported: u64, wanted: u64) -> Ordering {
    if reported.abs_diff(wanted) <= wanted / 32 { Ordering::Equal } else { reported.cmp(&wanted) }
}

/// What rocminfo or nvidia-smi prints after `GPU-`. The UUID of an AMD GPU counts only whole,
/// as they all start alike.
fn serial(properties: &Properties, digits: usize) -> Option<String> {
    let is_amd_card =
        properties.kind.is_card() && properties.vendor.as_deref() == Some(Vendor::Amd.name());
    if is_amd_card && digits < 32 {
        properties.unique_id.map(|id| id.to_string())
    } else {
        properties.uuid.map(|uuid| uuid.digits())
    }
}

/// Whether the model's or the driver's name matches. A glob may start anywhere in the name, so that
/// `RX 7900*` finds `AMD Radeon RX 7900 XTX`.
fn has_name(properties: &Properties, pattern: &str) -> Option<bool> {
    let mut names = Vec::from_iter(&properties.model);
    // While the chip is unknown, the driver's name may be the false one.
    if properties.is_overridden().is_some() {
        names.extend(&properties.name);
    }
    if names.is_empty() {
        return None;
    }
    let glob = WildMatch::new(&format!("*{pattern}"));
    let mut names = names.into_iter().map(|name| printable(name).to_lowercase());
    Some(names.any(|name| name.contains(pattern) || glob.matches(&name)))
}
