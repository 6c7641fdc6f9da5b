//! What every command starts from: the environment, the flags, and the rules that they lead to.

use std::cell::Cell;

use crate::config::{ConfigLayer, Rules, load};
use crate::gpu::{Detail, Gpu, Hardware};
use crate::policy::env_journal::{self, SetBy};
use crate::policy::{Machine, job};
use crate::sys::process::boot_id;
use crate::sys::{Env, EnvDiff, Program};

use crate::cli::args::{Command, Flags, Format, OverrideArguments, RuleArguments, ShareFlags};
use crate::cli::error::{Failure, Result};
use crate::cli::sys::process;
use crate::cli::sys::users::Invoker;

pub struct Context {
    pub invoker: Invoker,
    /// The environment as we got it.
    pub inherited: Env,
    /// `inherited` with `corrections` applied.
    pub env: Env,
    /// Changes that undo what a login or an earlier command exported. For `run` and `env` they also
    /// fix a scheduler's visibility masks.
    pub corrections: EnvDiff,
    /// The kernel's boot id.
    pub boot: Option<String>,
    pub flags: Flags,
    /// The program that `run` is to start, whose `[[app]]` block counts.
    program: Program,
    /// The rules, with any errors in them. Most commands want [`Self::checked_rules`].
    pub rules: Rules,
    /// Flags and leases outrank `CLSTEER_DISABLE`.
    pub ignores_disable: bool,
    takes_lease: bool,
    /// The machine, if it was read for the flags' sake, so that `run` need not read it again.
    pub machine: Cell<Option<Machine>>,
    /// The config files' bytes from just before `rules` were read. Empty unless we take a lease.
    pub config_files: Vec<Vec<u8>>,
}

impl Context {
    pub fn new(command: &Command, invoker: Invoker) -> Self {
        let flags = match command {
            Command::List { flags, .. }
            | Command::Run { flags, .. }
            | Command::Env { flags, .. } => flags.clone(),
            Command::Hide(RuleArguments { scope, .. })
            | Command::Pin(RuleArguments { scope, .. })
            | Command::Show(RuleArguments { scope, .. })
            | Command::Override(OverrideArguments { scope, .. })
            | Command::Reset { scope, .. } => Flags { app: scope.app.clone(), ..Flags::default() },
            _ => Flags::default(),
        };
        let (program, share) = match command {
            Command::Run { command, share, .. } => {
                (process::program_from_command(command), Some(share))
            }
            _ => (Program::default(), None),
        };
        let mut context = Self::read(invoker, Env::current(), program, flags, share);
        if matches!(command, Command::Env { format: Format::Slurm, .. }) {
            context.correct(job::deny_all_if_unallocated(&context.env));
        }
        let starts_a_job =
            matches!(command, Command::Run { .. } | Command::Env { login: false, .. });
        let has_repeated_mask = !job::repeated_masks(&context.env).is_empty();
        if starts_a_job && has_repeated_mask && !context.rules.is_disabled {
            let Self { env, boot, .. } = &context;
            let once = job::apply_masks_once(&context.gpus(), env);
            // Recorded, so that they do not outlast this job in one that it submits.
            context.correct(env_journal::recorded(once, SetBy::Job, env, boot.as_deref()));
        }
        context
    }

    /// The context of another program, which has this environment.
    pub fn for_program(inherited: Env, program: Program) -> Self {
        Self::read(Invoker::new(inherited.clone()), inherited, program, Flags::default(), None)
    }

    fn read(
        invoker: Invoker,
        inherited: Env,
        program: Program,
        flags: Flags,
        share: Option<&ShareFlags>,
    ) -> Self {
        let mut context = Self {
            invoker,
            env: inherited.clone(),
            inherited,
            corrections: EnvDiff::default(),
            boot: boot_id(),
            ignores_disable: share.is_some_and(ShareFlags::takes_gpus) || flags.steer(),
            takes_lease: share.is_some_and(|share| share.lease.is_some()),
            machine: Cell::default(),
            flags,
            program,
            rules: Rules::default(),
            config_files: Vec::new(),
        };
        if context.takes_lease {
            context.config_files = context.read_config_files();
        }
        context.rules = context.read_rules();
        context
            .correct(env_journal::undo(&context.env, context.boot.as_deref(), || context.gpus()));
        context
    }

    pub fn gpus(&self) -> Vec<Gpu> {
        Gpu::all(&Hardware::read(self.env.sysfs(), Detail::Quick))
    }

    fn correct(&mut self, changes: EnvDiff) {
        self.env = self.env.with(&changes);
        self.corrections.extend(changes);
    }

    /// The corrections, and then these changes to the vendors' environment variables, journaled as ours.
    pub fn exporting(&self, changes: EnvDiff, set_by: SetBy) -> EnvDiff {
        let mut all = self.corrections.clone();
        all.extend(env_journal::recorded(changes, set_by, &self.env, self.boot.as_deref()));
        all
    }

    /// The config files' bytes, by which to tell whether the rules may have changed.
    pub fn read_config_files(&self) -> Vec<Vec<u8>> {
        let system_env = self.env_for_system_rules(&self.env);
        let files = [&self.env].into_iter().chain(&system_env).flat_map(load::files);
        files.flat_map(|path| load::read_file(&path)).collect()
    }

    /// An environment that selects the system's rules and no others. `None` unless we take a lease.
    fn env_for_system_rules(&self, env: &Env) -> Option<Env> {
        let mut minimal = Env::default();
        minimal.set(load::SYSTEM_RULES_VARIABLE, "1");
        minimal.set("CLSTEER_APP", env.raw("CLSTEER_APP").unwrap_or_default());
        self.takes_lease.then_some(minimal)
    }

    /// The rules as the files have them now.
    pub fn read_rules(&self) -> Rules {
        let mut env = self.env.clone();
        if self.ignores_disable {
            env.remove("CLSTEER_DISABLE");
        }
        if let Some(app) = &self.flags.app {
            env.set("CLSTEER_APP", app);
        }
        let mut problems = Vec::new();
        let flags = self.flags.to_layer(&mut problems);
        let mut rules = Rules::load(flags, &env, || self.program.clone());
        rules.problems.splice(0..0, problems);
        if let Some(env) = self.env_for_system_rules(&env) {
            let system = Rules::load(ConfigLayer::default(), &env, || self.program.clone());
            if rules.problems.is_empty() {
                rules.problems.clone_from(&system.problems);
            }
            rules.system = Some(system.into());
        }
        rules
    }

    /// Fails if the configuration has an error.
    pub fn checked_rules(&self) -> Result<&Rules> {
        Failure::on_problems(&self.rules.problems)?;
        Ok(&self.rules)
    }
}
