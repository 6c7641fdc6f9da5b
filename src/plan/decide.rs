//! Which candidates a program sees, and in which order.

use std::collections::BTreeMap;

use super::bound::Place;
use super::candidate::Candidate;
use super::verdict::Verdict;
use crate::config::{Order, Rule, Rules};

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
    hide_unfit_gpus(&mut decisions, candidates, rules);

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
fn hide_unfit_gpus(decisions: &mut [Decision], candidates: &[Candidate], rules: &Rules) {
    let has_good_gpu = candidates.iter().zip(&*decisions).any(|(candidate, decision)| {
        candidate.facts.kind.is_gpu() && !candidate.is_unfit && decision.verdict.is_visible()
    });
    if !has_good_gpu || rules.leaves_overrides_alone() {
        return;
    }
    for (Candidate { facts, is_unfit, doubt, .. }, decision) in candidates.iter().zip(decisions) {
        let is_shown =
            || rules.show.iter().flatten().any(|rule| rule.value.may_match(facts, *doubt));
        if *is_unfit && matches!(decision.verdict, Verdict::Free) && !is_shown() {
            decision.verdict = Verdict::Unfit;
        }
    }
}

/// The candidate's position in an order that beats the default one: its runtime's, or the grant's.
fn given_position(candidate: &Candidate, rules: &Rules) -> Option<usize> {
    let Candidate { slot, place, is_beyond_pin, .. } = *candidate;
    match (&rules.order, place) {
        _ if rules.is_disabled => Some(slot.position),
        (Some(Order::Keep), _) => Some(slot.position),
        (Some(Order::First(_)), _) => None,
        _ if rules.only.is_some() && !is_beyond_pin => None,
        _ if slot.is_users_order => Some(slot.position),
        (None, Place::GrantedAt(position)) => Some(position),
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
