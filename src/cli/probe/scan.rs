//! Scans a machine: its GPUs, its OpenCL drivers, and what those report. A scan can be stored as a
//! machine file, which `report` writes and `--machine` reads.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::path::Path;

use crate::config::{Api, Apis, Rules};
use crate::gpu::{Detail, Hardware, addresses};
use crate::opencl::ReportedPlatform;
use crate::opencl::identify::{add_driver_info, read_machine, read_model_names};
use crate::opencl::loader::Loader;
use crate::opencl::vendors::{self, Registration, SONAME};
use crate::policy::{AmdLists, Machine, Plan, RocrChanges, amd, env, nvidia};
use crate::sys::text::decode;
use crate::sys::{Env, fs};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::prober::{ProbeResult, Prober, State};
use super::sources::{self, Sources, is_amd};
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::sys::fs::parse;
use crate::cli::sys::libraries;

/// The version of the machine file's format.
const VERSION: u32 = 1;

/// A machine, what OpenCL's drivers report about it, and how they are set up.
///
/// `S` is the `[setup]` table of its machine file, which `doctor` extends.
#[derive(Clone)]
pub struct Scan<S = DriverSetup> {
    pub machine: Machine,
    /// Whether OpenCL's drivers were started. If not, there are no platforms, and
    /// the machine is as the kernel alone shows it.
    pub has_asked_drivers: bool,
    pub platforms: Vec<ReportedPlatform>,
    /// `None` if no driver was started, or if a machine file that was written by hand lacks it.
    pub setup: Option<S>,
}

/// How OpenCL's loader and drivers are set up. This is the `[setup]` table of a machine file, so a
/// key may be added but never renamed.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DriverSetup {
    /// The loader will start clsteer.
    pub installed: bool,
    /// The loader initialises ROCr before it loads clsteer, so ROCr cannot be steered.
    #[serde(rename = "too_late", skip_serializing_if = "std::ops::Not::not")]
    pub rocr_starts_first: bool,
    /// Which of HIP, CUDA and Vulkan are installed.
    #[serde(skip_serializing_if = "Apis::is_empty")]
    pub other_apis: Apis,
    /// Diverted `.icd` files that nothing reads any more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub orphans: Vec<String>,
    /// Whether ROCr reads `HSA_OVERRIDE_GFX_VERSION_<n>`, if we could tell.
    pub has_node_overrides: Option<bool>,
    /// `None` if there is no `libOpenCL.so.1`, or if we did not need to look.
    pub loader: Option<Loader>,
    pub conflict: Option<Conflict>,
    /// The result of each registered driver.
    #[serde(rename = "icd", skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<ProbeResult>,
}

/// Drivers that each work alone, but fail in one process.
#[derive(Clone, Serialize, Deserialize)]
pub struct Conflict {
    pub libraries: Vec<String>,
    pub detail: String,
}

impl Conflict {
    /// What is wrong, in a sentence without its full stop.
    pub fn trouble(&self) -> String {
        let Self { libraries, detail } = self;
        format!("{} each work alone, but fail in one process: {detail}", libraries.join(" and "))
    }
}

impl Scan {
    pub fn without_drivers(machine: Machine) -> Self {
        Self { machine, has_asked_drivers: false, platforms: Vec::new(), setup: None }
    }

    /// What a steered program would find on this machine.
    pub fn current(Context { rules, env, .. }: &Context) -> Result<Self> {
        let mut scan = scan(&Sources::for_programs(env), rules, env)?;
        probe_cuda_order(&mut scan.machine, rules, env)?;
        probe_runtimes(&mut scan.machine, rules, env)?;
        Ok(scan)
    }
}

impl<S: Borrow<DriverSetup>> Scan<S> {
    /// A copy without what `S` adds to [`DriverSetup`].
    pub fn to_basic(&self) -> Scan {
        Scan {
            machine: self.machine.clone(),
            has_asked_drivers: self.has_asked_drivers,
            platforms: self.platforms.clone(),
            setup: self.setup.as_ref().map(|setup| setup.borrow().clone()),
        }
    }
}

