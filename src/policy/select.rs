//! The one decision behind every API: which GPUs or devices a program sees, in which order, and
//! which rule decided.

use std::collections::BTreeMap;
use std::fmt;

use super::job::JobStatus;
use crate::config::error::cite;
use crate::config::{AssumeTrue, Order, Origin, Properties, Rule, Rules};

/// Applies the rules to `candidates`, which are in the default order.
pub fn decide(candidates: &[Candidate], rules: &Rules) -> Selection {
    let decision = |candidate| Decision {
        verdict: Verdict::new(candidate, rules),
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

/// A GPU or an OpenCL device, with all that the decision needs to know about it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub properties: &'a Properties,
    /// For a device, the properties of its GPU, which are what `skip-gpus` matches.
    pub gpu: Option<&'a Properties>,
    pub index: RuntimeIndex,
    pub job_status: JobStatus,
    /// It would get code that it cannot run.
    pub is_incompatible: bool,
    /// It is another vendor's card, which a config file's pin leaves visible in that vendor's API.
    pub is_exempt_from_pin: bool,
    /// It is listed for Vulkan or OpenGL, to which `skip-gpus` does not apply.
    pub is_for_graphics: bool,
    /// Selector terms to treat as true when the property is unknown.
    pub assume_true: AssumeTrue,
}

/// Where the candidate's own runtime lists it.
#[derive(Clone, Copy, Default)]
pub struct RuntimeIndex {
    /// Tells the runtimes' lists apart.
    pub list: usize,
    pub position: usize,
    /// The user gave the runtime this order, through a visibility mask.
    pub is_users_order: bool,
}

impl<'a> Candidate<'a> {
    pub fn new(properties: &'a Properties, index: RuntimeIndex, job_status: JobStatus) -> Self {
        let (is_incompatible, is_exempt_from_pin, is_for_graphics) = (false, false, false);
        let assume_true = AssumeTrue::default();
        Self {
            properties,
            gpu: None,
            index,
            job_status,
            is_incompatible,
            is_exempt_from_pin,
            is_for_graphics,
            assume_true,
        }
    }

    /// The position of the first of `rules` that matches, or one past the last. A rule that matches
    /// one driver's device matches its GPU too.
    pub fn rank(&self, rules: &[Rule]) -> usize {
        let assume_true = AssumeTrue { opencl_terms: true, ..self.assume_true };
        rules
            .iter()
            .position(|rule| rule.value.may_match(self.properties, assume_true))
            .unwrap_or(rules.len())
    }
}

/// The result of [`decide`].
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

/// Whether a GPU or a device is shown, and which rule decided.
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
    /// In Vulkan, the user's visibility mask for another API excludes it.
    Masked,
    /// This file may hold a pin that could not be read or parsed.
    PinIsLost(Origin),
}

impl Verdict {
    fn new(candidate: &Candidate, rules: &Rules) -> Self {
        let Candidate {
            properties,
            gpu,
            job_status,
            is_exempt_from_pin,
            is_for_graphics,
            assume_true,
            ..
        } = *candidate;
        match (&rules.lost_pin, job_status) {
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

    /// The verdict of `hide` and `show` alone.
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
            Self::Incompatible => f.write_str("hidden: its ISA override is incompatible"),
            Self::NotAllocated => f.write_str("hidden: not in this job's allocation"),
            Self::NotLeased => f.write_str("hidden: not in this job's lease"),
            Self::Masked => f.write_str("hidden: a visibility mask excludes it"),
            Self::PinIsLost(file) => write!(f, "hidden: {file} may hold a pin that cannot be read"),
        }
    }
}

/// Hides each GPU whose ISA override would crash a program or compute wrong numbers. It stays only
/// if the user has asked for it, or if no other GPU would be left.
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

/// The candidate's position in an order that takes precedence over the default one: its runtime's,
/// or the job's allocation's.
fn given_position(candidate: &Candidate, rules: &Rules) -> Option<usize> {
    let Candidate { index, job_status, is_exempt_from_pin, .. } = *candidate;
    match (&rules.order, job_status) {
        _ if rules.is_disabled => Some(index.position),
        (Some(Order::Keep), _) => Some(index.position),
        (Some(Order::First(_)), _) => None,
        _ if rules.only.is_some() && !is_exempt_from_pin => None,
        _ if index.is_users_order => Some(index.position),
        (None, JobStatus::AllocatedAt(position)) => Some(position),
        (None, _) => None,
    }
}

