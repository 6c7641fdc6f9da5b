//! `clsteer env`

use clsteer::config::Rules;

use crate::arguments::Format;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{self, Environment, Prospect, other_apis};
use crate::render::{output, variables, warnings};

/// A shell goes on whatever our status is, so there are lines even after a failure, and under a pin
/// they leave no GPU open that the pin would have closed.
pub fn print(context: &Context, format: Format) -> Result {
    let rules = &context.rules;
    let (text, outcome) = match lines(context, format) {
        Ok(printed) => printed,
        Err(failure) if rules.is_pinned() => (closed_lines(context, format), Err(failure)),
        Err(failure) => return Err(failure),
    };
    output::print(text)?;
    Failure::on_problems(&rules.problems).and(outcome)
}

/// The lines, and whether they give the user all that was asked for.
fn lines(context: &Context, format: Format) -> Result<(Vec<u8>, Result)> {
    let mut environment = context.environment()?;
    let outcome = complete(&mut environment, context, &context.rules)?;
    let lines = environment.changes().map(|(name, value)| variables::line(format, name, value));
    Ok((lines.collect::<Result<Vec<_>>>()?.concat(), outcome))
}

fn closed_lines(context: &Context, format: Format) -> Vec<u8> {
    let environment = Environment::closed(&context.rules, &context.variables);
    let lines =
        environment.changes().flat_map(|(name, value)| variables::line(format, name, value));
    lines.flatten().collect()
}

/// Adds the other APIs' variables, and checks the pin.
fn complete(environment: &mut Environment, context: &Context, rules: &Rules) -> Result<Result> {
    if rules.only.is_none() && !rules.steers_other_apis() {
        return Ok(Ok(()));
    }
    // The shell may well start Python, whose wheels can bring drivers of their own.
    let variables = &context.variables;
    let python = job::executable("python3".as_ref());
    let prospect = Prospect::new(&python, false, rules.clone(), variables)?;
    let listing = prospect.listing();
    let mut outcome = Ok(());
    if rules.steers_other_apis() {
        let resolved = other_apis::resolve_indexes(environment, &listing, variables);
        outcome = other_apis::export(environment, &listing).and(resolved);
    }
    if listing.pin_fails() {
        return Ok(Err(warnings::before_failing(&listing, Failure::reported())));
    }
    if rules.steers_other_apis() {
        warnings::about_indexes(&listing);
    }
    Ok(outcome)
}
