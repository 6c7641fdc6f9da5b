//! The record of what we have exported, and of what stood there before.
//!
//! A vendor's variable that the user set bounds the rules. One that we set for a login must not, or
//! no rule could ever be loosened. The record tells the two apart. It travels in the environment,
//! also to other machines, where our values name nothing.

use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

use super::env::{RECORD, is_driver_variable, job_id};
use super::{amd, nvidia};
use crate::gpu::{Gpu, addresses};
use crate::sys::{Env, EnvDiff};

pub const PRELOAD: &str = "LD_PRELOAD";
/// Older loaders read only the second.
pub const VULKAN_DRIVERS: [&str; 2] = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"];

/// The lists that a scheduler may set.
const SCHEDULERS_LISTS: [&str; 3] =
    [amd::ROCR_VISIBLE_DEVICES, amd::GPU_DEVICE_ORDINAL, nvidia::CUDA_VISIBLE_DEVICES];

/// Whom variables were exported for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SetBy {
    Login,
    Shell,
    /// Its lists bound whatever is started inside it.
    Job,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    #[serde(skip_serializing_if = "Option::is_none")]
    boot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<String>,
    /// Oldest first.
    changes: Vec<Entry>,
}

/// `None` is an unset variable.
#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<String>,
    by: SetBy,
}

/// The changes that take back all that we exported, but for a job's lists. `gpus` is called only if
/// the user has set a list that counts within ours.
pub fn undo(env: &Env, boot: Option<&str>, gpus: impl FnOnce() -> Vec<Gpu>) -> EnvDiff {
    let mut changes = EnvDiff::default();
    if !env.has(RECORD) {
        return changes;
    }
    let mut record = Record::read(env, boot);
    let is_foreign = record.is_stale(boot) || record.is_from_before_the_job(env);
    let (kept, undone): (Vec<Entry>, Vec<Entry>) = std::mem::take(&mut record.changes)
        .into_iter()
        .partition(|entry| entry.binds() && !is_foreign);
    for entry in undone.iter().rev() {
        changes.set_or_unset(&entry.name, entry.from.as_ref());
    }
    if changes.touches(amd::ROCR_VISIBLE_DEVICES) && !is_foreign {
        renumber_users_lists(env, &mut changes, gpus);
    }
    record.changes = kept;
    changes.set_or_unset(RECORD, record.to_text());
    changes
}

/// The changes that take back the overrides that we exported, and nothing else.
pub fn undo_overrides(env: &Env) -> EnvDiff {
    let mut changes = EnvDiff::default();
    if env.has(RECORD) {
        let entries = Record::read(env, None).changes.into_iter().rev();
        for entry in entries.filter(|entry| entry.name.starts_with(amd::OVERRIDE)) {
            changes.set_or_unset(&entry.name, entry.from);
        }
    }
    changes
}

/// The user's own indexes count in our list, and must name the same GPUs without it.
fn renumber_users_lists(env: &Env, changes: &mut EnvDiff, gpus: impl FnOnce() -> Vec<Gpu>) {
    let restored = env.with(changes);
    let lists = [amd::hip_mask_name(env), Some(amd::GPU_DEVICE_ORDINAL)];
    let is_users = |name: &&str| restored.has(name) && !changes.touches(name);
    let lists: Vec<&str> = lists.into_iter().flatten().filter(is_users).collect();
    if lists.is_empty() {
        return;
    }
    let gpus = gpus();
    let (ours, users) = (amd::visible_to_rocr(&gpus, env), amd::visible_to_rocr(&gpus, &restored));
    for name in lists {
        let named = addresses(&amd::apply_mask(&ours, restored.get(name)));
        let is_nvidias = !amd::api_masks(&gpus).any(|other| other == name);
        let target = if is_nvidias { amd::HIP_VISIBLE_DEVICES } else { name };
        changes.set(target, amd::indexes_of(&named, &addresses(&users)));
    }
}

/// Adds the record of `changes` to them. `variables` are as [`undo`] has left them.
pub fn recorded(mut changes: EnvDiff, by: SetBy, env: &Env, boot: Option<&str>) -> EnvDiff {
    let mut record = Record::read(env, boot);
    let text = |value: &OsStr| value.to_string_lossy().into_owned();
    for (name, value) in changes.iter() {
        let (from, to) = (env.raw(name).map(text), value.map(text));
        record.changes.push(Entry { name: name.to_owned(), from, to, by });
    }
    (record.boot, record.job) = (boot.map(str::to_owned), job_id(env).map(str::to_owned));
    if !changes.is_empty() {
        changes.set_or_unset(RECORD, record.to_text());
    }
    changes
}

/// Whether `run` or `env` has exported anything that still holds here.
pub fn has_more_than_a_login(env: &Env, boot: Option<&str>) -> bool {
    let record = Record::read(env, boot);
    !record.is_stale(boot)
        && !record.is_from_before_the_job(env)
        && record.changes.iter().any(|entry| entry.by != SetBy::Login)
}

/// `None` if the variable is not ours.
pub fn set_by(name: &str, env: &Env) -> Option<SetBy> {
    let record = Record::read(env, None);
    record.changes.iter().rfind(|entry| entry.name == name).map(|newest| newest.by)
}

pub fn is_ours(name: &str, env: &Env) -> bool {
    set_by(name, env).is_some()
}

pub fn was_set_before_us(name: &str, env: &Env) -> bool {
    let record = Record::read(env, None);
    match record.changes.iter().find(|entry| entry.name == name) {
        Some(oldest) => oldest.from.is_some(),
        None => env.has(name),
    }
}

impl Record {
    /// Leaves out what is no longer ours. A record that we cannot read leaves all to the user.
    fn read(env: &Env, boot: Option<&str>) -> Self {
        let text = env.get(RECORD).unwrap_or_default();
        let mut record: Self = serde_json::from_str(text).unwrap_or_default();
        let (is_stale, is_in_new_job) = (record.is_stale(boot), record.is_from_before_the_job(env));
        let mut earlier = env.clone();
        for entry in std::mem::take(&mut record.changes).into_iter().rev() {
            let is_replaced = earlier.get(&entry.name) != entry.to.as_deref()
                || (is_in_new_job && entry.may_be_schedulers(is_stale));
            if entry.is_sound() && !is_replaced {
                match &entry.from {
                    Some(value) => earlier.set(&entry.name, value),
                    None => earlier.remove(&entry.name),
                }
                record.changes.insert(0, entry);
            }
        }
        record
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

impl Entry {
    fn binds(&self) -> bool {
        let name = self.name.as_str();
        self.by == SetBy::Job
            && (name == amd::ROCR_VISIBLE_DEVICES || amd::API_MASKS.contains(&name))
    }

    /// A scheduler may have set the very value that we had, and that is then the job's grant. Only
    /// another machine's UUIDs are surely not.
    fn may_be_schedulers(&self, is_stale: bool) -> bool {
        let Some(value) = &self.to else { return false };
        let is_indexes = value.starts_with(|first: char| first.is_ascii_digit());
        SCHEDULERS_LISTS.contains(&self.name.as_str())
            && (is_indexes || (value.starts_with("GPU-") && !is_stale))
    }

    /// The name goes into lines for a shell, the old value into a program's environment, and anyone
    /// may have written the record.
    fn is_sound(&self) -> bool {
        let is_plain = self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let name = self.name.as_str();
        let is_loaders = name == PRELOAD || VULKAN_DRIVERS.contains(&name);
        let has_nul = self.from.as_ref().is_some_and(|value| value.contains('\0'));
        is_plain && !has_nul && (is_driver_variable(name) || is_loaders)
    }
}
