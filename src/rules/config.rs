//! All sources, combined.

use super::{DriverPattern, Names, Order, Origin, Problem, Rename, Rule, Source, Sourced};
use crate::identity::Driver;

#[derive(Clone, Debug)]
pub struct Hide {
    pub rule: Rule,
    /// `show` comes from this rule's source or a higher one.
    pub liftable: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub disabled: bool,
    /// A file that may hold a pin could not be read, so no device is shown.
    pub closed: Option<Origin>,
    pub lease: Option<Sourced<Vec<Rule>>>,
    pub hide: Vec<Hide>,
    pub show: Option<Vec<Rule>>,
    pub only: Option<Sourced<Vec<Rule>>>,
    pub order: Option<Order>,
    pub names: Option<Sourced<Names>>,
    pub skip_drivers: Vec<Sourced<DriverPattern>>,
    pub keep_empty_platforms: Option<bool>,
    pub renames: Option<Vec<Rename>>,
    pub problems: Vec<Problem>,
}

impl Config {
    /// Adds a source that ranks below all that were added before.
    pub fn add_lower(&mut self, source: Source) {
        fn fill<T>(higher: &mut Option<T>, lower: Option<T>) {
            *higher = higher.take().or(lower);
        }
        fill(&mut self.show, source.show);
        fill(&mut self.only, source.only);
        fill(&mut self.order, source.order);
        fill(&mut self.names, source.names);
        fill(&mut self.keep_empty_platforms, source.keep_empty_platforms);
        fill(&mut self.renames, source.renames);
        let liftable = self.show.is_some();
        self.hide.extend(source.hide.into_iter().map(|rule| Hide { rule, liftable }));
        self.skip_drivers.extend(source.skip_drivers);
    }

    /// Whether a device that we cannot steer must not be reached at all.
    pub fn is_pinned(&self) -> bool {
        self.only.is_some() || self.lease.is_some() || self.closed.is_some()
    }

    /// The item of `skip-drivers` that names this driver.
    pub fn skips(&self, driver: &Driver) -> Option<&Sourced<DriverPattern>> {
        self.skip_drivers.iter().find(|skip| skip.value.matches(driver) == Some(true))
    }

    /// The same, as far as a library's name tells before it is loaded.
    pub fn skips_library(&self, library: &str) -> Option<&Sourced<DriverPattern>> {
        self.skips(&Driver::of_library(library))
    }

    /// Whether only the driver's devices can tell if it is skipped.
    pub fn may_skip(&self, driver: &Driver) -> bool {
        self.skip_drivers.iter().any(|skip| skip.value.matches(driver).is_none())
    }

    /// Every selector, with the key that it belongs to.
    pub fn rules(&self) -> Vec<(&'static str, &Rule)> {
        let mut rules: Vec<_> = self.hide.iter().map(|hide| ("hide", &hide.rule)).collect();
        rules.extend(self.show.iter().flatten().map(|rule| ("show", rule)));
        rules.extend(
            self.only
                .iter()
                .chain(&self.lease)
                .flat_map(|pin| &pin.value)
                .map(|rule| ("only", rule)),
        );
        if let Some(Order::First(first)) = &self.order {
            rules.extend(first.iter().map(|rule| ("order", rule)));
        }
        rules.extend(
            self.renames
                .iter()
                .flatten()
                .flat_map(|rename| &rename.devices)
                .map(|rule| ("rename", rule)),
        );
        rules
    }

    /// Whether the system's files of model names must be read.
    pub fn needs_models(&self) -> bool {
        self.rules().iter().any(|(_, rule)| rule.value.needs_models())
            || self.renames.iter().flatten().any(|rename| rename.name.value.needs_models())
            || matches!(&self.names, Some(Sourced { value: Names::Template(template), .. }) if template.needs_models())
    }
}
