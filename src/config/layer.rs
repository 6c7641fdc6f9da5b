//! One layer of the configuration, and the keys that it can set.

use super::error::{Located, Origin, ParseError, Problem};
use super::selector::{DriverPattern, Selector, split_list};
use super::values::{Api, Apis, Overrides, Template, parse_gpu_selector};
use crate::sys::Env;
use crate::sys::text::{closest, quoted};

/// A selector, and where it was written.
pub type Rule = Located<Selector>;

/// The settings of the flags, the environment variables, a file's top level, or an `[[app]]` block.
/// `None` is a key that this layer does not set.
#[derive(Clone, Debug, Default)]
pub struct ConfigLayer {
    pub hide: Vec<Rule>,
    pub show: Option<Vec<Rule>>,
    pub only: Option<Located<Vec<Rule>>>,
    pub order: Option<Order>,
    pub apis: Option<Apis>,
    pub names: Option<Located<Names>>,
    pub overrides: Option<Overrides>,
    pub skip_gpus: Vec<Rule>,
    pub skip_drivers: Vec<Located<DriverPattern>>,
    pub keep_empty_platforms: Option<bool>,
    pub renames: Option<Vec<Rename>>,
}

/// The value of `order`.
#[derive(Clone, Debug)]
pub enum Order {
    /// The drivers' own order.
    Keep,
    First(Vec<Rule>),
}

/// The value of `names`.
#[derive(Clone, Debug)]
pub enum Names {
    Keep,
    Repair,
    Template(Template),
}

/// A `[[rename]]` block.
#[derive(Clone, Debug)]
pub struct Rename {
    pub devices: Vec<Rule>,
    pub name: Located<Template>,
}

impl ConfigLayer {
    pub fn from_env(env: &Env, problems: &mut Vec<Problem>) -> Self {
        let mut layer = Self::default();
        for key in Key::ALL {
            let Some(name) = key.variable() else { continue };
            let Some(value) = env.raw(name) else { continue };
            let value = value.to_string_lossy();
            if key.is_set_by(&value) {
                layer.set_named(key, name, &value, problems);
            }
        }
        layer
    }

    /// Takes from a lower layer each key that this one does not set, and adds to the lists that
    /// [add up](Key::adds_up).
    pub(super) fn merge_lower(&mut self, lower: Self) {
        fn fill<T>(higher: &mut Option<T>, lower: Option<T>) {
            *higher = higher.take().or(lower);
        }
        fill(&mut self.show, lower.show);
        fill(&mut self.only, lower.only);
        fill(&mut self.order, lower.order);
        fill(&mut self.apis, lower.apis);
        fill(&mut self.names, lower.names);
        fill(&mut self.keep_empty_platforms, lower.keep_empty_platforms);
        fill(&mut self.overrides, lower.overrides);
        fill(&mut self.renames, lower.renames);
        self.hide.extend(lower.hide);
        self.skip_gpus.extend(lower.skip_gpus);
        self.skip_drivers.extend(lower.skip_drivers);
    }

    pub fn chooses_gpus(&self) -> bool {
        !self.hide.is_empty() || self.show.is_some() || self.only.is_some() || self.order.is_some()
    }

    /// Sets a key from the environment variable or flag of this name.
    pub fn set_named(
        &mut self,
        key: Key,
        name: &'static str,
        value: &str,
        problems: &mut Vec<Problem>,
    ) {
        let origin = Origin::Named(name);
        self.set(key, origin.clone(), &[Located { value, origin }], problems);
    }

    /// Sets a key from its strings. What is wrong among them is reported and left out.
    pub fn set(
        &mut self,
        key: Key,
        origin: Origin,
        items: &[Located<&str>],
        problems: &mut Vec<Problem>,
    ) {
        // Some keys take one word in place of a list.
        let single = if let [item] = items { item.value } else { "" };
        let word = single.trim().to_lowercase();
        match key {
            Key::Hide => self.hide.extend(parse_rules(items, problems)),
            Key::Show => {
                if let Some(rules) = unless_all_wrong(problems, |found| parse_rules(items, found)) {
                    self.show = Some(rules);
                }
            }
            Key::Only => self.only = Some(Located { value: parse_rules(items, problems), origin }),
            Key::Order if word == "keep" => self.order = Some(Order::Keep),
            Key::Order => {
                if let Some(rules) = unless_all_wrong(problems, |found| parse_rules(items, found)) {
                    self.order = Some(Order::First(rules));
                }
            }
            Key::Apis => {
                let named = parse_list(items, problems, |text, _| Api::named_by(text));
                if !named.is_empty() || items.is_empty() {
                    self.apis = Some(named.into_iter().flat_map(|item| item.value).collect());
                }
            }
            Key::Override if word == "keep" => self.overrides = Some(Overrides::Keep),
            Key::Override => {
                let rules = parse_list(items, problems, |text, _| text.parse());
                // A value that is all wrong changes nothing, so it must not mask a lower layer.
                if !rules.is_empty() || items.is_empty() {
                    self.overrides = Some(Overrides::Rules(rules));
                }
            }
            Key::SkipGpus => {
                self.skip_gpus
                    .extend(parse_list(items, problems, |text, _| parse_gpu_selector(text)));
            }
            Key::SkipDrivers => {
                self.skip_drivers.extend(parse_list(items, problems, |text, _| text.parse()));
            }
            Key::Names => match parse_names(single, &word) {
                Ok(value) => self.names = Some(Located { value, origin }),
                Err(error) => problems.push(Problem::new(origin, error)),
            },
            Key::Rename => {}
            Key::EmptyPlatforms if word == "keep" || word == "drop" => {
                self.keep_empty_platforms = Some(word == "keep");
            }
            Key::EmptyPlatforms => {
                let cause =
                    format!("`empty-platforms` is \"drop\" or \"keep\", not {}", quoted(single));
                problems.push(Problem::new(origin, ParseError::new(cause)));
            }
        }
    }
}

