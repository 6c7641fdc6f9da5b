//! Turns the findings' remedies into changes to clsteer's own config and installation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clsteer::config::Key;
use clsteer::config::load::SYSTEM_FILE;
use clsteer::opencl::loader::Loader;
use clsteer::sys::Env;

use super::finding::Remedy;
use crate::edit::document::{self, Change, Edit, TargetApp};
use crate::edit::file;
use crate::error::{Failure, Result};
use crate::install::step::Step;
use crate::install::{Installer, Request};
use crate::probe::privileges;
use crate::sys::output::sudo_clsteer;
use crate::sys::unit_name::UnitName;
use crate::sys::{fs, users};
use crate::systemd::install::plan_user_service;
use crate::systemd::unit::{Manager, Units};
use crate::systemd::{drop_in, user_managers};

#[derive(Default)]
pub struct Mending {
    actions: Vec<Action>,
    /// What the actions will do, for the user to approve.
    pub description: Vec<String>,
    /// What we cannot do from here, and why.
    pub left: Vec<String>,
}

enum Action {
    Edit { path: PathBuf, change: Change, items: Vec<String>, app: Option<TargetApp> },
    Install(Request),
    SteerUserService(Units, UnitName),
}

/// Root mends the system's file, as root's own would reach no user.
fn own_file(env: &Env) -> Result<PathBuf> {
    let is_for_system = users::own_id() == 0 && env.path("CLSTEER_CONFIG").is_none();
    file::file_to_edit(is_for_system, env)
}

impl Mending {
    /// What is done already is left out.
    pub fn plan(remedies: &[Remedy], is_installed: bool, installer: Installer) -> Result<Self> {
        let env = &installer.context.env;
        let mut mending = Self::default();
        let mut requests = BTreeMap::<_, Request>::new();
        let mut services = Vec::new();
        for remedy in remedies {
            if let (Some(_), Some(path)) =
                (users::Invoker::new(env.clone()).sudo_user, remedy.users_path())
            {
                let path = path.display();
                mending.left.push(format!("for {path}, run `clsteer doctor --fix` without sudo"));
                continue;
            }
            let (change, items, path) = match remedy.clone() {
                Remedy::Add(key, items) => (Change::Add(key), items, None),
                Remedy::Replace(key, items, path) => (Change::Replace(key), items, path),
                Remedy::Flatpak => {
                    requests.entry(None).or_default().flatpak = true;
                    continue;
                }
                Remedy::Register(library) => {
                    let request = requests.entry(None).or_default();
                    if users::own_id() != 0 || privileges::writers(&library).is_empty() {
                        request.driver = Some(library);
                    } else {
                        mending.left.push(format!(
                            "{} stays unregistered, as a user can change it and root's \
                             programs would load it; make it root's first",
                            library.display()
                        ));
                    }
                    continue;
                }
                Remedy::Install { prefix, exclusive } => {
                    requests.entry(prefix).or_default().exclusive |= exclusive;
                    continue;
                }
                Remedy::Steer { name, manager, hides_igpus } => {
                    if hides_igpus {
                        let (app, items) =
                            (TargetApp::named(name.stem()), vec!["integrated".into()]);
                        mending.add_edit(
                            SYSTEM_FILE.into(),
                            Change::Add(Key::Hide),
                            items,
                            Some(app),
                        );
                    }
                    let request = requests.entry(None).or_default();
                    match manager {
                        Manager::User => services.push(name),
                        Manager::System => {
                            let is_steered =
                                Units::for_system(Path::new("/")).find_drop_in(&name).is_some();
                            request.services.extend((!is_steered).then_some(name));
                        }
                    }
                    continue;
                }
            };
            mending.add_edit(path.map_or_else(|| own_file(env), Ok)?, change, items, None);
            // A rule does nothing until programs load clsteer.
            if !is_installed {
                requests.entry(None).or_default();
            }
        }
        for (prefix, request) in requests {
            mending.add_installation(Request { prefix, ..request }, installer)?;
        }
        services.dedup();
        for name in services {
            if let Err(failure) = mending.add_user_service(&name, env) {
                mending.left.extend(failure.lines);
            }
        }
        Ok(mending)
    }

    fn add_edit(
        &mut self,
        path: PathBuf,
        change: Change,
        items: Vec<String>,
        app: Option<TargetApp>,
    ) {
        let edit = Edit { change, items: &items, apis: None };
        match file::preview(&path, |text| document::apply(text, &edit, app.as_ref())) {
            Err(failure) => self.left.extend(failure.lines),
            Ok(difference) if difference.is_empty() => {}
            Ok(_) if !fs::may_write(&path) => self.leave_to_root(&path),
            Ok(difference) => {
                self.description.push(format!("edit {}", path.display()));
                self.description.extend(difference.iter().map(|line| format!("  {line}")));
                self.actions.push(Action::Edit { path, change, items, app });
            }
        }
    }

    fn add_installation(&mut self, request: Request, installer: Installer) -> Result {
        let env = &installer.context.env;
        if let (None, Some(source)) = (&request.prefix, Loader::any().named_source(env)) {
            self.left.push(format!(
                "a variable sends the loader to {}, which an installation would not reach; unset \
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
            self.actions.push(Action::Install(request));
        } else {
            self.leave_to_root(&layout.vendors);
        }
        Ok(())
    }

    fn add_user_service(&mut self, name: &UnitName, env: &Env) -> Result {
        let is_own = !users::Invoker::new(env.clone()).is_under_sudo();
        let Some(units) = Units::for_user(&users::Invoker::new(env.clone())).filter(|_| is_own)
        else {
            let command = drop_in::install_command(name, Manager::User);
            return Err(Failure::new(format!("{name} is your own; run `{command}` without sudo")));
        };
        if units.find_drop_in(name).is_none() {
            let steps = plan_user_service(&units, name)?;
            self.description.extend(steps.iter().map(Step::to_string));
            self.actions.push(Action::SteerUserService(units, name.clone()));
        }
        Ok(())
    }

    fn leave_to_root(&mut self, path: &Path) {
        self.left.push(format!(
            "the rest of the fix is in {}, which you may not change; run `{} doctor --fix`",
            path.display(),
            sudo_clsteer()
        ));
    }

    pub fn is_empty(&self) -> bool {
        self.actions.is_empty()
    }

    /// Each action happens whole or can be repeated, so being killed does no harm.
    pub fn carry_out(&self, installer: Installer) -> Result {
        let env = &installer.context.env;
        for action in &self.actions {
            match action {
                Action::Edit { path, change, items, app } => {
                    let edit = Edit { change: *change, items, apis: None };
                    file::rewrite(path, |text| document::apply(text, &edit, app.as_ref()))?;
                    user_managers::renew(path, env);
                    crate::flatpak::install::update_rules(path)?;
                }
                Action::Install(request) => drop(installer.apply(request, |_| Ok(()))?),
                Action::SteerUserService(units, name) => {
                    plan_user_service(units, name)?.iter().try_for_each(|step| step.apply(env))?
                }
            }
        }
        Ok(())
    }
}
