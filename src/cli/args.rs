//! Parses the command line. Its help texts also make the man pages and the completion scripts.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::config::load::FORCE_HIDE_VARIABLE;
use crate::config::{Apis, ConfigLayer, Key, Problem};
use crate::sys::text::quoted;
use crate::sys::{Env, EnvDiff};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, ValueHint};

use crate::cli::error::{self, Failure, Result};

const OVERVIEW: &str = "\
Examples:
  sudo clsteer doctor --fix            find what is wrong, and fix it
  clsteer list                         see every GPU
  clsteer hide integrated              keep programs off the iGPU
  clsteer pin 7900                     give them just this card
  clsteer run --only 1 -- darktable    choose for one program

Name a GPU by its # in `clsteer list`, or by terms that must all hold:
  discrete  integrated  gpu  cpu  all  duplicate  03:00.0  GPU-8932f937
  name=7900  gfx1036  vendor=amd  driver=rocm  min-memory=8G  not TERM
Commas separate several.

Rules come from flags, CLSTEER_* environment variables,
~/.config/clsteer/config.toml and /etc/clsteer/config.toml, in that order.

Exit status: 0 success, 1 a problem or failure, 2 wrong usage or configuration,
75 no GPU is free for `run --lease`.";

/// The hidden subcommand that loads drivers.
pub const PROBE_COMMAND: &str = "__probe";
/// The hidden subcommand that keeps a lease.
pub const KEEPER_COMMAND: &str = "__keep-lease";

/// How many commands the help lists first, as all that a desktop needs.
const EVERYDAY_COMMANDS: usize = 5;

/// Give OpenCL, HIP, CUDA and Vulkan programs the right GPU
#[derive(Parser)]
#[command(name = "clsteer", version, after_help = OVERVIEW, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

impl Arguments {
    /// The parser, with a help text that groups the commands. clap has no headings for those.
    fn with_headings() -> clap::Command {
        let command = Self::command();
        let style = *command.get_styles().get_header();
        let mut list = String::new();
        for (nth, public) in command.get_subcommands().filter(|it| !it.is_hide_set()).enumerate() {
            match nth {
                0 => list += &format!("\n{style}Commands:{style:#}\n"),
                EVERYDAY_COMMANDS => list += &format!("\n{style}More commands:{style:#}\n"),
                _ => {}
            }
            let about = public.get_about().unwrap_or_default();
            list += &format!("  {:13}{about}\n", public.get_name());
        }
        command.help_template(format!(
            "{{about}}\n\n{{usage-heading}} {{usage}}\n{list}\n{style}Options:{style:#}\n{{options}}{{after-help}}"
        ))
    }

    /// Parses the command line, with better advice where clap's suggestion would mislead.
    pub fn read() -> error::Result<Self> {
        let error = match Self::with_headings()
            .try_get_matches()
            .and_then(|found| Self::from_arg_matches(&found))
        {
            Ok(arguments) => return Ok(arguments),
            Err(error) => error,
        };
        let first = std::env::args_os().nth(1).unwrap_or_default();
        let advice = match first.to_str().unwrap_or_default() {
            "unpin" | "unhide" | "undo" => {
                "`clsteer reset` undoes `hide`, `pin`, `show` and `override`"
            }
            "--only" | "--hide" | "--show" | "--order" | "--lease" | "clinfo" => {
                "to steer one program: clsteer run [flags] -- CMD"
            }
            _ => error.exit(),
        };
        Err(Failure::usage(format!(
            "there is no command {}; {advice}",
            quoted(&first.to_string_lossy())
        )))
    }
}

