//! `clsteer env`

use clsteer::config::{Api, Problem};
use clsteer::host::Changes;
use clsteer::plan::exported::{self, Route};

use crate::arguments::Format;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{self, Delivery, Outlook, login};
use crate::render::{output, variables, warnings};
use crate::system::program;

/// A shell goes on whatever our status is, so there are lines even after a failure, and under a pin
/// they leave no GPU open that the pin would have closed.
pub fn print(context: &Context, format: Format) -> Result {
    let route = if matches!(format, Format::Slurm) { Route::Job } else { Route::Shell };
    let mut shortfall = Ok(());
    let changes = changes(context, route, &mut shortfall);
    match changes.and_then(|changes| variables::lines(format, &changes).collect::<Result<Vec<_>>>())
    {
        Ok(lines) => output::print(lines.concat())?,
        Err(failure) if context.rules.is_pinned() => {
            let closed = job::closed(context, route);
            output::print(
                variables::lines(format, &closed).flatten().collect::<Vec<_>>().concat(),
            )?;
            shortfall = Err(failure);
        }
        Err(failure) => return Err(failure),
    }
    Failure::on_problems(&context.rules.problems).and(shortfall)
}

/// `shortfall` is set if they are sound, but give less than was asked for.
fn changes(context: &Context, route: Route, shortfall: &mut Result) -> Result<Changes> {
    // The shell may well start Python, whose wheels can bring drivers of their own.
    let python = program::executable("python3".as_ref());
    let outlook = Outlook::new(&python, false, context.rules.clone(), &context.variables)?;
    let listing = outlook.listing();
    let mut delivery = Delivery::new(context, &listing, None)?;
    *shortfall = delivery.add_plan(&listing);
    delivery.add_layer()?;
    if listing.pin_fails() {
        *shortfall = Err(warnings::before_failing(&listing, Failure::reported()));
    } else if listing.rules.steers_other_apis() {
        warnings::about_indexes(&listing);
    }
    if listing.rules.steers(Api::Hip) && listing.plan.needs_hooks(&outlook.survey.machine) {
        output::warn(
            "no variable can skip a GPU, or give two different ISAs before ROCm 6.3; start HIP \
             programs with `clsteer run`",
        );
    }
    Ok(delivery.changes(route))
}

/// It succeeds whatever the configuration holds.
pub fn print_for_login(context: &Context, format: Format) -> Result {
    Problem::summarize(&context.rules.problems).iter().for_each(output::warn);
    // A login shell that a job or a steered shell starts, as tmux does, keeps their GPUs.
    if exported::has_more_than_a_login(&context.inherited, context.boot.as_deref()) {
        return Ok(());
    }
    let changes =
        context.exporting(login::variables(&context.rules, &context.variables), Route::Login);
    output::print(variables::lines(format, &changes).collect::<Result<Vec<_>>>()?.concat())
}
