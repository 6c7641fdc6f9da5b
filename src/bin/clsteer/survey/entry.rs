//! One library, and what came of starting it. This is a `[[setup.icd]]` of a machine file, so a
//! field may be added but never renamed.

use clsteer::config::{Api, Driver};
use clsteer::host::text::{file_name, shortened};
use clsteer::opencl::registration::{Form, Registration, SONAME};
use serde::{Deserialize, Serialize};

use super::answer::{Answer, State};
use super::observation::Observation;
use super::set_aside;
use crate::system::files;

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
    /// The library is no OpenCL driver, but the runtime of this API.
    #[serde(skip)]
    pub api: Option<Api>,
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

    /// The last start of an API other than OpenCL, which trials are to improve on.
    pub fn of_api(observation: &Observation) -> Option<Self> {
        let outcome = observation.under_run.as_ref().unwrap_or(observation.settled());
        Some(Self {
            api: Some(observation.api).filter(|&api| api != Api::OpenCl)?.into(),
            library: observation.library.clone()?,
            state: outcome.state,
            detail: outcome.detail.clone(),
            devices: outcome.gpus().count(),
            message: outcome.message.clone(),
            ..Self::default()
        })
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

    /// Its API's, or else its driver's.
    pub fn name(&self) -> String {
        self.api.map_or_else(|| Driver::of_library(&self.library).name(), |api| api.to_string())
    }

    /// The library and the file that names it.
    pub fn title(&self) -> String {
        let library = shortened(&self.library, 200);
        match (&self.file, self.api) {
            (Some(file), _) => format!("{library} (from {file})"),
            (None, Some(api)) => format!("{api} ({library})"),
            (None, None) => library,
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
