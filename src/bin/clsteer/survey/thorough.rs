//! Everything that `doctor` looks at.

use std::path::Path;

use clsteer::config::{Api, Driver, Rules};
use clsteer::host::{Variables, file};
use clsteer::inventory::{Access, Gpu, Hardware, SystemRoot, Vendor};
use clsteer::opencl::loader::Loader;
use clsteer::opencl::registration::{self, Content, Form, Registration, SYSTEM_VENDORS};

use super::answer::State;
use super::entry::Entry;
use super::flatpaks::Flatpaks;
use super::host::Host;
use super::installed::Installed;
use super::machine_file::Survey;
use super::observer::Observer;
use super::prober::Prober;
use super::setup::Setup;
use super::setup::{Conda, DeadPath, DeviceNode};
use super::sources::{Sources, conda_prefix};
use super::{experiment, libraries, logins, runtimes, take};
use crate::context::Context;
use crate::failure::Result;
use crate::system::progress::Progress;
use crate::system::users;

/// Starts every driver, skipped ones too, and each API in the environment `now`. With `has_login`,
/// the APIs are tried with a new login's exports as well. The caller adds the launchers.
pub fn thorough(
    context: &Context,
    rules: &Rules,
    now: &Variables,
    has_login: bool,
) -> Result<Survey> {
    let variables = &context.variables;
    let progress = Progress::show("Starting the drivers");
    let unskipped = Rules { skip_drivers: Vec::new(), ..rules.clone() };
    let sources = Sources::of_programs(variables);
    let (mut survey, mut setup, prober) = take::take(&sources, &unskipped, variables)?;
    setup.installation = Installed::examine(&sources, variables);
    setup.loader = prober.loader()?;
    setup.conflict = prober.conflict(&setup.entries)?;
    setup.other_apis = libraries::installed_apis(variables);
    setup.conda = conda_prefix(variables).and_then(Conda::examine);
    setup.device_nodes = DeviceNode::unusable(&survey.machine.hardware, variables.sysfs());
    setup.flatpak = Flatpaks::examine(variables);
    setup.dead_path = DeadPath::find(variables);
    setup.host = Host::read(variables);
    for entry in &mut setup.entries {
        let bare_name = entry.missing_file().filter(|name| !name.contains('/'));
        let directory = bare_name.and_then(|name| libraries::directory_with(name, variables));
        entry.found_in = directory.map(|directory| directory.display().to_string());
    }
    if setup.other_apis.contains(&Api::Cuda) && rules.steers(Api::Cuda) {
        survey.machine.cuda = prober.gpus_of_cuda()?.or(survey.machine.cuda);
    }
    runtimes::ask_rocr_for_its_age(&mut survey.machine, rules, variables)?;
    setup.has_node_overrides = survey.machine.has_node_overrides;
    if survey.machine.gpus.iter().any(|gpu| gpu.kfd_node.is_some()) {
        setup.unregistered = unregistered_driver(&setup, &prober, variables)?;
    }
    setup.misses_unversioned_loader = misses_unversioned_loader(&setup, &prober, variables)?;
    drop(progress);

    let after_login = logins::renewed_environment(context, &survey.machine).filter(|_| has_login);
    let observer = Observer { survey: &survey, rules, now, after_login, prober: &prober };
    setup.observations = observer.observe_all(&setup)?;
    setup.trials = experiment::trials(&survey, &setup, rules, variables)?;
    Ok(Survey { setup: Some(setup), ..survey })
}

fn unregistered_driver(
    setup: &Setup,
    prober: &Prober,
    variables: &Variables,
) -> Result<Option<Entry>> {
    // A file that names a library which is gone is often one that an older ROCm left behind.
    let is_gone =
        |entry: &Entry| entry.missing_file() == Some(&entry.library) && entry.found_in.is_none();
    let mut of_rocm =
        setup.entries.iter().filter(|entry| Driver::of_library(&entry.library).may_be_rocm());
    let library = libraries::amds_opencl(variables)
        .filter(|_| of_rocm.all(is_gone) && setup.orphans.is_empty());
    let Some(library) = library else { return Ok(None) };
    let answer = prober.together(&[&library])?;
    let found = Registration { file: None, content: Ok(Content { library, form: Form::Clean }) };
    Ok(Some(Entry::new(&found, false, Some(&answer))))
}

/// Most programs try both of the loader's names. Folding@home's cores do not.
fn misses_unversioned_loader(
    setup: &Setup,
    prober: &Prober,
    variables: &Variables,
) -> Result<Option<String>> {
    let is_installed = |name: &&str| which::which_in(name, variables.raw("PATH"), "/").is_ok();
    let client = ["fah-client", "FAHClient"].into_iter().find(is_installed);
    let (Some(client), Some(_)) = (client, &setup.loader) else { return Ok(None) };
    let is_missing = prober.together(&[Path::new("libOpenCL.so")])?.state == State::DoesNotLoad;
    Ok(is_missing.then(|| client.to_owned()))
}

impl DeadPath {
    pub fn find(variables: &Variables) -> Option<Self> {
        let path = Loader::any().named_source(variables)?;
        // A bare name may be a library's, for the dynamic linker to find.
        if path.components().count() == 1 || path.exists() {
            return None;
        }
        let names = ["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"];
        let variable = names.into_iter().find(|name| variables.path(name).is_some())?.to_owned();
        let path = path.display().to_string();
        let is_ours = variables.path("CLSTEER_VENDORS").is_some() && path.contains("/clsteer");
        Some(Self { variable, path, is_ours })
    }
}

impl Conda {
    pub fn examine(prefix: &Path) -> Option<Self> {
        if !prefix.join("lib/libOpenCL.so.1").exists() {
            return None;
        }
        let registered = registration::in_directory(&file::below(prefix, SYSTEM_VENDORS), 1);
        let installed = registered.iter().any(Registration::names_clsteer);
        Some(Self { prefix: prefix.display().to_string(), installed })
    }
}

impl DeviceNode {
    /// Among those that AMD's and Intel's drivers need.
    pub fn unusable(hardware: &Hardware, sysfs: &Path) -> Vec<Self> {
        let (root, mut gpus) = (SystemRoot::around(sysfs), Gpu::all(hardware));
        gpus.retain(|gpu| matches!(gpu.vendor(), Some(Vendor::Amd | Vendor::Intel)));
        let render_nodes = gpus.iter().filter_map(|gpu| gpu.render_node);
        let mut paths: Vec<String> = render_nodes.map(|node| node.to_string()).collect();
        if gpus.iter().any(|gpu| gpu.kfd_node.is_some()) {
            paths.insert(0, "/dev/kfd".into());
        }
        let if_unusable = |path: String| match root.access(&path)? {
            Access::Allowed => None,
            access => {
                let group = users::group_of(&root.locate(&path));
                Some(Self { path, denied: access == Access::Denied, group })
            }
        };
        paths.into_iter().filter_map(if_unusable).collect()
    }
}
