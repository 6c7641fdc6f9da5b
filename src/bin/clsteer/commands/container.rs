//! `clsteer env --format docker` and `--format podman`

use std::io::IsTerminal;
use std::path::Path;

use clsteer::config::Api;
use clsteer::host::Variables;
use clsteer::inventory::Access;
use clsteer::plan::{Container, Machine};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Outlook;
use crate::render::container::{Engine, as_lines, flags, to_paste};
use crate::render::{output, warnings};
use crate::survey::Prober;

/// The engine starts whatever our status is. With no flag its container has no GPU.
pub fn print_flags(context: &Context, engine: Engine) -> Result {
    let mut rules = context.rules.clone();
    // A device file serves every API.
    rules.apis = rules.apis.map(|_| Api::ALL.into());
    let mut outlook = Outlook::new("".as_ref(), false, rules, &context.variables)?;
    // Podman is usually rootless, and under `sudo podman run $(…)` we cannot tell that it is not.
    let is_rootful = engine == Engine::Docker && is_docker_rootful(&context.variables);
    if engine == Engine::Docker {
        outlook.survey.machine = as_root_finds_it(outlook.survey.machine);
    }
    if outlook.survey.machine.gpus_of_cuda(&outlook.rules).is_none() {
        outlook.survey.machine.cuda = Prober::new(&context.variables)?.gpus_of_cuda()?;
    }
    let (listing, machine) = (outlook.listing(), &outlook.survey.machine);
    let container = Container::new(&listing.plan, machine, is_rootful);

    let flags = flags(engine, &container, machine.has_nvidias());
    let is_for_a_reader = std::io::stdout().is_terminal();
    output::print(if is_for_a_reader { to_paste(&flags) } else { as_lines(&flags) })?;

    warnings::about_indexes(&listing);
    warn_of_limits(&container, is_rootful);
    Failure::on_problems(&context.rules.problems)?;
    if listing.plan.cuda.is_none() {
        return Err(Failure::new(
            "the container gets none of NVIDIA's GPUs, as neither /proc/driver/nvidia nor NVIDIA's \
             driver tells their UUIDs. Check `nvidia-smi -L`",
        ));
    }
    if !container.has_gpus() {
        return Err(Failure::new("the container gets no GPU; see `clsteer list`"));
    }
    Ok(())
}

/// Whether `docker` is sure to reach a daemon that runs as root, and so gives each container a
/// device cgroup. Each daemon writes `docker.pid` into its runtime directory.
fn is_docker_rootful(variables: &Variables) -> bool {
    let has_daemon = |directory: &Path| directory.join("docker.pid").exists();
    has_daemon(&variables.sysfs().with_file_name("run"))
        && !variables.path("XDG_RUNTIME_DIR").is_some_and(has_daemon)
        && variables.path("DOCKER_HOST").is_none()
}

/// Docker's daemon hands over a device file that its caller may not open.
fn as_root_finds_it(machine: Machine) -> Machine {
    let mut hardware = machine.hardware.clone();
    let of_amd = hardware.kfd.iter_mut().map(|node| &mut node.access);
    let of_nvidia = hardware.nvidia.iter_mut().map(|gpu| &mut gpu.access);
    let of_others = hardware.pci.iter_mut().map(|device| &mut device.access);
    for access in of_amd.chain(of_nvidia).chain(of_others) {
        if *access == Some(Access::Denied) {
            *access = Some(Access::Allowed);
        }
    }
    machine.on(hardware)
}

fn warn_of_limits(container: &Container, has_device_cgroup: bool) {
    for gpu in &container.too_old {
        output::warn(match has_device_cgroup {
            true => format!(
                "{gpu} is left out, as ROCm 7 would show no GPU beside it; `--only {gpu}` gives a \
                 container that one"
            ),
            false => format!(
                "ROCm 7 shows no GPU beside {gpu}, and a rootless container cannot be kept from \
                 it. Use an image with an older ROCm, or Docker as root"
            ),
        });
    }
    if container.needs_node_overrides {
        output::warn("these GPUs get different ISAs, so the image needs ROCm 6.3 or later");
    }
}
