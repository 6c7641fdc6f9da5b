//! Looks at the machine for a job, and starts no driver that the rules do not call for.

use std::path::Path;

use clsteer::config::{Api, Rules};
use clsteer::host::Variables;

use super::lease;
use crate::failure::Result;
use crate::survey::Listing;
use crate::survey::{self, Sources, Survey};

/// What the program will find, under the rules that it will read.
pub struct Outlook {
    pub rules: Rules,
    pub survey: Survey,
}

impl Outlook {
    /// `takes_gpus` says that the job is to get whole GPUs, as by a lease.
    pub fn new(
        executable: &Path,
        takes_gpus: bool,
        rules: Rules,
        variables: &Variables,
    ) -> Result<Self> {
        let mut survey = survey::of_kernel(&rules, variables);
        survey::ask_runtimes(&mut survey.machine, &rules, variables)?;
        if needs_devices(&Listing::new(&survey, &rules), takes_gpus) {
            let sources = Sources::of_run(variables).with_wheels_of(executable, variables);
            let known =
                std::mem::replace(&mut survey, survey::of(&sources, &rules, variables)?).machine;
            let machine = &mut survey.machine;
            machine.cuda = known.cuda.or(machine.cuda.take());
            machine.has_node_overrides = known.has_node_overrides.or(machine.has_node_overrides);
            machine.dropped_by_amd = known.dropped_by_amd;
        }
        Ok(Self { rules, survey })
    }

    pub fn listing(&self) -> Listing<'_> {
        Listing::new(&self.survey, &self.rules)
    }
}

/// Whether OpenCL's drivers could add anything that matters to this listing of the kernel's GPUs.
/// Asking them doubles a program's start-up.
fn needs_devices(listing: &Listing, takes_gpus: bool) -> bool {
    let Listing { rules, plan, .. } = listing;
    if !rules.steers_other_apis() {
        return takes_gpus || rules.only.is_some();
    }
    let lacks_uuids = rules.steers(Api::Cuda) && plan.changes_cuda && plan.cuda.is_none();
    let lacks_gpus = listing.pin_fails() || (takes_gpus && !lease::has_gpus_to_offer(listing));
    rules.uses_indexes() || plan.needs_drivers || lacks_uuids || lacks_gpus
}
