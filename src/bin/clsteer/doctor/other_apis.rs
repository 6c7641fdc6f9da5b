//! Checks that HIP and CUDA, which obey only variables, get here what the rules give OpenCL.

use clsteer::config::Api;
use clsteer::host::Variables;
use clsteer::inventory::{Access, PciAddress};
use clsteer::opencl::registration::SYSTEM_VENDORS;
use clsteer::plan::{AmdLists, Machine, drivers_variables};

use super::finding::Finding;
use super::id::Id;
use super::subject::Subject;
use crate::job::login;
use crate::survey::State;
use crate::system::shell::sudo_clsteer;

pub fn check(subject: &Subject) -> Vec<Finding> {
    let apis = [Api::Hip, Api::Cuda].into_iter().filter(|&api| subject.has_api(api));
    let cause_and_fix = |api| match subject.rules.steers(api) {
        true => of_steered(api, subject),
        false => of_unsteered(api, subject),
    };
    apis.filter_map(cause_and_fix).collect()
}

fn of_unsteered(api: Api, subject: &Subject) -> Option<Finding> {
    let gpus = gpus_of(api, subject.shell.unwrap_or(&subject.machine.environment), subject);
    let cause = sees_hidden(api, &gpus, subject).or_else(|| other_order(api, &gpus, subject))?;
    let finding = Finding::note(Id::ApisDisagree, cause)
        .say(format!("The setting `apis` leaves {api} out. For one program:"));
    Some(finding.run(format!("clsteer run --apis {} -- PROGRAM", api.name())))
}

fn of_steered(api: Api, subject: &Subject) -> Option<Finding> {
    let Subject { machine, rules, .. } = subject;
    // With nothing installed, the finding about that says it all.
    let has_logins = subject.has_logins().filter(|_| subject.is_installed())?;
    let after_login = machine.environment.with(&login::variables_on(machine, rules));
    let presumed = if has_logins { &after_login } else { &machine.environment };
    let here = gpus_of(api, subject.shell.unwrap_or(presumed), subject);
    let by_login = gpus_of(api, &after_login, subject);
    // A login leaves a job, and a shell that `env` has steered, as they are.
    if here == by_login || subject.is_steered_by_command() {
        let cause = sees_hidden(api, &here, subject)
            .filter(|_| !rules.pin_spares_other_vendors())
            .or_else(|| other_order(api, &here, subject))?;
        let finding = Finding::note(Id::ApisDisagree, cause).say(format!("To steer {api} too:"));
        return Some(finding.run("clsteer run -- PROGRAM"));
    }

    let mut unwanted = here.clone();
    unwanted.retain(|gpu| !by_login.contains(gpu));
    let cause = sees_hidden(api, &unwanted, subject).unwrap_or_else(|| {
        format!("{api} sees {} here, but the rules give it {}", list(&here), list(&by_login))
    });
    let mut finding = Finding::note(Id::ApisDisagree, cause);
    if has_logins {
        finding = finding.say("Log in again. For this shell:");
    } else {
        finding = finding.say("No login is set up to steer it. To mend that:");
        finding = match is_installed_in_system(subject) {
            true => finding.install(None, false),
            false => finding.run(format!("{} install", sudo_clsteer())),
        };
        finding = finding.say("For this shell:");
    }
    Some(finding.run(login::command_for_this_shell(subject.shell.unwrap_or(presumed))))
}

/// As opposed to a prefix, from which `--fix` is not to spread to the whole system.
fn is_installed_in_system(subject: &Subject) -> bool {
    let ours = subject.entries().iter().filter(|entry| entry.state == State::Clsteer);
    ours.filter_map(|entry| entry.file.as_ref()).any(|file| file.starts_with(SYSTEM_VENDORS))
}

/// What a program with these variables gets, in its order.
fn gpus_of(api: Api, variables: &Variables, subject: &Subject) -> Vec<PciAddress> {
    let machine = Machine { environment: drivers_variables(variables), ..subject.machine.clone() };
    if api == Api::Cuda {
        return machine
            .gpus_of_cuda(subject.rules)
            .iter()
            .flatten()
            .map(|gpu| gpu.address)
            .collect();
    }
    let mut of_hip = AmdLists::unsteered(&machine).hip;
    of_hip.retain(|&gpu| !machine.amd_runtime.skips(gpu));
    of_hip
}

/// Such as `HIP has 0000:03:00.0`, for each API that the kernel offers.
pub fn gpus_in_each(variables: &Variables, subject: &Subject) -> Vec<String> {
    let machine = subject.machine;
    let has_amds = machine.gpus.iter().any(|gpu| gpu.kfd_node.is_some());
    let apis = [(Api::Hip, has_amds), (Api::Cuda, machine.has_nvidias())].into_iter();
    let apis = apis.filter_map(|(api, is_offered)| is_offered.then_some(api));
    // AMD's runtime then fails to start.
    let is_denied =
        machine.gpus.iter().any(|gpu| gpu.kfd_node.is_some() && gpu.access == Some(Access::Denied));
    let gpus =
        |api| if api == Api::Hip && is_denied { vec![] } else { gpus_of(api, variables, subject) };
    apis.map(|api| format!("{api} has {}", list(&gpus(api)))).collect()
}

fn list(gpus: &[PciAddress]) -> String {
    let addresses: Vec<String> = gpus.iter().map(PciAddress::to_string).collect();
    if addresses.is_empty() { "no GPU".into() } else { addresses.join(", ") }
}

fn sees_hidden(api: Api, gpus: &[PciAddress], subject: &Subject) -> Option<String> {
    let view = &subject.view;
    let is_hidden = |&gpu: &PciAddress| {
        view.devices.iter().any(|device| device.facts.address == Some(gpu))
            && view.visible().all(|device| device.facts.address != Some(gpu))
    };
    let hidden: Vec<PciAddress> = gpus.iter().copied().filter(is_hidden).collect();
    (!hidden.is_empty())
        .then(|| format!("{api} still sees {}, which the rules hide from OpenCL", list(&hidden)))
}

/// Only CUDA's driver knows its order.
fn other_order(api: Api, gpus: &[PciAddress], subject: &Subject) -> Option<String> {
    let mut of_opencl = subject.view.visible().filter_map(|device| device.facts.address);
    let (opencls_first, hips_first) = (of_opencl.find(|gpu| gpus.contains(gpu))?, gpus[0]);
    (api == Api::Hip && opencls_first != hips_first)
        .then(|| format!("OpenCL's first AMD GPU is {opencls_first}, but HIP's is {hips_first}"))
}
