//! What `doctor --fix` does about findings. It changes only clsteer's own config and installation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::config::load::SYSTEM_FILE;
use crate::config::{ConfigFile, ConfigLayer, Key};
use crate::opencl::loader::Loader;

use crate::cli::context::Context;
use crate::cli::edit::document::{self, Change, Edit, EditError, TargetApp};
use crate::cli::edit::file;
use crate::cli::error::{Failure, Result};
use crate::cli::flatpak;
use crate::cli::install::step::Step;
use crate::cli::install::{InstallRequest, Installer};
use crate::cli::probe::privileges;
use crate::cli::sys::output::sudo_clsteer;
use crate::cli::sys::unit_name::UnitName;
use crate::cli::sys::{fs, users};
use crate::cli::systemd::install::plan_user_service;
use crate::cli::systemd::unit::{Manager, Units};
use crate::cli::systemd::{drop_in, user_managers};

/// The fix for one finding.
#[derive(Default)]
pub struct Fix {
    pub edit: Option<ConfigEdit>,
    pub install: Option<InstallRequest>,
    /// A service to give our drop-in. The user must restart it.
    pub service: Option<(UnitName, Manager)>,
}

/// A change to one setting of a config file.
#[derive(Clone, PartialEq)]
pub struct ConfigEdit {
    pub change: Change,
    pub items: Vec<String>,
    /// `None` for the system's if we are root or `app` is set, and else for the user's.
    pub file: Option<PathBuf>,
    /// The service in whose `[[app]]` block the setting goes.
    pub app: Option<String>,
}

/// The fixes of several findings, reduced to what is not done yet and what we are allowed to do.
#[derive(Default)]
pub struct FixPlan {
    edits: Vec<(PathBuf, ConfigEdit)>,
    installs: Vec<InstallRequest>,
    user_services: Vec<(Units, UnitName)>,
    /// What will change, for the user to approve.
    pub description: Vec<String>,
    /// The same in one line for each edit and installation, to tell afterwards.
    pub summary: Vec<String>,
    /// What we cannot do from here, and why.
    pub left_to_user: Vec<String>,
}

impl Fix {
    pub fn is_empty(&self) -> bool {
        self.edit.is_none() && self.install.is_none() && self.service.is_none()
    }
}

impl ConfigEdit {
    pub fn add(key: Key, items: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let items = items.into_iter().map(Into::into).collect();
        Self { change: Change::Add(key), items, file: None, app: None }
    }

    pub fn replace(key: Key, items: impl IntoIterator<Item = String>) -> Self {
        Self { change: Change::Replace(key), ..Self::add(key, items) }
    }

    fn path(&self, context: &Context) -> Result<PathBuf> {
        match (&self.file, &self.app) {
            (Some(file), _) => Ok(file.clone()),
            (None, Some(_)) => Ok(SYSTEM_FILE.into()),
            // Root's own file would reach no user.
            (None, None) => {
                let is_for_system =
                    users::own_id() == 0 && context.env.path("CLSTEER_CONFIG").is_none();
                file::file_to_edit(is_for_system, &context.env)
            }
        }
    }

    fn summary(&self) -> String {
        let items = &self.items;
        let app = self.app.as_ref().map(|app| format!(" for {app}")).unwrap_or_default();
        match self.change {
            Change::Add(key) => format!("added {items:?} to `{}`{app}", key.name()),
            Change::Replace(key) => format!("set `{}` to {items:?}{app}", key.name()),
            Change::Reset => format!("removed the rules{app}"),
        }
    }

    fn apply_to(&self, text: &str) -> Result<String, EditError> {
        let edit = Edit { change: self.change, items: &self.items, apis: None };
        document::apply(text, &edit, self.app.as_deref().map(TargetApp::named).as_ref())
    }
}

impl FixPlan {
    pub fn new(fixes: &[&Fix], is_installed: bool, installer: Installer) -> Result<Self> {
        let (context, mut plan) = (installer.context, Self::default());
        // One request for each prefix, and `None` for the system.
        let mut requests = BTreeMap::<Option<PathBuf>, InstallRequest>::new();
        for edit in distinct(fixes.iter().flat_map(|fix| &fix.edit)) {
            if plan.may_change(edit.file.as_deref(), context) {
                plan.add_edit(edit.path(context)?, edit);
                // A rule does nothing until programs load clsteer.
                if !is_installed {
                    requests.entry(None).or_default();
                }
            }
        }
        for request in distinct(fixes.iter().flat_map(|fix| &fix.install)) {
            if plan.may_change(request.prefix.as_deref(), context) {
                let merged = requests.entry(request.prefix.clone()).or_default();
                merged.exclusive |= request.exclusive;
                merged.flatpak |= request.flatpak;
                if let Some(library) = request.driver.as_ref().filter(|it| plan.may_register(it)) {
                    merged.driver = Some(library.clone());
                }
            }
        }
        let mut user_services = Vec::new();
        for (name, manager) in distinct(fixes.iter().flat_map(|fix| &fix.service)) {
            let request = requests.entry(None).or_default();
            if *manager == Manager::User {
                user_services.push(name);
            } else if Units::for_system(Path::new("/")).find_drop_in(name).is_none() {
                request.services.push(name.clone());
            }
        }
        for (prefix, request) in requests {
            plan.add_install(InstallRequest { prefix, ..request }, installer)?;
        }
        for name in user_services {
            if let Err(failure) = plan.add_user_service(name, context) {
                plan.left_to_user.extend(failure.lines);
            }
        }
        Ok(plan)
    }

