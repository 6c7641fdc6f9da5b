//! What an installation's text files hold.

use std::path::Path;

use clsteer::config::Apis;

use super::layout::{COMMAND, PACKAGED_COMMAND};
use crate::system::embedded::LOGIN_SCRIPTS;
use crate::system::shell;

const HEADING: &str = "# Written by `clsteer install --apis`; `clsteer uninstall` removes it.\n";

pub fn default_apis(apis: &Apis) -> String {
    let names: Vec<String> = apis.iter().map(|api| format!("\"{}\"", api.name())).collect();
    format!("{HEADING}apis = [{}]\n", names.join(", "))
}

/// Those of the layout's `login_files`.
pub fn login_scripts(is_packaged: bool) -> [String; 3] {
    let command = if is_packaged { PACKAGED_COMMAND } else { COMMAND };
    LOGIN_SCRIPTS.map(|script| script.replace(COMMAND, command))
}

/// What version 0.2 wrote into the layout's `retired_files`. Its record has no checksums.
pub fn retired(library: &Path) -> [String; 2] {
    let others = "${HSA_TOOLS_LIB:+$HSA_TOOLS_LIB }";
    let ours = shell::quote(library);
    [
        format!("{HEADING}HSA_TOOLS_LIB={others}{}\n", library.display()),
        format!(
            "{HEADING}case \" ${{HSA_TOOLS_LIB-}} \" in\n\
             *\" \"{ours}\" \"*) ;;\n\
             *) export HSA_TOOLS_LIB=\"{others}\"{ours} ;;\n\
             esac\n"
        ),
    ]
}

/// What version 0.2 wrote into the layout's `tmpfiles_entry`.
pub const RETIRED_TMPFILES_ENTRY: &[u8] =
    b"# The directory in which all users' jobs lease GPUs from clsteer.\n\
      d /run/lock/clsteer 1777 root root\n";
