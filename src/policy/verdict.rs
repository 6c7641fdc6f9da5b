//! Whether a GPU or a device is shown, and which rule decided.

use std::fmt;

use super::grant::Granted;
use crate::config::{Bound, Facts, Origin, Rule, Rules, cite};

#[derive(Clone, Debug)]
pub enum Verdict {
    /// No rule concerns it.
    Free,
    Pinned(Rule),
    /// `show` lifted a `hide`.
    Lifted(Rule),
    Hidden(Rule),
    Skipped(Rule),
    NotPinned(Origin),
    /// It gets code that it cannot run, and another GPU does not.
    Unfit,
    NotGranted,
    OutOfBound,
    /// A pin may be here that we could not take in.
    PinIsLost(Origin),
}

fn first_match<'r>(rules: &'r [Rule], facts: &Facts) -> Option<&'r Rule> {
    rules.iter().find(|rule| rule.value.matches(facts))
}

impl Verdict {
    /// `gpu` are the facts of a device's GPU.
    pub(super) fn on(
        facts: &Facts,
        gpu: Option<&Facts>,
        granted: Granted,
        rules: &Rules,
        bound: Option<&Bound>,
    ) -> Self {
        if let Some(origin) = &rules.lost_pin {
            return Self::PinIsLost(origin.clone());
        }
        if granted == Granted::No {
            return Self::NotGranted;
        }
        if bound.is_some_and(|bound| first_match(&bound.members, facts).is_none()) {
            return Self::OutOfBound;
        }
        if let Some(rule) = rules.skips_gpu(gpu.unwrap_or(facts)) {
            return Self::Skipped(rule.clone());
        }
        let after_hiding = Self::by_hide_and_show(facts, rules);
        match &rules.only {
            Some(only) if after_hiding.is_visible() => match first_match(&only.value, facts) {
                Some(rule) => Self::Pinned(rule.clone()),
                None => Self::NotPinned(only.origin.clone()),
            },
            _ => after_hiding,
        }
    }

    pub fn by_hide_and_show(facts: &Facts, rules: &Rules) -> Self {
        let show = first_match(rules.show.as_deref().unwrap_or_default(), facts);
        let mut verdict = Self::Free;
        for hide in rules.hide.iter().filter(|hide| hide.rule.value.matches(facts)) {
            match show {
                Some(show) if hide.is_liftable => verdict = Self::Lifted(show.clone()),
                _ => return Self::Hidden(hide.rule.clone()),
            }
        }
        verdict
    }

    pub fn is_visible(&self) -> bool {
        matches!(self, Self::Free | Self::Pinned(_) | Self::Lifted(_))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Free => f.write_str("visible: no rule hides it"),
            Self::Pinned(rule) => write!(f, "pinned by {}", cite("only", rule)),
            Self::Lifted(rule) => write!(f, "shown by {}", cite("show", rule)),
            Self::Hidden(rule) => write!(f, "hidden by {}", cite("hide", rule)),
            Self::Skipped(rule) => write!(f, "hidden by {}", cite("skip-gpus", rule)),
            Self::NotPinned(origin) => write!(f, "hidden: not in `only` ({origin})"),
            Self::Unfit => f.write_str("hidden: it cannot run the code that it would get"),
            Self::NotGranted => f.write_str("hidden: not in this job's grant"),
            Self::OutOfBound => f.write_str("hidden: not in this job's lease"),
            Self::PinIsLost(file) => write!(f, "hidden: {file} may hold a pin that cannot be read"),
        }
    }
}
