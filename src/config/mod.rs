//! The configuration: flags, environment variables and config files, merged into one [`Rules`].
//!
//! `load` finds the layers, `parse` and `layer` read them, `selector` and `values` parse the keys'
//! values, and `matching` tests a selector against a GPU or a device.

pub mod error;
pub mod layer;
pub mod load;
pub mod matching;
pub mod parse;
pub mod selector;
pub mod values;

pub use error::{Located, Origin, ParseError, Problem};
pub use layer::{ConfigLayer, Key, Names, Order, Rule};
pub use matching::{AssumeTrue, OpenClProperties, Properties};
pub use parse::{App, ConfigFile};
pub use selector::{DriverPattern, Selector};
pub use values::{Api, Apis, Driver, Family, IsaRule, IsaTarget, Overrides, Template};

use std::ops::{Deref, DerefMut};

use crate::gpu::Detail;

/// The configuration of one process: all layers merged, and what no layer can set.
///
/// It derefs to the merged [`ConfigLayer`], so `rules.only` is the `only` that counts.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub merged: ConfigLayer,
    /// How many leading items of `hide` come from layers above `show`'s, which cannot lift them.
    pub hides_above_show: usize,
    /// `CLSTEER_DISABLE` is on.
    pub is_disabled: bool,
    /// A file that may hold a pin, and that could not be read or parsed. No device is shown then.
    pub lost_pin: Option<Origin>,
    /// The GPUs that the job has leased.
    pub lease: Option<Vec<Rule>>,
    /// The rules of the system's files alone, for a command that takes a lease. They limit it.
    pub system: Option<Box<Self>>,
    /// An `[[app]]` block that chooses among GPUs applies to this program.
    pub has_own_block: bool,
    /// There is such a block for any program.
    pub has_any_block: bool,
    pub problems: Vec<Problem>,
}

impl Deref for Rules {
    type Target = ConfigLayer;

    fn deref(&self) -> &ConfigLayer {
        &self.merged
    }
}

impl DerefMut for Rules {
    fn deref_mut(&mut self) -> &mut ConfigLayer {
        &mut self.merged
    }
}

impl Rules {
    /// Adds a layer that ranks below all that were added before.
    pub fn add_lower(&mut self, layer: ConfigLayer) {
        self.merged.merge_lower(layer);
        if self.show.is_none() {
            self.hides_above_show = self.hide.len();
        }
    }

    /// A copy that steers these APIs; `None` is the default.
    pub fn with_apis(&self, apis: Option<Apis>) -> Self {
        let mut copy = self.clone();
        copy.apis = apis;
        copy
    }

    /// Whether the rules apply to this API. They always apply to OpenCL, so that no `apis` can open
    /// a pin there.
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
        let mut copy = self.clone();
        let (above_show, liftable) = self.hide.split_at(self.hides_above_show);
        copy.hide = replace(Key::Hide, above_show);
        copy.hides_above_show = copy.hide.len();
        copy.hide.extend(replace(Key::Hide, liftable));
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

    /// Whether `only`, a lease or a lost pin limits the devices. A device that we cannot steer must
    /// then not be reached at all.
    pub fn is_pinned(&self) -> bool {
        self.only.is_some() || self.lease.is_some() || self.lost_pin.is_some()
    }

    /// Whether the pin leaves another vendor's cards visible in that vendor's own API. A file's pin
    /// holds for the whole desktop, and is mostly meant as a choice among OpenCL's devices.
    pub fn pin_is_per_vendor(&self) -> bool {
        let is_stored = self.only.as_ref().is_some_and(|only| only.origin.line().is_some());
        is_stored && self.apis.is_none()
    }

    /// Whether any rule is about GPUs, as opposed to names or drivers.
    pub fn concerns_gpus(&self) -> bool {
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

    /// The item of `skip-drivers` that names a library, as far as its name tells before it is
    /// loaded.
    pub fn skips_library(&self, library: &str) -> Option<&Located<DriverPattern>> {
        self.skips(&Driver::for_library(library))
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
        all.extend(self.hide.iter().map(|rule| (Key::Hide, rule)));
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

    /// How much must be read from the kernel to apply these rules.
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
            || self.system.as_ref().is_some_and(|system| system.needs_models())
            || self.renames.iter().flatten().any(|rename| rename.name.value.needs_models())
            || self.selectors().iter().any(|(_, rule)| rule.value.needs_models())
    }
}
