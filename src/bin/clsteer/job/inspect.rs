//! Looks at the machine for a job, and starts no driver that the rules do not call for.

use std::path::Path;

use clsteer::config::{Api, Rules};
use clsteer::host::Variables;

use crate::failure::Result;
use crate::lease;
use crate::listing::Listing;
use crate::survey::{self, Prober, Sources, Survey};

/// What the program will find, under the rules that it will read.
pub struct Prospect {
    pub rules: Rules,
    pub survey: Survey,
}

impl Prospect {
    /// `takes_gpus` says that the job is to get whole GPUs, as by a lease.
    pub fn new(
        executable: &Path,
        takes_gpus: bool,
        rules: Rules,
        variables: &Variables,
    ) -> Result<Self> {
        Ok(Self { survey: survey(executable, takes_gpus, &rules, variables)?, rules })
    }

    pub fn listing(&self) -> Listing<'_> {
        Listing::new(&self.survey, &self.rules)
    }
}

fn survey(
    executable: &Path,
    takes_gpus: bool,
    rules: &Rules,
    variables: &Variables,
) -> Result<Survey> {
    let (mut of_cuda, mut has_node_overrides) = (None, None);
    if rules.steers_other_apis() {
        let mut of_kernel = survey::of_kernel(rules, variables);
        ask_cuda_if_needed(&mut of_kernel, rules, variables)?;
        if is_enough(&Listing::new(&of_kernel, rules), takes_gpus) {
            return Ok(of_kernel);
        }
        (of_cuda, has_node_overrides) =
            (of_kernel.machine.cuda, of_kernel.machine.has_node_overrides);
    }
    let sources = Sources::of_run(variables).with_wheels_of(executable, variables);
    let mut survey = survey::of(&sources, rules, variables)?;
    survey.machine.cuda = of_cuda;
    survey.machine.has_node_overrides = has_node_overrides;
    Ok(survey)
}

pub fn ask_cuda_if_needed(survey: &mut Survey, rules: &Rules, variables: &Variables) -> Result {
    if rules.steers(Api::Cuda) && Listing::new(survey, rules).gpus_of_cuda().is_none() {
        survey.machine.cuda = Prober::new(variables)?.gpus_of_cuda()?;
    }
    // Which ISA a GPU can be given depends on the runtime's age.
    if rules.steers(Api::Hip) && !Listing::new(survey, rules).plan.amd_changes.isas.is_empty() {
        survey.machine.has_node_overrides = Prober::new(variables)?.has_node_overrides()?;
    }
    Ok(())
}

/// Whether the OpenCL drivers could add nothing that matters to this listing of the kernel's GPUs.
fn is_enough(listing: &Listing, takes_gpus: bool) -> bool {
    let Listing { rules, gpus, plan, .. } = listing;
    let needs_a_drivers_fact = rules.selectors().iter().any(|(key, rule)| {
        *key != "rename" && gpus.iter().any(|gpu| rule.value.needs_driver_for(&gpu.facts))
    });
    let needs_a_device = listing.pin_fails() || (takes_gpus && !lease::has_gpus_to_offer(listing));
    let lacks_uuids = rules.steers(Api::Cuda) && plan.cuda.is_none();
    !(rules.uses_indexes() || needs_a_drivers_fact || needs_a_device || lacks_uuids)
}
