//! `clsteer env --format docker` and `--format podman`, which print the flags that give a container
//! its GPUs. The container has no clsteer, so only device files and environment variables steer it.

use std::io::IsTerminal;
use std::path::Path;

use crate::config::Api;
use crate::gpu::{Access, Gpu, PciAddress, RenderNode, addresses};
use crate::policy::nvidia::{self, CudaGpu};
use crate::policy::{AmdLists, IsaChange, Machine, Plan, RocrChanges, amd};
use crate::sys::{Env, EnvDiff};

use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::list;
use crate::cli::probe::prober::Prober;
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::output;

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Docker,
    Podman,
}

/// Prints the flags. The engine starts whatever our exit status is, and with no flag its container
/// has no GPU.
pub fn print_flags(context: &Context, engine: Engine) -> Result {
    let mut rules = context.rules.clone();
    // A device file serves every API.
    rules.apis = rules.apis.take().map(|_| Api::ALL.into());
    let mut scan = Resolved::for_program("".as_ref(), &rules, &context.env)?.scan;
    // Podman is usually rootless, and under `sudo podman run $(…)` we cannot tell that it is not.
    let is_rootful = engine == Engine::Docker && is_docker_rootful(&context.env);
    if engine == Engine::Docker {
        scan.machine = with_root_access(scan.machine);
    }
    if scan.machine.cuda_gpus(&rules).is_none() {
        scan.machine.cuda = Prober::new(&context.env)?.cuda_gpus()?;
    }
    let (resolved, machine) = (Resolved::new(&scan, &rules), &scan.machine);
    let container = Container::new(&resolved.plan, machine, is_rootful);

    let flags = flags(engine, &container, machine.has_nvidia_gpus());
    let is_terminal = std::io::stdout().is_terminal();
    output::print(if is_terminal { as_shell_line(&flags) } else { as_lines(&flags) })?;

    list::warn_of_bad_indexes(&resolved);
    warn_about_rocm_versions(&container, is_rootful);
    Failure::on_problems(&context.rules.problems)?;
    if resolved.plan.cuda.is_none() {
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

/// What a container is given.
struct Container {
    /// Whether it has an AMD GPU, and so needs `/dev/kfd`.
    needs_kfd: bool,
    /// The render nodes of its GPUs, except those that NVIDIA's driver runs.
    render_nodes: Vec<RenderNode>,
    cuda: Vec<CudaGpu>,
    /// Its environment variables, whose indexes count within the container's own GPUs.
    env: EnvDiff,
    /// GPUs beside which ROCm 7 shows no other. Under a device cgroup, these are visible ones that
    /// the container does not get. Without one, it has their render nodes.
    too_old: Vec<PciAddress>,
    /// Whether its GPUs get their ISAs only if the image has ROCm 6.3 or later.
    needs_node_overrides: bool,
}

impl Container {
    /// Applies the plan to a container. Without a device cgroup, ROCr needs the render node of
    /// every AMD GPU, so the container gets them all, and a visibility mask.
    fn new(plan: &Plan, host: &Machine, has_device_cgroup: bool) -> Self {
        // Nothing in there could keep a GPU from HIP alone, so OpenCL gets HIP's.
        let visible = plan.amd.hip.iter().filter_map(|&address| host.gpu_at(address));
        let (mut too_old, mut amd_gpus): (Vec<_>, Vec<_>) =
            visible.partition(|gpu| is_too_old(gpu));
        if amd_gpus.is_empty() {
            amd_gpus = std::mem::take(&mut too_old);
        }
        let usable = plan.usable.iter().filter_map(|&address| host.gpu_at(address));
        let others = usable.filter(|gpu| gpu.kfd_node.is_none() && !gpu.has_nvidia_driver());
        let mut opened = amd_gpus.clone();
        if !has_device_cgroup && !amd_gpus.is_empty() {
            opened = amd::numbered(&host.gpus);
            too_old = opened.clone();
            too_old.retain(|gpu| is_too_old(gpu) && !amd_gpus.iter().any(|gpu| is_too_old(gpu)));
        }
        let given = opened.iter().copied().chain(others);
        let cuda = plan.cuda.clone().unwrap_or_default();

        let listed = addresses(&amd_gpus);
        let inside = machine_inside(host, &addresses(&opened));
        let isa_change = |gpu: &&Gpu| {
            let given = plan.rocr_changes.isa_of(gpu, host);
            (given != gpu.isa).then_some(IsaChange { address: gpu.address, asked: None, given })
        };
        let inner_plan = Plan {
            amd: AmdLists { rocr: listed.clone(), opencl: listed.clone(), hip: listed },
            rocr_changes: RocrChanges {
                isas: amd_gpus.iter().filter_map(isa_change).collect(),
                ..RocrChanges::default()
            },
            // An engine keeps no order, so one that was chosen needs CUDA's variable.
            changes_cuda: cuda.len() > 1
                && (plan.changes_cuda || host.environment.has(nvidia::CUDA_VISIBLE_DEVICES)),
            cuda: Some(cuda.clone()),
            ..Plan::default()
        };
        Self {
            needs_kfd: !amd_gpus.is_empty(),
            render_nodes: given.filter_map(|gpu| gpu.render_node).collect(),
            cuda,
            env: inner_plan.env(&inside, &[Api::Hip, Api::Cuda].into()),
            too_old: addresses(&too_old),
            needs_node_overrides: inner_plan.needs_node_overrides(&inside),
        }
    }

    fn has_gpus(&self) -> bool {
        !self.render_nodes.is_empty() || !self.cuda.is_empty()
    }
}

/// Whether `docker` is sure to reach a daemon that runs as root, and so gives each container a
/// device cgroup. Each daemon writes `docker.pid` into its runtime directory.
fn is_docker_rootful(env: &Env) -> bool {
    let has_daemon = |directory: &Path| directory.join("docker.pid").exists();
    has_daemon(&env.sysfs().with_file_name("run"))
        && !env.path("XDG_RUNTIME_DIR").is_some_and(has_daemon)
        && env.path("DOCKER_HOST").is_none()
}

/// The machine as Docker's daemon sees it, which hands over device files that its caller may not
/// open.
fn with_root_access(machine: Machine) -> Machine {
    let mut hardware = machine.hardware.clone();
    let amd_gpus = hardware.kfd.iter_mut().map(|node| &mut node.access);
    let nvidia_gpus = hardware.nvidia.iter_mut().map(|gpu| &mut gpu.access);
    let pci_devices = hardware.pci.iter_mut().map(|device| &mut device.access);
    for access in amd_gpus.chain(nvidia_gpus).chain(pci_devices) {
        if *access == Some(Access::Denied) {
            *access = Some(Access::Allowed);
        }
    }
    machine.with_hardware(hardware)
}

fn warn_about_rocm_versions(container: &Container, has_device_cgroup: bool) {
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

/// Whether the chip is older than gfx9. ROCm 7.2 shows no GPU at all beside one, and we cannot know
/// the image's version.
fn is_too_old(gpu: &Gpu) -> bool {
    gpu.isa.is_some_and(|isa| isa.major < 9)
}

/// The machine as a container with these GPUs sees it. It inherits no environment variable, and
/// ROCr counts only the nodes that it can open.
fn machine_inside(host: &Machine, given: &[PciAddress]) -> Machine {
    let mut hardware = host.hardware.clone();
    for node in &mut hardware.kfd {
        if node.address.is_some_and(|address| !given.contains(&address)) {
            node.access = Some(Access::Withheld);
        }
    }
    Machine::new(hardware, &Env::default())
}

/// The flags for `docker run` or `podman run`. They hold only paths, numbers and ids, so a shell
/// that splits `$(…)` finds no space or pattern.
fn flags(engine: Engine, container: &Container, host_has_nvidia_gpus: bool) -> Vec<String> {
    let mut flags = Vec::new();
    flags.extend(container.needs_kfd.then(|| "--device=/dev/kfd".to_owned()));
    flags.extend(container.render_nodes.iter().map(|node| format!("--device={node}")));
    let ids = nvidia::mask_for(&container.cuda);
    match (engine, container.cuda.len()) {
        // CUDA's images ask for every GPU, and get them where NVIDIA's runtime is the default.
        (_, 0) if host_has_nvidia_gpus => flags.push("--env=NVIDIA_VISIBLE_DEVICES=void".into()),
        (_, 0) => {}
        (Engine::Docker, 1) => flags.push(format!("--gpus=device={ids}")),
        // Docker reads the value as CSV, so the quotes are for it. Of several flags one would count.
        (Engine::Docker, _) => flags.push(format!("--gpus=\"device={ids}\"")),
        (Engine::Podman, _) => {
            flags.extend(ids.split(',').map(|id| format!("--device=nvidia.com/gpu={id}")));
        }
    }
    let set = container.env.iter().filter_map(|(name, value)| Some((name, value?)));
    flags.extend(set.map(|(name, value)| format!("--env={name}={}", value.to_string_lossy())));
    flags
}

/// One unquoted flag per line, for `$(…)`. That removes no quote, and fish splits it only at the
/// ends of lines.
fn as_lines(flags: &[String]) -> String {
    flags.iter().map(|flag| format!("{flag}\n")).collect()
}

/// One line to paste, from which a shell reads the same words.
fn as_shell_line(flags: &[String]) -> String {
    let word = |flag: &String| if flag.contains('"') { output::quote(flag) } else { flag.clone() };
    flags.iter().map(word).collect::<Vec<_>>().join(" ") + "\n"
}
