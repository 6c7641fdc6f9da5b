//! What an edit means for the services that use GPUs.

use std::path::Path;

use clsteer::config::{SYSTEM_FILE, app_matches};

use crate::context::Context;
use crate::failure::Result;
use crate::render::output;
use crate::service::{Manager, drop_in};
use crate::survey::launchers::{self, Launcher};

/// One line, about the first service that the edit of this file does not reach as it is.
pub fn say_how_to_reach(path: &Path, app: Option<&str>, context: &Context) -> Result {
    let mut services = launchers::services(&context.variables);
    if let Some(app) = app {
        let is_named = |service: &Launcher| {
            service.unit().is_some_and(|(name, _)| app_matches(app, name.stem()))
        };
        // A name that is no program of the user's may be that of a service's worker.
        if services.iter().any(is_named) || which::which(app).is_ok() {
            services.retain(is_named);
        }
    }
    let reads_it = |manager| manager == Manager::User || path == Path::new(SYSTEM_FILE);
    let is_steered = |service: &Launcher| service.is_steered || service.is_wrapped;
    let all = services.iter().filter_map(|service| Some((is_steered(service), service.unit()?)));
    let hardest = all.min_by_key(|&(is_steered, (_, manager))| (reads_it(manager), is_steered));
    let Some((is_steered, (name, manager))) = hardest else { return Ok(()) };
    let install = drop_in::install_command(&name, manager);
    let mut line = match (reads_it(manager), is_steered) {
        (true, true) => format!("{name} obeys from its next start"),
        (true, false) => format!("For HIP and CUDA in {name}: {install}"),
        (false, true) => {
            format!("{name} does not read that file; repeat this with sudo and --system")
        }
        (false, false) => format!(
            "{name} does not read that file; repeat this with sudo and --system, and run: {install}"
        ),
    };
    if services.len() > 1 {
        line += "  # `clsteer doctor` names the other services";
    }
    output::print_line(line)
}
