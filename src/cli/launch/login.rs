//! The environment variables that a login exports, and what an edit of the rules means for them.
//!
//! This reads the host. [`Login`] decides what to export.

use std::path::Path;

use crate::config::{Api, ConfigLayer, Rules};
use crate::gpu::{Access, Detail, Gpu, Hardware, names};
use crate::policy::env::{self, driver_env};
use crate::policy::env_journal::{self, SetBy};
use crate::policy::login::{self, Login, NoMask};
use crate::policy::{Machine, Plan, amd, graphics, nvidia};
use crate::sys::{Env, EnvDiff, Program};

use crate::cli::context::Context;
use crate::cli::error::Result;
use crate::cli::probe::prober::Prober;
use crate::cli::probe::scan;
use crate::cli::probe::shell_files::{self, Assignment};
use crate::cli::sys::output::{self, sudo_clsteer};

/// The script through which logins call `clsteer env --login`. Its name sorts last, so that it sees
/// the variables that the other scripts set.
pub const PROFILE_SCRIPT: &str = "/etc/profile.d/zz-clsteer.sh";

/// The timeout of a probe, in seconds. A library that hangs as it is loaded must not hold a login
/// up.
const PROBE_TIMEOUT: &str = "3";

/// Slurm's and PBS's commands for submitting a job.
const SUBMIT_COMMANDS: [&str; 2] = ["sbatch", "qsub"];
/// Flux's configuration, by which we recognise that scheduler. Other programs are called `flux`
/// too.
const FLUX_CONFIG: &str = "/etc/flux";

/// What a login with this environment exports now.
pub fn env(rules: &Rules, inherited: &Env) -> EnvDiff {
    let machine = match login::may_steer_hip_or_cuda(rules, inherited) {
        true => read_machine(rules, inherited),
        false => Machine::new(Hardware::default(), inherited),
    };
    plan(&machine, rules, inherited).changes
}

/// What a login on this host exports, for a machine that has been read already.
pub fn plan(machine: &Machine, rules: &Rules, env: &Env) -> Login {
    Login::new(machine, rules, is_submit_host(env))
}

/// The command that gives a running shell the environment of a login.
pub fn command_for_this_shell(env: &Env) -> &'static str {
    match env.path("SHELL") {
        Some(shell) if shell.ends_with("fish") => "clsteer env --login --format fish | source",
        _ => "eval \"$(clsteer env --login)\"",
    }
}

/// Whether jobs can be submitted to a scheduler from this host.
pub fn is_submit_host(env: &Env) -> bool {
    let is_on_path = |command: &&str| which::which_in(command, env.raw("PATH"), "/").is_ok();
    SUBMIT_COMMANDS.iter().any(is_on_path) || Path::new(FLUX_CONFIG).exists()
}

/// Whether this system's logins call `clsteer env --login`.
pub fn are_set_up() -> bool {
    Path::new(PROFILE_SCRIPT).exists()
}

/// This environment with a new login's exports in place of the last one's. `None` if they are the
/// same, and under `run` or `env`, whose environment a login leaves alone.
pub fn renewed_environment(context: &Context, machine: &Machine) -> Option<Env> {
    let Context { inherited, env, boot, .. } = context;
    if env_journal::has_more_than_a_login(inherited, boot.as_deref()) {
        return None;
    }
    // A login is for all programs, so no `[[app]]` block counts in it.
    let mut for_all = env.clone();
    for_all.remove("CLSTEER_APP");
    let rules = Rules::load(ConfigLayer::default(), &for_all, Program::default);
    let for_drivers = |env: &Env| {
        let mut picked = driver_env(env);
        picked.remove(env::RECORD);
        picked
    };
    let present = for_drivers(inherited);
    // The user's own variables will be set again, and nothing tells whether before the login's
    // exports or after them.
    let renew = |(is_override_later, is_rest_later)| {
        let (mut at_login, mut own) = (env.clone(), EnvDiff::default());
        for (name, value) in present.untrusted() {
            if env_journal::set_by(name, inherited).is_none() {
                own.set(name, value);
                let is_override = name.starts_with(amd::OVERRIDE);
                if (is_override && is_override_later) || (!is_override && is_rest_later) {
                    at_login.remove(name);
                }
            }
        }
        let machine = machine.with_env(&at_login);
        let exports = plan(&machine, &rules, &at_login).changes;
        let exports = env_journal::recorded(exports, SetBy::Login, &at_login, boot.as_deref());
        at_login.with(&exports).with(&own)
    };
    // Return the first case, in which a login has the least effect.
    let all = [(true, false), (true, true), (false, false), (false, true)].map(renew);
    all.iter().all(|renewed| for_drivers(renewed) != present).then(|| all[0].clone())
}

/// A sentence, without its full stop, that says why a login leaves HIP as it is.
pub fn explain(reason: NoMask) -> &'static str {
    match reason {
        NoMask::WouldRenumber => {
            "A login does not renumber AMD's GPUs for HIP, as indexes in scripts and in ollama \
             would then name other GPUs"
        }
        NoMask::NoGpuLeft => {
            "A login does not hide every AMD GPU from HIP, as a card that is plugged in later \
             would not work"
        }
        NoMask::SubmitHost => {
            "A login exports no visibility mask on this host, as jobs would carry it to other \
             machines"
        }
        NoMask::UsersOwnMask => "A login leaves your own visibility mask for HIP as it is",
    }
}

