//! Decides which Vulkan instances the rules apply to.
//!
//! Hiding or moving a GPU can stop a compositor: wlroots fails without the GPU of its display, and
//! gamescope takes its display from the first one. So a login alone steers only compute programs.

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

/// The application name of the command's probe, which must see what a compute program sees.
pub const PROBE_APPLICATION: &CStr = c"clsteer doctor";
/// Libraries that only compute. ggml is behind llama.cpp, ollama and LM Studio.
const COMPUTE: [&CStr; 4] = [c"ggml-vulkan", c"ncnn", c"Kompute", PROBE_APPLICATION];
/// Compositors, which are exempt even if they start from a shell after `clsteer env`, or match a
/// per-program wildcard. Zink is here because it provides OpenGL to any compositor.
const DESKTOP: [&CStr; 3] = [c"wlroots", c"gamescope", c"mesa zink"];

/// The names in an instance's `VkApplicationInfo`.
pub struct InstanceNames<'a> {
    pub application: Option<&'a CStr>,
    pub engine: Option<&'a CStr>,
}

impl InstanceNames<'_> {
    fn is_any_of(&self, known: &[&CStr]) -> bool {
        self.application.iter().chain(&self.engine).any(|name| known.contains(name))
    }
}

/// Whether the rules apply to the instance with these names.
pub fn is_steered(names: &InstanceNames, Settings { rules, env }: &Settings) -> bool {
    // The default order alone is no reason to change a program's list.
    let has_work = graphics::is_concerned_by(rules)
        || env::job_id(env).is_some()
        || env.has(graphics::MASKED_GPUS);
    let applies_to_instance = match env_journal::set_by(graphics::ENABLE_LAYER, env) {
        Some(SetBy::Job) => true,
        _ if names.is_any_of(&DESKTOP) => false,
        Some(SetBy::Shell) => true,
        // Only OpenCL's drivers can say what an index names, and a login starts none.
        _ if rules.uses_indexes() => false,
        Some(SetBy::Login) | None => rules.has_own_block || names.is_any_of(&COMPUTE),
    };
    rules.steers(Api::Vulkan) && has_work && applies_to_instance
}

/// Logs the decision for each device. It does so only once, as programs enumerate again and again.
pub fn log_selection(selection: &Selection, devices: &[VulkanDevice], rules: &Rules) {
    static HAS_LOGGED: AtomicBool = AtomicBool::new(false);
    if HAS_LOGGED.swap(true, Ordering::Relaxed) {
        return;
    }
    for (device, decision) in devices.iter().zip(&selection.decisions) {
        let address = device.address.map_or("no address".into(), |address| address.to_string());
        info!("Vulkan's {} ({address}): {}", shortened(&device.name, 60), decision.verdict);
    }
    if rules.uses_indexes() {
        warn!(
            "an index cannot select a Vulkan device in this program; use a PCI address, or `clsteer run`"
        );
    } else if selection.visible.is_empty() && !devices.is_empty() {
        warn!("the rules hide every Vulkan device; see `clsteer list`");
    }
}
