//! How OpenCL is set up on a machine. This is the `[setup]` part of a machine file, so a field
//! may be added but never renamed.

use clsteer::config::Apis;
use clsteer::host::text::{file_name, shortened};
use clsteer::opencl::loader::Loader;
use clsteer::opencl::registration::{Form, Registration, SONAME};
use serde::{Deserialize, Serialize};

use super::answer::{Answer, State};
use super::flatpaks::Flatpaks;
use super::host::Host;
use super::installed::Installed;
use super::launchers::Launcher;
use super::set_aside;
use super::trial::Trial;
use crate::system::files;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// The loader will start clsteer.
    pub installed: bool,
    /// But only after it has started AMD's runtime, which we then cannot steer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub too_late: bool,
    /// Those that are installed, of HIP, CUDA and Vulkan.
    #[serde(skip_serializing_if = "Apis::is_empty")]
    pub other_apis: Apis,
    /// Set-aside `.icd` files that nothing reads any more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub orphans: Vec<String>,
    /// Whether AMD's runtime reads `HSA_OVERRIDE_GFX_VERSION_<n>`, if we could tell.
    pub has_node_overrides: Option<bool>,
    pub host: Host,
    pub installation: Installed,
    pub dead_path: Option<DeadPath>,
    /// `None` if there is no `libOpenCL.so.1`.
    pub loader: Option<Loader>,
    pub conda: Option<Conda>,
    pub flatpak: Option<Flatpaks>,
    pub conflict: Option<Conflict>,
    #[serde(rename = "icd", skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<Entry>,
    #[serde(rename = "unusable_node", skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(rename = "trial", skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
    #[serde(rename = "launcher", skip_serializing_if = "Vec::is_empty")]
    pub launchers: Vec<Launcher>,
}

/// A variable sends the loader to a place that does not exist.
#[derive(Serialize, Deserialize)]
pub struct DeadPath {
    pub variable: String,
    pub path: String,
    /// It came from `clsteer env`.
    pub is_ours: bool,
}

/// An active conda environment that has a loader of its own.
#[derive(Serialize, Deserialize)]
pub struct Conda {
    pub prefix: String,
    pub installed: bool,
}

/// Drivers that work alone and fail in one process.
#[derive(Serialize, Deserialize)]
pub struct Conflict {
    pub libraries: Vec<String>,
    pub detail: String,
}

/// One registration of a driver, and what came of trying it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub file: Option<String>,
    pub form: Form,
    /// As the file names it.
    pub library: String,
    /// The same for every name of one library, if it loads.
    pub resolved: Option<String>,
    /// Only clsteer reads it.
    pub exclusive: bool,
    /// An exclusive installation has set aside a file of this name, and here it is again.
    pub put_back: bool,
    pub state: State,
    pub detail: String,
    /// How many devices it shows.
    pub devices: usize,
    /// The last that it printed, if it did start.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// A directory that has the file which the dynamic linker did not find.
    pub found_in: Option<String>,
}

/// A device file of a GPU that this user cannot open.
#[derive(Serialize, Deserialize)]
pub struct DeviceNode {
    pub path: String,
    /// By its permissions. Otherwise a container or a cgroup withholds it.
    pub denied: bool,
    pub group: Option<String>,
}

impl Setup {
    /// Changes every text that can hold a path or a driver's message.
    pub fn map_free_texts(&mut self, change: impl Fn(&str) -> String) {
        if let Some(loader) = &mut self.loader {
            for path in [&mut loader.path, &mut loader.built_in_vendors] {
                *path = change(&path.to_string_lossy()).into();
            }
        }
        let mut texts: Vec<&mut String> = self.orphans.iter_mut().collect();
        texts.extend(self.installation.paths_mut());
        texts.extend(self.conda.as_mut().map(|conda| &mut conda.prefix));
        if let Some(Conflict { libraries, detail }) = &mut self.conflict {
            texts.extend(libraries.iter_mut().chain([detail]));
        }
        texts.extend(self.device_nodes.iter_mut().flat_map(|node| &mut node.group));
        texts.extend(self.flatpak.iter_mut().flat_map(|flatpak| &mut flatpak.rival));
        texts.extend(self.dead_path.as_mut().map(|dead| &mut dead.path));
        texts.extend(self.host.assignments.iter_mut().map(|found| &mut found.file));
        texts.extend(self.trials.iter_mut().map(|trial| &mut trial.library));
        texts.extend(self.launchers.iter_mut().flat_map(Launcher::texts_mut));
        for Entry { file, library, resolved, detail, message, found_in, .. } in &mut self.entries {
            texts.extend(file.iter_mut().chain(resolved).chain(found_in));
            texts.extend([library, detail, message]);
        }
        for text in texts {
            *text = change(text);
        }
    }
}

impl Conflict {
    pub fn trouble(&self) -> String {
        let Self { libraries, detail } = self;
        format!("{} each work alone, but fail in one process: {detail}", libraries.join(" and "))
    }
}

impl Entry {
    /// With no `answer`, the library was not tried.
    pub fn new(found: &Registration, exclusive: bool, answer: Option<&Answer>) -> Self {
        let mut entry = Self { exclusive, state: State::Skipped, ..Self::default() };
        if let Some(file) = &found.file {
            entry.file = Some(file.display().to_string());
            entry.put_back = files::is_there(&set_aside::name_for(file));
        }
        match &found.content {
            Ok(content) => {
                entry.library = content.library.display().to_string();
                entry.form = content.form;
            }
            Err(error) => (entry.state, entry.detail) = (State::Unreadable, error.to_string()),
        }
        if let Some(answer) = answer {
            entry.state = answer.state;
            entry.detail = answer.detail.clone();
            entry.resolved = answer.resolved.clone();
            entry.devices = answer.device_count();
            entry.message = answer.message.clone();
        }
        entry
    }

    /// The library, or one that it needs, if the dynamic linker did not find that.
    pub fn missing_file(&self) -> Option<&str> {
        Some(self.detail.split_once(": cannot open shared object file")?.0)
    }

    /// Whether this registers clsteer, whose library is gone.
    pub fn is_lost_clsteer(&self) -> bool {
        self.missing_file().is_some_and(|file| file_name(file) == SONAME)
    }

    /// Whether this registers clsteer, whose library is there and does not work.
    pub fn is_broken_clsteer(&self) -> bool {
        let has_failed = matches!(
            self.state,
            State::DoesNotLoad | State::NotADriver | State::Crashes | State::Hangs
        );
        has_failed && file_name(&self.library) == SONAME && !self.is_lost_clsteer()
    }

    /// The library and the file that names it.
    pub fn title(&self) -> String {
        let library = shortened(&self.library, 200);
        match &self.file {
            Some(file) => format!("{library} (from {file})"),
            None => library,
        }
    }

    /// What is wrong, in a sentence without its full stop.
    pub fn trouble(&self) -> Option<String> {
        let (title, detail) = (self.title(), &self.detail);
        Some(match self.state {
            State::Unreadable => format!("{} cannot be used: {detail}", self.file.as_deref()?),
            State::DoesNotLoad => format!("{title} does not load: {detail}"),
            State::NotADriver => format!("{title} is of no use: {detail}"),
            State::Crashes => format!("{title} crashes when it starts: {detail}"),
            State::Hangs => format!("{title} hangs when it starts: {detail}"),
            _ if self.form == Form::Untidy && !self.exclusive => format!(
                "{} has more than a library's name in it (a CR, a space or a comment), so loaders \
                 pass it over",
                self.file.as_deref()?
            ),
            _ => return None,
        })
    }
}
