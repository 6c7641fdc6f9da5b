//! What each API other than OpenCL gets under some rules.

use std::collections::BTreeMap;

use super::amd::{AmdLists, RocrChanges};
use super::graphics;
use super::job::JobLimits;
use super::machine::{Machine, VisibleGpu};
use super::nvidia::{self, CudaGpu};
use super::select::{Candidate, RuntimeIndex, Selection, Verdict, decide};
use crate::config::{Api, AssumeTrue, Key, Properties, Rule, Rules};
use crate::gpu::{Access, Gpu, Kind, PciAddress, addresses};

/// It covers every API, steered or not.
#[derive(Debug, Default)]
pub struct Plan {
    pub amd: AmdLists,
    pub rocr_changes: RocrChanges,
    /// `None` if we do not know which GPUs CUDA has.
    pub cuda: Option<Vec<CudaGpu>>,
    /// Whether CUDA is to get anything else than it would without us.
    pub changes_cuda: bool,
    /// The visible GPUs that are ours to use and that no vendor's variable hides, in order.
    pub usable: Vec<PciAddress>,
    /// A rule chose, ordered or hid a GPU.
    pub has_effect: bool,
    /// What Vulkan lists, if each GPU that can draw has a driver for it.
    pub vulkan: Vec<PciAddress>,
    pub needs_vulkan_layer: bool,
    /// The GPU that OpenGL is to prefer.
    pub graphics: Option<PciAddress>,
    /// A rule asks for a fact that only OpenCL's drivers know, and they were not asked. The GPUs
    /// that it may match are visible.
    pub needs_drivers: bool,
    /// What [`Self::visible`] gives.
    pub visible: BTreeMap<Api, Vec<VisibleGpu>>,
}

impl Plan {
    /// `devices` are OpenCL's, if its drivers were asked.
    pub fn new(machine: &Machine, rules: &Rules, devices: Option<&[&Properties]>) -> Self {
        let rocr_changes = RocrChanges::new(machine, rules);
        let chooser = Chooser::new(machine, rules, devices, &rocr_changes);
        let mut plan = Self {
            amd: AmdLists::new(machine, &rocr_changes, &chooser),
            rocr_changes,
            needs_drivers: chooser.needs_drivers(),
            ..Self::default()
        };
        plan.choose_for_cuda(machine, rules, &chooser);

        let choice = chooser.among_all(Purpose::AnyVendor);
        plan.usable = plan.usable_among(&choice.gpus, machine);
        plan.has_effect = choice.has_effect;
        plan.choose_for_graphics(machine, rules, &chooser);
        let listed = |api| Some((api, plan.list_visible(api, machine, rules)?));
        plan.visible = Api::ALL.into_iter().filter_map(listed).collect();
        plan
    }

    fn choose_for_graphics(&mut self, machine: &Machine, rules: &Rules, chooser: &Chooser) {
        let choice = chooser.among_all(Purpose::Graphics);
        let chosen = choice.gpus.iter().filter_map(|&address| machine.gpu_at(address));
        let chosen: Vec<&Gpu> = chosen.filter(|gpu| graphics::has_vulkan(gpu)).collect();
        self.vulkan = addresses(&chosen);
        self.needs_vulkan_layer = choice.has_effect || graphics::needs_vulkan_layer(rules);
        if choice.has_effect && graphics::users_choice(&machine.environment).is_none() {
            let is_skipped = |gpu: &&Gpu| rules.skips_gpu(&machine.properties_of(gpu)).is_some();
            let usable = self.usable.iter().filter_map(|&address| machine.gpu_at(address));
            let mut gpus = chosen.into_iter().take(1).filter(is_skipped).chain(usable);
            self.graphics = gpus.find(|gpu| graphics::can_render(gpu)).map(|gpu| gpu.address);
        }
    }