impl<S: Serialize + DeserializeOwned> Scan<S> {
    /// Reads a machine file.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path, 16 * 1024)
            .map_err(|error| Failure::usage(format!("cannot read {}: {error}", path.display())))?;
        let text = decode(&bytes);
        // Each part is parsed alone, as an error in what serde flattens has no line number.
        let _: OpenClPart<DriverSetup> = parse(path, &text, VERSION)?;
        let OpenClPart { platforms, setup } = parse(path, &text, VERSION)?;
        let machine: Machine = parse(path, &text, VERSION)?;
        let mut machine = machine.with_hardware(parse(path, &text, VERSION)?);
        if machine.hardware.models.is_empty() {
            read_model_names(&mut machine, &platforms);
        }
        add_driver_info(&mut machine, &platforms);
        Ok(Self { machine, has_asked_drivers: true, platforms, setup })
    }

    /// The text of its machine file.
    pub fn to_text(&self) -> Result<String> {
        let Self { machine, platforms, setup, .. } = self;
        let hardware = &machine.hardware;
        let document = Document { version: VERSION, machine, platforms, hardware, setup };
        toml::to_string(&document).map_err(Failure::new)
    }
}

/// Scans with the drivers of these sources. Those that `rules` skip are not loaded.
pub fn scan(sources: &Sources, rules: &Rules, env: &Env) -> Result<Scan> {
    let (scan, setup, _) = scan_drivers(sources, rules, env)?;
    Ok(Scan { setup: Some(setup), ..scan })
}

/// Scans only the kernel's GPUs, and starts no driver.
pub fn scan_kernel(rules: &Rules, env: &Env) -> Scan {
    let detail = if rules.needs_models() { Detail::WithNames } else { Detail::WithUuids };
    Scan::without_drivers(read_machine(&[], env, detail))
}

/// The parts of [`scan`], for a caller that adds to the setup: the scan without one, the setup, and
/// the prober that started the drivers.
pub fn scan_drivers<S>(
    sources: &Sources,
    rules: &Rules,
    env: &Env,
) -> Result<(Scan<S>, DriverSetup, Prober)> {
    let mut prober = Prober::new(env)?;
    let registered = vendors::in_sources(&sources.loaders);
    let mut exclusive = vendors::in_exclusive_sources(&sources.exclusive);
    exclusive.retain(|found| !found.file.as_deref().is_some_and(sources::is_dangling_diversion));
    let mut setup = DriverSetup { orphans: sources.orphans(), ..DriverSetup::default() };
    let loader_has_amd = registered.iter().filter_map(Registration::library).any(is_amd);
    if loader_has_amd || !env.paths("OCL_ICD_FILENAMES").is_empty() {
        setup.loader = prober.loader()?;
    }
    if let (Some(loader), true) = (&setup.loader, loader_has_amd) {
        setup.rocr_starts_first = starts_rocr_first(loader, sources, env);
    }
    if !setup.rocr_starts_first {
        prober = prober.steered(rules);
    }

    let mut libraries: Vec<&Path> =
        registered.iter().chain(&exclusive).filter_map(Registration::library).collect();
    libraries.retain(|library| rules.skips_library(&library.to_string_lossy()).is_none());
    libraries.sort();
    libraries.dedup();
    let results: BTreeMap<&Path, ProbeResult> =
        libraries.iter().copied().zip(prober.each_alone(&libraries)?).collect();

    let mut platforms = Vec::new();
    for (registrations, is_exclusive) in [(&registered, false), (&exclusive, true)] {
        for found in registrations {
            let result = found.library().and_then(|library| results.get(library));
            let entry = result.cloned().unwrap_or(ProbeResult::failed(State::Skipped, ""));
            let mut entry = entry.for_registration(found, is_exclusive);
            // The dynamic linker does not look in the directories of 32-bit libraries.
            let is_missing = entry.missing_file() == Some(&entry.library);
            if is_missing && libraries::for_32_bits(entry.library.as_ref(), env).is_some() {
                entry = ProbeResult { state: State::OtherClass, detail: String::new(), ..entry };
            }
            let is_new = setup.entries.iter().all(|earlier| earlier.resolved != entry.resolved);
            if is_new {
                platforms.extend(entry.info.platforms.iter().cloned());
            }
            setup.entries.push(entry);
        }
    }
    let is_registered = |entry: &ProbeResult| entry.state == State::Clsteer && !entry.exclusive;
    setup.installed = sources.has_layer || setup.entries.iter().any(is_registered);
    setup.has_node_overrides = results.values().find_map(|result| result.info.has_node_overrides);
    let mut machine = read_machine(&platforms, env, Detail::WithNames);
    machine.has_node_overrides = setup.has_node_overrides;
    machine.amd_runtime =
        results.into_values().find_map(|result| result.info.amd_runtime).unwrap_or_default();
    Ok((Scan { machine, has_asked_drivers: true, platforms, setup: None }, setup, prober))
}

