//! From the known platforms to the view, and to what each table's hooks serve.

use std::collections::BTreeMap;

use log::{Level, info, log_enabled, warn};

use super::known::{Known, Steering};
use super::served::Served;
use crate::driver::DeviceList;
use crate::host::Variables;
use crate::identity::Driver;
use crate::machine::Machine;
use crate::rules::{Config, Problem, View, cite};

pub struct Snapshot {
    pub view: View,
    /// By the number of the table's hooks.
    pub served: BTreeMap<usize, &'static Served>,
    pub is_announced: bool,
}

impl Snapshot {
    pub fn take(known: &mut [Known], config: &Config, variables: &Variables) -> Self {
        #[cfg(debug_assertions)]
        assert!(!variables.is_on("CLSTEER_TEST_PANIC"), "a test asked for this panic");
        // An index that a rule has used must not pass to a device that a later loader brings.
        let uses_indices = config.rules().iter().any(|(_, rule)| rule.value.index().is_some());
        let arrivals = known.iter().filter(|_| uses_indices).map(|known| known.arrival).collect();
        let steerings: Vec<Steering> = known.iter().map(|known| known.steering).collect();
        let members: Vec<_> = (known.iter_mut().enumerate())
            .map(|(index, Known { platform, devices, .. })| {
                let is_skipped = config.skips(&Driver::of(&platform.claims)).is_some();
                let list =
                    || if is_skipped { DeviceList::default() } else { platform.list_devices() };
                (index, &*platform, &*devices.get_or_insert_with(list))
            })
            .collect();

        let platforms =
            members.iter().map(|(_, platform, list)| platform.claims_with(list)).collect();
        let mut machine = Machine {
            environment: variables.for_drivers(),
            platforms,
            arrivals,
            ..Machine::default()
        };
        machine
            .read_hardware(variables.sysfs(), config.needs_models() || log_enabled!(Level::Info));
        let view = View::new(&machine, config);

        let mut served = BTreeMap::new();
        for (&steering, (_, platform, _)) in steerings.iter().zip(&members) {
            let Steering::Hooked(number) = steering else { continue };
            served.entry(number).or_insert_with(|| {
                let sharing = members.iter().filter(|member| member.1.table == platform.table);
                &*Box::leak(Box::new(Served::new(
                    platform.calls,
                    sharing.copied().collect(),
                    &view,
                    config.is_pinned(),
                )))
            });
        }
        Self { view, served, is_announced: false }
    }

    /// Logs what the rules did, and warns of what is not in `warned` yet.
    pub fn announce(&mut self, config: &Config, warned: &mut Vec<Problem>) {
        self.is_announced = true;
        let mut problems = self.view.problems(config);
        problems.retain(|problem| !warned.contains(problem));
        for line in Problem::summarize(&problems) {
            warn!("{line}");
        }
        warned.extend(problems);
        for (library, skip) in &self.view.skipped {
            info!("{library}: skipped by {}", cite("skip-drivers", skip));
        }
        for device in &self.view.devices {
            info!("{}: {}", self.view.describe(device), self.view.steps(device).join("; "));
        }
    }
}
