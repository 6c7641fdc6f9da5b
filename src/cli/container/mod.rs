//! `clsteer env --format docker` and `--format podman`

use std::io::IsTerminal;
use std::path::Path;

use clsteer::config::Api;
use clsteer::gpu::{Access, Gpu, PciAddress, RenderNode, addresses};
use clsteer::policy::nvidia::{self, CudaGpu};
use clsteer::policy::{AmdLists, IsaChange, Machine, Plan, RocrChanges, amd};
use clsteer::sys::{Env, EnvDiff};

use crate::context::Context;
use crate::error::{Failure, Result};
use crate::list;
use crate::probe::prober::Prober;
use crate::probe::resolved::Resolved;
use crate::sys::output;

/// The engine starts whatever our status is. With no flag its container has no GPU.
pub fn print_flags(context: &Context, engine: Engine) -> Result {
    let mut rules = context.rules.clone();
    // A device file serves every API.
    rules.apis = rules.apis.take().map(|_| Api::ALL.into());
    let mut scan = Resolved::for_program("".as_ref(), &rules, &context.env)?.scan;
    // Podman is usually rootless, and under `sudo podman run $(…)` we cannot tell that it is not.
    let is_rootful = engine == Engine::Docker && is_docker_rootful(&context.env);
    if engine == Engine::Docker {
        scan.machine = as_root_finds_it(scan.machine);
    }
    if scan.machine.cuda_gpus(&rules).is_none() {
        scan.machine.cuda = Prober::new(&context.env)?.cuda_gpus()?;
    }
    let (resolved, machine) = (Resolved::new(&scan, &rules), &scan.machine);
    let container = Container::new(&resolved.plan, machine, is_rootful);

    let flags = flags(engine, &container, machine.has_nvidia_gpus());
    let is_for_a_reader = std::io::stdout().is_terminal();
    output::print(if is_for_a_reader { to_paste(&flags) } else { as_lines(&flags) })?;

    list::about_indexes(&resolved);
    warn_of_limits(&container, is_rootful);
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

/// Whether `docker` is sure to reach a daemon that runs as root, and so gives each container a
/// device cgroup. Each daemon writes `docker.pid` into its runtime directory.
fn is_docker_rootful(env: &Env) -> bool {
    let has_daemon = |directory: &Path| directory.join("docker.pid").exists();
    has_daemon(&env.sysfs().with_file_name("run"))
        && !env.path("XDG_RUNTIME_DIR").is_some_and(has_daemon)
        && env.path("DOCKER_HOST").is_none()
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
    machine.with_hardware(hardware)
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

// A plan, for a container that has no clsteer: device files and environment variables.

pub struct Container {
    /// Whether it needs `/dev/kfd`.
    pub has_amds: bool,
    /// Of every GPU that NVIDIA's driver does not run.
    pub render_nodes: Vec<RenderNode>,
    pub cuda: Vec<CudaGpu>,
    /// They count within the container's own GPUs.
    pub env: EnvDiff,
    /// GPUs beside which ROCm 7 shows no other. Under a device cgroup, these are visible ones that
    /// the container does not get. Without one, it has their render nodes.
    pub too_old: Vec<PciAddress>,
    /// Its GPUs get their ISAs only if the image has ROCm 6.3 or later.
    pub needs_node_overrides: bool,
}

impl Container {
    /// Without a device cgroup, AMD's runtime needs the render node of every AMD GPU, so the
    /// container gets them all, and a visibility mask.
    pub fn new(plan: &Plan, host: &Machine, has_device_cgroup: bool) -> Self {
        // Nothing in there could keep a GPU from HIP alone, so OpenCL gets HIP's.
        let visible = plan.amd.hip.iter().filter_map(|&address| host.gpu_at(address));
        let (mut too_old, mut of_amd): (Vec<_>, Vec<_>) = visible.partition(|gpu| is_too_old(gpu));
        if of_amd.is_empty() {
            of_amd = std::mem::take(&mut too_old);
        }
        let usable = plan.usable.iter().filter_map(|&address| host.gpu_at(address));
        let others = usable.filter(|gpu| gpu.kfd_node.is_none() && !gpu.has_nvidia_driver());
        let mut opened = of_amd.clone();
        if !has_device_cgroup && !of_amd.is_empty() {
            opened = amd::numbered(&host.gpus);
            too_old = opened.clone();
            too_old.retain(|gpu| is_too_old(gpu) && !of_amd.iter().any(|gpu| is_too_old(gpu)));
        }
        let given = opened.iter().copied().chain(others);
        let cuda = plan.cuda.clone().unwrap_or_default();

        let listed = addresses(&of_amd);
        let inside = seen_from_inside(host, &addresses(&opened));
        let isa_change = |gpu: &&Gpu| {
            let given = plan.rocr_changes.isa_of(gpu, host);
            (given != gpu.isa).then_some(IsaChange { address: gpu.address, asked: None, given })
        };
        let inner_plan = Plan {
            amd: AmdLists { rocr: listed.clone(), opencl: listed.clone(), hip: listed },
            rocr_changes: RocrChanges {
                isas: of_amd.iter().filter_map(isa_change).collect(),
                ..RocrChanges::default()
            },
            // An engine keeps no order, so one that was chosen needs CUDA's variable.
            changes_cuda: cuda.len() > 1
                && (plan.changes_cuda || host.environment.has(nvidia::CUDA_VISIBLE_DEVICES)),
            cuda: Some(cuda.clone()),
            ..Plan::default()
        };
        Self {
            has_amds: !of_amd.is_empty(),
            render_nodes: given.filter_map(|gpu| gpu.render_node).collect(),
            cuda,
            env: inner_plan.env(&inside, &[Api::Hip, Api::Cuda].into()),
            too_old: addresses(&too_old),
            needs_node_overrides: inner_plan.needs_node_overrides(&inside),
        }
    }

    pub fn has_gpus(&self) -> bool {
        !self.render_nodes.is_empty() || !self.cuda.is_empty()
    }
}

/// ROCm 7.2 shows no GPU at all beside such a chip, and we cannot know the image's version.
fn is_too_old(gpu: &Gpu) -> bool {
    gpu.isa.is_some_and(|isa| isa.major < 9)
}

/// A container inherits no variable, and AMD's runtime counts only the nodes that it can open.
fn seen_from_inside(host: &Machine, given: &[PciAddress]) -> Machine {
    let mut hardware = host.hardware.clone();
    for node in &mut hardware.kfd {
        if node.address.is_some_and(|address| !given.contains(&address)) {
            node.access = Some(Access::Withheld);
        }
    }
    Machine::new(hardware, &Env::default())
}

// The flags of `docker run` and `podman run`.
//
// They hold only paths, numbers and ids, so a shell that splits `$(…)` finds no space or pattern.

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Docker,
    Podman,
}

pub fn flags(engine: Engine, container: &Container, host_has_nvidias: bool) -> Vec<String> {
    let mut flags = Vec::new();
    flags.extend(container.has_amds.then(|| "--device=/dev/kfd".to_owned()));
    flags.extend(container.render_nodes.iter().map(|node| format!("--device={node}")));
    let ids = nvidia::mask_for(&container.cuda);
    match (engine, container.cuda.len()) {
        // CUDA's images ask for every GPU, and get them where NVIDIA's runtime is the default.
        (_, 0) if host_has_nvidias => flags.push("--env=NVIDIA_VISIBLE_DEVICES=void".into()),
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

/// For `$(…)`, which removes no quote. fish splits it only at the ends of lines.
pub fn as_lines(flags: &[String]) -> String {
    flags.iter().map(|flag| format!("{flag}\n")).collect()
}

/// One line, from which a shell reads the same words.
pub fn to_paste(flags: &[String]) -> String {
    let word = |flag: &String| if flag.contains('"') { output::quote(flag) } else { flag.clone() };
    flags.iter().map(word).collect::<Vec<_>>().join(" ") + "\n"
}
