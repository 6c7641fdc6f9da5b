//! What is wrong with what a program got from one API.

use clsteer::config::Api;
use clsteer::inventory::{Fit, Gpu, Isa, Kind, PciAddress};
use clsteer::plan::rocr;

use super::subject::{Subject, describe_all};
use crate::survey::{Observation, Outcome, State};

/// The gravest comes first.
#[derive(PartialEq)]
pub enum Fault {
    /// It crashed, hung or did not load.
    Fails,
    NoGpu,
    /// These get code that they cannot run.
    Unfit(Vec<PciAddress>),
    Hidden(Vec<PciAddress>),
    /// Most HIP programs take device 0, and the rules would make that a card.
    IgpuFirst(PciAddress),
}

impl Fault {
    pub fn of(outcome: &Outcome, observation: &Observation, subject: &Subject) -> Option<Self> {
        let Observation { api, planned, hidden, .. } = observation;
        if outcome.state.has_failed() {
            return Some(Self::Fails);
        }
        if !outcome.has_gpu() {
            // Vulkan's loader comes with other packages, and often with no driver for the GPU.
            let is_owed =
                !planned.is_empty() || (outcome.state != State::Works && hidden.is_empty());
            return (is_owed && *api != Api::Vulkan).then_some(Self::NoGpu);
        }
        let unfit: Vec<_> =
            unfit_gpus(*api, outcome, subject).iter().map(|(gpu, _)| gpu.address).collect();
        if !unfit.is_empty() {
            return Some(Self::Unfit(unfit));
        }
        let mut seen = outcome.addresses();
        let (first, is_card) = (*seen.first()?, |gpu: &Gpu| gpu.kind != Kind::Integrated);
        let is_igpu_first = *api == Api::Hip
            && subject.gpu_at(first).is_some_and(|gpu| gpu.kind == Kind::Integrated)
            && planned
                .first()
                .is_some_and(|gpu| seen.contains(gpu) && subject.gpu_at(*gpu).is_some_and(is_card));
        seen.retain(|gpu| hidden.contains(gpu));
        if seen.is_empty() {
            is_igpu_first.then_some(Self::IgpuFirst(first))
        } else {
            Some(Self::Hidden(seen))
        }
    }

    /// It completes "a program …".
    pub fn effect(&self, outcome: &Outcome, subject: &Subject) -> String {
        let named = |gpus: &[PciAddress]| describe_all(&subject.gpus_at(gpus));
        let Outcome { state, detail, message, .. } = outcome;
        match self {
            Self::Fails if *state == State::Hangs => format!("hangs as it starts: {detail}"),
            Self::Fails if *state == State::Crashes => format!("crashes as it starts: {detail}"),
            Self::Fails => format!("cannot start: {detail}"),
            Self::NoGpu if !message.is_empty() => {
                format!("gets no GPU, and the runtime says: {message}")
            }
            Self::NoGpu if !detail.is_empty() => format!("gets no GPU, as {detail}"),
            Self::NoGpu => "gets no GPU".into(),
            Self::Unfit(gpus) => format!("gets {} with code that does not fit", named(gpus)),
            Self::Hidden(gpus) => format!("still gets {}, which the rules hide", named(gpus)),
            Self::IgpuFirst(gpu) => format!("takes the iGPU {} first", named(&[*gpu])),
        }
    }
}

/// Each with the ISA that it was given.
pub fn unfit_gpus<'s>(api: Api, outcome: &Outcome, subject: &'s Subject) -> Vec<(&'s Gpu, Isa)> {
    // OpenCL's ISA is read from a name, and with no override that is not false, whatever it is.
    let has_override = rocr::overrides(&subject.machine.environment).next().is_some();
    if api == Api::OpenCl && !has_override && subject.rules.isa_rules().is_empty() {
        return Vec::new();
    }
    let with_isas = outcome.gpus().filter_map(|seen| subject.gpu_at(seen.address?).zip(seen.isa));
    with_isas
        .filter(|(gpu, given)| gpu.isa.is_some_and(|own| given.fit_on(own) == Fit::No))
        .collect()
}
