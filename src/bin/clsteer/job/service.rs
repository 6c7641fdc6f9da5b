//! The variables that a service gets at its start.

use clsteer::config::Api;
use clsteer::host::{Changes, Variables};
use clsteer::inventory::addresses;
use clsteer::plan::exported::Route;
use clsteer::plan::{Machine, cuda, hip, rocr};

use super::delivery::Delivery;
use super::outlook::Outlook;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::install::installed_stub;
use crate::render::warnings;
use crate::survey::Listing;

/// The installed library steers its OpenCL, so they are only the vendors'. `shortfall` is set if
/// they are sound, but give less than was asked for.
pub fn variables(context: &Context, shortfall: &mut Result) -> Result<Changes> {
    let outlook = Outlook::new("".as_ref(), false, context.rules.clone(), &context.variables)?;
    let listing = outlook.listing();
    let mut delivery = Delivery::to_installed(context, &listing, None)?;
    *shortfall = delivery.add_plan(&listing);
    if listing.pin_fails() {
        *shortfall = Err(warnings::before_failing(&listing, Failure::reported()));
    }
    let mut keeps_override = false;
    let wanted = delivery.outcome();
    for name in delivery.to_be_unset() {
        match value_like_unset(&name, &wanted, &listing) {
            Some(value) => delivery.set(&name, value),
            None => keeps_override |= name == rocr::OVERRIDE,
        }
    }
    let needs_hooks = keeps_override || listing.plan.needs_hooks(&outlook.survey.machine);
    if listing.rules.steers(Api::Hip) && needs_hooks {
        delivery.preload(&installed_stub());
    }
    Ok(delivery.changes(Route::Shell))
}

/// An environment file cannot unset, so this is a value that has the same effect among `wanted`.
fn value_like_unset(name: &str, wanted: &Variables, listing: &Listing) -> Option<String> {
    let machine = Machine { environment: wanted.clone(), ..listing.survey.machine.clone() };
    let of_rocr = machine.gpus_of_rocr();
    let (all, of_hip) = (addresses(&of_rocr), hip::visible(&of_rocr, wanted));
    match name {
        rocr::VISIBLE_DEVICES => Some(rocr::list_naming(&all, &machine.gpus)),
        rocr::OPENCL_VISIBLE_DEVICES => Some(rocr::indexes_of(&all, &all)),
        cuda::VISIBLE_DEVICES if machine.has_nvidias() => {
            Some(cuda::list_naming(&machine.gpus_of_cuda(listing.rules)?))
        }
        hip::VISIBLE_DEVICES | cuda::VISIBLE_DEVICES => {
            Some(rocr::indexes_of(&addresses(&of_hip), &all))
        }
        rocr::OVERRIDE => {
            let isa = of_hip.first()?.isa?;
            of_hip.iter().all(|gpu| gpu.isa == Some(isa)).then(|| isa.as_override())
        }
        _ if name.starts_with(rocr::OVERRIDE) => {
            Some(wanted.get(rocr::OVERRIDE).unwrap_or(rocr::NO_OVERRIDE).into())
        }
        _ => None,
    }
}
