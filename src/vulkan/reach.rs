//! Which Vulkan instances the rules hold for.
//!
//! To hide or move a GPU can stop a compositor: wlroots fails without the GPU of its display, and
//! gamescope takes its display from the first one. So a login alone reaches only compute programs.

#![forbid(unsafe_code)]

use std::ffi::CStr;

use crate::config::Api;
use crate::plan::exported::{self, Route};
use crate::plan::{job, vulkan};
use crate::settings::Settings;

/// `doctor` is to get what a compute program gets.
pub const OWN_PROBE: &CStr = c"clsteer doctor";
/// Libraries that only compute. ggml is behind llama.cpp, ollama and LM Studio.
const COMPUTE: [&CStr; 4] = [c"ggml-vulkan", c"ncnn", c"Kompute", OWN_PROBE];
/// These may start from a shell that `env` has steered, or match a block's wildcard. Zink gives
/// OpenGL to any compositor.
const DESKTOP: [&CStr; 3] = [c"wlroots", c"gamescope", c"mesa zink"];

/// What a program calls its instance.
pub struct Names<'a> {
    pub application: Option<&'a CStr>,
    pub engine: Option<&'a CStr>,
}

impl Names<'_> {
    fn is_any_of(&self, known: &[&CStr]) -> bool {
        self.application.iter().chain(&self.engine).any(|name| known.contains(name))
    }
}

pub fn is_steered(names: &Names, Settings { rules, variables }: &Settings) -> bool {
    // The default order alone is no reason to change a program's list.
    let has_work = vulkan::is_concerned_by(rules) || job::id(variables).is_some();
    let is_reached = match exported::route_of(vulkan::ENABLE, variables) {
        Some(Route::Job) => true,
        _ if names.is_any_of(&DESKTOP) => false,
        Some(Route::Shell) => true,
        // Only OpenCL's drivers can say what an index names, and a login starts none.
        _ if rules.uses_indexes() => false,
        Some(Route::Login) | None => rules.has_own_block || names.is_any_of(&COMPUTE),
    };
    rules.steers(Api::Vulkan) && has_work && is_reached
}