/// A key that a file, an `[[app]]` block, an environment variable or a flag can set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Hide,
    Show,
    Only,
    Order,
    Apis,
    Names,
    Override,
    SkipGpus,
    SkipDrivers,
    EmptyPlatforms,
    /// It holds blocks, so only a file can set it.
    Rename,
}

impl Key {
    pub const ALL: [Self; 11] = [
        Self::Hide,
        Self::Show,
        Self::Only,
        Self::Order,
        Self::Apis,
        Self::Names,
        Self::Override,
        Self::SkipGpus,
        Self::SkipDrivers,
        Self::EmptyPlatforms,
        Self::Rename,
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|key| key.name() == name)
    }

    /// Its name in a config file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hide => "hide",
            Self::Show => "show",
            Self::Only => "only",
            Self::Order => "order",
            Self::Apis => "apis",
            Self::Names => "names",
            Self::Override => "override",
            Self::SkipGpus => "skip-gpus",
            Self::SkipDrivers => "skip-drivers",
            Self::EmptyPlatforms => "empty-platforms",
            Self::Rename => "rename",
        }
    }

    /// The environment variable that sets it.
    pub fn variable(self) -> Option<&'static str> {
        match self {
            Self::Hide => Some("CLSTEER_HIDE"),
            Self::Show => Some("CLSTEER_SHOW"),
            Self::Only => Some("CLSTEER_ONLY"),
            Self::Order => Some("CLSTEER_ORDER"),
            Self::Apis => Some("CLSTEER_APIS"),
            Self::Names => Some("CLSTEER_NAMES"),
            Self::Override => Some("CLSTEER_OVERRIDE"),
            Self::SkipGpus => Some("CLSTEER_SKIP_GPUS"),
            Self::SkipDrivers => Some("CLSTEER_SKIP_DRIVERS"),
            Self::EmptyPlatforms | Self::Rename => None,
        }
    }

    /// Whether the values of all layers count. Otherwise only the highest layer's does.
    pub fn adds_up(self) -> bool {
        matches!(self, Self::Hide | Self::SkipGpus | Self::SkipDrivers)
    }

    /// Whether this value of a variable or flag sets the key. A blank one counts as unset, but an
    /// empty pin means no devices, as with the vendors' visibility masks.
    pub fn is_set_by(self, value: &str) -> bool {
        self == Self::Only || !value.trim().is_empty()
    }
}

/// Normalises a key's name: `Skip_Drivers` is `skip-drivers`.
pub fn key_name(written: &str) -> String {
    written.to_lowercase().replace('_', "-")
}

/// The list that `parse` gives, unless it found only errors. Such a list counts as not set, so that
/// it does not mask a lower layer as one that is empty on purpose does.
pub(super) fn unless_all_wrong<T>(
    problems: &mut Vec<Problem>,
    parse: impl FnOnce(&mut Vec<Problem>) -> Vec<T>,
) -> Option<Vec<T>> {
    let problems_before = problems.len();
    let list = parse(problems);
    (!list.is_empty() || problems.len() == problems_before).then_some(list)
}

fn parse_names(text: &str, word: &str) -> Result<Names, ParseError> {
    match (word, closest(word, ["keep", "repair"])) {
        ("keep", _) => Ok(Names::Keep),
        ("repair", _) => Ok(Names::Repair),
        ("model" | "isa" | "name", _) => {
            let error = ParseError::new(format!("every GPU would be called `{word}`"));
            Err(error.meaning(format!("{{{word}}}")))
        }
        (_, Some(mode)) => {
            Err(ParseError::new(format!("unknown `names` mode {}", quoted(text))).meaning(mode))
        }
        _ => text.parse().map(Names::Template),
    }
}

pub fn parse_rules(items: &[Located<&str>], problems: &mut Vec<Problem>) -> Vec<Rule> {
    parse_list(items, problems, |text, origin| {
        let selector: Selector = text.parse()?;
        match (selector.index(), origin) {
            (Some(index), Origin::Line(..)) => {
                let cause = format!("`{index}` is an index, which a file cannot hold");
                Err(ParseError::new(cause).with_hint(format!(
                    "did you mean `name={index}`? `clsteer list` shows each device's PCI address"
                )))
            }
            _ => Ok(selector),
        }
    })
}

fn parse_list<T>(
    items: &[Located<&str>],
    problems: &mut Vec<Problem>,
    parse: impl Fn(&str, &Origin) -> Result<T, ParseError>,
) -> Vec<Located<T>> {
    let mut parsed = Vec::new();
    for item in items {
        for text in split_list(item.value) {
            let origin = item.origin.clone();
            match parse(text, &origin) {
                Ok(value) => parsed.push(Located { value, origin }),
                Err(error) => problems.push(Problem::new(origin, error)),
            }
        }
    }
    parsed
}
