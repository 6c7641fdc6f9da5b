//! The rules: config files, environment variables and flags, merged into one [`Rules`].

pub mod error;
pub mod layer;
pub mod load;
pub mod matching;
pub mod parse;
pub mod selector;
pub mod stable_selector;
pub mod values;

pub use error::{Located, Origin, ParseError, Problem};
pub use layer::{ConfigLayer, Key, Names, Order, Rule};
pub use matching::{AssumeTrue, OpenClProperties, Properties};
pub use parse::{App, ConfigFile};
pub use selector::{DriverPattern, Selector};
pub use values::{Api, Apis, Driver, Family, IsaRule, Overrides, Target, Template};

use crate::gpu::Detail;
use layer::Rename;

// All sources, combined.

#[derive(Clone, Debug)]
pub struct Hide {
    pub rule: Rule,
    /// `show` is set by this rule's source or a higher one, and so can lift it.
    pub is_liftable: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub is_disabled: bool,
    /// Where a pin may be that we could not take in. No device is shown then.
    pub lost_pin: Option<Origin>,
    /// The GPUs that the job has leased.
    pub lease: Option<Vec<Rule>>,
    pub hide: Vec<Hide>,
    pub show: Option<Vec<Rule>>,
    pub only: Option<Located<Vec<Rule>>>,
    /// Those of the system's files alone, for a command that takes a lease. They bound it.
    pub of_system: Option<Box<Self>>,
    pub order: Option<Order>,
    pub apis: Option<Apis>,
    pub names: Option<Located<Names>>,
    pub overrides: Option<Overrides>,
    pub skip_gpus: Vec<Rule>,
    pub skip_drivers: Vec<Located<DriverPattern>>,
    pub keep_empty_platforms: Option<bool>,
    pub renames: Option<Vec<Rename>>,
    /// An `[[app]]` block that chooses among GPUs counts for this program.
    pub has_own_block: bool,
    /// There is such a block for any program.
    pub has_any_block: bool,
    pub problems: Vec<Problem>,
}

impl Rules {
    /// Adds a source that ranks below all that were added before.
    pub fn add_lower(&mut self, source: ConfigLayer) {
        fn fill<T>(higher: &mut Option<T>, lower: Option<T>) {
            *higher = higher.take().or(lower);
        }
        fill(&mut self.show, source.show);
        fill(&mut self.only, source.only);
        fill(&mut self.order, source.order);
        fill(&mut self.apis, source.apis);
        fill(&mut self.names, source.names);
        fill(&mut self.keep_empty_platforms, source.keep_empty_platforms);
        fill(&mut self.overrides, source.overrides);
        fill(&mut self.renames, source.renames);
        let is_liftable = self.show.is_some();
        self.hide.extend(source.hide.into_iter().map(|rule| Hide { rule, is_liftable }));
        self.skip_gpus.extend(source.skip_gpus);
        self.skip_drivers.extend(source.skip_drivers);
    }

    /// OpenCL always is, so that no list of APIs opens a pin there.
    pub fn steers(&self, api: Api) -> bool {
        let is_named = self.apis.as_ref().is_none_or(|apis| apis.contains(&api));
        api == Api::OpenCl || (is_named && !self.is_disabled)
    }

    pub fn steered(&self) -> impl Iterator<Item = Api> {
        Api::ALL.into_iter().filter(|&api| self.steers(api))
    }

    pub fn steers_other_apis(&self) -> bool {
        self.steered().any(|api| api != Api::OpenCl)
    }

    /// A copy with other selectors in `hide`, `show`, `only` and `order`.
    pub fn with_selectors_replaced(
        &self,
        replacements: impl Fn(Key, &Selector) -> Vec<Selector>,
    ) -> Self {
        let replace = |key, rules: &[Rule]| -> Vec<Rule> {
            let mut replaced = Vec::new();
            for Rule { value, origin } in rules {
                let with_origin = |value| Rule { value, origin: origin.clone() };
                replaced.extend(replacements(key, value).into_iter().map(with_origin));
            }
            replaced
        };
        let mut copy = Self { hide: Vec::new(), ..self.clone() };
        for Hide { rule, is_liftable } in self.hide.iter().cloned() {
            let rules = replace(Key::Hide, &[rule]);
            copy.hide.extend(rules.into_iter().map(|rule| Hide { rule, is_liftable }));
        }
        if let Some(show) = &mut copy.show {
            *show = replace(Key::Show, show);
        }
        if let Some(only) = &mut copy.only {
            only.value = replace(Key::Only, &only.value);
        }
        if let Some(Order::First(first)) = &mut copy.order {
            *first = replace(Key::Order, first);
        }
        copy
    }

