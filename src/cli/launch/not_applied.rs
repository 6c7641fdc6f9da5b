//! Tells, below the table of `clsteer list`, where a program started from this shell would get other
//! GPUs than the table shows, and why.

use crate::config::Api;
use crate::gpu::{Compat, Isa};
use crate::opencl::Device;
use crate::policy::{VisibleGpu, amd, env_journal, graphics};
use crate::sys::Env;

use super::login;
use crate::cli::context::Context;
use crate::cli::error::Result;
use crate::cli::probe::prober::{ProbeResult, State};
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::shell_files;
use crate::cli::sys::embedded;
use crate::cli::sys::output::{self, sudo_clsteer};

/// Why the rules do not apply in this shell, and what to do about it.
struct Explanation {
    /// The first cause, and what programs have instead.
    sentence: String,
    advice: String,
}

/// The APIs that do not get what the rules give, each with a phrase for what it gets.
type Mismatches = Vec<(Api, String)>;

/// Prints nothing if a program started from this shell gets what `resolved` shows.
pub fn print(context: &Context, resolved: &Resolved) -> Result {
    let Some(found) = find(context, resolved) else { return Ok(()) };
    output::print(format!("\n{}\n", output::wrapped(&found.sentence, "", "")))?;
    found.advice.lines().try_for_each(output::print_line)
}

fn find(context: &Context, resolved: &Resolved) -> Option<Explanation> {
    let (Resolved { rules, scan, .. }, shell) = (resolved, &context.inherited);
    // With flags, the table shows what `run` would give.
    if context.flags.steer() || rules.is_disabled {
        return None;
    }
    let is_installed = scan.setup.as_ref()?.installed;
    let is_launched = env_journal::has_more_than_a_login(shell, context.boot.as_deref());
    // `run` and `env` bring their own manifest.
    let has_layer = is_launched || embedded::installed_library().is_some();
    let others = other_api_mismatches(shell, has_layer, resolved);
    let opencl = if is_installed { None } else { opencl_mismatch(shell, resolved) };
    let all: Mismatches =
        opencl.map(|has| (Api::OpenCl, has)).into_iter().chain(others.clone()).collect();
    if all.is_empty() {
        return None;
    }

    let differs = |api| others.iter().any(|(other, _)| *other == api);
    let renewed = login::renewed_environment(context, &scan.machine);
    let after_login = other_api_mismatches(renewed.as_ref().unwrap_or(shell), true, resolved);
    let login_helps = !is_launched && after_login != others;
    let run = "Start programs with `clsteer run`";
    let install = format!("Run `{} install`", sudo_clsteer());
    let (cause, mut advice) = if !is_installed {
        let again = if login_helps { ", and log in again" } else { "" };
        ("Programs do not get this yet, as clsteer is not installed", format!("{install}{again}."))
    } else if login_helps && ((!has_layer && differs(Api::Vulkan)) || !login::are_set_up()) {
        let cause = "Programs do not get this yet, as logins are not set up";
        (cause, format!("{install}, and log in again."))
    } else if login_helps {
        let now = login::command_for_this_shell(shell);
        (
            "Programs started from this shell do not get this yet",
            format!("Log in again, or run: {now}"),
        )
    } else if let Some(advice) = stale_override(shell, resolved).filter(|_| differs(Api::Hip)) {
        ("Programs started from this shell do not get this", advice)
    } else if !rules.concerns_gpus() && resolved.view.allocation.is_none() && !is_launched {
        let cause = "With no rule, only OpenCL is steered";
        (cause, format!("{run}, or make a rule with `clsteer hide` or `pin`."))
    } else {
        ("Programs started from this shell do not get this", format!("{run}."))
    };
    let no_hip_mask = login::plan(&scan.machine, rules, &context.env).no_hip_mask;
    if let Some(reason) = no_hip_mask.filter(|_| differs(Api::Hip) && !is_launched) {
        let why = login::explain(reason);
        advice += &format!("\n{why}. Use `clsteer run`, or repeat the edit with `--apis all`.");
    }
    Some(Explanation { sentence: format!("{cause}: {}.", summary(&all)), advice })
}

/// Compares what HIP, CUDA and Vulkan get in `env` with the plan. An API for which only its driver
/// can tell is left out.
fn other_api_mismatches(env: &Env, has_layer: bool, resolved: &Resolved) -> Mismatches {
    let Resolved { rules, scan, plan, .. } = resolved;
    let has_hooks = env_journal::set_by(env_journal::PRELOAD, env).is_some();
    let runs_layer = has_layer && env.get(graphics::ENABLE_LAYER) == Some(graphics::LAYER_ENABLED);
    let mismatch = |api| {
        let (planned, actual) = (plan.visible(api)?, scan.machine.visible_in(api, env, rules)?);
        match api {
            // Our own code in the program applies the plan.
            Api::Hip if has_hooks => None,
            Api::Vulkan if runs_layer => None,
            // We cannot tell the Vulkan loader's order.
            Api::Vulkan if actual.len() == planned.len() => {
                let is_ranked = rules.is_pinned() || !rules.put_first().is_empty();
                let is_moved = rules.steers(api) && is_ranked && actual.len() > 1;
                is_moved.then(|| "its loader's order".into())
            }
            _ if actual == planned => None,
            _ => Some(joined(actual.iter().map(|gpu| gpu_label(gpu, resolved)))),
        }
    };
    resolved.other_apis().filter_map(|api| Some((api, mismatch(api)?))).collect()
}

