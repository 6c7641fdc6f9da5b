//! Hands a job's GPUs on to HIP, CUDA, Vulkan and OpenGL.

use clsteer::apis::{hip, job};
use clsteer::config::{Api, FORCE_HIDE_VARIABLE, Key, Selector, split_list};
use clsteer::host::Variables;
use clsteer::host::text::quoted;

use super::environment::Environment;
use crate::failure::{Failure, Result};
use crate::listing::Listing;

/// The vendors' variables change the numbering, so the job must not apply an index again.
pub fn resolve_indexes(
    environment: &mut Environment,
    listing: &Listing,
    inherited: &Variables,
) -> Result {
    let variables = environment.applied_to(inherited);
    let lists = [Key::Only, Key::Hide, Key::Show, Key::Order].into_iter();
    let lists = lists.filter_map(|key| Some((key, key.variable()?)));
    for (key, name) in lists.chain([(Key::Hide, FORCE_HIDE_VARIABLE)]) {
        let list = variables.text(name).unwrap_or_default();
        let selectors: Vec<Selector> = split_list(&list).flat_map(str::parse).collect();
        if selectors.iter().all(|selector| selector.index().is_none()) {
            continue;
        }
        let mut resolved = Vec::new();
        for selector in &selectors {
            let lasting = listing.without_index(key, selector).ok_or_else(|| {
                let shown = quoted(&selector.to_string());
                Failure::new(format!("nothing tells {shown} from its twin in the other APIs"))
            })?;
            resolved.extend(lasting.iter().map(Selector::to_string));
        }
        environment.set(name, resolved.join(","));
    }
    Ok(())
}

/// If an API cannot express the plan, it is left with no GPU, and this fails.
pub fn export(environment: &mut Environment, listing: &Listing) -> Result {
    let Listing { plan, rules, .. } = listing;
    let runtime = listing.amd_runtime();
    let mut exports = plan.exports(&runtime, rules);
    if listing.view.grant.is_none() {
        job::mark_as_ungranted(runtime.environment, &mut exports);
    }
    let mut refusal = None;
    if rules.steers(Api::Cuda) && plan.cuda.is_none() {
        refusal = Some(
            "cannot steer CUDA: neither /proc/driver/nvidia nor NVIDIA's driver tells which GPUs it \
             has. Check `nvidia-smi -L`, or leave cuda out of --apis",
        );
    }
    let lacks_node_overrides = rules.steers(Api::Hip)
        && plan.amd.needs_node_overrides(&plan.amd_changes)
        && !runtime.has_node_overrides;
    if lacks_node_overrides
        && !plan.amd.export_one_override(&runtime, &plan.amd_changes, &mut exports)
    {
        exports.set(hip::VISIBLE_DEVICES, "");
        refusal = Some(
            "cannot steer HIP: before ROCm 6.3 it takes one override for all GPUs, and these need \
             different ones. Pin GPUs that need the same, or leave hip out of --apis",
        );
    }
    environment.extend(exports);
    refusal.map_or(Ok(()), |cause| Err(Failure::new(cause)))
}
