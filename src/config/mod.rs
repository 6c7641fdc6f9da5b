//! Config files, variables and flags, combined into one set of [`Rules`], and the selectors that
//! rules are written in. Only `load.rs` reads files.

#![forbid(unsafe_code)]

mod api;
mod driver;
mod facts;
mod file;
mod key;
mod load;
mod mistake;
mod origin;
mod overrides;
mod rules;
mod scan;
mod selector;
mod source;
mod template;

pub use api::{Api, Apis};
pub use driver::{Driver, Family};
pub use facts::{Facts, OpenClFacts};
pub use file::{App, ConfigFile, app_globs, app_matches};
pub use key::{Key, key_name};
pub use load::{
    FORCE_HIDE_VARIABLE, LEASE_VARIABLE, SYSTEM_FILE, SYSTEM_RULES_VARIABLE, files, read_file,
    system_files, user_file,
};
pub use mistake::Mistake;
pub use origin::{Origin, Problem, Sourced, cite};
pub use overrides::{IsaRule, Overrides, Target};
pub use rules::Rules;
pub use scan::too_deep_at;
pub use selector::{Doubt, DriverPattern, Selector, lasting_selector, split_list};
pub use source::{Names, Order, Rename, Rule, Source};
pub use template::Template;
