//! Turns the findings' remedies into changes to clsteer's own config and installation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clsteer::config::Key;
use clsteer::config::load::SYSTEM_FILE;
use clsteer::opencl::loader::Loader;
use clsteer::sys::Env;

use super::finding::Remedy;
use crate::args::Target;
use crate::edit::document::{self, Change, Edit, TargetApp};
use crate::edit::file;
use crate::error::{Failure, Result};
use crate::flatpak::extension;
use crate::install;
use crate::install::layout::Layout;
use crate::install::step::{Installer, Step};
use crate::install::system::Reach;
use crate::install::vendors::register_driver;
use crate::probe::privileges;
use crate::sys::output::sudo_clsteer;
use crate::sys::{fs, users};
use crate::systemd::drop_in;
use crate::systemd::unit::{Manager, UnitName, Units};

#[derive(Default)]
pub struct Mending {
    actions: Vec<Action>,
    /// What the actions will do, for the user to approve.
    pub description: Vec<String>,
    /// What we cannot do from here, and why.
    pub left: Vec<String>,
}

enum Action {
    Edit {
        path: PathBuf,
        change: Change,
        items: Vec<String>,
        app: Option<TargetApp>,
    },
    Install {
        layout: Box<Layout>,
        exclusive: bool,
    },
    /// The steps are planned anew when their turn comes, as an earlier action may change them.
    InSystem(Planner),
}

type Planner = Box<dyn Fn(&Layout) -> Result<Vec<Step>>>;

/// Root mends the system's file, as root's own would reach no user.
fn own_file(env: &Env) -> Result<PathBuf> {
    let is_for_system = users::own_id() == 0 && env.path("CLSTEER_CONFIG").is_none();
    file::file_to_edit(is_for_system, env)
}

fn of_system() -> Result<Layout> {
    Layout::new(&Target { prefix: None, root: None, dry_run: false })
}

impl Mending {
    /// What is done already is left out.
    pub fn plan(remedies: &[Remedy], is_installed: bool, env: &Env) -> Result<Self> {
        let mut mending = Self::default();
        let mut exclusive_by_prefix = BTreeMap::new();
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
                Remedy::Flatpak | Remedy::Register(_) => {
                    exclusive_by_prefix.entry(None).or_default();
                    continue;
                }
                Remedy::Install { prefix, exclusive } => {
                    *exclusive_by_prefix.entry(prefix).or_default() |= exclusive;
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
                    exclusive_by_prefix.entry(None).or_default();
                    services.push((name, manager));
                    continue;
                }
            };
            mending.add_edit(path.map_or_else(|| own_file(env), Ok)?, change, items, None);
            // A rule does nothing until programs load clsteer.
            if !is_installed {
                exclusive_by_prefix.entry(None).or_default();
            }
        }
        for (prefix, exclusive) in exclusive_by_prefix {
            mending.add_installation(prefix, exclusive, env)?;
        }
        if remedies.contains(&Remedy::Flatpak) {
            let env = env.clone();
            mending.add_steps(Box::new(move |layout| extension::set_up(layout, &env)))?;
        }
        for remedy in remedies.iter().filter(|_| Loader::any().named_source(env).is_none()) {
            if let Remedy::Register(library) = remedy.clone() {
                if users::own_id() == 0 && !privileges::writers(&library).is_empty() {
                    let library = library.display();
                    mending.left.push(format!(
                        "{library} stays unregistered, as a user can change it and root's \
                         programs would load it; make it root's first"
                    ));
                    continue;
                }
                mending.add_steps(Box::new(move |layout| register_driver(layout, &library)))?;
            }
        }
        services.dedup();
        for (name, manager) in services {
            if let Err(failure) = mending.add_drop_in(&name, manager, env) {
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

    fn add_installation(&mut self, prefix: Option<PathBuf>, exclusive: bool, env: &Env) -> Result {
        if let (None, Some(source)) = (&prefix, Loader::any().named_source(env)) {
            self.left.push(format!(
                "a variable sends the loader to {}, which an installation would not reach; unset \
                 OCL_ICD_VENDORS and OPENCL_VENDOR_PATH, or use `clsteer run`",
                source.display()
            ));
            return Ok(());
        }
        let layout = Layout::new(&Target { prefix, root: None, dry_run: false })?;
        let mut steps = install::plan_install(&layout, exclusive, Reach::AsChosenBefore)?;
        steps.retain(Step::changes_something);
        if steps.is_empty() {
            return Ok(());
        }
        if fs::may_write(&layout.registration) {
            self.description.extend(steps.iter().map(Step::to_string));
            self.actions.push(Action::Install { layout: Box::new(layout), exclusive });
        } else {
            self.leave_to_root(&layout.vendors);
        }
        Ok(())
    }

    fn add_steps(&mut self, planner: Planner) -> Result {
        let layout = of_system()?;
        if !fs::may_write(&layout.record) {
            self.leave_to_root(&layout.record);
            return Ok(());
        }
        let mut steps = planner(&layout)?;
        steps.retain(Step::changes_something);
        self.description.extend(steps.iter().map(Step::to_string));
        self.actions.extend((!steps.is_empty()).then_some(Action::InSystem(planner)));
        Ok(())
    }

    fn add_drop_in(&mut self, name: &UnitName, manager: Manager, env: &Env) -> Result {
        let units = match (manager, Units::of_user(env)) {
            (Manager::System, _) => Units::of_system(Path::new("/")),
            (Manager::User, Some(units))
                if users::Invoker::new(env.clone()).sudo_user.is_none() =>
            {
                units
            }
            (Manager::User, _) => {
                let command = drop_in::install_command(name, manager);
                return Err(Failure::new(format!(
                    "{name} is your own; run `{command}` without sudo"
                )));
            }
        };
        if units.drop_in_of(name).is_some() {
            return Ok(());
        }
        let (path, name) = (drop_in::path(&units, name), name.clone());
        let steps = drop_in::set_up(&of_system()?, &units, &name)?;
        if fs::may_write(&path) {
            self.description.extend(steps.iter().map(Step::to_string));
            let planner = move |layout: &_| drop_in::set_up(layout, &units, &name);
            self.actions.push(Action::InSystem(Box::new(planner)));
        } else {
            self.leave_to_root(&path);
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
    pub fn carry_out(&self, env: &Env) -> Result {
        for action in &self.actions {
            match action {
                Action::Edit { path, change, items, app } => {
                    let edit = Edit { change: *change, items, apis: None };
                    file::rewrite(path, |text| document::apply(text, &edit, app.as_ref()))?;
                    install::pass_on_edit(path, env)?;
                }
                Action::Install { layout, exclusive } => {
                    // An edit may have made a directory since the steps were shown.
                    let _lock = layout.lock();
                    let steps = install::plan_install(layout, *exclusive, Reach::AsChosenBefore)?;
                    Installer { layout, env, report: &|_| Ok(()) }.install(&steps, *exclusive)?;
                }
                Action::InSystem(planner) => {
                    let layout = &of_system()?;
                    let (_lock, report) = (layout.lock(), &|_: &Step| Ok(()));
                    for step in planner(layout)? {
                        Installer { layout, env, report }.take(&step)?;
                    }
                }
            }
        }
        Ok(())
    }
}