/// Restores the order of `*_VISIBLE_DEVICES` or of the allocation within each runtime, and leaves
/// other devices in place.
fn restore_given_orders(visible: &mut [usize], candidates: &[Candidate], rules: &Rules) {
    let mut positions_by_list: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (position, &number) in visible.iter().enumerate() {
        let candidate = &candidates[number];
        if given_position(candidate, rules).is_some() {
            positions_by_list.entry(candidate.index.list).or_default().push(position);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Kind;
    use crate::policy::fixtures::rules;
    use crate::policy::{Allocation, JobLimits};

    /// Two cards, an iGPU and a CPU. One runtime lists the three GPUs, in reverse.
    fn devices() -> Vec<Properties> {
        let gpu = |kind, address: &str| Properties {
            kind,
            address: address.parse().ok(),
            ..Properties::default()
        };
        vec![
            gpu(Kind::Discrete, "03:00.0"),
            gpu(Kind::Discrete, "c3:00.0"),
            gpu(Kind::Integrated, "15:00.0"),
            Properties { kind: Kind::Cpu, ..Properties::default() },
        ]
    }

    fn select(files: &[&str], lease: Option<&str>, is_users_order: bool) -> Selection {
        let lease = lease.map(|list| rules(&[&format!("only = '{list}'")]).pinned().to_vec());
        let (devices, limits) = (devices(), JobLimits { lease, allocation: None });
        let candidate = |(number, properties)| {
            let index = RuntimeIndex {
                list: usize::from(number == 3),
                position: 3 - number,
                is_users_order,
            };
            Candidate::new(properties, index, limits.status_of(properties))
        };
        let candidates: Vec<Candidate> = devices.iter().enumerate().map(candidate).collect();
        decide(&candidates, &rules(files))
    }

    fn visible(files: &[&str]) -> Vec<usize> {
        select(files, None, false).visible
    }

    #[test]
    fn with_no_rule_all_are_visible_in_the_default_order() {
        assert_eq!(visible(&[]), [0, 1, 2, 3]);
    }

    #[test]
    fn a_pin_gives_its_own_order_and_order_breaks_its_ties() {
        assert_eq!(visible(&["only = 'cpu, dgpu'"]), [3, 0, 1]);
        assert_eq!(visible(&["only = 'cpu, dgpu'\norder = 'c3:00.0'"]), [3, 1, 0]);
        assert!(visible(&["only = []"]).is_empty());
    }

    #[test]
    fn hide_wins_over_a_pin() {
        let selection = select(&["only = 'gpu'", "hide = 'igpu'"], None, false);
        assert_eq!(selection.visible, [0, 1]);
        assert!(matches!(selection.decisions[2].verdict, Verdict::Hidden(_)));
        assert!(matches!(selection.decisions[3].verdict, Verdict::NotPinned(_)));
    }

    #[test]
    fn show_lifts_only_a_hide_of_its_own_layer_or_a_lower_one() {
        assert_eq!(visible(&["show = 'igpu'", "hide = 'gpu'"]), [2, 3]);
        assert_eq!(visible(&["hide = 'gpu'", "show = 'igpu'"]), [3]);
    }

    #[test]
    fn no_rule_widens_a_lease() {
        let within = |text| select(&[text], Some("c3:00.0, igpu"), false).visible;
        assert_eq!(within("show = 'all'\nonly = 'all'"), [1, 2]);
        assert_eq!(within("only = 'dgpu'"), [1]);
        assert!(within("only = '03:00.0'").is_empty());
    }

    #[test]
    fn a_lost_pin_hides_all_whatever_another_layer_says() {
        assert!(visible(&["show = 'all'\nonly = 'all'", "onyl = 'dgpu'"]).is_empty());
    }

    #[test]
    fn a_runtimes_order_stands_if_it_is_asked_for_or_the_users_own() {
        assert_eq!(visible(&["order = 'keep'"]), [2, 1, 0, 3]);
        assert_eq!(select(&["hide = 'c3:00.0'"], None, true).visible, [2, 0, 3]);
        assert_eq!(select(&["order = 'cpu'"], None, true).visible, [3, 0, 1, 2]);
        assert_eq!(select(&["only = 'gpu'"], None, true).visible, [0, 1, 2]);
    }

    #[test]
    fn no_show_or_pin_brings_a_skipped_gpu_back() {
        assert_eq!(visible(&["show = 'all'\nonly = 'all'", "skip-gpus = 'not dgpu'"]), [0, 1, 3]);
    }

    #[test]
    fn an_allocation_limits_the_gpus_before_any_rule_and_gives_the_order() {
        let gpus = ["15:00.0", "03:00.0"].map(|address| address.parse().unwrap()).into();
        let allocation = Some(Allocation { gpus, env: Vec::new() });
        let (devices, limits) = (devices(), JobLimits { lease: None, allocation });
        let candidate = |(position, properties)| {
            Candidate::new(
                properties,
                RuntimeIndex { position, ..RuntimeIndex::default() },
                limits.status_of(properties),
            )
        };
        let candidates: Vec<Candidate> = devices.iter().enumerate().map(candidate).collect();
        let visible = |text| decide(&candidates, &rules(&[text])).visible;
        assert_eq!(visible("show = 'all'"), [2, 0, 3]);
        assert_eq!(visible("only = 'gpu'"), [0, 2]);
        assert!(visible("only = 'c3:00.0'").is_empty());
    }
}