#[derive(Subcommand)]
// Building every command's arguments would be a third of the instructions of a `run`.
#[command(defer = true)]
pub enum Command {
    /// Find what is wrong, and fix it
    #[command(
        after_help = "Examples:\n  clsteer doctor\n  sudo clsteer doctor --fix\n  sudo clsteer doctor --service ollama\n  clsteer doctor --machine report.toml"
    )]
    Doctor {
        #[command(flatten)]
        fix: FixFlags,
        /// Print JSON
        #[arg(long, conflicts_with = "fix")]
        json: bool,
        /// Check the machine in this file from `clsteer report`
        #[arg(long, value_name = "FILE", conflicts_with = "fix", help_heading = SELDOM)]
        machine: Option<PathBuf>,
        /// Check what this running process gets
        #[arg(long, conflicts_with_all = ["fix", "machine"])]
        pid: Option<u32>,
        /// Check what this systemd service gets
        #[arg(long, value_name = "NAME", conflicts_with_all = ["fix", "machine", "pid"])]
        service: Option<String>,
    },
    /// Show every GPU, and what programs get
    #[command(
        after_help = "Examples:\n  clsteer list\n  clsteer list --hide integrated --json\n  clsteer list --app ffmpeg"
    )]
    List {
        #[command(flatten)]
        flags: Flags,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show the machine in this file from `clsteer report`
        #[arg(long, value_name = "FILE", help_heading = SELDOM)]
        machine: Option<PathBuf>,
    },
    /// Keep programs off some GPUs, from now on
    #[command(
        after_help = "Examples:\n  clsteer hide integrated\n  clsteer hide --app darktable 1\n  sudo clsteer hide integrated    # for all users"
    )]
    Hide(RuleArguments),
    /// Give programs only some GPUs, from now on
    #[command(
        after_help = "Examples:\n  clsteer pin 7900\n  clsteer pin --app hashcat 1,0    # in this order"
    )]
    Pin(RuleArguments),
    /// Choose GPUs for one program; needs no install
    #[command(
        after_help = "Examples:\n  clsteer run --only 1 -- darktable\n  clsteer run --only discrete -- hashcat -b\n  clsteer run --lease=2 --timeout 600 -- python train.py\n  srun -n 4 clsteer run --per-rank -- ./solver"
    )]
    Run {
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        share: ShareFlags,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD", value_hint = ValueHint::CommandWithArguments)]
        command: Vec<OsString>,
    },
    /// Bring back a hidden GPU
    #[command(
        after_help = "Examples:\n  clsteer show integrated\n  clsteer show --app ffmpeg integrated"
    )]
    Show(RuleArguments),
    /// Treat one AMD GPU as another chip, from now on
    #[command(
        after_help = "Examples:\n  clsteer override 6700 gfx1030\n  clsteer override --app darktable 6700 native\n  sudo clsteer override 6700 gfx1030    # for all users"
    )]
    Override(OverrideArguments),
    /// Undo `hide`, `pin`, `show` and `override`
    #[command(
        after_help = "Examples:\n  clsteer reset\n  clsteer reset --app hashcat\n  sudo clsteer reset --all"
    )]
    Reset {
        /// Remove every rule, those of `doctor --fix` too, and keep a copy
        #[arg(long, conflicts_with = "app")]
        all: bool,
        #[command(flatten)]
        scope: Scope,
    },
    /// Make every program follow the rules
    #[command(
        after_help = "Examples:\n  sudo clsteer install\n  sudo clsteer install --service ollama\n  sudo clsteer install --flatpak\n  clsteer install --prefix \"$CONDA_PREFIX\""
    )]
    Install {
        /// Load the OpenCL drivers through clsteer; `doctor` says when this is needed
        #[arg(long, help_heading = SELDOM)]
        exclusive: bool,
        /// Steer only these APIs; `opencl` alone leaves logins untouched
        #[arg(long, help_heading = SELDOM, value_name = "LIST", conflicts_with = "prefix")]
        apis: Vec<String>,
        /// Also steer Flatpaks
        #[arg(long, conflicts_with_all = ["exclusive", "apis", "prefix"])]
        flatpak: bool,
        /// Also steer this systemd service, from its next start
        #[arg(long, value_name = "NAME", conflicts_with_all = ["exclusive", "apis", "prefix", "flatpak"])]
        service: Option<String>,
        /// For the packages' scripts: logins that were left out stay out
        #[arg(long, hide = true)]
        unattended: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Undo `install`; the rules stay
    #[command(
        after_help = "Examples:\n  sudo clsteer uninstall\n  sudo clsteer uninstall --service ollama"
    )]
    Uninstall {
        /// Only stop steering Flatpaks
        #[arg(long, conflicts_with_all = ["prefix"])]
        flatpak: bool,
        /// Only stop steering this systemd service
        #[arg(long, value_name = "NAME", conflicts_with_all = ["prefix", "flatpak"])]
        service: Option<String>,
        #[command(flatten)]
        target: Target,
    },
    /// Print the environment of `run`, for a shell or a container
    #[command(
        after_help = "Examples:\n  eval \"$(clsteer env --hide integrated)\"\n  clsteer env --format fish | source\n  docker run $(clsteer env --format docker) IMAGE"
    )]
    Env {
        /// The output format
        #[arg(long, value_enum, default_value_t = Format::Sh)]
        format: Format,
        /// Print what a login sets, to bring this shell up to date
        #[arg(long, conflicts_with = "Flags")]
        login: bool,
        #[command(flatten)]
        flags: Flags,
    },
    /// Describe this machine for a bug report, without names or serials
    #[command(
        after_help = "Examples:\n  clsteer report > report.toml\n  clsteer list --machine report.toml"
    )]
    Report {
        /// Keep the GPUs' serial numbers and UUIDs, to check rules that name them
        #[arg(long)]
        keep_ids: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = "Examples:\n  source <(clsteer completions bash)")]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    /// Print the man page, or write all pages
    #[command(
        after_help = "Examples:\n  clsteer man | man -l -\n  clsteer man ~/.local/share/man/man1"
    )]
    Man {
        /// Where to write one page for each command
        directory: Option<PathBuf>,
    },
    /// What the helper unit runs, to write the unit's environment into a file.
    #[command(name = "__service", hide = true)]
    ServiceStart {
        /// The unit is a user's own
        #[arg(long)]
        user: bool,
        /// Become the unit's user, and print its environment
        #[arg(long)]
        child: bool,
        unit: String,
        file: PathBuf,
    },
    /// A lease's outer keeper. Its standard output has the locks.
    #[command(name = KEEPER_COMMAND, hide = true)]
    KeepLease,
    /// The child process in which the other commands load drivers. Its standard input has the request.
    #[command(name = PROBE_COMMAND, hide = true)]
    Probe,
}

