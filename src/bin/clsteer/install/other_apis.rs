//! The files of `install --apis`: the default for that key, and `HSA_TOOLS_LIB` for new logins.

use std::path::{Path, PathBuf};

use clsteer::config::{Api, Apis};

use super::layout::Layout;
use super::record::Record;
use super::step::Step;
use crate::system::shell;

const HEADING: &str = "# Written by `clsteer install --apis`; `clsteer uninstall` removes it.\n";

pub fn set_up(layout: &Layout, record: &mut Record, apis: &Apis) -> Vec<Step> {
    let library = layout.as_programs_see(layout.registered_library());
    let mut steps = Vec::new();
    for (path, text) in layout.api_files.iter().zip(texts(apis, &library)) {
        steps.extend(match text {
            Some(text) => record.files.write(layout, path, text.as_bytes(), 0o644),
            None => record.files.remove(layout, path),
        });
    }
    if apis.contains(&Api::Hip) && !steps.iter().any(|step| matches!(step, Step::Leave(_))) {
        steps.push(Step::Tell(REACH.into()));
    }
    steps
}

/// Whether this is just what `install --apis` writes, for some APIs and one of these libraries.
pub fn is_one_of_the_texts(bytes: &[u8], libraries: &[PathBuf]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let named = Api::ALL.into_iter().filter(|api| text.contains(&format!("\"{}\"", api.name())));
    let choices = [named.collect(), Apis::from([Api::Hip])];
    let written =
        libraries.iter().flat_map(|library| choices.iter().map(|apis| texts(apis, library)));
    written.flatten().flatten().any(|ours| ours == text)
}

/// The text of each of the layout's `api_files`, or `None` if these APIs do not need the file.
fn texts(apis: &Apis, library: &Path) -> [Option<String>; 3] {
    let names: Vec<String> = apis.iter().map(|api| format!("\"{}\"", api.name())).collect();
    let config = format!("{HEADING}apis = [{}]\n", names.join(", "));
    // AMD's runtime takes a list with spaces, so another tool keeps its place.
    let others = "${HSA_TOOLS_LIB:+$HSA_TOOLS_LIB }";
    let for_systemd = format!("{HEADING}HSA_TOOLS_LIB={others}{}\n", library.display());
    let ours = shell::quote(library);
    let for_shells = format!(
        "{HEADING}case \" ${{HSA_TOOLS_LIB-}} \" in\n\
         *\" \"{ours}\" \"*) ;;\n\
         *) export HSA_TOOLS_LIB=\"{others}\"{ours} ;;\n\
         esac\n"
    );
    let has_hip = apis.contains(&Api::Hip);
    [
        apis.iter().any(|&api| api != Api::OpenCl).then_some(config),
        has_hip.then_some(for_systemd),
        has_hip.then_some(for_shells),
    ]
}

const REACH: &str = "HIP obeys the rules after your next login, but not in system services, \
    cron jobs, containers or `ssh HOST COMMAND`. There, and for CUDA, Vulkan and OpenGL, use \
    `clsteer run`";
