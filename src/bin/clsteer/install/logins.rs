//! Sets logins up, so that HIP, CUDA and Vulkan obey the stored rules with no wrapper.

use clsteer::config::{Api, Apis};

use super::layout::Layout;
use super::record::Record;
use super::step::Step;
use super::{texts, zprofile};

/// How far an installation is to reach beyond OpenCL.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    /// Logins are set up. The default for `apis` stays, unless it had left them out.
    Usual,
    /// The same, unless the administrator has left logins out.
    AsChosenBefore,
    /// These become the default for `apis`.
    Only(&'a Apis),
}

pub fn set_up(layout: &Layout, record: &mut Record, reach: Reach) -> Vec<Step> {
    let Some(system) = &layout.system else { return Vec::new() };
    let retired = system.retired_files.iter();
    let mut steps: Vec<Step> =
        retired.filter_map(|path| record.files.remove(layout, path)).collect();
    match reach {
        Reach::Usual if record.without_logins => {
            record.without_logins = false;
            // The logins would export nothing under the `apis` that left them out.
            steps.extend(record.files.remove(layout, &system.default_apis));
        }
        Reach::Usual | Reach::AsChosenBefore => {}
        Reach::Only(apis) => {
            record.without_logins = apis.is_disjoint(&[Api::Hip, Api::Cuda, Api::Vulkan].into());
            let text = texts::default_apis(apis);
            steps.extend(record.files.write(layout, &system.default_apis, text.as_bytes(), 0o644));
        }
    }
    if record.without_logins {
        steps.extend(zprofile::take_back(layout));
        let files = system.login_files.iter().chain(&system.x11_files);
        steps.extend(files.filter_map(|path| record.files.remove(layout, path)));
        return steps;
    }
    let scripts = texts::login_scripts(layout.packaged_library.is_some());
    for (path, text) in system.login_files.iter().zip(&scripts) {
        let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
        steps.extend(record.files.write(layout, path, text.as_bytes(), mode));
    }
    for path in system.x11_files.iter().filter(|path| path.with_file_name("").is_dir()) {
        // Arch reads only the files that are executable.
        steps.extend(record.files.write(layout, path, scripts[0].as_bytes(), 0o755));
    }
    steps.extend(zprofile::add(layout));
    steps
}
