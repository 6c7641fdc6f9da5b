//! One more start of a driver, with something changed. This is a `[[setup.trial]]` of a machine
//! file, so a field may be added but never renamed.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use clsteer::config::{IsaRule, Origin, Overrides, Rules, Selector, Sourced, Target};
use clsteer::host::Variables;
use clsteer::inventory::{Isa, PciAddress};
use serde::{Deserialize, Serialize};

use super::answer::State;

/// The simplest comes first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tweak {
    Unset(String),
    Skip(PciAddress),
    Override { gpu: PciAddress, isa: Isa },
}

pub type Tweaks = BTreeSet<Tweak>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub library: String,
    pub state: State,
    /// How many devices the driver showed.
    pub devices: usize,
    pub tweaks: Tweaks,
}

impl Trial {
    /// The one that brought the most devices back, with the fewest and simplest tweaks.
    pub fn best<'t>(trials: &'t [Self], library: &str, devices_before: usize) -> Option<&'t Self> {
        let helped = |trial: &&Self| trial.library == library && trial.devices > devices_before;
        let effort = |trial: &&'t Self| (Reverse(trial.devices), trial.tweaks.len(), &trial.tweaks);
        trials.iter().filter(helped).min_by_key(effort)
    }
}

impl Tweak {
    pub fn apply(&self, rules: &mut Rules, variables: &mut Variables) {
        let origin = Origin::Named("a trial");
        match *self {
            Self::Unset(ref name) => variables.remove(name),
            Self::Skip(gpu) => rules.skip_gpus.push(Sourced { value: Selector::at(gpu), origin }),
            Self::Override { gpu, isa } => {
                let value = IsaRule { gpus: Selector::at(gpu), target: Target::Isa(isa) };
                let all = [&[Sourced { value, origin }], rules.isa_rules()].concat();
                rules.overrides = Some(Overrides::Rules(all));
            }
        }
    }
}

impl fmt::Display for Tweak {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unset(name) => write!(f, "without {name}"),
            Self::Skip(gpu) => write!(f, "with {gpu} skipped"),
            Self::Override { gpu, isa } => write!(f, "with {gpu} as {isa}"),
        }
    }
}
