//! What the decision needs to know about a GPU or a device.

use std::collections::BTreeMap;
use std::fmt;

use super::job::JobStatus;
use crate::config::error::cite;
use crate::config::{AssumeTrue, Order, Origin, Properties, Rule, Rules};

/// A GPU or an OpenCL device.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub properties: &'a Properties,
    /// For a device, those of its GPU, which are what `skip-gpus` goes by.
    pub gpu: Option<&'a Properties>,
    pub slot: RuntimeIndex,
    pub place: JobStatus,
    /// It would get code that it cannot run.
    pub is_incompatible: bool,
    /// It is another vendor's card, which a stored pin leaves to that vendor's API.
    pub is_exempt_from_pin: bool,
    /// It is for Vulkan or OpenGL, which have no part in what `skip-gpus` protects.
    pub is_for_graphics: bool,
    /// What `show` may take for granted about it.
    pub assume_true: AssumeTrue,
}

/// Where the candidate's own runtime lists it.
#[derive(Clone, Copy, Default)]
pub struct RuntimeIndex {
    /// Tells the runtimes' lists apart.
    pub list: usize,
    pub position: usize,
    /// The user gave the runtime this order, through one of its variables.
    pub is_users_order: bool,
}

impl<'a> Candidate<'a> {
    pub fn new(properties: &'a Properties, slot: RuntimeIndex, place: JobStatus) -> Self {
        let (is_incompatible, is_exempt_from_pin, is_for_graphics) = (false, false, false);
        let assume_true = AssumeTrue::default();
        Self {
            properties,
            gpu: None,
            slot,
            place,
            is_incompatible,
            is_exempt_from_pin,
            is_for_graphics,
            assume_true,
        }
    }

    /// The position of the first rule that asks for it, or one past the last. A rule that asks for
    /// one driver's device asks for its GPU too.
    pub fn rank(&self, rules: &[Rule]) -> usize {
        let assume_true = AssumeTrue { opencl_terms: true, ..self.assume_true };
        rules
            .iter()
            .position(|rule| rule.value.may_match(self.properties, assume_true))
            .unwrap_or(rules.len())
    }
}

// Which candidates a program sees, and in which order.

pub struct Selection {
    /// One for each candidate.
    pub decisions: Vec<Decision>,
    /// The numbers of the visible candidates, in the order that a program sees.
    pub visible: Vec<usize>,
    /// A rule puts one of those before another.
    pub is_ranked: bool,
}

pub struct Decision {
    pub verdict: Verdict,
    /// The item of `order` that moved it forward.
    pub ordered_by: Option<Rule>,
}

/// `candidates` are in the default order.
pub fn decide(candidates: &[Candidate], rules: &Rules) -> Selection {
    let decision = |candidate| Decision {
        verdict: Verdict::on(candidate, rules),
        ordered_by: rules.put_first().get(candidate.rank(rules.put_first())).cloned(),
    };
    let mut decisions: Vec<Decision> = candidates.iter().map(decision).collect();
    hide_incompatible_gpus(&mut decisions, candidates, rules);

    let mut visible: Vec<usize> =
        (0..candidates.len()).filter(|&number| decisions[number].verdict.is_visible()).collect();
    restore_given_orders(&mut visible, candidates, rules);
    let ranks = |&number: &usize| {
        (candidates[number].rank(rules.pinned()), candidates[number].rank(rules.put_first()))
    };
    visible.sort_by_cached_key(ranks);
    let is_ranked = visible.first().map(ranks) != visible.last().map(ranks);
    Selection { decisions, visible, is_ranked }
}

/// Such a GPU crashes a program, or computes wrong numbers. It stays only if the user has asked
/// for it, or if no other GPU would be left.
fn hide_incompatible_gpus(decisions: &mut [Decision], candidates: &[Candidate], rules: &Rules) {
    let has_good_gpu = candidates.iter().zip(&*decisions).any(|(candidate, decision)| {
        candidate.properties.kind.is_gpu()
            && !candidate.is_incompatible
            && decision.verdict.is_visible()
    });
    if !has_good_gpu || rules.leaves_overrides_alone() {
        return;
    }
    for (Candidate { properties, is_incompatible, assume_true, .. }, decision) in
        candidates.iter().zip(decisions)
    {
        let is_shown = || {
            rules.show.iter().flatten().any(|rule| rule.value.may_match(properties, *assume_true))
        };
        if *is_incompatible && matches!(decision.verdict, Verdict::Free) && !is_shown() {
            decision.verdict = Verdict::Incompatible;
        }
    }
}

