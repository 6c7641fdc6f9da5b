//! Whether a GPU or a device is shown, and which rule decided.

use std::fmt;

use super::bound::Place;
use super::candidate::Candidate;
use crate::config::{Doubt, Facts, Origin, Rule, Rules, cite};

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
    NotLeased,
    /// A pin may be here that we could not take in.
    PinIsLost(Origin),
}

impl Verdict {
    pub(super) fn on(candidate: &Candidate, rules: &Rules) -> Self {
        let Candidate { facts, gpu, place, is_beyond_pin, is_for_graphics, doubt, .. } = *candidate;
        match (&rules.lost_pin, place) {
            (Some(origin), _) => return Self::PinIsLost(origin.clone()),
            (None, Place::NotGranted) => return Self::NotGranted,
            (None, Place::NotLeased) => return Self::NotLeased,
            (None, Place::Within | Place::GrantedAt(_)) => {}
        }
        if let Some(rule) = rules.skips_gpu(gpu.unwrap_or(facts)).filter(|_| !is_for_graphics) {
            return Self::Skipped(rule.clone());
        }
        let after_hiding = Self::by_hide_and_show(facts, doubt, rules);
        match &rules.only {
            Some(only) if after_hiding.is_visible() && !is_beyond_pin => {
                match only.value.get(candidate.rank(&only.value)) {
                    Some(rule) => Self::Pinned(rule.clone()),
                    None => Self::NotPinned(only.origin.clone()),
                }
            }
            _ => after_hiding,
        }
    }

    pub fn by_hide_and_show(facts: &Facts, doubt: Doubt, rules: &Rules) -> Self {
        let show = rules.show.iter().flatten().find(|rule| rule.value.may_match(facts, doubt));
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
            Self::NotLeased => f.write_str("hidden: not in this job's lease"),
            Self::PinIsLost(file) => write!(f, "hidden: {file} may hold a pin that cannot be read"),
        }
    }
}
