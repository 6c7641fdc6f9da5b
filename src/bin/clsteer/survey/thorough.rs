//! Everything that `doctor` looks at.

use clsteer::config::{Api, Rules};
use clsteer::host::Variables;

use super::host::{self, Host};
use super::installed::Installed;
use super::machine_file::Survey;
use super::setup::{Conda, DeadPath, DeviceNode};
use super::sources::{Sources, conda_prefix};
use super::{experiment, take};
use crate::failure::Result;
use crate::system::progress::Progress;

/// Skipped drivers are tried too.
pub fn thorough(rules: &Rules, variables: &Variables) -> Result<Survey> {
    let progress = Progress::show("Starting the drivers");
    let unskipped = Rules { skip_drivers: Vec::new(), ..rules.clone() };
    let sources = Sources::of_programs(variables);
    let (mut survey, mut setup, prober) = take::take(&sources, &unskipped, variables)?;
    setup.installation = Installed::examine(&sources, variables);
    setup.loader = prober.loader()?;
    setup.conflict = prober.conflict(&setup.entries)?;
    setup.other_apis = host::installed_apis(variables);
    setup.conda = conda_prefix(variables).and_then(Conda::examine);
    setup.device_nodes = DeviceNode::unusable(&survey.machine.hardware, variables.sysfs());
    setup.dead_path = DeadPath::find(variables);
    setup.host = Host::read(variables);
    for entry in &mut setup.entries {
        let bare_name = entry.missing_file().filter(|name| !name.contains('/'));
        let directory = bare_name.and_then(|name| host::directory_with(name, variables));
        entry.found_in = directory.map(|directory| directory.display().to_string());
    }
    if setup.other_apis.contains(&Api::Cuda) && rules.steers(Api::Cuda) {
        survey.machine.cuda = prober.gpus_of_cuda()?.or(survey.machine.cuda);
    }
    drop(progress);

    setup.trials = experiment::trials(&survey, &setup.entries, rules, variables)?;
    Ok(Survey { setup: Some(setup), ..survey })
}