/// What OpenCL gets without clsteer, if that differs from the table: all of each driver's devices,
/// in its own order and under its own names.
fn opencl_mismatch(env: &Env, resolved: &Resolved) -> Option<String> {
    let Resolved { view, scan, .. } = resolved;
    let (mut labels, mut platforms) = (Vec::new(), 0);
    for platform in &view.platforms {
        let mut devices: Vec<&Device> =
            view.devices.iter().filter(|device| device.platform == platform.platform).collect();
        devices.sort_by_key(|device| device.ordinal);
        platforms += usize::from(!devices.is_empty());
        let has_address = devices.iter().all(|device| device.properties.address.is_some());
        let is_rocm =
            |device: &&Device| device.visibility_masks().contains(&amd::ROCR_VISIBLE_DEVICES);
        if !devices.iter().any(is_rocm) || !has_address || scan.machine.hardware.kfd.is_empty() {
            labels.extend(devices.into_iter().map(device_label));
            continue;
        }
        // The probe ran ROCr with our changes, so work out what it lists without them.
        let rocr_changes = &scan.machine.amd_runtime;
        for gpu in scan.machine.visible_to_rocm_opencl_in(env) {
            match devices.iter().find(|device| device.properties.address == Some(gpu.address)) {
                Some(device) if rocr_changes.isa_at(gpu.address).is_none() => {
                    labels.push(device_label(device))
                }
                Some(device) => labels.push(label(format!("#{}", device.index), gpu.foreign_isa)),
                None if rocr_changes.skips(gpu.address)
                    || rocr_changes.isa_at(gpu.address).is_some() =>
                {
                    labels.push(gpu_label(&gpu, resolved))
                }
                None => {}
            }
        }
    }
    let is_renamed = view.visible().any(|device| view.naming(device).name != device.reported.name);
    let is_skipped = |entry: &ProbeResult| entry.state == State::Skipped;
    let remark = if !view.skipped.is_empty() || resolved.entries().any(is_skipped) {
        ", and the skipped drivers' devices"
    } else if platforms > 1 {
        ", with the platforms in its loader's order"
    } else if !view.visible().map(device_label).eq(labels.iter().cloned()) {
        ""
    } else if is_renamed {
        ", under the driver's names"
    } else {
        return None;
    };
    Some(joined(labels.into_iter()) + remark)
}

/// The advice to remove the user's override, if it is compatible with no GPU that the rules give HIP.
fn stale_override(shell: &Env, Resolved { plan, scan, .. }: &Resolved) -> Option<String> {
    let name = amd::OVERRIDE;
    let asked = Isa::from_override(shell.get(name)?)?;
    let mut isas = plan.amd.hip.iter().filter_map(|&gpu| scan.machine.gpu_at(gpu)?.isa);
    if env_journal::set_by(name, shell).is_some()
        || isas.any(|own| asked.compat_with(own) != Compat::None)
    {
        return None;
    }
    let places = shell_files::places(&shell_files::find(shell, |found| found == name), name);
    let place = places.map_or("where it is set".into(), |places| format!("in {places}"));
    Some(format!("Remove {name} {place}.\nFor this shell: unset {name}"))
}

/// Joins the mismatches, as in `OpenCL and HIP have #1, #0; CUDA has no GPU`.
fn summary(all: &[(Api, String)]) -> String {
    let clause = |alike: &[(Api, String)]| {
        let apis: Vec<String> = alike.iter().map(|(api, _)| api.to_string()).collect();
        let verb = if alike.len() == 1 { "has" } else { "have" };
        format!("{} {verb} {}", apis.join(" and "), alike[0].1)
    };
    all.chunk_by(|a, b| a.1 == b.1).map(clause).collect::<Vec<_>>().join("; ")
}

fn device_label(device: &Device) -> String {
    let is_foreign = |isa: &Isa| device.properties.isa.is_some_and(|own| own != *isa);
    label(format!("#{}", device.index), device.compiles_for.filter(is_foreign))
}

fn gpu_label(gpu: &VisibleGpu, resolved: &Resolved) -> String {
    let listed = resolved.gpus.iter().find(|listed| listed.gpu.address == gpu.address);
    let index = listed.and_then(|listed| listed.properties.index);
    label(index.map_or(gpu.address.to_string(), |index| format!("#{index}")), gpu.foreign_isa)
}

fn label(name: String, foreign_isa: Option<Isa>) -> String {
    foreign_isa.map_or(name.clone(), |isa| format!("{name} (compiled as {isa})"))
}

fn joined(labels: impl Iterator<Item = String>) -> String {
    let list = labels.collect::<Vec<_>>().join(", ");
    if list.is_empty() { "no GPU".into() } else { list }
}
