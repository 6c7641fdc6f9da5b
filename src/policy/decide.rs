//! Which candidates a program sees, and in which order.

use std::collections::BTreeMap;

use super::grant::Granted;
use super::verdict::Verdict;
use crate::config::{Bound, Facts, Order, Rule, Rules};

/// A GPU or an OpenCL device.
pub struct Candidate<'a> {
    pub facts: &'a Facts,
    /// For a device, those of its GPU, which are what `skip-gpus` goes by.
    pub gpu: Option<&'a Facts>,
    pub listed: Listed,
    pub granted: Granted,
    /// It would get code that it cannot run.
    pub is_unfit: bool,
}

/// Where the candidate's own runtime lists it.
#[derive(Clone, Copy)]
pub struct Listed {
    /// Tells the runtimes' lists apart.
    pub list: usize,
    pub position: usize,
    /// The user gave the runtime this order, through one of its variables.
    pub is_users_order: bool,
}

pub struct Plan {
    /// One for each candidate.
    pub decisions: Vec<Decision>,
    /// The numbers of the visible candidates, in the order that a program sees.
    pub visible: Vec<usize>,
}

pub struct Decision {
    pub verdict: Verdict,
    /// The item of `order` that moved it forward.
    pub ordered_by: Option<Rule>,
}

/// `candidates` are in the default order.
pub fn decide(candidates: &[Candidate], rules: &Rules, bound: Option<&Bound>) -> Plan {
    let decision = |Candidate { facts, gpu, granted, .. }: &Candidate| Decision {
        verdict: Verdict::on(facts, *gpu, *granted, rules, bound),
        ordered_by: rules.put_first().get(rank(rules.put_first(), facts)).cloned(),
    };
    let mut decisions: Vec<Decision> = candidates.iter().map(decision).collect();
    hide_unfit_gpus(&mut decisions, candidates, rules);

    let mut visible: Vec<usize> =
        (0..candidates.len()).filter(|&number| decisions[number].verdict.is_visible()).collect();
    restore_given_orders(&mut visible, candidates, rules);
    visible.sort_by_cached_key(|&number| {
        let facts = candidates[number].facts;
        (rank(rules.pinned(), facts), rank(rules.put_first(), facts))
    });
    Plan { decisions, visible }
}

/// Such a GPU crashes a program, or computes wrong numbers. It stays only if the user has asked
/// for it, or if no other GPU would be left.
fn hide_unfit_gpus(decisions: &mut [Decision], candidates: &[Candidate], rules: &Rules) {
    let has_good_gpu = candidates.iter().zip(&*decisions).any(|(candidate, decision)| {
        candidate.facts.kind.is_gpu() && !candidate.is_unfit && decision.verdict.is_visible()
    });
    if !has_good_gpu || rules.leaves_overrides_alone() {
        return;
    }
    for (candidate, decision) in candidates.iter().zip(decisions) {
        let is_shown =
            || rules.show.iter().flatten().any(|rule| rule.value.matches(candidate.facts));
        if candidate.is_unfit && matches!(decision.verdict, Verdict::Free) && !is_shown() {
            decision.verdict = Verdict::Unfit;
        }
    }
}

/// The position of the first rule that matches, or one past the last.
fn rank(rules: &[Rule], facts: &Facts) -> usize {
    rules.iter().position(|rule| rule.value.matches(facts)).unwrap_or(rules.len())
}

/// The candidate's position in an order that beats the default one: its runtime's, or the grant's.
fn given_position(candidate: &Candidate, rules: &Rules) -> Option<usize> {
    let Candidate { listed, granted, .. } = *candidate;
    match (&rules.order, granted) {
        _ if rules.is_disabled => Some(listed.position),
        (Some(Order::Keep), _) => Some(listed.position),
        (Some(Order::First(_)), _) => None,
        _ if rules.only.is_some() => None,
        _ if listed.is_users_order => Some(listed.position),
        (None, Granted::At(position)) => Some(position),
        (None, _) => None,
    }
}

/// Where such an order stands, a runtime's candidates swap positions among themselves.
fn restore_given_orders(visible: &mut [usize], candidates: &[Candidate], rules: &Rules) {
    let mut positions_by_list: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (position, &number) in visible.iter().enumerate() {
        let candidate = &candidates[number];
        if given_position(candidate, rules).is_some() {
            positions_by_list.entry(candidate.listed.list).or_default().push(position);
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
