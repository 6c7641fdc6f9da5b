//! `clsteer install` and `clsteer uninstall`

use crate::arguments::Target;
use crate::arguments::steering::parse_apis;
use crate::context::Context;
use crate::failure::Result;
use crate::install::{Installer, Layout, Reach, Step, setting_up, taking_down};
use crate::render::output;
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