/// If an edit changes what a login exports, says when it takes effect. `rules` are the new ones,
/// and `context` has the old.
pub fn report_edit(context: &Context, rules: &Rules) -> Result {
    let machine = &scan::scan_kernel(rules, &context.env).machine;
    let Login { changes: exports, no_hip_mask } = plan(machine, rules, &context.env);
    let earlier = plan(machine, &context.rules, &context.env);
    let mut before = earlier.changes;
    // Once the layer is enabled, it follows each edit by itself.
    let enables_layer =
        exports.touches(graphics::ENABLE_LAYER) && !before.touches(graphics::ENABLE_LAYER);
    let mut after = exports;
    before.unset(graphics::ENABLE_LAYER);
    after.unset(graphics::ENABLE_LAYER);
    let now = command_for_this_shell(&context.env);
    let [new, old] = [rules, &context.rules].map(|rules| Plan::new(machine, rules, None));
    let misses_cuda = rules.steers(Api::Cuda)
        && new.changes_cuda
        && new.cuda != old.cuda
        && !after.touches(nvidia::CUDA_VISIBLE_DEVICES);
    if context.flags.app.is_some() {
        if after != before || no_hip_mask != earlier.no_hip_mask || misses_cuda {
            output::print_line(
                "In HIP and CUDA, a program's own rules apply only under `clsteer run`",
            )?;
        }
        if enables_layer && are_set_up() {
            output::print_line(format!(
                "In Vulkan this applies from your next login; in this shell: {now}"
            ))?;
        }
        return Ok(());
    }
    let offer_run = |why: &str, api: &str| {
        output::print_line(format!(
            "{why}. Start {api} programs with `clsteer run`, or repeat this edit with `--apis all`"
        ))
    };
    let is_news = no_hip_mask != earlier.no_hip_mask || new.amd.hip != old.amd.hip;
    if let Some(reason) = no_hip_mask.filter(|_| is_news) {
        offer_run(explain(reason), "HIP")?;
    }
    if misses_cuda && is_submit_host(&context.env) {
        offer_run(explain(NoMask::SubmitHost), "CUDA")?;
    } else if misses_cuda && new.cuda.is_some_and(|gpus| gpus.is_empty()) {
        let why = "A login does not hide every NVIDIA GPU from CUDA, as a card that is plugged in \
                   later would not work";
        offer_run(why, "CUDA")?;
    }
    let lead = match (after != before, enables_layer) {
        (true, _) if no_hip_mask.is_some() => "The rest applies",
        (true, true) => "In Vulkan compute, HIP and CUDA this applies",
        (true, false) => "In HIP and CUDA this applies",
        (false, true) => "In Vulkan compute this applies",
        (false, false) => return Ok(()),
    };
    if are_set_up() {
        output::print_line(format!("{lead} from your next login; in this shell: {now}"))?;
    } else {
        output::print_line(format!(
            "{lead} only under `clsteer run` until `{} install` sets up logins; in this \
             shell: {now}",
            sudo_clsteer()
        ))?;
    }
    let gpus = context.gpus();
    let clashing = shell_files::find(&context.env, |name| clashes(name, &after, &gpus));
    for Assignment { name, file, line } in clashing {
        output::warn(format!(
            "{file}:{line} sets {name}, which can conflict with what a login now exports; run \
             `clsteer doctor` after your next login"
        ));
    }
    Ok(())
}

/// Reads the machine without waking a GPU, unless the login may export a mask for it.
fn read_machine(rules: &Rules, inherited: &Env) -> Machine {
    let mut hardware = Hardware::read(inherited.sysfs(), Detail::Quick);
    if rules.needs_models() {
        hardware.models = names::names_for(&hardware.ids());
    }
    let mut machine = Machine::new(assume_access(hardware), inherited);
    if login::needs_nvidia_uuids(&machine, rules) {
        let hardware = scan::scan_kernel(rules, inherited).machine.hardware;
        machine = machine.with_hardware(assume_access(hardware));
    }

    // If the probe gives no answer, a recent ROCr is assumed.
    let mut for_probe = inherited.clone();
    for_probe.set("CLSTEER_PROBE_TIMEOUT", PROBE_TIMEOUT);
    if rules.apis.is_some() {
        let _ = scan::probe_node_overrides(&mut machine, rules, &for_probe);
    } else if !rules.isa_rules().is_empty()
        && !login::ruled_isas(&Plan::new(&machine, rules, None), &machine, rules).is_empty()
    {
        let answer = Prober::new(&for_probe).and_then(|prober| prober.has_node_overrides());
        machine.has_node_overrides = answer.ok().flatten();
    }
    machine
}

/// Counts every device file as accessible, as a seat's user is given them only as the desktop starts.
fn assume_access(mut hardware: Hardware) -> Hardware {
    let nvidia = hardware.nvidia.iter_mut().map(|gpu| &mut gpu.access);
    let pci = hardware.pci.iter_mut().map(|device| &mut device.access);
    let kfd = hardware.kfd.iter_mut().map(|node| &mut node.access);
    for access in nvidia.chain(pci).chain(kfd) {
        access.take_if(|access| *access == Access::Denied);
    }
    hardware
}

/// Whether a variable would replace one of ours, or count within our `ROCR_VISIBLE_DEVICES` and so
/// name other GPUs.
fn clashes(name: &str, exports: &EnvDiff, gpus: &[Gpu]) -> bool {
    exports.touches(name)
        || (exports.touches(amd::ROCR_VISIBLE_DEVICES)
            && amd::api_masks(gpus).any(|mask| mask == name))
}
