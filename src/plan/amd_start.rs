//! What AMD's runtime is made to do differently when it starts.

use serde::{Deserialize, Serialize};

use crate::inventory::{Isa, PciAddress};

/// This is the `[amd_runtime]` of a machine file, so a field may be added but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AmdStart {
    /// The GPUs that the runtime takes for none.
    pub skipped: Vec<PciAddress>,
    #[serde(rename = "isa")]
    pub isas: Vec<IsaChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IsaChange {
    pub address: PciAddress,
    /// By the variables. `None` stands for the chip's own ISA, here and below.
    pub asked: Option<Isa>,
    pub given: Option<Isa>,
}

impl AmdStart {
    pub fn is_empty(&self) -> bool {
        self.skipped.is_empty() && self.isas.is_empty()
    }

    pub fn skips(&self, address: PciAddress) -> bool {
        self.skipped.contains(&address)
    }

    pub fn isa_at(&self, address: PciAddress) -> Option<&IsaChange> {
        self.isas.iter().find(|change| change.address == address)
    }

    /// Whether the GPU gets its own ISA in place of the one that the variables ask for.
    pub fn spares(&self, address: PciAddress) -> bool {
        self.isa_at(address).is_some_and(|change| change.given.is_none())
    }
}
