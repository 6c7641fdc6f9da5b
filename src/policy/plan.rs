//! The GPUs that each API other than OpenCL gets under some rules. These APIs get whole GPUs, where
//! OpenCL gets devices.

use std::collections::BTreeMap;

use super::amd::{AmdLists, RocrChanges};
use super::graphics;
use super::job::JobLimits;
use super::machine::{Machine, VisibleGpu};
use super::nvidia::{self, CudaGpu};
use super::select::{Candidate, RuntimeIndex, Selection, Verdict, decide};
use crate::config::{Api, AssumeTrue, Key, Properties, Rule, Rules};
use crate::gpu::{Access, Gpu, Kind, PciAddress, addresses};

/// What the rules give each API. All fields but `visible` cover every API, steered or not.
#[derive(Debug, Default)]
pub struct Plan {
    pub amd: AmdLists,
    pub rocr_changes: RocrChanges,
    /// CUDA's GPUs; `None` if we do not know which it has.
    pub cuda: Option<Vec<CudaGpu>>,
    /// Whether CUDA is to get anything else than it would without us.
    pub changes_cuda: bool,
    /// The visible GPUs that this process may open and that no visibility mask hides, in order.
    pub usable: Vec<PciAddress>,
    /// A rule chose, ordered or hid a GPU.
    pub has_effect: bool,
    /// What Vulkan lists, if each GPU that can draw has a driver for it.
    pub vulkan: Vec<PciAddress>,
    pub needs_vulkan_layer: bool,
    /// The GPU that OpenGL is to prefer.
    pub graphics: Option<PciAddress>,
    /// A rule asks for a property that only OpenCL's drivers know, and they were not asked. The
    /// GPUs that it may match are visible.
    pub needs_drivers: bool,
    /// What [`Self::visible`] gives.
    pub visible: BTreeMap<Api, Vec<VisibleGpu>>,
}

impl Plan {
    /// Applies the rules to a machine. `devices` are OpenCL's, if its drivers were asked.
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
        let has_mask = machine.environment.has(nvidia::CUDA_VISIBLE_DEVICES);
        let choice = chooser.among(&offered, has_mask, Purpose::VendorsApi);

        // CUDA's own order has the fastest GPU first, which we do not undo unless we are asked to.
        let is_order_known =
            has_mask || nvidia::is_in_address_order(offered.len(), &machine.environment);
        let reorders = match is_order_known {
            true => choice.gpus != offered,
            false => choice.is_ranked || rules.apis.is_some(),
        };
        // CUDA may have GPUs where the kernel shows none, as under WSL, and a pin fails closed.
        let may_have_unknown_gpus = !machine.gpus.iter().any(Gpu::has_compute_vendor)
            && rules.is_pinned()
            && !chooser.pin_is_per_vendor;
        self.changes_cuda = reorders || choice.gpus.len() < offered.len() || may_have_unknown_gpus;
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