const SELDOM: &str = "Seldom needed";
const SHARING: &str = "Sharing a server's GPUs among jobs";

// The flags that set rules. clap would show a doc comment on a group in `--help`.
#[derive(Args, Clone, Default)]
pub struct Flags {
    /// Use only these GPUs, in this order
    #[arg(long, value_name = "LIST")]
    pub only: Vec<String>,
    /// Hide these GPUs
    #[arg(long, value_name = "LIST")]
    pub hide: Vec<String>,
    /// Show these although a rule hides them
    #[arg(long, value_name = "LIST")]
    pub show: Vec<String>,
    /// Put these first, or `keep` the drivers' order
    #[arg(long, value_name = "LIST")]
    pub order: Vec<String>,
    #[command(flatten)]
    pub apis: ApiFlags,
    /// Use the rules of this program
    #[arg(long, value_name = "NAME")]
    pub app: Option<String>,
    /// Name OpenCL's devices: `repair`, `keep`, or a template like '{model}'
    #[arg(long, value_name = "MODE", help_heading = SELDOM)]
    pub names: Option<String>,
    /// Compile kernels for another AMD ISA, as in 'gfx1031 as gfx1030', or `keep`
    #[arg(long = "override", value_name = "LIST", help_heading = SELDOM)]
    pub overrides: Vec<String>,
    /// Keep OpenCL and HIP from even opening these GPUs
    #[arg(long, value_name = "LIST", help_heading = SELDOM)]
    pub skip_gpus: Vec<String>,
    /// Leave out these OpenCL drivers
    #[arg(long, value_name = "LIST", help_heading = SELDOM)]
    pub skip_drivers: Vec<String>,
}

