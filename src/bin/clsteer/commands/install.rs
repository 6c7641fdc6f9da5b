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
    let steps = set_up(context, target, &layout, exclusive, reach)?;
    conclude(&steps, target, "clsteer is installed.")
}

pub fn uninstall(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = take(context, target, &layout, taking_down::plan(&layout)?)?;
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
    let for_flatpak = || flatpak::set_up(&layout, &context.variables);
    let steps = set_up_and(context, target, &layout, for_flatpak)?;
    conclude(&steps, target, "Flatpaks get clsteer from their next start.")
}

pub fn uninstall_flatpak(context: &Context, target: &Target) -> Result {
    let layout = Layout::new(target)?;
    let _lock = layout.lock();
    let steps = take(context, target, &layout, flatpak::take_down(&layout)?)?;
    conclude(&steps, target, "Flatpaks do not get clsteer.")
}

pub fn install_service(context: &Context, target: &Target, name: &UnitName) -> Result {
    let layout = Layout::new(target)?;
    let units = Units::meant_by(name, layout.root.as_deref(), &context.variables);
    let name = &units.resolve(name)?;
    let _lock = layout.lock();
    let for_unit = || services::set_up(&layout, &units, name);
    let steps = match units.manager {
        Manager::System => set_up_and(context, target, &layout, for_unit)?,
        Manager::User => take(context, target, &layout, for_unit()?)?,
    };
    let restart = drop_in::restart_command(name, units.manager);
    conclude(&steps, target, &format!("{name} is steered from its next start."))?;
    if target.dry_run { Ok(()) } else { output::print_line(format!("To restart it: {restart}")) }
}

pub fn uninstall_service(context: &Context, target: &Target, name: &UnitName) -> Result {
    let layout = Layout::new(target)?;
    let units = Units::meant_by(name, layout.root.as_deref(), &context.variables);
    let name = &match units.resolve(name) {
        Ok(name) => name,
        // The drop-in can outlast its unit.
        Err(_) if files::is_there(&drop_in::path(&units, name)) => name.clone(),
        Err(failure) => return Err(failure),
    };
    let _lock = layout.lock();
    let steps = take(context, target, &layout, services::take_down(&layout, &units, name)?)?;
    if target.dry_run {
        return Ok(());
    }
    if let Some(path) = units.drop_in_of(name) {
        return Err(Failure::new(format!("{name} is still steered, by {}", path.display())));
    }
    conclude(&steps, target, &format!("{name} has no drop-in of clsteer's."))?;
    if steps.is_empty() {
        return Ok(());
    }
    output::print_line(format!("To restart it: {}", drop_in::restart_command(name, units.manager)))
}

/// The plain installation.
fn set_up(
    context: &Context,
    target: &Target,
    layout: &Layout,
    exclusive: bool,
    reach: Reach,
) -> Result<Vec<Step>> {
    let steps = setting_up::plan(layout, exclusive, reach)?;
    if target.dry_run {
        return take(context, target, layout, steps);
    }
    installer(context, layout).install(&steps, exclusive)?;
    Ok(steps)
}

/// The plain installation, and then the steps of `more`.
fn set_up_and(
    context: &Context,
    target: &Target,
    layout: &Layout,
    more: impl Fn() -> Result<Vec<Step>>,
) -> Result<Vec<Step>> {
    // A refusal must come before any change. The steps depend on the record, so they are planned anew.
    more()?;
    let mut steps = set_up(context, target, layout, false, Reach::AsChosenBefore)?;
    steps.extend(take(context, target, layout, more()?)?);
    Ok(steps)
}

/// A dry run only prints them.
fn take(
    context: &Context,
    target: &Target,
    layout: &Layout,
    steps: Vec<Step>,
) -> Result<Vec<Step>> {
    for step in &steps {
        if target.dry_run { print(step, "would ") } else { installer(context, layout).take(step) }?;
    }
    Ok(steps)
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