    fn choose_for_cuda(&mut self, machine: &Machine, rules: &Rules, chooser: &Chooser) {
        let unsteered = machine.cuda_gpus(rules);
        let mut offered: Vec<PciAddress> = match &unsteered {
            Some(gpus) => gpus.iter().map(|gpu| gpu.address).collect(),
            None => machine.nvidia_gpus().map(|gpu| gpu.address).collect(),
        };
        offered.dedup();
        let has_list = machine.environment.has(nvidia::CUDA_VISIBLE_DEVICES);
        let choice = chooser.among(&offered, has_list, Purpose::VendorsApi);

        // CUDA's own order has the fastest GPU first, which we do not undo unless we are asked to.
        let is_order_known =
            has_list || nvidia::is_in_address_order(offered.len(), &machine.environment);
        let reorders = match is_order_known {
            true => choice.gpus != offered,
            false => choice.is_ranked || rules.apis.is_some(),
        };
        // CUDA may have GPUs where the kernel shows none, as under WSL, and a pin fails closed.
        let is_blind = !machine.gpus.iter().any(Gpu::has_compute_vendor)
            && rules.is_pinned()
            && !chooser.pin_is_per_vendor;
        self.changes_cuda = reorders || choice.gpus.len() < offered.len() || is_blind;
        self.cuda = match unsteered {
            _ if choice.gpus.is_empty() => Some(Vec::new()),
            unsteered if !self.changes_cuda => machine.cuda.clone().or(unsteered),
            None => None,
            Some(gpus) => {
                let at = |&address| gpus.iter().filter(move |gpu| gpu.address == address).cloned();
                Some(choice.gpus.iter().flat_map(at).collect())
            }
        };
    }

    /// A vendor's GPUs swap places among themselves, to be in the order of its runtime.
    fn usable_among(&self, chosen: &[PciAddress], machine: &Machine) -> Vec<PciAddress> {
        let is_chosen = |gpu: &PciAddress| chosen.contains(gpu);
        let mut of_amd = self.amd.rocr.iter().copied().filter(is_chosen);
        let mut of_cuda = self.cuda.iter().flatten().map(|gpu| gpu.address).filter(is_chosen);
        let mut usable = Vec::new();
        for gpu in chosen.iter().filter_map(|&address| machine.gpu_at(address)) {
            if self.amd.rocr.contains(&gpu.address) {
                usable.extend(of_amd.next());
            } else if self.cuda.iter().flatten().any(|other| other.address == gpu.address) {
                usable.extend(of_cuda.next());
            } else if gpu.kfd_node.is_some() || (gpu.has_nvidia_driver() && self.cuda.is_some()) {
                continue;
            } else if gpu.access.is_none_or(|access| access == Access::Allowed) {
                usable.push(gpu.address);
            }
        }
        usable
    }

    /// The GPUs that a program gets in this API, in order. An API that the rules do not steer keeps
    /// what [`Machine::visible_in`] the machine's own environment gives it.
    ///
    /// `None` if only the API's driver can tell, and for OpenCL, whose devices are in its `View`.
    pub fn visible(&self, api: Api) -> Option<&[VisibleGpu]> {
        self.visible.get(&api).map(Vec::as_slice)
    }

    /// The index of a GPU in [`Self::visible`].
    pub fn position(&self, api: Api, gpu: PciAddress) -> Option<usize> {
        self.visible(api)?.iter().position(|other| other.address == gpu)
    }

    fn list_visible(&self, api: Api, machine: &Machine, rules: &Rules) -> Option<Vec<VisibleGpu>> {
        let native = VisibleGpu::native;
        Some(match api {
            _ if !rules.steers(api) => machine.visible_in(api, &machine.environment, rules)?,
            Api::OpenCl => return None,
            Api::Hip => {
                let gpus = self.amd.hip.iter().filter_map(|&address| machine.gpu_at(address));
                gpus.map(|gpu| VisibleGpu::new(gpu, self.rocr_changes.isa_of(gpu, machine)))
                    .collect()
            }
            Api::Cuda => self.cuda.as_ref()?.iter().map(|gpu| native(gpu.address)).collect(),
            Api::Vulkan => self.vulkan.iter().copied().map(native).collect(),
            Api::OpenGl => self.graphics.into_iter().map(native).collect(),
        })
    }
}

// The decision for whole GPUs, which is what the APIs other than OpenCL get.

pub struct Chooser<'a> {
    /// In the default order.
    gpus: Vec<Considered<'a>>,
    rules: &'a Rules,
    bound: JobLimits,
    /// Whether OpenCL's drivers have added what they know to the facts.
    has_asked_drivers: bool,
    /// The pin is a stored one, and something matches it.
    pub pin_is_per_vendor: bool,
}

