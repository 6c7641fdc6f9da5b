//! All the changes to a program's environment with which `run`, `env` and a service's drop-in
//! steer it.

use std::ffi::OsString;
use std::path::Path;

use clsteer::config::{Api, Apis};
use clsteer::host::{Changes, Variables};
use clsteer::plan::exported::{PRELOAD, Route, VULKAN_DRIVERS};
use clsteer::plan::vulkan::ENABLE;
use clsteer::plan::{cuda, hip};

use super::private_copy::PrivateCopy;
use super::{indexes, loader, stored_pin, vulkan};
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::survey::Listing;

pub struct Delivery<'a> {
    context: &'a Context,
    /// clsteer's own variables, and the loader's.
    own: Changes,
    vendors: Changes,
}

impl<'a> Delivery<'a> {
    /// Puts the program's OpenCL under clsteer, and gives it the flags. A shell has no `command`.
    pub fn new(
        context: &'a Context,
        listing: &Listing,
        command: Option<&[OsString]>,
    ) -> Result<Self> {
        let mut delivery = Self::to_installed(context, listing, command)?;
        delivery.own.extend(loader::steered(listing, command, &context.variables)?);
        Ok(delivery)
    }

    /// For a program whose OpenCL the installed library steers.
    pub fn to_installed(
        context: &'a Context,
        listing: &Listing,
        command: Option<&[OsString]>,
    ) -> Result<Self> {
        let inherited = &context.variables;
        let mut own = context.flags.as_variables(inherited);
        if let Some(command) = command {
            own.extend(stored_pin::for_program(command, listing.rules));
        }
        if listing.rules.steers_other_apis() && listing.rules.uses_indexes() {
            own.extend(indexes::resolve(listing, &inherited.with(&own))?);
        }
        if inherited.is_on("CLSTEER_DISABLE") && !listing.rules.is_disabled {
            own.unset("CLSTEER_DISABLE");
        }
        Ok(Self { context, own, vendors: Changes::default() })
    }

    /// For the pin and the lease of a job that takes whole GPUs.
    pub fn add_rules(&mut self, variables: Changes) {
        self.own.extend(variables);
    }

    /// If CUDA cannot be told its GPUs it gets none, and this fails.
    pub fn add_plan(&mut self, Listing { plan, rules, survey, .. }: &Listing) -> Result {
        self.vendors = plan.variables(&survey.machine, &rules.steered().collect::<Apis>());
        if rules.steers(Api::Cuda) && plan.changes_cuda && plan.cuda.is_none() {
            return Err(Failure::new(
                "cannot steer CUDA: neither /proc/driver/nvidia nor NVIDIA's driver tells which GPUs \
                 it has. Check `nvidia-smi -L`, or leave cuda out of --apis",
            ));
        }
        Ok(())
    }

    /// Brings our Vulkan layer within a program's reach, if the plan enables it.
    pub fn add_layer(&mut self) -> Result {
        if self.vendors.touches(ENABLE) {
            self.own.extend(vulkan::finding_layer(&self.context.variables)?);
        }
        Ok(())
    }

    /// Brings our hooks into a HIP program.
    pub fn add_stub(&mut self) -> Result {
        self.preload(&PrivateCopy::with_stub(&self.context.variables)?.stub());
        Ok(())
    }

    pub fn preload(&mut self, stub: &Path) {
        let mut list = OsString::new();
        // A sanitizer that the user preloads must stay first.
        if let Some(earlier) = self.context.variables.path(PRELOAD) {
            list.extend([earlier.as_os_str(), ":".as_ref()]);
        }
        list.push(stub);
        self.vendors.set(PRELOAD, list);
    }

    /// The program's variables, by the plan.
    pub fn outcome(&self) -> Variables {
        self.context.variables.with(&self.vendors)
    }

    /// The names of those that it inherits and is not to have.
    pub fn to_be_unset(&self) -> Vec<String> {
        let outcome = self.outcome();
        let names = self.context.inherited.untrusted().map(|(name, _)| name);
        names.filter(|name| !outcome.has(name)).map(Into::into).collect()
    }

    pub fn set(&mut self, name: &str, value: String) {
        self.vendors.set(name, value);
    }

    pub fn changes(self, route: Route) -> Changes {
        let mut changes = self.context.exporting(self.vendors, route);
        changes.extend(self.own);
        changes
    }
}

/// Leaves every steered API without a device.
pub fn closed(context: &Context, route: Route) -> Changes {
    let mut vendors = Changes::default();
    for (api, name) in [(Api::Hip, hip::VISIBLE_DEVICES), (Api::Cuda, cuda::VISIBLE_DEVICES)] {
        if context.rules.steers(api) {
            vendors.set(name, "");
        }
    }
    if context.rules.steers(Api::Vulkan) {
        VULKAN_DRIVERS.iter().for_each(|name| vendors.set(name, "/dev/null"));
    }
    let mut changes = context.exporting(vendors, route);
    changes.extend(loader::closed(&context.variables));
    changes
}