/// The candidate's position in an order that beats the default one: its runtime's, or the grant's.
fn given_position(candidate: &Candidate, rules: &Rules) -> Option<usize> {
    let Candidate { slot, place, is_exempt_from_pin, .. } = *candidate;
    match (&rules.order, place) {
        _ if rules.is_disabled => Some(slot.position),
        (Some(Order::Keep), _) => Some(slot.position),
        (Some(Order::First(_)), _) => None,
        _ if rules.only.is_some() && !is_exempt_from_pin => None,
        _ if slot.is_users_order => Some(slot.position),
        (None, JobStatus::AllocatedAt(position)) => Some(position),
        (None, _) => None,
    }
}

/// Where such an order stands, a runtime's candidates swap positions among themselves.
fn restore_given_orders(visible: &mut [usize], candidates: &[Candidate], rules: &Rules) {
    let mut positions_by_list: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (position, &number) in visible.iter().enumerate() {
        let candidate = &candidates[number];
        if given_position(candidate, rules).is_some() {
            positions_by_list.entry(candidate.slot.list).or_default().push(position);
        }
    }
    for positions in positions_by_list.into_values() {
        let mut numbers: Vec<usize> = positions.iter().map(|&position| visible[position]).collect();
        numbers.sort_by_key(|&number| given_position(&candidates[number], rules));
        for (position, number) in positions.into_iter().zip(numbers) {
            visible[position] = number;
        }
    }
}

// Whether a GPU or a device is shown, and which rule decided.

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
    Incompatible,
    NotAllocated,
    NotLeased,
    /// A pin may be here that we could not take in.
    PinIsLost(Origin),
}

impl Verdict {
    pub fn on(candidate: &Candidate, rules: &Rules) -> Self {
        let Candidate {
            properties,
            gpu,
            place,
            is_exempt_from_pin,
            is_for_graphics,
            assume_true,
            ..
        } = *candidate;
        match (&rules.lost_pin, place) {
            (Some(origin), _) => return Self::PinIsLost(origin.clone()),
            (None, JobStatus::NotAllocated) => return Self::NotAllocated,
            (None, JobStatus::NotLeased) => return Self::NotLeased,
            (None, JobStatus::Within | JobStatus::AllocatedAt(_)) => {}
        }
        if let Some(rule) = rules.skips_gpu(gpu.unwrap_or(properties)).filter(|_| !is_for_graphics)
        {
            return Self::Skipped(rule.clone());
        }
        let after_hiding = Self::by_hide_and_show(properties, assume_true, rules);
        match &rules.only {
            Some(only) if after_hiding.is_visible() && !is_exempt_from_pin => {
                match only.value.get(candidate.rank(&only.value)) {
                    Some(rule) => Self::Pinned(rule.clone()),
                    None => Self::NotPinned(only.origin.clone()),
                }
            }
            _ => after_hiding,
        }
    }

    pub fn by_hide_and_show(
        properties: &Properties,
        assume_true: AssumeTrue,
        rules: &Rules,
    ) -> Self {
        let show =
            rules.show.iter().flatten().find(|rule| rule.value.may_match(properties, assume_true));
        let mut verdict = Self::Free;
        for (number, hide) in rules.hide.iter().enumerate() {
            match show {
                _ if !hide.value.matches(properties) => {}
                Some(show) if number >= rules.hides_above_show => {
                    verdict = Self::Lifted(show.clone());
                }
                _ => return Self::Hidden(hide.clone()),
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
            Self::Incompatible => f.write_str("hidden: it cannot run the code that it would get"),
            Self::NotAllocated => f.write_str("hidden: not in this job's grant"),
            Self::NotLeased => f.write_str("hidden: not in this job's lease"),
            Self::PinIsLost(file) => write!(f, "hidden: {file} may hold a pin that cannot be read"),
        }
    }
}