struct Considered<'a> {
    gpu: &'a Gpu,
    properties: Properties,
    is_incompatible: bool,
}

/// Whom a choice is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A lease or a rank, which choose among all vendors.
    AnyVendor,
    /// Vulkan and OpenGL, which do so too.
    Graphics,
    /// HIP or CUDA.
    VendorsApi,
    /// AMD's runtime as a whole, which must also keep each GPU of which OpenCL may show a device.
    Rocr,
}

pub struct Choice {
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
        devices: Option<&[&Properties]>,
        rocr_changes: &RocrChanges,
    ) -> Self {
        let mut gpus = Vec::new();
        for gpu in &machine.gpus {
            let mut properties = machine.properties_with_devices(gpu, devices.unwrap_or_default());
            let has_device = properties.index.is_some();
            // The kernel gives a whole card's memory, and of an APU's just a small part.
            if devices.is_none() && (gpu.kind != Kind::Discrete || gpu.is_partition(&machine.gpus))
            {
                properties.memory = None;
            }
            if gpu.has_compute_vendor() || (has_device && properties.kind.is_gpu()) {
                gpus.push(Considered {
                    gpu,
                    properties,
                    is_incompatible: rocr_changes.leaves_incompatible(gpu, machine),
                });
            }
        }
        gpus.sort_by_key(|considered| (considered.properties.kind, considered.gpu.address));
        let (bound, has_asked_drivers) = (JobLimits::new(machine, rules), devices.is_some());
        let mut chooser = Self { gpus, rules, bound, has_asked_drivers, pin_is_per_vendor: false };
        chooser.pin_is_per_vendor =
            rules.pin_is_per_vendor() && chooser.pin_matches_anything(devices);
        chooser
    }

    /// Unless the drivers were asked, there may be a CPU device.
    fn pin_matches_anything(&self, devices: Option<&[&Properties]>) -> bool {
        let cpu = Properties { kind: Kind::Cpu, ..Properties::default() };
        let of_gpus = self.gpus.iter().map(|considered| &considered.properties);
        of_gpus
            .chain(devices.unwrap_or(&[&cpu]).iter().copied())
            .any(|properties| self.is_pinned(properties))
    }

    fn is_pinned(&self, properties: &Properties) -> bool {
        let assume_true =
            AssumeTrue { opencl_terms: true, driver_properties: !self.has_asked_drivers };
        self.rules.pinned().iter().any(|rule| rule.value.may_match(properties, assume_true))
    }

    fn is_exempt_from_pin(&self, card: &Considered) -> bool {
        let of_its_vendor = |other: &&Considered| other.gpu.vendor_id == card.gpu.vendor_id;
        self.pin_is_per_vendor
            && card.properties.kind != Kind::Integrated
            && !self
                .gpus
                .iter()
                .filter(of_its_vendor)
                .any(|other| self.is_pinned(&other.properties))
    }

    /// Whether OpenCL's drivers could still change a choice.
    pub fn needs_drivers(&self) -> bool {
        let is_open = |rule: &Rule| {
            self.gpus.iter().any(|considered| rule.value.needs_driver_for(&considered.properties))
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
        let assume_true = AssumeTrue {
            opencl_terms: purpose == Purpose::Rocr,
            driver_properties: !self.has_asked_drivers,
        };
        let is_for_a_vendor = matches!(purpose, Purpose::VendorsApi | Purpose::Rocr);
        let (mut addresses, mut candidates) = (Vec::new(), Vec::new());
        for considered @ Considered { gpu, properties, is_incompatible } in &self.gpus {
            let Some(position) = offered.iter().position(|&other| other == gpu.address) else {
                continue;
            };
            let slot = RuntimeIndex { list: 0, position, is_users_order };
            addresses.push(gpu.address);
            candidates.push(Candidate {
                is_incompatible: *is_incompatible && is_for_a_vendor,
                is_exempt_from_pin: is_for_a_vendor && self.is_exempt_from_pin(considered),
                is_for_graphics: purpose == Purpose::Graphics,
                assume_true,
                ..Candidate::new(properties, slot, self.bound.status_of(properties))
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
