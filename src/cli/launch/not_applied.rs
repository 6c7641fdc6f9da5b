//! Where a program that is started here and now gets something else than the rules give.

use clsteer::config::Api;
use clsteer::gpu::{Compat, Isa};
use clsteer::opencl::Device;
use clsteer::policy::{amd, env_journal, graphics};
use clsteer::sys::Env;

use super::login;
use crate::context::Context;
use crate::probe::prober::{ProbeResult, State};
use crate::probe::resolved::{Resolved, Seen};
use crate::probe::shell_files;
use crate::sys::embedded;
use crate::sys::output::sudo_clsteer;

pub struct Shortfall {
    /// The first cause, and what programs have instead.
    pub sentence: String,
    pub advice: String,
}

pub fn find(context: &Context, resolved: &Resolved) -> Option<Shortfall> {
    let (Resolved { rules, scan, .. }, shell) = (resolved, &context.inherited);
    // Flags ask what `run` would give.
    if context.flags.steer() || rules.is_disabled {
        return None;
    }
    let is_installed = scan.setup.as_ref()?.installed;
    let is_by_command = env_journal::has_more_than_a_login(shell, context.boot.as_deref());
    // `run` and `env` bring their own manifest.
    let has_layer = is_by_command || embedded::installed_library().is_some();
    let in_others = |env: &Env, has_layer: bool| -> Vec<(Api, String)> {
        let instead = |api| Some((api, instead_in(api, env, has_layer, resolved)?));
        resolved.other_apis().filter_map(instead).collect()
    };
    let others = in_others(shell, has_layer);
    let in_opencl = if is_installed { None } else { instead_in_opencl(shell, resolved) };
    let all: Vec<_> =
        in_opencl.map(|has| (Api::OpenCl, has)).into_iter().chain(others.clone()).collect();
    if all.is_empty() {
        return None;
    }

    let renewed = login::renewed_environment(context, &scan.machine);
    let login_helps =
        !is_by_command && in_others(renewed.as_ref().unwrap_or(shell), true) != others;
    let hip_differs = others.iter().any(|(api, _)| *api == Api::Hip);
    let no_hip_mask = login::plan(&scan.machine, rules, &context.env).no_hip_mask;
    let lacks_layer = !has_layer && others.iter().any(|(api, _)| *api == Api::Vulkan);
    let run = "Start programs with `clsteer run`";
    let install = format!("Run `{} install`", sudo_clsteer());
    let (cause, mut advice) = if !is_installed {
        let again = if login_helps { ", and log in again" } else { "" };
        ("Programs do not get this yet, as clsteer is not installed", format!("{install}{again}."))
    } else if login_helps && (lacks_layer || !login::are_set_up()) {
        let cause = "Programs do not get this yet, as logins are not set up";
        (cause, format!("{install}, and log in again."))
    } else if login_helps {
        let now = login::command_for_this_shell(shell);
        ("Programs of this shell do not get this yet", format!("Log in again, or run: {now}"))
    } else if let Some(advice) = stale_override(shell, resolved).filter(|_| hip_differs) {
        ("Programs that are started from here do not get this", advice)
    } else if !rules.concerns_gpus() && resolved.view.allocation.is_none() && !is_by_command {
        let cause = "With no rule, only OpenCL is steered";
        (cause, format!("{run}, or make a rule with `clsteer hide` or `pin`."))
    } else {
        ("Programs that are started from here do not get this", format!("{run}."))
    };
    if let Some(reason) = no_hip_mask.filter(|_| hip_differs && !is_by_command) {
        let why = login::explain(reason);
        advice += &format!("\n{why}. Use `clsteer run`, or repeat the edit with `--apis all`.");
    }
    Some(Shortfall { sentence: format!("{cause}: {}.", summary(&all)), advice })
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
    Some(format!("Remove {name} {place}. For this shell: unset {name}"))
}

/// Such as `OpenCL and HIP have #1, #0; CUDA has no GPU`.
fn summary(all: &[(Api, String)]) -> String {
    let clause = |alike: &[(Api, String)]| {
        let apis: Vec<String> = alike.iter().map(|(api, _)| api.to_string()).collect();
        let verb = if alike.len() == 1 { "has" } else { "have" };
        format!("{} {verb} {}", apis.join(" and "), alike[0].1)
    };
    all.chunk_by(|a, b| a.1 == b.1).map(clause).collect::<Vec<_>>().join("; ")
}

/// `None` if the API has what the table shows, or if we cannot tell.
fn instead_in(api: Api, env: &Env, has_layer: bool, resolved: &Resolved) -> Option<String> {
    let Resolved { rules, scan, .. } = resolved;
    let planned = resolved.seen_in(api)?;
    let seen = Seen::by_variables(api, env, &scan.machine, rules)?;
    let obeys = match api {
        // `run` has preloaded our hooks, for what no variable can say.
        Api::Hip if env_journal::set_by(env_journal::PRELOAD, env).is_some() => true,
        Api::Vulkan
            if has_layer && env.get(graphics::ENABLE_LAYER) == Some(graphics::LAYER_ENABLED) =>
        {
            true
        }
        Api::Vulkan if seen.len() == planned.len() => {
            let is_ranked = rules.is_pinned() || !rules.put_first().is_empty();
            let is_moved = rules.steers(api) && is_ranked && seen.len() > 1;
            return is_moved.then(|| "its loader's order".into());
        }
        _ => seen == planned,
    };
    (!obeys).then(|| joined(seen.iter().map(|gpu| label_of_gpu(gpu, resolved))))
}

/// Without us each driver lists all its devices, in its own order and under its own names.
fn instead_in_opencl(env: &Env, resolved: &Resolved) -> Option<String> {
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
            labels.extend(devices.into_iter().map(label_of_device));
            continue;
        }
        // We have probed AMD's runtime as we would steer it.
        let start = &scan.machine.amd_runtime;
        for gpu in Seen::in_amds_opencl(env, &scan.machine) {
            match devices.iter().find(|device| device.properties.address == Some(gpu.address)) {
                Some(device) if start.isa_at(gpu.address).is_none() => {
                    labels.push(label_of_device(device))
                }
                Some(device) => labels.push(label(format!("#{}", device.index), gpu.foreign_isa)),
                None if start.skips(gpu.address) || start.isa_at(gpu.address).is_some() => {
                    labels.push(label_of_gpu(&gpu, resolved))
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
    } else if !view.visible().map(label_of_device).eq(labels.iter().cloned()) {
        ""
    } else if is_renamed {
        ", under the driver's names"
    } else {
        return None;
    };
    Some(joined(labels.into_iter()) + remark)
}

fn label_of_device(device: &Device) -> String {
    let is_foreign = |isa: &Isa| device.properties.isa.is_some_and(|own| own != *isa);
    label(format!("#{}", device.index), device.compiles_for.filter(is_foreign))
}

fn label_of_gpu(gpu: &Seen, resolved: &Resolved) -> String {
    let listed = resolved.gpus.iter().find(|listed| listed.gpu.address == gpu.address);
    let index = listed.and_then(|listed| listed.properties.index);
    label(index.map_or(gpu.address.to_string(), |index| format!("#{index}")), gpu.foreign_isa)
}

fn label(name: String, foreign_isa: Option<Isa>) -> String {
    foreign_isa.map_or(name.clone(), |isa| format!("{name} as {isa}"))
}

fn joined(labels: impl Iterator<Item = String>) -> String {
    let list = labels.collect::<Vec<_>>().join(", ");
    if list.is_empty() { "no GPU".into() } else { list }
}