    pub fn is_empty(&self) -> bool {
        self.edits.is_empty() && self.installs.is_empty() && self.user_services.is_empty()
    }

    /// The rules that the edits add for all programs, each with its file.
    pub fn new_rules(&self) -> impl Iterator<Item = (&Path, ConfigLayer)> {
        self.edits.iter().filter(|(_, edit)| edit.app.is_none()).filter_map(|(path, edit)| {
            let text = edit.apply_to("").ok()?;
            Some((path.as_path(), ConfigFile::parse(path, &text, &mut Vec::new()).top))
        })
    }

    /// Makes the changes. Each is atomic or can be repeated, so being killed does no harm. The steps
    /// of an installation are planned anew, as an edit may have created a directory.
    pub fn apply(&self, installer: Installer) -> Result {
        let env = &installer.context.env;
        for (path, edit) in &self.edits {
            file::rewrite(path, |text| edit.apply_to(text))?;
            user_managers::renew(path, env);
            flatpak::install::update_rules(path)?;
        }
        for request in &self.installs {
            installer.apply(request, |_| Ok(()))?;
        }
        for (units, name) in &self.user_services {
            plan_user_service(units, name)?.iter().try_for_each(|step| step.apply(env))?;
        }
        Ok(())
    }

    /// Under sudo we leave the user's own config file and conda environment alone, and say so.
    fn may_change(&mut self, path: Option<&Path>, context: &Context) -> bool {
        let is_users =
            |path: &&Path| context.invoker.is_under_sudo() && !path.starts_with("/etc/clsteer");
        let Some(path) = path.filter(is_users) else { return true };
        self.left_to_user
            .push(format!("for {}, run `clsteer doctor --fix` without sudo", path.display()));
        false
    }

    /// Root registers no driver that a user can change, and says so.
    fn may_register(&mut self, library: &Path) -> bool {
        let is_safe = users::own_id() != 0 || privileges::writers(library).is_empty();
        if !is_safe {
            self.left_to_user.push(format!(
                "{} stays unregistered, as a user can change it and root's programs would load it; \
                 make it root's first",
                library.display()
            ));
        }
        is_safe
    }

    fn add_edit(&mut self, path: PathBuf, edit: &ConfigEdit) {
        let is_planned = self.edits.iter().any(|(other, it)| {
            (other, it.change, &it.items, &it.app) == (&path, edit.change, &edit.items, &edit.app)
        });
        match file::preview(&path, |text| edit.apply_to(text)) {
            Err(failure) => self.left_to_user.extend(failure.lines),
            Ok(diff) if diff.is_empty() || is_planned => {}
            Ok(_) if !fs::may_write(&path) => self.leave_to_root(&path),
            Ok(diff) => {
                self.description.push(format!("edit {}", path.display()));
                self.description.extend(diff.iter().map(|line| format!("  {line}")));
                self.summary.push(format!("{}, in {}", edit.summary(), path.display()));
                self.edits.push((path, edit.clone()));
            }
        }
    }

    fn add_install(&mut self, request: InstallRequest, installer: Installer) -> Result {
        let env = &installer.context.env;
        if let (None, Some(source)) = (&request.prefix, Loader::any().named_source(env)) {
            self.left_to_user.push(format!(
                "an environment variable sends the loader to {}, which an installation would not reach; unset \
                 OCL_ICD_VENDORS and OPENCL_VENDOR_PATH, or use `clsteer run`",
                source.display()
            ));
            return Ok(());
        }
        let (layout, mut steps) = (request.layout()?, installer.plan(&request)?);
        steps.retain(Step::changes_something);
        if steps.is_empty() {
            return Ok(());
        }
        if fs::may_write(&layout.registration) {
            self.description.extend(steps.iter().map(Step::to_string));
            self.summary.extend(install_summary(&request));
            self.installs.push(request);
        } else {
            self.leave_to_root(&layout.vendors);
        }
        Ok(())
    }

    fn add_user_service(&mut self, name: &UnitName, context: &Context) -> Result {
        let Some(units) =
            Units::for_user(&context.invoker).filter(|_| !context.invoker.is_under_sudo())
        else {
            let command = drop_in::install_command(name, Manager::User);
            return Err(Failure::new(format!("{name} is your own; run `{command}` without sudo")));
        };
        if units.find_drop_in(name).is_none() {
            self.description.extend(plan_user_service(&units, name)?.iter().map(Step::to_string));
            self.summary.push(format!("gave {name} a drop-in that steers it"));
            self.user_services.push((units, name.clone()));
        }
        Ok(())
    }

    fn leave_to_root(&mut self, path: &Path) {
        self.left_to_user.push(format!(
            "the rest of the fix is in {}, which you may not change; run `{} doctor --fix`",
            path.display(),
            sudo_clsteer()
        ));
    }
}

fn install_summary(request: &InstallRequest) -> Vec<String> {
    let place = request.prefix.as_ref().map_or("the system".into(), |it| it.display().to_string());
    let how = if request.exclusive { ", with exclusive loading" } else { "" };
    let mut lines = vec![format!("installed or updated clsteer in {place}{how}")];
    lines.extend(request.driver.iter().map(|library| format!("registered {}", library.display())));
    lines.extend(request.flatpak.then(|| "installed the Flatpak extension".into()));
    lines.extend(
        request.services.iter().map(|name| format!("gave {name} a drop-in that steers it")),
    );
    lines
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
