//! What the rules mean an API to get, against which to hold what it got.

use clsteer::config::{Api, Facts, Rules};
use clsteer::inventory::PciAddress;
use clsteer::opencl::model::View;
use clsteer::plan::{Machine, Plan, hip, rocr};

use super::listing::Listing;
use super::machine_file::Survey;

pub struct Intentions {
    /// What the rules and the user's own variables leave, in order.
    pub planned: Vec<PciAddress>,
    /// What the rules alone keep from it.
    pub hidden: Vec<PciAddress>,
    /// With no index in them.
    pub rules: Rules,
}

impl Intentions {
    pub fn new(api: Api, survey: &Survey, rules: &Rules) -> Self {
        let listing = Listing::new(survey, rules);
        let rules = listing.rules_without_indexes();
        let (planned, mut hidden) = match api {
            Api::OpenCl => of_opencl(&listing.view),
            _ => (gpus_in(api, &listing.plan), hidden_from(api, &listing, &rules)),
        };
        hidden.sort();
        hidden.dedup();
        Self { planned, hidden, rules }
    }
}

fn of_opencl(view: &View) -> (Vec<PciAddress>, Vec<PciAddress>) {
    let planned: Vec<PciAddress> =
        view.visible().filter_map(|device| device.facts.address).collect();
    let offered = view.devices.iter().filter_map(|device| device.facts.address);
    let hidden = offered.filter(|gpu| !planned.contains(gpu)).collect();
    (planned, hidden)
}

fn gpus_in(api: Api, plan: &Plan) -> Vec<PciAddress> {
    match api {
        Api::Hip => plan.amd.hip.clone(),
        Api::Cuda => plan.cuda.iter().flatten().map(|gpu| gpu.address).collect(),
        _ => plan.vulkan.clone(),
    }
}

fn hidden_from(api: Api, listing: &Listing, rules: &Rules) -> Vec<PciAddress> {
    let mut machine = Machine { dropped_by_amd: Vec::new(), ..listing.survey.machine.clone() };
    machine.environment.remove(rocr::VISIBLE_DEVICES);
    hip::INNER_LISTS.iter().for_each(|name| machine.environment.remove(name));
    let devices: Vec<&Facts> = listing.view.devices.iter().map(|device| &device.facts).collect();
    let plan = Plan::new(&machine, rules, Some(&devices));
    let offered = machine.gpus.iter().filter(|gpu| match api {
        Api::Hip => gpu.kfd_node.is_some(),
        Api::Cuda => gpu.is_nvidias_own() && plan.cuda.is_some(),
        _ => gpu.is_of_compute_vendor(),
    });
    // A usable GPU can be missing from a list too, as when it has an ISA that HIP must not meet.
    let listed = gpus_in(api, &plan);
    let is_hidden = |gpu: &PciAddress| {
        rules.concern_gpus() && !listed.contains(gpu) && !plan.usable.contains(gpu)
    };
    offered.filter(|gpu| gpu.is_ours()).map(|gpu| gpu.address).filter(is_hidden).collect()
}