/// Whether the loader initialises ROCr before it loads clsteer. ocl-icd loads every library before
/// it starts any. Other loaders start each at once, and every loader loads its layers last.
fn starts_rocr_first(loader: &Loader, sources: &Sources, env: &Env) -> bool {
    let libraries = loader.libraries(env);
    match libraries.iter().position(|library| library.ends_with(SONAME)) {
        Some(ours) => !loader.is_ocl_icd && libraries[..ours].iter().any(|library| is_amd(library)),
        None => sources.has_layer,
    }
}

/// Asks ROCr and CUDA what the kernel cannot tell. Each question costs a child process, and some a
/// driver's start, so it is asked only where the answer changes a plan.
pub fn probe_runtimes(machine: &mut Machine, rules: &Rules, env: &Env) -> Result {
    let may_change_cuda =
        rules.concerns_gpus() || rules.apis.is_some() || env::job_id(env).is_some();
    let limits_vulkan = rules.steers(Api::Vulkan) && env.has(nvidia::CUDA_VISIBLE_DEVICES);
    let needs_cuda = (rules.steers(Api::Cuda) && may_change_cuda)
        || (limits_vulkan && machine.has_nvidia_gpus());
    if needs_cuda && machine.cuda_gpus(rules).is_none() {
        machine.cuda = Prober::new(env)?.cuda_gpus()?;
    }
    probe_node_overrides(machine, rules, env)?;
    probe_unsupported_gpus(machine, rules, env)
}

/// Asks CUDA for its GPUs if their order is unknown. `list` shows that order where no rule sets one.
fn probe_cuda_order(machine: &mut Machine, rules: &Rules, env: &Env) -> Result {
    let count = machine.gpus.iter().filter(|gpu| gpu.has_nvidia_driver()).count();
    let is_known = nvidia::is_in_address_order(count, env) && machine.cuda_gpus(rules).is_some();
    if rules.steers(Api::Cuda) && machine.cuda.is_none() && !is_known {
        machine.cuda = Prober::new(env)?.cuda_gpus()?;
    }
    Ok(())
}

/// Finds out whether ROCr reads `HSA_OVERRIDE_GFX_VERSION_<n>`, if the ISAs that the GPUs can be
/// given depend on that.
pub fn probe_node_overrides(machine: &mut Machine, rules: &Rules, env: &Env) -> Result {
    let changes = RocrChanges::new(machine, rules);
    if !rules.steers(Api::Hip) || machine.has_node_overrides.is_some() || changes.isas.is_empty() {
        return Ok(());
    }
    let without = Machine { has_node_overrides: Some(false), ..machine.clone() };
    if changes != RocrChanges::new(&without, rules)
        || Plan::new(machine, rules, None).needs_node_overrides(machine)
    {
        machine.has_node_overrides = Prober::new(env)?.has_node_overrides()?;
    }
    Ok(())
}

/// Finds the GPUs that ROCr ignores as unsupported. The indexes in the user's visibility masks for
/// HIP and OpenCL do not count those, so we must know of them before we renumber the masks.
fn probe_unsupported_gpus(machine: &mut Machine, rules: &Rules, env: &Env) -> Result {
    let gpus = machine.rocr_gpus();
    let has_indexes = amd::hip_mask_name(env).is_some() || env.has(amd::GPU_DEVICE_ORDINAL);
    let are_alike = gpus.iter().all(|gpu| gpu.isa == gpus[0].isa);
    if !rules.steers(Api::Hip) || !has_indexes || are_alike {
        return Ok(());
    }
    let plan = Plan::new(machine, rules, None);
    let is_unchanged = plan.amd.hip == AmdLists::unsteered(machine).hip && !rules.concerns_gpus();
    if is_unchanged {
        return Ok(());
    }
    if let Some(supported) = Prober::new(env)?.rocr_gpus()? {
        let mut dropped = addresses(&gpus);
        // Another ISA may bring such a chip back.
        dropped.retain(|&gpu| !supported.contains(&gpu) && plan.rocr_changes.isa_at(gpu).is_none());
        machine.dropped_by_amd = dropped;
    }
    Ok(())
}

/// A machine file, for writing.
#[derive(Serialize)]
struct Document<'a, S> {
    version: u32,
    #[serde(flatten)]
    machine: &'a Machine,
    #[serde(rename = "platform", skip_serializing_if = "<[_]>::is_empty")]
    platforms: &'a [ReportedPlatform],
    #[serde(flatten)]
    hardware: &'a Hardware,
    setup: &'a Option<S>,
}

/// The parts of a machine file that come from OpenCL's drivers, for reading.
#[derive(Deserialize)]
struct OpenClPart<S> {
    #[serde(rename = "platform", default)]
    platforms: Vec<ReportedPlatform>,
    setup: Option<S>,
}
