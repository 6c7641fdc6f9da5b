//! The decision for whole GPUs, which is what the APIs other than OpenCL get.

use super::decide::{Candidate, Listed, Plan, decide};
use super::grant::{Grant, Granted};
use super::verdict::Verdict;
use crate::config::{Facts, Key, Rules, Selector};
use crate::inventory::PciAddress;

#[derive(Clone)]
pub struct GpuPolicy {
    /// In the default order.
    gpus: Vec<(PciAddress, Facts)>,
    rules: Rules,
    /// The same, but that a `show` about OpenCL lifts whatever it might.
    rules_for_opencl: Rules,
    grant: Option<Grant>,
    /// Those that would get code which they cannot run.
    unfit: Vec<PciAddress>,
}

impl GpuPolicy {
    pub fn new(gpus: impl IntoIterator<Item = Facts>, rules: &Rules, grant: Option<Grant>) -> Self {
        let with_address = |facts: Facts| Some((facts.address?, facts));
        let mut gpus: Vec<_> = gpus.into_iter().filter_map(with_address).collect();
        gpus.sort_by_key(|(address, facts)| (facts.kind, *address));
        Self {
            gpus,
            rules: rules.with_selectors_replaced(ignoring(&[Key::Hide, Key::Show])),
            rules_for_opencl: rules.with_selectors_replaced(ignoring(&[Key::Hide])),
            grant,
            unfit: Vec::new(),
        }
    }

    pub fn with_unfit(mut self, is_unfit: impl Fn(&Facts) -> bool) -> Self {
        self.unfit.extend(self.gpus.iter().filter(|(_, facts)| is_unfit(facts)).map(|gpu| gpu.0));
        self
    }

    /// A policy that leaves OpenCL every GPU of which it may show a device.
    pub fn for_opencl(&self) -> Self {
        Self { rules: self.rules_for_opencl.clone(), ..self.clone() }
    }

    /// The visible ones of the GPUs that a runtime offers, in the order that programs see.
    /// `is_users_order` says that a variable of the user's gave the runtime its order.
    pub fn choose(&self, offered: &[PciAddress], is_users_order: bool) -> Vec<PciAddress> {
        let (addresses, plan) = self.decide(offered, is_users_order);
        plan.visible.into_iter().map(|number| addresses[number]).collect()
    }

    pub fn choose_among_all(&self) -> Vec<PciAddress> {
        self.choose(&self.all(), false)
    }

    /// Whether a rule chose or hid any GPU.
    pub fn has_effect(&self) -> bool {
        let (_, plan) = self.decide(&self.all(), false);
        plan.decisions.iter().any(|decision| {
            decision.ordered_by.is_some()
                || !matches!(decision.verdict, Verdict::Free | Verdict::Lifted(_))
        })
    }

    fn all(&self) -> Vec<PciAddress> {
        self.gpus.iter().map(|&(address, _)| address).collect()
    }

    /// The plan, and the address of each of its candidates.
    fn decide(&self, offered: &[PciAddress], is_users_order: bool) -> (Vec<PciAddress>, Plan) {
        let (mut addresses, mut candidates) = (Vec::new(), Vec::new());
        for (address, facts) in &self.gpus {
            if let Some(position) = offered.iter().position(|other| other == address) {
                let listed = Listed { list: 0, position, is_users_order };
                let granted =
                    self.grant.as_ref().map_or(Granted::Regardless, |grant| grant.of(facts));
                let is_unfit = self.unfit.contains(address);
                candidates.push(Candidate { facts, gpu: None, listed, granted, is_unfit });
                addresses.push(*address);
            }
        }
        (addresses, decide(&candidates, &self.rules, self.rules.lease.as_ref()))
    }
}

/// `driver=` and `duplicate` speak of OpenCL alone. Under these keys a selector with one is ignored,
/// and under the others the term counts as true.
fn ignoring(keys: &[Key]) -> impl Fn(Key, &Selector) -> Vec<Selector> {
    move |key, selector| {
        if keys.contains(&key) && selector.is_about_opencl() {
            Vec::new()
        } else {
            vec![selector.without_opencl_terms()]
        }
    }
}