#[derive(Args, Clone, Default)]
pub struct ApiFlags {
    /// Short for --apis all
    #[arg(short = 'a', help_heading = SELDOM)]
    all: bool,
    /// Steer only these: opencl, hip, cuda, vulkan, opengl; default `all`
    #[arg(long, value_name = "LIST", help_heading = SELDOM)]
    apis: Vec<String>,
}

impl ApiFlags {
    /// The values of `--apis`, with `all` for `-a`. Empty if neither flag is given.
    pub fn values(&self) -> Vec<String> {
        self.all.then(|| "all".to_owned()).into_iter().chain(self.apis.clone()).collect()
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// For `eval` in a POSIX shell
    Sh,
    /// For `source` in fish
    Fish,
    /// What a Slurm TaskProlog prints
    Slurm,
    /// For --env-file of Docker and Podman
    EnvFile,
    /// For systemd's environment files and generators
    Systemd,
    /// Flags for `docker run`, which give a container just the visible GPUs
    Docker,
    /// The same for `podman run`, which names NVIDIA's GPUs differently
    Podman,
}

/// How a job shares the visible GPUs with others.
#[derive(Args)]
pub struct ShareFlags {
    /// Wait for N free GPUs (default 1), and keep them for this job
    #[arg(long, value_name = "N", require_equals = true, num_args = 0..=1, default_missing_value = "1", help_heading = SHARING)]
    pub lease: Option<usize>,
    /// Exit 75 if the GPUs are not free now
    #[arg(long, requires = "lease", conflicts_with = "timeout", help_heading = SHARING)]
    pub no_wait: bool,
    /// Exit 75 if the GPUs are not free within S seconds
    #[arg(long, value_name = "S", requires = "lease", value_parser = seconds, help_heading = SHARING)]
    pub timeout: Option<Duration>,
    /// Give each process of srun, mpirun, flux or torchrun one GPU, in turn
    #[arg(long, conflicts_with = "lease", help_heading = SHARING)]
    pub per_rank: bool,
}

impl ShareFlags {
    pub fn takes_gpus(&self) -> bool {
        self.lease.is_some() || self.per_rank
    }

    /// How long to wait for the GPUs.
    pub fn max_wait(&self) -> Duration {
        if self.no_wait { Duration::ZERO } else { self.timeout.unwrap_or(Duration::MAX) }
    }
}

#[derive(Args)]
pub struct FixFlags {
    /// Fix the problems, after asking
    #[arg(long)]
    pub fix: bool,
    /// Do not ask
    #[arg(long, short, requires = "fix")]
    pub yes: bool,
    /// Only show what would change
    #[arg(long, requires = "fix")]
    pub dry_run: bool,
}

/// The arguments of `hide`, `pin` and `show`.
#[derive(Args)]
pub struct RuleArguments {
    /// A # from `clsteer list`, part of a model's name, or a term like `integrated`
    #[arg(required = true, value_name = "GPU")]
    pub selector: Vec<String>,
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    pub apis: ApiFlags,
}

#[derive(Args)]
pub struct OverrideArguments {
    /// A # from `clsteer list`, part of a model's name, or a term like `gfx1031`
    #[arg(required = true, value_name = "GPU")]
    pub selector: Vec<String>,
    /// The ISA to compile for, such as gfx1030 or 10.3.0, or `native` for the GPU's own
    #[arg(required = true, value_name = "ISA")]
    pub isa: String,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(Args)]
pub struct Scope {
    /// Only for the program of this name
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub app: Option<String>,
    /// For all users, as under sudo: edit /etc/clsteer/config.toml
    #[arg(long)]
    pub system: bool,
}

#[derive(Args)]
pub struct Target {
    /// A conda environment, in place of the system
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub prefix: Option<PathBuf>,
    /// Treat this directory as the root, as for an image or a package
    #[arg(long, help_heading = SELDOM, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub root: Option<PathBuf>,
    /// Print the changes to files, and make none
    #[arg(long)]
    pub dry_run: bool,
    /// Print each change to a file as it is made
    #[arg(long)]
    pub verbose: bool,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("expected a number of seconds")
}

/// A flag that was given, with its values joined by commas.
struct Given {
    key: Key,
    name: &'static str,
    value: String,
}

/// The APIs that the values of `--apis` name; `None` if there is no value.
pub fn parse_apis(values: &[String]) -> Result<Option<Apis>> {
    let (mut layer, mut problems) = (ConfigLayer::default(), Vec::new());
    layer.set_named(Key::Apis, "--apis", &values.join(","), &mut problems);
    Failure::on_problems(&problems)?;
    Ok(layer.apis)
}

impl Flags {
    fn given(&self) -> Vec<Given> {
        let all = [
            (Key::Only, "--only", &self.only[..]),
            (Key::Hide, "--hide", &self.hide),
            (Key::Show, "--show", &self.show),
            (Key::Order, "--order", &self.order),
            (Key::Apis, "--apis", &self.apis.values()),
            (Key::Names, "--names", self.names.as_slice()),
            (Key::Override, "--override", &self.overrides),
            (Key::SkipGpus, "--skip-gpus", &self.skip_gpus),
            (Key::SkipDrivers, "--skip-drivers", &self.skip_drivers),
        ];
        let mut given = Vec::new();
        for (key, name, values) in all {
            let value = values.join(",");
            if !values.is_empty() && key.is_set_by(&value) {
                given.push(Given { key, name, value });
            }
        }
        given
    }

