//! Which Vulkan instances the rules hold for.
//!
//! To hide or move a GPU can stop a compositor: wlroots fails without the GPU of its display, and
//! gamescope takes its display from the first one. So a login alone reaches only compute programs.

#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};

use log::{info, warn};

use crate::config::load::Settings;
use crate::config::{Api, Rules};
use crate::policy::env_journal::{self, SetBy};
use crate::policy::graphics::{self, VulkanDevice};
use crate::policy::{Selection, env};
use crate::sys::text::shortened;

/// `doctor` is to get what a compute program gets.
pub const PROBE_APPLICATION: &CStr = c"clsteer doctor";
/// Libraries that only compute. ggml is behind llama.cpp, ollama and LM Studio.
const COMPUTE: [&CStr; 4] = [c"ggml-vulkan", c"ncnn", c"Kompute", PROBE_APPLICATION];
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

pub fn is_steered(names: &Names, Settings { rules, env }: &Settings) -> bool {
    // The default order alone is no reason to change a program's list.
    let has_work = graphics::is_concerned_by(rules) || env::job_id(env).is_some();
    let is_reached = match env_journal::set_by(graphics::ENABLE_LAYER, env) {
        Some(SetBy::Job) => true,
        _ if names.is_any_of(&DESKTOP) => false,
        Some(SetBy::Shell) => true,
        // Only OpenCL's drivers can say what an index names, and a login starts none.
        _ if rules.uses_indexes() => false,
        Some(SetBy::Login) | None => rules.has_own_block || names.is_any_of(&COMPUTE),
    };
    rules.steers(Api::Vulkan) && has_work && is_reached
}

// What the layer says about its choice.

/// Only once, as programs ask for their devices again and again.
pub fn tell_of(selection: &Selection, devices: &[VulkanDevice], rules: &Rules) {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    if HAS_TOLD.swap(true, Ordering::Relaxed) {
        return;
    }
    for (device, decision) in devices.iter().zip(&selection.decisions) {
        let address = device.address.map_or("no address".into(), |address| address.to_string());
        info!("Vulkan's {} ({address}): {}", shortened(&device.name, 60), decision.verdict);
    }
    if rules.uses_indexes() {
        warn!("an index names no GPU in Vulkan here; use a PCI address, or `clsteer run`");
    } else if selection.visible.is_empty() && !devices.is_empty() {
        warn!("the rules leave Vulkan no device; see `clsteer list`");
    }
}
