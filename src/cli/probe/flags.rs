//! Replaces model words and indexes in the flags by selectors. Starting OpenCL's drivers for that
//! doubles a program's start-up time, so they are asked only where nothing else can tell.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::path::Path;

use crate::config::selector::split_list;
use crate::config::{Driver, Family, Origin, ParseError, Problem, Rules};
use crate::gpu::{Detail, Gpu, Isa, Kind, PciAddress};
use crate::opencl::identify::read_machine;
use crate::opencl::vendors::{self, Registration};
use crate::policy::{Machine, RocrChanges};
use crate::sys::Env;
use crate::sys::text::decimal;

use super::model_words::{self, may_be_words};
use super::resolved::Resolved;
use super::scan::{self, Scan};
use super::sources::Sources;
use crate::cli::args::{Command, Flags};
use crate::cli::context::Context;
use crate::cli::error::Result;
use crate::cli::sys::process::executable;

/// The chips that AMD's OpenCL lists in every release from ROCm 5.7 on, by the start of their ISA.
const ALWAYS_LISTED: [&str; 6] = ["gfx900", "gfx906", "gfx908", "gfx90a", "gfx103", "gfx110"];

/// Rewrites the flags of `list`, `run` and `env`, and reads the rules again. An item that names
/// nothing stays, and so gets the error of any other selector.
pub fn resolve(context: &mut Context, command: &Command) -> Result {
    let Flags { only, hide, show, order, .. } = &context.flags;
    let has_words = items(&[only, hide, show]).any(|item| may_be_words(item, 0));
    let has_index = items(&[only, hide, show, order]).any(|item| decimal::<usize>(item).is_some());
    if !has_words && !has_index {
        return Ok(());
    }
    let (Context { rules, env, .. }, mut flags) = (&*context, context.flags.clone());
    let program = match command {
        Command::Run { command, .. } => Some(executable(&command[0])),
        Command::Env { .. } => Some(executable("python3".as_ref())),
        _ => None,
    };
    let sources = LazyCell::new(|| match &program {
        Some(program) => Sources::for_run(env).with_wheels(program, env),
        None => Sources::for_programs(env),
    });
    // `list` starts the drivers anyway.
    let detail = if has_words { Detail::WithNames } else { Detail::WithUuids };
    let machine = program.as_ref().map(|_| read_machine(&[], env, detail));
    let drivers = LazyCell::new(|| registered_drivers(&sources, rules));
    let by_kernel = |item: &str, is_for_whole_gpu: bool| {
        let machine = machine.as_ref()?;
        if may_be_words(item, 0) {
            let found = model_words::find_by_kernel(item, &machine.gpus)?;
            return Some(found.iter().map(PciAddress::to_string).collect::<Vec<_>>().join(","));
        }
        let index = decimal(item).filter(|_| rules.steers_other_apis())?;
        let address = gpu_at_index(index, machine, &drivers, rules, env)?;
        let takes_all_devices = is_for_whole_gpu || drivers.len() <= 1;
        Some(format!("{address}{}", if takes_all_devices { "" } else { " not duplicate" }))
    };
    for list in [&mut flags.only, &mut flags.show, &mut flags.order] {
        replace_items(list, |item| by_kernel(item, false));
    }
    replace_items(&mut flags.hide, |item| by_kernel(item, true));

    let mut problems = Vec::new();
    if items(&[&flags.only, &flags.hide, &flags.show]).any(|item| may_be_words(item, 0)) {
        let scan = match command {
            Command::List { machine: Some(file), .. } => Scan::read(file)?,
            _ => scan::scan(&sources, rules, env)?,
        };
        let resolved = Resolved::new(&scan, rules);
        for (name, list) in
            [("--only", &mut flags.only), ("--hide", &mut flags.hide), ("--show", &mut flags.show)]
        {
            replace_items(list, |item| {
                let problem = |error| problems.push(Problem::new(Origin::Named(name), error));
                by_drivers(item, &resolved).map_err(problem).ok()?
            });
        }
    }
    context.machine.set(machine.filter(|_| has_words || !context.rules.needs_models()));
    context.flags = flags;
    context.rules = context.read_rules();
    if !problems.is_empty() {
        context.rules.problems = problems;
    }
    Ok(())
}

fn items<'a>(lists: &[&'a Vec<String>]) -> impl Iterator<Item = &'a str> {
    lists.iter().copied().flatten().flat_map(|value| split_list(value))
}