    /// Whether a device that we cannot steer must not be reached at all.
    pub fn is_pinned(&self) -> bool {
        self.only.is_some() || self.lease.is_some() || self.lost_pin.is_some()
    }

    /// Whether the pin is one that leaves another vendor's cards to that vendor's own API. A file's
    /// pin holds for the whole desktop, and is mostly meant as a choice among OpenCL's devices.
    pub fn pin_is_per_vendor(&self) -> bool {
        let is_stored = self.only.as_ref().is_some_and(|only| only.origin.line().is_some());
        is_stored && self.apis.is_none()
    }

    /// Whether any rule is about GPUs, as opposed to names or drivers.
    pub fn concern_gpus(&self) -> bool {
        self.is_pinned() || self.selectors().iter().any(|(key, _)| *key != Key::Rename)
    }

    /// The selectors of `only`.
    pub fn pinned(&self) -> &[Rule] {
        self.only.as_ref().map_or(&[], |only| &only.value)
    }

    /// The selectors of `order`.
    pub fn put_first(&self) -> &[Rule] {
        match &self.order {
            Some(Order::First(first)) => first,
            Some(Order::Keep) | None => &[],
        }
    }

    /// The items of `override`.
    pub fn isa_rules(&self) -> &[Located<IsaRule>] {
        match &self.overrides {
            Some(Overrides::Rules(rules)) => rules,
            Some(Overrides::Keep) | None => &[],
        }
    }

    /// Whether each GPU's ISA is left to AMD's runtime and its variables.
    pub fn leaves_overrides_alone(&self) -> bool {
        self.is_disabled || matches!(self.overrides, Some(Overrides::Keep))
    }

    pub fn isa_rule_for(&self, gpu: &Properties) -> Option<&Located<IsaRule>> {
        self.isa_rules().iter().find(|rule| rule.value.gpus.matches(gpu))
    }

    /// The item of `skip-gpus` that names this GPU.
    pub fn skips_gpu(&self, gpu: &Properties) -> Option<&Rule> {
        self.skip_gpus.iter().find(|rule| gpu.kind.is_gpu() && rule.value.matches(gpu))
    }

    /// The item of `skip-drivers` that names this driver.
    pub fn skips(&self, driver: &Driver) -> Option<&Located<DriverPattern>> {
        self.skip_drivers.iter().find(|skip| skip.value.matches(driver) == Some(true))
    }

    /// The same, as far as a library's name tells before it is loaded.
    pub fn skips_library(&self, library: &str) -> Option<&Located<DriverPattern>> {
        self.skips(&Driver::of_library(library))
    }

    /// Whether only the driver's devices can tell if it is skipped.
    pub fn may_skip(&self, driver: &Driver) -> bool {
        self.skip_drivers.iter().any(|skip| skip.value.matches(driver).is_none())
    }

    /// Every selector, with the key that it belongs to.
    pub fn selectors(&self) -> Vec<(Key, Rule)> {
        let leased = self.lease.iter().flatten();
        let renamed = self.renames.iter().flatten().flat_map(|rename| &rename.devices);
        let mut all = Vec::new();
        all.extend(self.hide.iter().map(|hide| (Key::Hide, &hide.rule)));
        all.extend(self.show.iter().flatten().map(|rule| (Key::Show, rule)));
        all.extend(self.pinned().iter().chain(leased).map(|rule| (Key::Only, rule)));
        all.extend(self.put_first().iter().map(|rule| (Key::Order, rule)));
        all.extend(renamed.map(|rule| (Key::Rename, rule)));
        all.extend(self.skip_gpus.iter().map(|rule| (Key::SkipGpus, rule)));
        let mut all: Vec<_> = all.into_iter().map(|(key, rule)| (key, rule.clone())).collect();
        for Located { value, origin } in self.isa_rules() {
            let rule = Rule { value: value.gpus.clone(), origin: origin.clone() };
            all.push((Key::Override, rule));
        }
        all
    }

    pub fn uses_indexes(&self) -> bool {
        self.selectors().iter().any(|(_, rule)| rule.value.index().is_some())
    }

    /// How much of the kernel's knowledge these rules call for.
    pub fn needed_detail(&self) -> Detail {
        if self.needs_models() { Detail::WithNames } else { Detail::Quick }
    }

    /// Whether the system's files of model names must be read.
    pub fn needs_models(&self) -> bool {
        let in_names = match self.names.as_ref().map(|names| &names.value) {
            Some(Names::Template(template)) => template.needs_models(),
            _ => false,
        };
        in_names
            || self.of_system.as_ref().is_some_and(|system| system.needs_models())
            || self.renames.iter().flatten().any(|rename| rename.name.value.needs_models())
            || self.selectors().iter().any(|(_, rule)| rule.value.needs_models())
    }
}
