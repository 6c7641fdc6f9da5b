//! Applies the rules to a scan. `list` shows the outcome, and the other commands act on it.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::path::Path;

use crate::config::{Api, Key, Properties, Rule, Rules, Selector};
use crate::gpu::{Compat, Gpu, PciAddress};
use crate::opencl::{Device, View};
use crate::policy::select::decide;
use crate::policy::{Candidate, JobLimits, JobStatus, Machine, Plan, RuntimeIndex, Verdict};
use crate::sys::Env;

use super::prober::ProbeResult;
use super::scan::{self, DriverSetup, Scan};
use super::sources::Sources;
use super::stable_selector::stable_selector;
use crate::cli::error::Result;

/// A scan with the rules applied: what each API gets. Changing `scan` or `rules` does not update
/// the other fields.
pub struct Resolved {
    pub scan: Scan,
    pub rules: Rules,
    /// What OpenCL gets.
    pub view: View,
    /// Every GPU, hidden ones too, in the default order. `plan.usable` has the visible ones.
    pub gpus: Vec<ListedGpu>,
    /// What the other APIs get, if they are steered.
    pub plan: Plan,
}

/// A GPU of the kernel, joined with its OpenCL devices.
pub struct ListedGpu {
    pub gpu: Gpu,
    /// The kernel's properties, completed by those of its first device.
    pub properties: Properties,
    /// The indexes of the devices that are at its address.
    pub devices: Vec<usize>,
    /// No OpenCL device can be this GPU, so it has a `#` of its own.
    pub has_no_driver: bool,
}

impl Resolved {
    pub fn new<S: Borrow<DriverSetup>>(scan: &Scan<S>, rules: &Rules) -> Self {
        let machine = &scan.machine;
        let view = View::new(machine, &scan.platforms, rules);
        let all_devices = device_properties(&view);
        let without_device = view.gpus_without_device();
        let mut gpus = Vec::new();
        for gpu in &machine.gpus {
            let mut properties = machine.properties_with_devices(gpu, &all_devices);
            let at_its_address =
                all_devices.iter().filter(|device| device.address == properties.address);
            let devices: Vec<usize> = at_its_address.filter_map(|device| device.index).collect();
            let nth = without_device.iter().position(|other| other.address == gpu.address);
            properties.index = nth.map(|nth| view.devices.len() + nth).or(properties.index);
            if gpu.has_compute_vendor() || (properties.kind.is_gpu() && !devices.is_empty()) {
                gpus.push(ListedGpu {
                    gpu: gpu.clone(),
                    properties,
                    devices,
                    has_no_driver: nth.is_some(),
                });
            }
        }
        gpus.sort_by_key(|listed| (listed.properties.kind, listed.gpu.address));
        let mut resolved =
            Self { scan: scan.to_basic(), rules: rules.clone(), view, gpus, plan: Plan::default() };
        resolved.plan = resolved.plan_for_other_apis();
        resolved
    }

    /// Scans for a program that is about to start. OpenCL's drivers are started only if the rules
    /// need them, as that doubles the program's start-up time.
    pub fn for_program(executable: &Path, rules: &Rules, env: &Env) -> Result<Self> {
        Self::for_job(executable, rules, env, None, |_| false)
    }

    /// Like [`Self::for_program`], but also starts the drivers if `needs_drivers` says so of what
    /// the kernel alone shows. `machine` is that, if it has been read already.
    pub fn for_job(
        executable: &Path,
        rules: &Rules,
        env: &Env,
        machine: Option<Machine>,
        needs_drivers: impl Fn(&Self) -> bool,
    ) -> Result<Self> {
        let mut scan = machine.map_or_else(|| scan::scan_kernel(rules, env), Scan::without_drivers);
        scan::probe_runtimes(&mut scan.machine, rules, env)?;
        let by_kernel = Self::new(&scan, rules);
        if !by_kernel.rules_need_drivers() && !needs_drivers(&by_kernel) {
            return Ok(by_kernel);
        }
        let known = scan.machine;
        let sources = Sources::for_run(env).with_wheels(executable, env);
        let mut scan = scan::scan(&sources, rules, env)?;
        let machine = &mut scan.machine;
        machine.cuda = known.cuda.or(machine.cuda.take());
        machine.has_node_overrides = known.has_node_overrides.or(machine.has_node_overrides);
        machine.dropped_by_amd = known.dropped_by_amd;
        Ok(Self::new(&scan, rules))
    }

    /// The same machine under other rules.
    pub fn with_rules(&self, rules: &Rules) -> Self {
        Self::new(&self.scan, rules)
    }

