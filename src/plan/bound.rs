//! The GPUs that a job was given. The rules choose within them, and none can widen them.

use std::fmt;

use super::environment::JOB_WITHOUT_GPU;
use super::machine::Machine;
use super::{cuda, exported, hip, job, level_zero, rocr};
use crate::config::{Doubt, Facts, Rule, Rules};
use crate::inventory::{PciAddress, Vendor, addresses};

#[derive(Clone, Debug, Default)]
pub struct Bound {
    pub lease: Option<Vec<Rule>>,
    pub grant: Option<Grant>,
}

/// The GPUs that a scheduler gave to a job.
#[derive(Clone, Debug, Default)]
pub struct Grant {
    /// Each vendor's are in the order of its variable.
    pub gpus: Vec<PciAddress>,
    /// The vendors' variables that name them.
    pub variables: Vec<&'static str>,
}

/// Where a GPU or a device stands to the bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Within,
    /// At this position in the grant.
    GrantedAt(usize),
    NotGranted,
    NotLeased,
}

impl Bound {
    pub fn new(machine: &Machine, rules: &Rules) -> Self {
        let grant = if rules.is_disabled { None } else { Grant::of_job(machine, rules) };
        Self { lease: rules.lease.clone(), grant }
    }

    pub fn place_of(&self, facts: &Facts) -> Place {
        let Some(grant) = &self.grant else { return self.place_in_lease(facts) };
        let position = grant.gpus.iter().position(|&gpu| Some(gpu) == facts.address);
        match (position, self.place_in_lease(facts)) {
            (Some(position), Place::Within) => Place::GrantedAt(position),
            // A grant says nothing about a CPU.
            (None, _) if facts.kind.is_gpu() => Place::NotGranted,
            (_, place) => place,
        }
    }

    /// For a device that is known to be granted.
    pub fn place_in_lease(&self, facts: &Facts) -> Place {
        match &self.lease {
            Some(lease)
                if !lease.iter().any(|rule| rule.value.may_match(facts, Doubt::WHOLE_GPU)) =>
            {
                Place::NotLeased
            }
            _ => Place::Within,
        }
    }
}

impl Grant {
    /// `None` outside a job, and in one that has no variable for any GPU of this machine.
    fn of_job(machine: &Machine, rules: &Rules) -> Option<Self> {
        let Machine { gpus, environment, .. } = machine;
        if environment.get(JOB_WITHOUT_GPU) == Some(job::id(environment)?) {
            return Some(Self { gpus: Vec::new(), variables: vec![JOB_WITHOUT_GPU] });
        }
        let is_schedulers = |name: &&str| exported::was_set_before_us(name, environment);
        let mut grant = Self::default();

        // The outermost list is the scheduler's. With the others a program chooses within that.
        let mut lists = [rocr::VISIBLE_DEVICES].into_iter().chain(hip::inner_lists(gpus));
        if let Some(name) = lists.find(is_schedulers).filter(|_| !rocr::numbered(gpus).is_empty()) {
            let inner_list = environment.get(name).filter(|_| name != rocr::VISIBLE_DEVICES);
            grant.add(name, addresses(&rocr::filter(&machine.gpus_of_rocr(), inner_list)));
        }
        if machine.has_nvidias() && is_schedulers(&cuda::VISIBLE_DEVICES) {
            let of_cuda = machine.gpus_of_cuda(rules).unwrap_or_default();
            grant.add(cuda::VISIBLE_DEVICES, of_cuda.iter().map(|gpu| gpu.address).collect());
        }
        let has_intels = gpus.iter().any(|gpu| gpu.vendor() == Some(Vendor::Intel));
        if has_intels && level_zero::mask(environment).is_some() {
            let by_kernel = || level_zero::visible(gpus, environment);
            grant.add(level_zero::AFFINITY_MASK, machine.intel.clone().unwrap_or_else(by_kernel));
        }
        (!grant.variables.is_empty()).then_some(grant)
    }

    fn add(&mut self, variable: &'static str, gpus: Vec<PciAddress>) {
        self.variables.push(variable);
        self.gpus.extend(gpus);
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MOST_SHOWN: usize = 8;
        let addresses: Vec<String> = self.gpus.iter().map(PciAddress::to_string).collect();
        match addresses.len() {
            0 => f.write_str("no GPU")?,
            1..=MOST_SHOWN => f.write_str(&addresses.join(", "))?,
            count => write!(f, "{count} GPUs from {} on", addresses[0])?,
        }
        write!(f, ", by {}", self.variables.join(" and "))
    }
}
