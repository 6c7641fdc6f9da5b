//! The decision for whole GPUs, which is what the APIs other than OpenCL get.

use super::amd_start::AmdStart;
use super::bound::Bound;
use super::candidate::{Candidate, Slot};
use super::decide::{Selection, decide};
use super::machine::Machine;
use super::verdict::Verdict;
use crate::config::{Doubt, Facts, Key, Rule, Rules};
use crate::inventory::{Gpu, Kind, PciAddress};

pub(super) struct Chooser<'a> {
    /// In the default order.
    gpus: Vec<Considered<'a>>,
    rules: &'a Rules,
    bound: Bound,
    /// Whether OpenCL's drivers have added what they know to the facts.
    has_asked_drivers: bool,
    /// The pin is a stored one, and something matches it.
    pub spares_other_vendors: bool,
}

struct Considered<'a> {
    gpu: &'a Gpu,
    facts: Facts,
    is_unfit: bool,
}

/// Whom a choice is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// A lease or a rank, which choose among all vendors.
    AnyVendor,
    /// Vulkan and OpenGL, which do so too.
    Graphics,
    /// HIP or CUDA.
    VendorsApi,
    /// AMD's runtime as a whole, which must also keep each GPU of which OpenCL may show a device.
    Rocr,
}

pub(super) struct Choice {
    /// In the order that programs see.
    pub gpus: Vec<PciAddress>,
    /// A rule puts one of them before another.
    pub is_ranked: bool,
    /// A rule chose or hid any GPU.
    pub has_effect: bool,
}

impl<'a> Chooser<'a> {
    pub fn new(
        machine: &'a Machine,
        rules: &'a Rules,
        devices: Option<&[&Facts]>,
        amd_start: &AmdStart,
    ) -> Self {
        let mut gpus = Vec::new();
        for gpu in &machine.gpus {
            let mut facts = machine.facts_with_devices(gpu, devices.unwrap_or_default());
            let has_device = facts.index.is_some();
            // The kernel gives a whole card's memory, and of an APU's just a small part.
            if devices.is_none() && (gpu.kind != Kind::Discrete || gpu.is_partition(&machine.gpus))
            {
                facts.memory = None;
            }
            if gpu.is_of_compute_vendor() || (has_device && facts.kind.is_gpu()) {
                gpus.push(Considered {
                    gpu,
                    facts,
                    is_unfit: amd_start.leaves_unfit(gpu, machine),
                });
            }
        }
        gpus.sort_by_key(|considered| (considered.facts.kind, considered.gpu.address));
        let (bound, has_asked_drivers) = (Bound::new(machine, rules), devices.is_some());
        let mut chooser =
            Self { gpus, rules, bound, has_asked_drivers, spares_other_vendors: false };
        chooser.spares_other_vendors =
            rules.pin_spares_other_vendors() && chooser.pin_matches_anything(devices);
        chooser
    }

    /// Unless the drivers were asked, there may be a CPU device.
    fn pin_matches_anything(&self, devices: Option<&[&Facts]>) -> bool {
        let cpu = Facts { kind: Kind::Cpu, ..Facts::default() };
        let of_gpus = self.gpus.iter().map(|considered| &considered.facts);
        of_gpus.chain(devices.unwrap_or(&[&cpu]).iter().copied()).any(|facts| self.is_pinned(facts))
    }

    fn is_pinned(&self, facts: &Facts) -> bool {
        let doubt = Doubt { opencl_terms: true, drivers_facts: !self.has_asked_drivers };
        self.rules.pinned().iter().any(|rule| rule.value.may_match(facts, doubt))
    }

    fn is_beyond_pin(&self, card: &Considered) -> bool {
        let of_its_vendor = |other: &&Considered| other.gpu.vendor_id == card.gpu.vendor_id;
        self.spares_other_vendors
            && card.facts.kind != Kind::Integrated
            && !self.gpus.iter().filter(of_its_vendor).any(|other| self.is_pinned(&other.facts))
    }

    /// Whether OpenCL's drivers could still change a choice.
    pub fn needs_drivers(&self) -> bool {
        let is_open = |rule: &Rule| {
            self.gpus.iter().any(|considered| rule.value.needs_driver_for(&considered.facts))
        };
        let mut selectors = self.rules.selectors().into_iter();
        !self.has_asked_drivers && selectors.any(|(key, rule)| key != Key::Rename && is_open(&rule))
    }

    pub fn among_all(&self, purpose: Purpose) -> Choice {
        let all: Vec<PciAddress> =
            self.gpus.iter().map(|considered| considered.gpu.address).collect();
        self.among(&all, false, purpose)
    }

    /// `offered` is a runtime's list. `is_users_order` says that a variable gave it its order.
    pub fn among(&self, offered: &[PciAddress], is_users_order: bool, purpose: Purpose) -> Choice {
        // Until the drivers are asked, a GPU has the benefit of the doubt.
        let doubt = Doubt {
            opencl_terms: purpose == Purpose::Rocr,
            drivers_facts: !self.has_asked_drivers,
        };
        let is_for_a_vendor = matches!(purpose, Purpose::VendorsApi | Purpose::Rocr);
        let (mut addresses, mut candidates) = (Vec::new(), Vec::new());
        for considered @ Considered { gpu, facts, is_unfit } in &self.gpus {
            let Some(position) = offered.iter().position(|&other| other == gpu.address) else {
                continue;
            };
            let slot = Slot { list: 0, position, is_users_order };
            addresses.push(gpu.address);
            candidates.push(Candidate {
                is_unfit: *is_unfit && is_for_a_vendor,
                is_beyond_pin: is_for_a_vendor && self.is_beyond_pin(considered),
                is_for_graphics: purpose == Purpose::Graphics,
                doubt,
                ..Candidate::new(facts, slot, self.bound.place_of(facts))
            });
        }
        let Selection { decisions, visible, is_ranked } = decide(&candidates, self.rules);
        let has_effect = decisions.iter().any(|decision| {
            decision.ordered_by.is_some()
                || !matches!(decision.verdict, Verdict::Free | Verdict::Lifted(_))
        });
        let gpus = visible.into_iter().map(|number| addresses[number]).collect();
        Choice { gpus, is_ranked, has_effect }
    }
}
