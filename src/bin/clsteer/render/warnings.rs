//! What the commands say about a listing on standard error.

use clsteer::config::{Problem, cite};
use clsteer::plan::job;

use super::output;
use super::table::{self, Stream};
use crate::failure::Failure;
use crate::job::lease::Leases;
use crate::survey::Entry;
use crate::survey::Listing;
use crate::system::shell;

/// Tells of drivers that failed, and of rules that cannot hold on this machine.
pub fn about(listing: &Listing) {
    let Listing { view, rules, .. } = listing;
    for trouble in listing.entries().filter_map(Entry::trouble) {
        output::warn(format!("{trouble}; see `clsteer doctor`"));
    }
    for file in listing.survey.setup.iter().flat_map(|setup| &setup.orphans) {
        output::warn(format!("nothing loads the driver of {file}; see `clsteer doctor`"));
    }
    for conflict in listing.survey.setup.iter().flat_map(|setup| &setup.conflict) {
        output::warn(format!("{}; see `clsteer doctor`", conflict.trouble()));
    }
    if job::repetition_loses_gpus(&view.gpus, &listing.survey.machine.environment) {
        output::warn(
            "AMD's runtime applies this job's list of GPUs twice, and so loses some; `clsteer run` \
             delivers it once",
        );
    }
    if listing.has_gpu_for_other_apis() && !listing.pin_matches_nothing() {
        return about_indexes(listing);
    }
    Problem::summarize(&view.problems(rules)).iter().for_each(output::warn);
    if listing.hides_every_device() {
        output::warn(
            "every device is hidden; `clsteer reset`, with the same flags, undoes `clsteer hide`",
        );
    }
}

pub fn about_indexes(listing: &Listing) {
    Problem::summarize(&listing.view.bad_indexes(listing.rules)).iter().for_each(output::warn);
}

/// For a job that did not choose its GPUs itself.
pub fn about_unfit_gpus(listing: &Listing) {
    for address in listing.unfit_gpus() {
        output::warn(format!("kernels will not run on {address}; see `clsteer doctor`"));
    }
}

pub fn if_not_installed(listing: &Listing) {
    if listing.survey.setup.as_ref().is_some_and(|setup| !setup.installed) {
        output::warn(format!(
            "clsteer is not installed, so the rules hold only under `clsteer run`; install it with \
             `{} install`",
            shell::sudo_clsteer()
        ));
    }
}

/// For a command that cannot go on: shows what there is, and hands the failure back.
pub fn before_failing(listing: &Listing, failure: Failure) -> Failure {
    about(listing);
    if let Some(rule) = listing.hide_that_beats_pin() {
        output::warn(format!("{} wins over a pin; lift it with --show", cite("hide", rule)));
    }
    output::print_to_stderr(&table::of(listing, &Leases::default(), Stream::Error));
    failure
}