    /// The same rules and drivers, with other GPUs or environment variables.
    pub fn with_machine(&self, machine: Machine) -> Self {
        Self::new(&Scan { machine, ..self.scan.clone() }, &self.rules)
    }

    /// Whether the rules depend on something that only OpenCL's drivers can tell.
    fn rules_need_drivers(&self) -> bool {
        let Self { rules, plan, .. } = self;
        if !rules.steers_other_apis() {
            return rules.only.is_some();
        }
        let lacks_uuids = rules.steers(Api::Cuda) && plan.changes_cuda && plan.cuda.is_none();
        rules.uses_indexes() || plan.needs_drivers || lacks_uuids || self.pin_fails()
    }

    fn plan_for_other_apis(&self) -> Plan {
        let Scan { machine, has_asked_drivers, .. } = &self.scan;
        if !has_asked_drivers {
            return Plan::new(machine, &self.rules, None);
        }
        let devices = device_properties(&self.view);
        Plan::new(machine, &self.rules_without_indexes(), Some(&devices))
    }

    /// The rules, with stable selectors in place of those that use a `#`.
    pub fn rules_without_indexes(&self) -> Rules {
        let resolve = |key, selector: &_| self.without_index(key, selector).unwrap_or_default();
        self.rules.with_selectors_replaced(resolve)
    }

    /// A GPU's index among the devices that an API shows. For OpenCL it counts through all platforms.
    pub fn position(&self, api: Api, listed: &ListedGpu) -> Option<usize> {
        match api {
            Api::OpenCl => {
                self.view.visible().position(|device| listed.devices.contains(&device.index))
            }
            _ => self.plan.position(api, listed.gpu.address),
        }
    }

    /// Which of HIP, CUDA and Vulkan are installed, or are offered by the kernel.
    pub fn other_apis(&self) -> impl Iterator<Item = Api> {
        let is_installed =
            |api| self.scan.setup.as_ref().is_some_and(|setup| setup.other_apis.contains(&api));
        let apis = [Api::Hip, Api::Cuda, Api::Vulkan].into_iter();
        apis.filter(move |&api| is_installed(api) || self.kernel_offers(api))
    }

    /// Whether the kernel's driver for HIP or CUDA has a GPU. A program that bundles the runtime needs
    /// no more.
    pub fn kernel_offers(&self, api: Api) -> bool {
        let machine = &self.scan.machine;
        match api {
            Api::Hip => machine.gpus.iter().any(|gpu| gpu.kfd_node.is_some()),
            Api::Cuda => machine.has_nvidia_gpus(),
            _ => false,
        }
    }

    /// What the rules say about one GPU, whatever they do to the others.
    pub fn verdict_on_gpu(&self, properties: &Properties) -> Verdict {
        self.outside_the_job(properties).unwrap_or_else(|| {
            let alone = Candidate::new(properties, RuntimeIndex::default(), JobStatus::Within);
            decide(&[alone], &self.rules).decisions.remove(0).verdict
        })
    }

    /// Replaces a selector that uses a `#` with stable ones, which match the same devices in any
    /// process and any API. `None` if a device cannot be told from an identical one.
    pub fn without_index(&self, key: Key, selector: &Selector) -> Option<Vec<Selector>> {
        if selector.index().is_none() {
            return Some(vec![selector.clone()]);
        }
        let stable = |properties: &Properties| match properties.address {
            // With a `driver=` in it, the selector would hide the GPU from OpenCL alone.
            Some(address)
                if key == Key::Hide && properties.kind.is_gpu() && !properties.is_duplicate() =>
            {
                Some(Selector::at(address))
            }
            _ => self.stable_selector(properties),
        };
        self.numbered()
            .into_iter()
            .filter(|properties| selector.matches(properties))
            .map(stable)
            .collect()
    }

    /// Whether a steered API other than OpenCL may get a GPU.
    pub fn has_gpu_for_other_apis(&self) -> bool {
        let Self { rules, plan, .. } = self;
        // A GPU of `skip-gpus` is of use only to Vulkan, so only a pin on it counts.
        let is_pinned_for_vulkan = |listed: &ListedGpu| {
            rules.skips_gpu(&listed.properties).is_some()
                && plan.vulkan.contains(&listed.gpu.address)
        };
        let pins_for_vulkan = rules.steers(Api::Vulkan)
            && rules.only.is_some()
            && self.gpus.iter().any(is_pinned_for_vulkan);
        rules.steers_other_apis() && (!plan.usable.is_empty() || pins_for_vulkan)
    }