fn replace_items(list: &mut [String], mut replacement: impl FnMut(&str) -> Option<String>) {
    for value in list {
        let items = split_list(value).map(|item| replacement(item).unwrap_or(item.to_owned()));
        let items: Vec<String> = items.collect();
        if !items.is_empty() {
            *value = items.join(",");
        }
    }
}

/// The list of selectors for an item of words. `None` if it names no model.
fn by_drivers(item: &str, resolved: &Resolved) -> std::result::Result<Option<String>, ParseError> {
    let mut texts = Vec::new();
    for properties in model_words::find(item, resolved)? {
        texts.push(model_words::selector_for(properties)?.to_string());
    }
    Ok((!texts.is_empty()).then(|| texts.join(",")))
}

/// The drivers that a scan would start, as far as their libraries' names tell.
fn registered_drivers(sources: &Sources, rules: &Rules) -> Vec<Driver> {
    let mut all = vendors::in_sources(&sources.loaders);
    all.extend(vendors::in_exclusive_sources(&sources.exclusive));
    all.retain(|found| !found.names_clsteer());
    let libraries: BTreeSet<&Path> = all.iter().filter_map(Registration::library).collect();
    let drivers = libraries.iter().map(|library| Driver::for_library(&library.to_string_lossy()));
    drivers.filter(|driver| rules.skips(driver).is_none()).collect()
}

/// The GPU that has this `#`, if that is the same whether or not the drivers work.
///
/// GPUs without a device are numbered last, in the kernel's default order. So that order holds as
/// far as a single vendor's driver lists either all of its first GPUs, or none at all. Mesa's drivers
/// only repeat AMD's GPUs after the last of their kind.
fn gpu_at_index(
    index: usize,
    machine: &Machine,
    drivers: &[Driver],
    rules: &Rules,
    env: &Env,
) -> Option<PciAddress> {
    let gpus: Vec<&Gpu> = machine.gpus.iter().filter(|gpu| gpu.has_compute_vendor()).collect();
    let (first, wanted) = (gpus.get(..=index)?, gpus.get(index)?);
    // rusticl's variable can add a CPU device.
    let is_mesas = |driver: &&Driver| {
        driver.is(Family::Clover) || (driver.is(Family::Rusticl) && !env.has("RUSTICL_ENABLE"))
    };
    let (mesa, others): (Vec<&Driver>, Vec<&Driver>) = drivers.iter().partition(is_mesas);
    let listed: Vec<PciAddress> = match others[..] {
        [] if mesa.is_empty() => return Some(wanted.address),
        [driver] if driver.may_be_rocm() && (mesa.is_empty() || first[0].kind == wanted.kind) => {
            surely_listed_by_rocm(machine, rules)
        }
        [driver] if driver.is(Family::Nvidia) && mesa.is_empty() => {
            machine.cuda_gpus(rules)?.iter().map(|gpu| gpu.address).collect()
        }
        _ => return None,
    };
    let knows_kinds = gpus.iter().all(|gpu| gpu.kind != Kind::Gpu);
    (knows_kinds && first.iter().all(|gpu| listed.contains(&gpu.address))).then_some(wanted.address)
}

/// The GPUs that AMD's OpenCL lists if it lists any. It passes over a chip that it does not support.
fn surely_listed_by_rocm(machine: &Machine, rules: &Rules) -> Vec<PciAddress> {
    let (changes, gpus) = (RocrChanges::new(machine, rules), machine.expected_rocm_gpus());
    let isas = |gpu: &Gpu| [gpu.isa, changes.isa_of(gpu, machine)];
    let is_always_listed = |isa: Option<Isa>| {
        isa.is_some_and(|isa| ALWAYS_LISTED.iter().any(|start| isa.to_string().starts_with(start)))
    };
    // The driver reports no PCI domain, so an address may not find its device.
    let slots: BTreeSet<_> = machine.gpus.iter().map(|gpu| gpu.address.topology).collect();
    if slots.len() < machine.gpus.len() {
        return Vec::new();
    }
    let are_alike = gpus.iter().all(|gpu| isas(gpu) == isas(gpus[0]));
    let sure = gpus.iter().filter(|gpu| are_alike || isas(gpu).into_iter().all(is_always_listed));
    sure.map(|gpu| gpu.address).filter(|&address| !changes.skips(address)).collect()
}