    /// Whether any flag sets a rule.
    pub fn steer(&self) -> bool {
        !self.given().is_empty()
    }

    /// The flags as the highest layer of the configuration.
    pub fn to_layer(&self, problems: &mut Vec<Problem>) -> ConfigLayer {
        let mut layer = ConfigLayer::default();
        for Given { key, name, value } in self.given() {
            layer.set_named(key, name, &value, problems);
        }
        layer
    }

    /// The environment variables that give a program the same rules.
    pub fn to_env(&self, inherited: &Env) -> EnvDiff {
        let given = self.given();
        let has_show = given.iter().any(|flag| flag.key == Key::Show);
        let mut changes = EnvDiff::default();
        let add_to = |name, value: String, changes: &mut EnvDiff| {
            let list = inherited.with(changes).text(name).into_iter().chain([value]);
            changes.set(name, list.collect::<Vec<_>>().join(","));
        };
        // A `--show` outranks the `--hide` of an outer `run`, which thus becomes an ordinary one.
        if let (Some(outer_hide), true) = (inherited.text(FORCE_HIDE_VARIABLE), has_show) {
            add_to("CLSTEER_HIDE", outer_hide, &mut changes);
            changes.unset(FORCE_HIDE_VARIABLE);
        }
        for Given { key, value, .. } in given {
            let Some(name) = key.variable() else { continue };
            if key == Key::Hide && !has_show && inherited.text("CLSTEER_SHOW").is_some() {
                // In CLSTEER_HIDE it would be lifted by that `show`, which ranks below a flag.
                add_to(FORCE_HIDE_VARIABLE, value, &mut changes);
            } else if key.adds_up() {
                add_to(name, value, &mut changes);
            } else {
                changes.set(name, value);
            }
        }
        if let Some(app) = &self.app {
            changes.set("CLSTEER_APP", app);
        }
        changes
    }
}

pub fn completion_script(shell: clap_complete::Shell) -> Vec<u8> {
    // Built anew, as completions would offer the hidden subcommands.
    let all = Arguments::command();
    let public = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("clsteer").version(env!("CARGO_PKG_VERSION")).subcommands(public);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "clsteer", &mut script);
    script
}

pub fn man_page() -> Result<Vec<u8>> {
    let (command, mut page) = (Arguments::command().disable_help_subcommand(true), Vec::new());
    clap_mangen::Man::new(command).render(&mut page).map_err(Failure::new)?;
    Ok(page)
}

/// Writes the main page, and one for each subcommand.
pub fn write_man_pages(directory: &Path) -> Result {
    let command = Arguments::command().disable_help_subcommand(true);
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(command, directory))
        .map_err(Failure::io("write into", directory))
}
