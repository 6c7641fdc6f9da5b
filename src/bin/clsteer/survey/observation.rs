//! What a program got from one API. This is a `[[setup.api]]` of a machine file, so a field may be
//! added but never renamed.

use clsteer::config::Api;
use clsteer::inventory::PciAddress;
use serde::{Deserialize, Serialize};

use super::answer::{Answer, SeenDevice, State};

#[derive(Serialize, Deserialize)]
pub struct Observation {
    pub api: Api,
    /// `None` for a HIP that is not installed. A program may bring its own, so the outcomes are then
    /// reasoned from the kernel's GPUs.
    pub library: Option<String>,
    /// What the rules and the user's own variables leave to this API, in order.
    #[serde(default)]
    pub planned: Vec<PciAddress>,
    /// What the rules keep from it.
    #[serde(default)]
    pub hidden: Vec<PciAddress>,
    pub now: Outcome,
    /// If a login would change its variables.
    pub after_login: Option<Outcome>,
    /// If HIP lacks a GPU even after that.
    pub under_run: Option<Outcome>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub state: State,
    /// How it failed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// The last that it printed, if it did start.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(rename = "device", skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<SeenDevice>,
}

impl Observation {
    /// What a program gets once a login has done what it can.
    pub fn settled(&self) -> &Outcome {
        self.after_login.as_ref().unwrap_or(&self.now)
    }

    pub fn is_reasoned(&self) -> bool {
        self.library.is_none()
    }

    pub(super) fn texts_mut(&mut self) -> Vec<&mut String> {
        let mut texts: Vec<&mut String> = self.library.iter_mut().collect();
        let outcomes = [Some(&mut self.now), self.after_login.as_mut(), self.under_run.as_mut()];
        for Outcome { detail, message, devices, .. } in outcomes.into_iter().flatten() {
            texts.extend([detail, message]);
            texts.extend(devices.iter_mut().flat_map(|device| &mut device.build_failure));
        }
        texts
    }
}

impl Outcome {
    pub fn gpus(&self) -> impl Iterator<Item = &SeenDevice> {
        self.devices.iter().filter(|device| device.is_gpu)
    }

    pub fn has_gpu(&self) -> bool {
        self.gpus().next().is_some()
    }

    pub fn addresses(&self) -> Vec<PciAddress> {
        self.gpus().filter_map(|gpu| gpu.address).collect()
    }
}

impl From<Answer> for Outcome {
    fn from(Answer { state, detail, message, seen, .. }: Answer) -> Self {
        Self { state, detail, message, devices: seen }
    }
}
