//! The journal of the environment variables that we have exported, and of their earlier values.
//!
//! A visibility mask that the user set limits the rules. One that we set for a login must not, or
//! no rule could ever be loosened. The journal tells the two apart. It travels in the environment,
//! also to other machines, where our values name nothing.

use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

use super::env::{RECORD, is_driver_variable, job_id};
use super::{amd, nvidia};
use crate::gpu::{Gpu, addresses};
use crate::sys::{Env, EnvDiff};

pub const PRELOAD: &str = "LD_PRELOAD";
/// The variables that list Vulkan's drivers. Older loaders read only the second.
pub const VULKAN_DRIVERS: [&str; 2] = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"];

/// The visibility masks that a scheduler may set.
const SCHEDULER_MASKS: [&str; 3] =
    [amd::ROCR_VISIBLE_DEVICES, amd::GPU_DEVICE_ORDINAL, nvidia::CUDA_VISIBLE_DEVICES];

/// What an environment variable was exported for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SetBy {
    Login,
    Shell,
    /// A program that `run` starts. Its masks limit whatever is started inside it.
    Job,
}

/// The changes that undo all that we exported, except a job's masks. `gpus` is called only if the
/// user has set a mask that counts within ours.
pub fn undo(env: &Env, boot: Option<&str>, gpus: impl FnOnce() -> Vec<Gpu>) -> EnvDiff {
    let mut changes = EnvDiff::default();
    if !env.has(RECORD) {
        return changes;
    }
    let mut journal = Journal::read(env, boot);
    let is_foreign = journal.is_stale(boot) || journal.is_from_before_the_job(env);
    let (kept, undone): (Vec<Change>, Vec<Change>) = std::mem::take(&mut journal.changes)
        .into_iter()
        .partition(|change| change.is_job_mask() && !is_foreign);
    for change in undone.iter().rev() {
        changes.set_or_unset(&change.name, change.from.as_ref());
    }
    if changes.touches(amd::ROCR_VISIBLE_DEVICES) && !is_foreign {
        renumber_user_masks(env, &mut changes, gpus);
    }
    journal.changes = kept;
    changes.set_or_unset(RECORD, journal.to_text());
    changes
}

/// The changes that undo the ISA overrides that we exported, and nothing else.
pub fn undo_overrides(env: &Env) -> EnvDiff {
    let mut changes = EnvDiff::default();
    if env.has(RECORD) {
        let newest_first = Journal::read(env, None).changes.into_iter().rev();
        for change in newest_first.filter(|change| change.name.starts_with(amd::OVERRIDE)) {
            changes.set_or_unset(&change.name, change.from);
        }
    }
    changes
}

/// Adds the journal of `changes` to them. `env` is as [`undo`] has left it.
pub fn recorded(mut changes: EnvDiff, by: SetBy, env: &Env, boot: Option<&str>) -> EnvDiff {
    let mut journal = Journal::read(env, boot);
    let text = |value: &OsStr| value.to_string_lossy().into_owned();
    for (name, value) in changes.iter() {
        let (from, to) = (env.raw(name).map(text), value.map(text));
        journal.changes.push(Change { name: name.to_owned(), from, to, by });
    }
    (journal.boot, journal.job) = (boot.map(str::to_owned), job_id(env).map(str::to_owned));
    if !changes.is_empty() {
        changes.set_or_unset(RECORD, journal.to_text());
    }
    changes
}

/// Whether `run` or `env` has exported anything that still holds here.
pub fn has_more_than_a_login(env: &Env, boot: Option<&str>) -> bool {
    let journal = Journal::read(env, boot);
    !journal.is_stale(boot)
        && !journal.is_from_before_the_job(env)
        && journal.changes.iter().any(|change| change.by != SetBy::Login)
}

/// What we exported this variable for; `None` if it is not ours.
pub fn set_by(name: &str, env: &Env) -> Option<SetBy> {
    let journal = Journal::read(env, None);
    journal.changes.iter().rfind(|change| change.name == name).map(|newest| newest.by)
}

pub fn is_ours(name: &str, env: &Env) -> bool {
    set_by(name, env).is_some()
}

pub fn was_set_before_us(name: &str, env: &Env) -> bool {
    let journal = Journal::read(env, None);
    match journal.changes.iter().find(|change| change.name == name) {
        Some(oldest) => oldest.from.is_some(),
        None => env.has(name),
    }
}