    /// The usable GPUs among those chosen. Each vendor's are reordered among themselves, into the
    /// order of its runtime.
    fn usable_among(&self, chosen: &[PciAddress], machine: &Machine) -> Vec<PciAddress> {
        let is_chosen = |gpu: &PciAddress| chosen.contains(gpu);
        let mut amd_gpus = self.amd.rocr.iter().copied().filter(is_chosen);
        let mut cuda_gpus = self.cuda.iter().flatten().map(|gpu| gpu.address).filter(is_chosen);
        let mut usable = Vec::new();
        for gpu in chosen.iter().filter_map(|&address| machine.gpu_at(address)) {
            if self.amd.rocr.contains(&gpu.address) {
                usable.extend(amd_gpus.next());
            } else if self.cuda.iter().flatten().any(|other| other.address == gpu.address) {
                usable.extend(cuda_gpus.next());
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

/// Runs [`decide`] on whole GPUs, for one API's list at a time.
pub(super) struct Chooser<'a> {
    /// In the default order.
    gpus: Vec<(&'a Gpu, Properties)>,
    /// The GPUs that are left with an ISA whose code they cannot run.
    incompatible: Vec<PciAddress>,
    rules: &'a Rules,
    limits: JobLimits,
    /// Whether OpenCL's drivers have added what they know to the properties.
    has_asked_drivers: bool,
    /// The pin is from a config file, and something matches it.
    pin_is_per_vendor: bool,
}

/// What GPUs are chosen for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// A lease or a rank, which choose among all vendors.
    AnyVendor,
    /// Vulkan and OpenGL, which choose among all vendors too.
    Graphics,
    /// HIP or CUDA.
    VendorsApi,
    /// AMD's runtime as a whole, which must also keep each GPU of which OpenCL may show a device.
    Rocr,
}

pub(super) struct ChosenGpus {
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
                gpus.push((gpu, properties));
            }
        }
        gpus.sort_by_key(|(gpu, properties)| (properties.kind, gpu.address));
        let incompatible =
            machine.gpus.iter().filter(|gpu| rocr_changes.leaves_incompatible(gpu, machine));
        let mut chooser = Self {
            gpus,
            incompatible: incompatible.map(|gpu| gpu.address).collect(),
            rules,
            limits: JobLimits::new(machine, rules),
            has_asked_drivers: devices.is_some(),
            pin_is_per_vendor: false,
        };
        chooser.pin_is_per_vendor =
            rules.pin_is_per_vendor() && chooser.pin_matches_anything(devices);
        chooser
    }

    /// Whether the pin matches any GPU or device. Unless the drivers were asked, there may be a CPU
    /// device.
    fn pin_matches_anything(&self, devices: Option<&[&Properties]>) -> bool {
        let cpu = Properties { kind: Kind::Cpu, ..Properties::default() };
        let gpus = self.gpus.iter().map(|(_, properties)| properties);
        gpus.chain(devices.unwrap_or(&[&cpu]).iter().copied())
            .any(|properties| self.is_pinned(properties))
    }

    fn is_pinned(&self, properties: &Properties) -> bool {
        let assume_true =
            AssumeTrue { opencl_terms: true, driver_properties: !self.has_asked_drivers };
        self.rules.pinned().iter().any(|rule| rule.value.may_match(properties, assume_true))
    }

    /// Whether this is a card of a vendor that a per-vendor pin names no GPU of.
    fn is_exempt_from_pin(&self, card: &Gpu, properties: &Properties) -> bool {
        let mut same_vendor = self.gpus.iter().filter(|(gpu, _)| gpu.vendor_id == card.vendor_id);
        self.pin_is_per_vendor
            && properties.kind != Kind::Integrated
            && !same_vendor.any(|(_, other)| self.is_pinned(other))
    }

    /// Whether OpenCL's drivers could still change a choice.
    fn needs_drivers(&self) -> bool {
        let is_open =
            |rule: &Rule| self.gpus.iter().any(|(_, gpu)| rule.value.needs_driver_for(gpu));
        let mut selectors = self.rules.selectors().into_iter();
        !self.has_asked_drivers && selectors.any(|(key, rule)| key != Key::Rename && is_open(&rule))
    }

    fn among_all(&self, purpose: Purpose) -> ChosenGpus {
        let all: Vec<PciAddress> = self.gpus.iter().map(|(gpu, _)| gpu.address).collect();
        self.among(&all, false, purpose)
    }

