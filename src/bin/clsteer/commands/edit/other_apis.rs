//! What an edit means for the APIs that a login's variables steer.

use std::collections::BTreeSet;

use clsteer::config::{Api, Rules};
use clsteer::host::Changes;
use clsteer::inventory::Gpu;
use clsteer::plan::login::Login;
use clsteer::plan::{Plan, hip, rocr, vulkan};

use crate::context::Context;
use crate::failure::Result;
use crate::job::login;
use crate::render::output;
use crate::survey::assignments::{self, Assignment};
use crate::survey::{self, Listing, logins};
use crate::system::shell::sudo_clsteer;

/// If the edit changes their variables, says when it holds. `rules` are the new ones.
pub fn report_when_they_obey(context: &Context, rules: &Rules) -> Result {
    let machine = &survey::of_kernel(rules, &context.variables).machine;
    let Login { changes: exports, no_hip_mask } = login::plan(machine, rules, &context.variables);
    let earlier = login::plan(machine, &context.rules, &context.variables);
    let mut before = earlier.changes;
    // Once the layer is enabled, it follows each edit by itself.
    let enables_layer = exports.touches(vulkan::ENABLE) && !before.touches(vulkan::ENABLE);
    let mut after = exports;
    before.unset(vulkan::ENABLE);
    after.unset(vulkan::ENABLE);
    let now = login::command_for_this_shell(&context.variables);
    if context.flags.app.is_some() {
        if after != before || no_hip_mask != earlier.no_hip_mask {
            output::print_line("HIP and CUDA obey a program's own rules only under `clsteer run`")?;
        }
        if enables_layer && logins::are_set_up() {
            output::print_line(format!("Vulkan obeys from your next login; in this shell: {now}"))?;
        }
        return Ok(());
    }
    let for_hip = |rules| Plan::new(machine, rules, None).amd.hip;
    let is_news = no_hip_mask != earlier.no_hip_mask || for_hip(rules) != for_hip(&context.rules);
    if let Some(reason) = no_hip_mask.filter(|_| is_news) {
        let why = logins::explain(reason);
        output::print_line(format!(
            "{why}. Start HIP programs with `clsteer run`, or repeat this edit with `--apis all`"
        ))?;
    }
    let who = match (after != before, enables_layer) {
        (true, _) if no_hip_mask.is_some() => "Apart from that, programs obey",
        (true, true) => "Vulkan compute, HIP and CUDA obey",
        (true, false) => "HIP and CUDA obey",
        (false, true) => "Vulkan compute obeys",
        (false, false) => return Ok(()),
    };
    if logins::are_set_up() {
        output::print_line(format!("{who} from your next login; in this shell: {now}"))?;
    } else {
        output::print_line(format!(
            "{who} only under `clsteer run` until `{} install` sets logins up; in this \
             shell: {now}",
            sudo_clsteer()
        ))?;
    }
    let gpus = context.gpus();
    for Assignment { name, file, line } in assignments::find(&context.variables) {
        if clashes(&name, &after, &gpus) {
            output::warn(format!(
                "{file}:{line} sets {name}, which can clash with what a login now exports; check with `clsteer doctor` after the next one"
            ));
        }
    }
    Ok(())
}

/// Whether the variable would replace one of ours, or count within our list and so name other GPUs.
fn clashes(name: &str, exports: &Changes, gpus: &[Gpu]) -> bool {
    exports.touches(name)
        || (exports.touches(rocr::VISIBLE_DEVICES)
            && hip::inner_lists(gpus).any(|list| list == name))
}

pub fn report_cards_beyond_pin(Listing { plan, rules, gpus, .. }: &Listing) -> Result {
    if !rules.pin_spares_other_vendors() {
        return Ok(());
    }
    let mut kept = BTreeSet::new();
    for gpu in gpus.iter().map(|listed| &listed.gpu) {
        let has = |api| plan.position(api, gpu.address).is_some();
        if plan.usable.contains(&gpu.address) {
            continue;
        } else if has(Api::Hip) {
            kept.insert(("HIP keeps AMD's cards", "vendor=amd"));
        } else if has(Api::Cuda) {
            kept.insert(("CUDA keeps NVIDIA's cards", "vendor=nvidia"));
        }
    }
    if kept.is_empty() {
        return Ok(());
    }
    let (facts, selectors): (Vec<&str>, Vec<&str>) = kept.into_iter().unzip();
    output::print_line(format!(
        "{}, as the pin names none of them; `clsteer hide {}` closes them too",
        facts.join(" and "),
        selectors.join(",")
    ))
}
