//! The changes to a program's environment that put it under clsteer.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use clsteer::apis::{Exports, cuda, hip};
use clsteer::config::{Api, Rules};
use clsteer::host::Variables;
use clsteer::opencl::registration::SYSTEM_VENDORS;

use super::private_copy;
use crate::arguments::Flags;
use crate::failure::{Failure, Result};
use crate::survey::Sources;

/// `None` unsets a variable.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, Option<OsString>>);

impl Environment {
    /// Points the loader at clsteer alone, and clsteer at the drivers.
    pub fn steered(
        mut self,
        flags: &Flags,
        ignores_disable: bool,
        inherited: &Variables,
    ) -> Result<Self> {
        for (name, value) in flags.as_variables(inherited) {
            self.0.insert(name.to_owned(), value.map(OsString::from));
        }
        self.set("CLSTEER_VENDORS", drivers(inherited)?);
        // NVIDIA's and ROCm's loaders need the trailing slash.
        self.set("OCL_ICD_VENDORS", private_copy::vendors(inherited)?.join(""));
        self.unset("OCL_ICD_FILENAMES", inherited);
        if ignores_disable {
            self.unset("CLSTEER_DISABLE", inherited);
        }
        Ok(self)
    }

    /// Leaves every steered API without a device, and needs no library to do so.
    pub fn closed(rules: &Rules, inherited: &Variables) -> Self {
        let mut closed = Self::default();
        // The next `env` finds the drivers here.
        if let Ok(drivers) = drivers(inherited) {
            closed.set("CLSTEER_VENDORS", drivers);
        }
        closed.set("OCL_ICD_VENDORS", "/dev/null/");
        closed.unset("OCL_ICD_FILENAMES", inherited);
        for (api, name) in [(Api::Hip, hip::VISIBLE_DEVICES), (Api::Cuda, cuda::VISIBLE_DEVICES)] {
            if rules.steers(api) {
                closed.set(name, "");
            }
        }
        closed
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.to_owned(), Some(value.into()));
    }

    pub fn extend(&mut self, exports: Exports) {
        self.0.extend(exports.0.into_iter().map(|(name, value)| (name, value.map(OsString::from))));
    }

    pub fn applied_to(&self, inherited: &Variables) -> Variables {
        let mut variables = inherited.clone();
        for (name, value) in self.changes() {
            match value {
                Some(value) => variables.set(name, value),
                None => variables.remove(name),
            }
        }
        variables
    }

    fn unset(&mut self, name: &str, inherited: &Variables) {
        if inherited.raw(name).is_some() {
            self.0.insert(name.to_owned(), None);
        }
    }

    pub fn changes(&self) -> impl Iterator<Item = (&str, Option<&OsStr>)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_deref()))
    }
}

fn drivers(inherited: &Variables) -> Result<OsString> {
    let mut sources = Sources::of_run(inherited).exclusive;
    // An empty value would stand for our default directory.
    if sources.is_empty() {
        sources.push(SYSTEM_VENDORS.into());
    }
    std::env::join_paths(sources).map_err(|_| {
        Failure::new("a path to the drivers has a colon, which CLSTEER_VENDORS cannot hold")
    })
}