    /// Chooses among the GPUs that a runtime lists. `is_users_order` says that a visibility mask
    /// gave the list its order.
    pub fn among(
        &self,
        offered: &[PciAddress],
        is_users_order: bool,
        purpose: Purpose,
    ) -> ChosenGpus {
        // Until the drivers are asked, a term that only they can answer counts as true.
        let assume_true = AssumeTrue {
            opencl_terms: purpose == Purpose::Rocr,
            driver_properties: !self.has_asked_drivers,
        };
        let is_for_a_vendor = matches!(purpose, Purpose::VendorsApi | Purpose::Rocr);
        let (mut addresses, mut candidates) = (Vec::new(), Vec::new());
        for (gpu, properties) in &self.gpus {
            let Some(position) = offered.iter().position(|&other| other == gpu.address) else {
                continue;
            };
            let index = RuntimeIndex { list: 0, position, is_users_order };
            addresses.push(gpu.address);
            candidates.push(Candidate {
                is_incompatible: is_for_a_vendor && self.incompatible.contains(&gpu.address),
                is_exempt_from_pin: is_for_a_vendor && self.is_exempt_from_pin(gpu, properties),
                is_for_graphics: purpose == Purpose::Graphics,
                assume_true,
                ..Candidate::new(properties, index, self.limits.status_of(properties))
            });
        }
        let Selection { decisions, visible, is_ranked } = decide(&candidates, self.rules);
        let has_effect = decisions.iter().any(|decision| {
            decision.ordered_by.is_some()
                || !matches!(decision.verdict, Verdict::Free | Verdict::Lifted(_))
        });
        let gpus = visible.into_iter().map(|number| addresses[number]).collect();
        ChosenGpus { gpus, is_ranked, has_effect }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{CARD, IGPU, NVIDIA, at, machine, rules};

    fn visible(api: Api, variables: &str, config: &str) -> Vec<PciAddress> {
        let plan = Plan::new(&machine(&[IGPU, CARD, NVIDIA], variables), &rules(&[config]), None);
        plan.visible(api).unwrap().iter().map(|gpu| gpu.address).collect()
    }

    #[test]
    fn cards_come_first_unless_the_users_mask_gives_an_order() {
        assert_eq!(visible(Api::Hip, "", ""), [at(CARD), at(IGPU)]);
        assert_eq!(visible(Api::Hip, "ROCR_VISIBLE_DEVICES=0,1", ""), [at(IGPU), at(CARD)]);
    }

    #[test]
    fn an_api_that_is_not_steered_keeps_its_gpus() {
        let config = "hide = 'igpu'\napis = 'vulkan'";
        assert_eq!(visible(Api::Hip, "", config), [at(IGPU), at(CARD)]);
        assert_eq!(visible(Api::Vulkan, "", config), [at(CARD), at(NVIDIA)]);
    }

    #[test]
    fn a_files_pin_leaves_cuda_its_card_unless_apis_is_set() {
        assert_eq!(visible(Api::Cuda, "", "only = '03:00.0'"), [at(NVIDIA)]);
        assert_eq!(visible(Api::Cuda, "", "only = '03:00.0'\napis = 'all'"), []);
    }

    #[test]
    fn hip_does_not_get_a_gpu_with_its_native_isa_beside_one_with_the_override() {
        assert_eq!(visible(Api::Hip, "HSA_OVERRIDE_GFX_VERSION=11.0.0", ""), [at(CARD)]);
    }

    #[test]
    fn of_two_gpus_that_hip_cannot_have_at_once_it_gets_the_first_by_the_rules() {
        for value in ["10.3.0", "11.0.0"] {
            let variable = format!("HSA_OVERRIDE_GFX_VERSION={value}");
            assert_eq!(visible(Api::Hip, &variable, ""), [at(CARD)]);
            assert_eq!(visible(Api::Hip, &variable, "order = 'igpu'"), [at(IGPU)]);
        }
    }

    #[test]
    fn a_visible_gpu_has_the_isa_of_its_rule() {
        let plan =
            Plan::new(&machine(&[IGPU], ""), &rules(&["override = 'igpu as gfx1030'"]), None);
        assert_eq!(plan.visible(Api::Hip).unwrap()[0].foreign_isa, "gfx1030".parse().ok());
        assert_eq!(plan.visible(Api::OpenCl), None);
    }
}