    /// Visible devices in the order that programs see, then hidden ones.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        let is_hidden = |device: &&Device| !self.view.verdict(device).is_visible();
        self.view.visible().chain(self.view.devices.iter().filter(is_hidden))
    }

    /// The GPUs that no OpenCL driver shows, in the order of their `#`.
    pub fn gpus_without_driver(&self) -> impl Iterator<Item = &ListedGpu> {
        self.gpus.iter().filter(|listed| listed.has_no_driver)
    }

    /// Everything that has a number in the `#` column.
    pub fn numbered(&self) -> Vec<&Properties> {
        let mut all = device_properties(&self.view);
        all.extend(self.gpus_without_driver().map(|listed| &listed.properties));
        all
    }

    /// A selector that picks this one of [`Self::numbered`] in any process.
    pub fn stable_selector(&self, properties: &Properties) -> Option<Selector> {
        match (&properties.opencl, properties.address) {
            (None, Some(address)) => Some(Selector::at(address)),
            _ => stable_selector(properties, &device_properties(&self.view)),
        }
    }

    /// The verdict on a GPU that this job's allocation or lease leaves to other jobs.
    pub fn outside_the_job(&self, properties: &Properties) -> Option<Verdict> {
        let limits =
            JobLimits { lease: self.rules.lease.clone(), allocation: self.view.allocation.clone() };
        match limits.status_of(properties) {
            JobStatus::NotAllocated => Some(Verdict::NotAllocated),
            JobStatus::NotLeased => Some(Verdict::NotLeased),
            JobStatus::Within | JobStatus::AllocatedAt(_) => None,
        }
    }

    /// The result of each registered driver.
    pub fn entries(&self) -> impl Iterator<Item = &ProbeResult> {
        self.scan.setup.iter().flat_map(|setup| &setup.entries)
    }

    /// The visible GPUs whose kernels are compiled for an incompatible ISA.
    pub fn incompatible_gpus(&self) -> BTreeSet<PciAddress> {
        let (machine, plan) = (&self.scan.machine, &self.plan);
        let in_rocr = plan.amd.rocr.iter().filter_map(|&address| machine.gpu_at(address));
        let by_plan = in_rocr.filter(|gpu| plan.rocr_changes.leaves_incompatible(gpu, machine));
        let by_driver = self.view.visible().filter(|device| device.compat() == Some(Compat::None));
        let by_driver = by_driver.filter_map(|device| device.properties.address);
        by_plan.map(|gpu| gpu.address).chain(by_driver).collect()
    }

    /// Whether `hide`, and no pin, leaves OpenCL no device.
    pub fn hides_every_device(&self) -> bool {
        let Self { view, rules, .. } = self;
        let is_hidden = |device| matches!(view.verdict(device), Verdict::Hidden(_));
        rules.only.is_none() && view.devices.iter().any(is_hidden) && !view.has_visible_device()
    }

    /// The `hide` that makes a pin fail, if the pin comes from a flag or an environment variable.
    pub fn hide_that_beats_pin(&self) -> Option<&Rule> {
        let pins = self.rules.pinned().iter().filter(|pin| pin.origin.line().is_none());
        let is_pinned =
            |device: &&Device| pins.clone().any(|pin| pin.value.matches(&device.properties));
        let rule_of = |device| match self.view.verdict(device) {
            Verdict::Hidden(rule) => Some(rule),
            _ => None,
        };
        self.view.devices.iter().filter(is_pinned).find_map(rule_of).filter(|_| self.pin_fails())
    }

    /// Whether the pin leaves OpenCL no device and matches no GPU. A pin with `driver=` or
    /// `duplicate` matches no GPU here, although the other APIs take those terms as true.
    pub fn pin_matches_nothing(&self) -> bool {
        let pins = self.rules.pinned();
        let matches_a_gpu = |pin: &Rule| {
            !pin.value.is_about_opencl()
                && self.gpus.iter().any(|it| pin.value.matches(&it.properties))
        };
        !pins.is_empty() && !self.view.has_visible_device() && !pins.iter().any(matches_a_gpu)
    }

    /// Whether there is a pin, and it leaves no steered API a device.
    pub fn pin_fails(&self) -> bool {
        !self.rules.pinned().is_empty()
            && !self.view.has_visible_device()
            && !self.has_gpu_for_other_apis()
    }
}

fn device_properties(view: &View) -> Vec<&Properties> {
    view.devices.iter().map(|device| &device.properties).collect()
}
