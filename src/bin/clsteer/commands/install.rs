//! `clsteer install` and `clsteer uninstall`

use crate::arguments::Target;
use crate::arguments::steering::parse_apis;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::install::{Installer, Layout, Reach, Step, flatpak, services, setting_up, taking_down};
use crate::render::output;
use crate::service::{Manager, UnitName, Units, drop_in};
use crate::system::files;

pub fn install(
    context: &Context,
    target: &Target,
    exclusive: bool,
    apis: &[String],
    unattended: bool,
) -> Result {
    let apis = parse_apis(apis)?;
    let reach = match &apis {
        Some(apis) => Reach::Only(apis),
        None if unattended => Reach::AsChosenBefore,
        None => Reach::Usual,
    };
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = setting_up::plan(&layout, exclusive, reach)?;
    if target.dry_run {
        steps.iter().try_for_each(|step| print(step, "would "))?;
    } else {
        installer(context, &layout).install(&steps, exclusive)?;
    }
    conclude(&steps, target, "clsteer is installed.")
}

pub fn uninstall(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = taking_down::plan(&layout)?;
    if target.dry_run {
        steps.iter().try_for_each(|step| print(step, "would "))?;
    } else {
        steps.iter().try_for_each(|step| installer(context, &layout).take(step))?;
    }
    if !files::is_there(&layout.registration) {
        return conclude(&steps, target, "clsteer is not installed.");
    }
    let file = layout.registration.display();
    conclude(
        &steps,
        target,
        &format!("{file} is from an installation by hand; delete it to stop steering."),
    )
}

pub fn install_flatpak(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let for_flatpak = flatpak::set_up(&layout, &context.variables)?;
    let mut steps = setting_up::plan(&layout, false, Reach::AsChosenBefore)?;
    if target.dry_run {
        steps.iter().chain(&for_flatpak).try_for_each(|step| print(step, "would "))?;
    } else {
        let installer = installer(context, &layout);
        installer.install(&steps, false)?;
        // The record has changed since they were planned.
        flatpak::set_up(&layout, &context.variables)?
            .iter()
            .try_for_each(|step| installer.take(step))?;
    }
    steps.extend(for_flatpak);
    conclude(&steps, target, "Flatpaks get clsteer from their next start.")
}

pub fn uninstall_flatpak(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = flatpak::take_down(&layout)?;
    if target.dry_run {
        steps.iter().try_for_each(|step| print(step, "would "))?;
    } else {
        steps.iter().try_for_each(|step| installer(context, &layout).take(step))?;
    }
    conclude(&steps, target, "Flatpaks do not get clsteer.")
}

pub fn install_service(context: &Context, target: &Target, name: &UnitName) -> Result {
    let layout = Layout::new(target)?;
    let units = Units::meant_by(name, layout.root.as_deref(), &context.variables);
    let unit = units.get(name)?;
    let _lock = layout.lock();
    let for_unit = services::set_up(&layout, &units, &unit)?;
    let mut steps = match units.manager {
        Manager::System => setting_up::plan(&layout, false, Reach::AsChosenBefore)?,
        Manager::User => Vec::new(),
    };
    if target.dry_run {
        steps.iter().chain(&for_unit).try_for_each(|step| print(step, "would "))?;
    } else {
        let installer = installer(context, &layout);
        if units.manager == Manager::System {
            installer.install(&steps, false)?;
        }
        // The record has changed since they were planned.
        services::set_up(&layout, &units, &unit)?
            .iter()
            .try_for_each(|step| installer.take(step))?;
    }
    steps.extend(for_unit);
    let restart = drop_in::restart_command(&unit.name, units.manager);
    conclude(&steps, target, &format!("{} is steered from its next start.", unit.name))?;
    if target.dry_run { Ok(()) } else { output::print_line(format!("To restart it: {restart}")) }
}

pub fn uninstall_service(context: &Context, target: &Target, name: &UnitName) -> Result {
    let layout = Layout::new(target)?;
    let units = Units::meant_by(name, layout.root.as_deref(), &context.variables);
    let name = &match units.get(name) {
        Ok(unit) => unit.name,
        // The drop-in can outlast its unit.
        Err(_) if files::is_there(&drop_in::path(&units, name)) => name.clone(),
        Err(failure) => return Err(failure),
    };
    let _lock = layout.lock();
    let steps = services::take_down(&layout, &units, name)?;
    if target.dry_run {
        return steps.iter().try_for_each(|step| print(step, "would "));
    }
    steps.iter().try_for_each(|step| installer(context, &layout).take(step))?;
    if let Some(path) = units.find(name).and_then(|unit| unit.drop_in().cloned()) {
        return Err(Failure::new(format!("{name} is still steered, by {}", path.display())));
    }
    conclude(&steps, target, &format!("{name} has no drop-in of clsteer's."))?;
    if steps.is_empty() {
        return Ok(());
    }
    output::print_line(format!("To restart it: {}", drop_in::restart_command(name, units.manager)))
}

fn installer<'a>(context: &'a Context, layout: &'a Layout) -> Installer<'a> {
    Installer { layout, variables: &context.variables, report: &|step| print(step, "") }
}

fn print(step: &Step, lead: &str) -> Result {
    if step.changes_something() {
        return output::print_line(format!("{lead}{step}"));
    }
    output::tell(step.to_string());
    Ok(())
}

fn conclude(steps: &[Step], target: &Target, outcome: &str) -> Result {
    if !steps.iter().any(Step::changes_something) {
        output::print_line(format!("Nothing to do: {outcome}"))
    } else if target.dry_run {
        Ok(())
    } else {
        output::print_line(format!("Done: {outcome}"))
    }
}
