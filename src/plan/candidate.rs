//! What the decision needs to know about a GPU or a device.

use super::bound::Place;
use crate::config::{Doubt, Facts, Rule};

/// A GPU or an OpenCL device.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub facts: &'a Facts,
    /// For a device, those of its GPU, which are what `skip-gpus` goes by.
    pub gpu: Option<&'a Facts>,
    pub slot: Slot,
    pub place: Place,
    /// It would get code that it cannot run.
    pub is_unfit: bool,
    /// It is another vendor's card, which a stored pin leaves to that vendor's API.
    pub is_beyond_pin: bool,
    /// It is for Vulkan or OpenGL, which have no part in what `skip-gpus` protects.
    pub is_for_graphics: bool,
    /// What `show` may take for granted about it.
    pub doubt: Doubt,
}

/// Where the candidate's own runtime lists it.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// Tells the runtimes' lists apart.
    pub list: usize,
    pub position: usize,
    /// The user gave the runtime this order, through one of its variables.
    pub is_users_order: bool,
}

impl<'a> Candidate<'a> {
    pub fn new(facts: &'a Facts, slot: Slot, place: Place) -> Self {
        let (is_unfit, is_beyond_pin, is_for_graphics) = (false, false, false);
        let doubt = Doubt::default();
        Self { facts, gpu: None, slot, place, is_unfit, is_beyond_pin, is_for_graphics, doubt }
    }

    /// The position of the first rule that asks for it, or one past the last. A rule that asks for
    /// one driver's device asks for its GPU too.
    pub(super) fn rank(&self, rules: &[Rule]) -> usize {
        let doubt = Doubt { opencl_terms: true, ..self.doubt };
        rules.iter().position(|rule| rule.value.may_match(self.facts, doubt)).unwrap_or(rules.len())
    }
}
