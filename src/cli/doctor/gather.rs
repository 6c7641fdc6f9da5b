//! Builds the [`Subject`] for a shell, a report or another program: a scan, and the rules of the
//! apps and launchers. The checks read no file, so every config file is read here.

use std::path::Path;

use crate::config::{AssumeTrue, ConfigLayer, Rule, Rules};
use crate::policy::Verdict;
use crate::sys::{Env, Program};

use super::observe::expected_and_hidden;
use super::other_program::OtherProgram;
use super::rocblas::Rocblas;
use super::scan::{self, FullScan};
use super::subject::{AppRules, LauncherRules, Subject};
use crate::cli::context::Context;
use crate::cli::edit::apps::{AppBlock, ProgramNames};
use crate::cli::error::Result;
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::users;
use crate::cli::systemd::launcher::Launcher;
use crate::cli::systemd::service_env::ServiceEnv;
use crate::cli::systemd::services;
use crate::cli::systemd::unit::Units;

/// Each pinned app costs a reading of all config files, so only this many are checked.
const MAX_PINNED_APPS: usize = 20;

impl Subject {
    /// Scans this machine in the invoker's environment.
    pub fn for_shell(context: &Context) -> Result<Self> {
        scan::scan_as_invoker(context, |context, rules, scan| {
            let mut subject = Self::new(scan, rules);
            subject.shell = Some(context.inherited.clone());
            subject.read_apps(context, Some(ProgramNames::read(&context.env)));
            subject.read_launchers(&context.invoker.env);
            Ok(subject)
        })
    }

    /// Reads a machine file. What an API got under other rules says nothing about these rules, so
    /// that is left out, unless the API could not even start.
    pub fn from_report(context: &Context, path: &Path) -> Result<Self> {
        let mut scan = FullScan::read(path)?;
        let (resolved, mut left_out) = (Resolved::new(&scan, &context.rules), Vec::new());
        if let Some(setup) = &mut scan.setup {
            setup.observations.retain(|it| {
                let (expected, hidden) = expected_and_hidden(it.api, &resolved);
                let holds = (expected == it.expected && hidden == it.hidden)
                    || it.settled().state.has_failed();
                left_out.extend((!holds).then_some(it.api));
                holds
            });
        }
        let mut subject = Self::new(scan, &context.rules);
        subject.left_out = left_out;
        subject.read_apps(context, None);
        subject.read_launchers(&context.invoker.env);
        Ok(subject)
    }

    /// Scans this machine in the environment of a process or a service.
    pub fn for_program(own: &Context, other: OtherProgram) -> Result<Self> {
        let OtherProgram { mut env, program, launcher, is_running, inspection, .. } = other;
        // Our library in the probes is to apply the program's `[[app]]` block.
        if let (Some(name), false) = (program.names.last(), env.has("CLSTEER_APP")) {
            env.set("CLSTEER_APP", name);
        }
        let context = &Context::for_program(env, program);
        let rules = &scan::current_rules(context);
        let mut now = context.inherited.clone();
        // A running service has the exports of its drop-in already.
        let stopped = launcher.as_ref().filter(|service| service.is_steered && !is_running);
        if let Some((name, _)) = stopped.and_then(Launcher::unit) {
            if let Some(unit) = Units::for_unit(&name, None, &own.invoker).find(&name) {
                now = now.with(&ServiceEnv::new(context, &context.env, &unit, false)?.env);
            }
        }
        let is_service = launcher.is_some();
        let mut scan =
            scan::scan_full(context, rules, &now, !is_service, &inspection.api_libraries())?;
        if let (Some(setup), Some(own)) = (&mut scan.setup, inspection.loadable("librocblas.so")) {
            setup.rocblas = Vec::from_iter(Rocblas::for_library(own, &context.env));
        }
        if let (Some(setup), Some(service)) = (&mut scan.setup, launcher) {
            setup.launchers = vec![service];
            // No shell's start-up file reaches a service.
            setup.host.assignments.clear();
        }
        let mut subject = Self::new(scan, rules);
        (subject.shell, subject.is_service) = (Some(context.inherited.clone()), is_service);
        subject.inspection = Some(inspection);
        subject.read_launchers(&own.invoker.env);
        Ok(subject)
    }

    /// `programs` are those of this machine, of which a report tells nothing.
    fn read_apps(&mut self, context: &Context, programs: Option<ProgramNames>) {
        let env = &context.env;
        if self.rules.is_disabled {
            return;
        }
        for block in AppBlock::all(env) {
            let similar = programs.as_ref().and_then(|programs| programs.similar_to(&block.name));
            let similar_program = similar
                .filter(|_| !services::exists(&block.name, &context.invoker))
                .map(Into::into);
            self.apps.push(AppRules { own: block.own_rules(), name: block.name, similar_program });
        }
        let with_rules = |app: &AppRules| (app.name.clone(), AppBlock::full_rules(&app.name, env));
        self.pinned_apps =
            self.apps_with_pins().into_iter().take(MAX_PINNED_APPS).map(with_rules).collect();
    }

    /// The blocks that have a pin. Those that seem to leave no device come first.
    fn apps_with_pins(&self) -> Vec<&AppRules> {
        let is_shown = |properties, rules| {
            Verdict::by_hide_and_show(properties, AssumeTrue::default(), rules).is_visible()
        };
        let devices = self.view.devices.iter().map(|device| &device.properties);
        let devices: Vec<_> =
            devices.map(|properties| (properties, is_shown(properties, &self.rules))).collect();
        let mut pinned: Vec<&AppRules> =
            self.apps.iter().filter(|app| app.own.only.is_some()).collect();
        pinned.sort_by_cached_key(|AppRules { own, .. }| {
            devices.iter().any(|&(properties, is_shown_to_all)| {
                let is_named =
                    |list: &[Rule]| list.iter().any(|rule| rule.value.matches(properties));
                is_named(own.pinned())
                    && is_shown(properties, own)
                    && (is_shown_to_all || own.show.as_deref().is_some_and(is_named))
            })
        });
        pinned
    }

    /// Takes the launchers out of the setup, and reads the rules of each.
    fn read_launchers(&mut self, invokers_env: &Env) {
        let Some(setup) = self.setup.as_mut().filter(|setup| !setup.launchers.is_empty()) else {
            return;
        };
        let home = &users::only_home(invokers_env);
        let load = |env: &Env| Rules::load(ConfigLayer::default(), env, Program::default);
        for launcher in std::mem::take(&mut setup.launchers) {
            let env = launcher.env_for_rules(home);
            let name = env.text("CLSTEER_APP");
            let has_block = AppBlock::all(&env).iter().any(|it| it.app.matches(name.as_slice()));
            self.launchers.push(LauncherRules { launcher, rules: load(&env), has_block });
        }
        self.invokers_rules = load(home);
    }
}
