//! Whether this system's logins call `clsteer env --login`, and what that would change here.

use std::path::Path;

use clsteer::config::{Rules, Source};
use clsteer::host::{Changes, Program, Variables};
use clsteer::plan::exported::{self, Route};
use clsteer::plan::login::NoMask;
use clsteer::plan::{Machine, drivers_variables, rocr};

use crate::context::Context;
use crate::job::login;

/// The name sorts last, so that we know of the variables that the other scripts set.
pub const PROFILE_SCRIPT: &str = "/etc/profile.d/zz-clsteer.sh";

pub fn are_set_up() -> bool {
    Path::new(PROFILE_SCRIPT).exists()
}

/// This environment with a new login's exports in place of the last one's. `None` if they are the
/// same, and under `run` or `env`, whose environment a login leaves alone.
pub fn renewed_environment(context: &Context, machine: &Machine) -> Option<Variables> {
    let Context { inherited, variables, boot, .. } = context;
    if exported::has_more_than_a_login(inherited, boot.as_deref()) {
        return None;
    }
    // A login is for all programs, so no `[[app]]` block counts in it.
    let mut for_all = variables.clone();
    for_all.remove("CLSTEER_APP");
    let rules = Rules::load(Source::default(), &for_all, Program::default);
    let for_drivers = |variables: &Variables| {
        let mut picked = drivers_variables(variables);
        picked.remove(exported::RECORD);
        picked
    };
    let present = for_drivers(inherited);
    // The user's own variables will be set again, and nothing tells whether before the login's
    // exports or after them.
    let renew = |(is_override_later, is_rest_later)| {
        let (mut at_login, mut own) = (variables.clone(), Changes::default());
        for (name, value) in present.untrusted() {
            if exported::route_of(name, inherited).is_none() {
                own.set(name, value);
                let is_override = name.starts_with(rocr::OVERRIDE);
                if (is_override && is_override_later) || (!is_override && is_rest_later) {
                    at_login.remove(name);
                }
            }
        }
        let machine = Machine { environment: drivers_variables(&at_login), ..machine.clone() };
        let exports = login::plan(&machine, &rules, &at_login).changes;
        let exports = exported::recorded(exports, Route::Login, &at_login, boot.as_deref());
        at_login.with(&exports).with(&own)
    };
    // A login achieves least in the first order.
    let all = [(true, false), (true, true), (false, false), (false, true)].map(renew);
    all.iter().all(|renewed| for_drivers(renewed) != present).then(|| all[0].clone())
}

/// A sentence, without its full stop, that says why a login leaves HIP as it is.
pub fn explain(reason: NoMask) -> &'static str {
    match reason {
        NoMask::WouldRenumber => {
            "A login does not renumber AMD's GPUs for HIP, as indexes in scripts and in ollama \
             would then name other GPUs"
        }
        NoMask::NoGpuLeft => {
            "A login does not hide every AMD GPU from HIP, as a card that is plugged in later \
             would not work"
        }
        NoMask::SubmitHost => {
            "A login exports no visibility mask on this host, as jobs would carry it to other \
             machines"
        }
        NoMask::UsersOwnMask => "A login leaves your own visibility mask for HIP as it is",
    }
}
