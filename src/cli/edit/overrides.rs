//! Makes the `override` rules that `clsteer override` and `doctor --fix` save.

use crate::config::load::SYSTEM_RULES_VARIABLE;
use crate::config::{ConfigLayer, IsaRule, IsaTarget, Key, Rules, Selector};
use crate::gpu::{Compat, Gpu, Vendor};
use crate::policy::Machine;
use crate::sys::text::quoted;
use crate::sys::{Env, Program};

use crate::cli::args::Scope;
use crate::cli::error::{Failure, Result};

/// A rule for each selector. It fails if one names only other vendors' GPUs, or a GPU that cannot run
/// the code.
pub fn to_save(
    selectors: &[Selector],
    target: IsaTarget,
    machine: &Machine,
) -> Result<Vec<IsaRule>> {
    let to_rule = |selector: &Selector| {
        let rule: IsaRule = format!("{selector} as {target}").parse().map_err(Failure::usage)?;
        let is_named = |gpu: &&Gpu| selector.matches(&machine.properties_of(gpu));
        let (amd, others): (Vec<_>, Vec<_>) =
            machine.gpus.iter().filter(is_named).partition(|gpu| gpu.vendor() == Some(Vendor::Amd));
        if amd.is_empty() && !others.is_empty() {
            let shown = quoted(&selector.to_string());
            return Err(Failure::new(format!(
                "{shown} is no AMD GPU, and only those have an override"
            )));
        }
        amd.into_iter().try_for_each(|gpu| check_compatible(gpu, target))?;
        Ok(rule)
    };
    selectors.iter().map(to_rule).collect()
}

fn check_compatible(gpu: &Gpu, target: IsaTarget) -> Result {
    match (target, gpu.isa) {
        (IsaTarget::Isa(isa), Some(own)) if isa.compat_with(own) == Compat::None => {
            let hint = own.fallback().map(|fallback| format!("; try {fallback}"));
            Err(Failure::new(format!(
                "{} is a {own}, which cannot run code for {isa}, so that is not saved{}",
                gpu.model.clone().unwrap_or(gpu.address.to_string()),
                hint.unwrap_or_default()
            )))
        }
        _ => Ok(()),
    }
}

/// The items to add for these rules. The present ones from files follow them, because a list replaces
/// that of a file or block with lower priority.
pub fn before_present(new: &[IsaRule], present: &Rules) -> Vec<String> {
    let stored = present.isa_rules().iter().filter(|rule| rule.origin.line().is_some());
    new.iter().chain(stored.map(|rule| &rule.value)).map(IsaRule::to_string).collect()
}

/// The rules of the file and block that this scope edits, and of those with lower priority.
pub fn stored_rules(scope: &Scope, env: &Env) -> Rules {
    let mut env = if scope.system { Env::default() } else { env.clone() };
    if scope.system {
        env.set(SYSTEM_RULES_VARIABLE, "1");
    }
    let outranking = Key::Override.variable().into_iter().chain(["CLSTEER_DISABLE", "CLSTEER_APP"]);
    outranking.for_each(|name| env.remove(name));
    if let Some(name) = &scope.app {
        env.set("CLSTEER_APP", name);
    }
    Rules::load(ConfigLayer::default(), &env, Program::default)
}