/// Renumbers the user's own masks. Their indexes count within our mask, and must name the same GPUs
/// without it.
fn renumber_user_masks(env: &Env, changes: &mut EnvDiff, gpus: impl FnOnce() -> Vec<Gpu>) {
    let restored = env.with(changes);
    let masks = [amd::hip_mask_name(env), Some(amd::GPU_DEVICE_ORDINAL)];
    let is_users = |name: &&str| restored.has(name) && !changes.touches(name);
    let masks: Vec<&str> = masks.into_iter().flatten().filter(is_users).collect();
    if masks.is_empty() {
        return;
    }
    let gpus = gpus();
    let (ours, users) = (amd::visible_to_rocr(&gpus, env), amd::visible_to_rocr(&gpus, &restored));
    for name in masks {
        let named = addresses(&amd::apply_mask(&ours, restored.get(name)));
        let is_for_nvidia = !amd::api_masks(&gpus).any(|other| other == name);
        let target = if is_for_nvidia { amd::HIP_VISIBLE_DEVICES } else { name };
        changes.set(target, amd::indexes_of(&named, &addresses(&users)));
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Journal {
    #[serde(skip_serializing_if = "Option::is_none")]
    boot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<String>,
    /// Oldest first.
    changes: Vec<Change>,
}

/// One change to an environment variable. `None` is unset.
#[derive(Serialize, Deserialize)]
struct Change {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<String>,
    by: SetBy,
}

impl Journal {
    /// Reads the journal, without the changes that someone has since overwritten. If it does not
    /// parse, every variable counts as the user's.
    fn read(env: &Env, boot: Option<&str>) -> Self {
        let text = env.get(RECORD).unwrap_or_default();
        let mut journal: Self = serde_json::from_str(text).unwrap_or_default();
        let (is_stale, is_in_new_job) =
            (journal.is_stale(boot), journal.is_from_before_the_job(env));
        let mut earlier = env.clone();
        for change in std::mem::take(&mut journal.changes).into_iter().rev() {
            let is_replaced = earlier.get(&change.name) != change.to.as_deref()
                || (is_in_new_job && change.may_be_schedulers(is_stale));
            if change.is_valid() && !is_replaced {
                match &change.from {
                    Some(value) => earlier.set(&change.name, value),
                    None => earlier.remove(&change.name),
                }
                journal.changes.insert(0, change);
            }
        }
        journal
    }

    fn is_stale(&self, boot: Option<&str>) -> bool {
        self.boot.as_deref().zip(boot).is_some_and(|(then, now)| then != now)
    }

    fn is_from_before_the_job(&self, env: &Env) -> bool {
        job_id(env).is_some_and(|id| self.job.as_deref() != Some(id))
    }

    fn to_text(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| !self.changes.is_empty())
    }
}

impl Change {
    fn is_job_mask(&self) -> bool {
        let name = self.name.as_str();
        self.by == SetBy::Job
            && (name == amd::ROCR_VISIBLE_DEVICES || amd::API_MASKS.contains(&name))
    }

    /// Whether a scheduler may have set this mask to the very value that we had, which is then the
    /// job's allocation. Only another machine's UUIDs are surely not.
    fn may_be_schedulers(&self, is_stale: bool) -> bool {
        let Some(value) = &self.to else { return false };
        let is_indexes = value.starts_with(|first: char| first.is_ascii_digit());
        SCHEDULER_MASKS.contains(&self.name.as_str())
            && (is_indexes || (value.starts_with("GPU-") && !is_stale))
    }

    /// Whether the change is safe to undo. The name goes into lines for a shell, the old value into
    /// a program's environment, and anyone may have written the journal.
    fn is_valid(&self) -> bool {
        let is_plain = self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let name = self.name.as_str();
        let is_loaders = name == PRELOAD || VULKAN_DRIVERS.contains(&name);
        let has_nul = self.from.as_ref().is_some_and(|value| value.contains('\0'));
        is_plain && !has_nul && (is_driver_variable(name) || is_loaders)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::env;

    /// The environment after we have changed the user's `HIP_VISIBLE_DEVICES=0,1` to `0`.
    fn exported(by: SetBy) -> Env {
        let (before, mut changes) = (env("HIP_VISIBLE_DEVICES=0,1"), EnvDiff::default());
        changes.set(amd::HIP_VISIBLE_DEVICES, "0");
        before.with(&recorded(changes, by, &before, Some("boot")))
    }

    fn mask_after_undo(env: &Env, boot: &str) -> String {
        env.with(&undo(env, Some(boot), Vec::new)).get(amd::HIP_VISIBLE_DEVICES).unwrap().into()
    }

    #[test]
    fn a_logins_mask_is_undone_and_a_jobs_only_on_another_boot() {
        assert_eq!(mask_after_undo(&exported(SetBy::Login), "boot"), "0,1");
        assert_eq!(mask_after_undo(&exported(SetBy::Job), "boot"), "0");
        assert_eq!(mask_after_undo(&exported(SetBy::Job), "another"), "0,1");
    }

    #[test]
    fn a_mask_that_the_user_has_changed_since_is_theirs() {
        let mut env = exported(SetBy::Login);
        env.set(amd::HIP_VISIBLE_DEVICES, "1");
        assert_eq!(mask_after_undo(&env, "boot"), "1");
    }
}
