//! The command line. Its texts are also the man pages.

mod groups;
pub mod steering;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueHint};
use clsteer::host::text::quoted;

use crate::failure::{self, Failure};
use crate::service::UnitName;
use crate::system::keeper;

pub use groups::*;

const OVERVIEW: &str = "\
Examples:
  sudo clsteer doctor --fix            find what is wrong, and mend it
  clsteer list                         see every GPU
  clsteer hide integrated              keep programs off the iGPU
  clsteer pin 7900                     give them just this card
  clsteer run --only 1 -- darktable    choose for one program

Name a GPU by its # in `clsteer list`, or by terms that must all hold:
  discrete  integrated  gpu  cpu  all  duplicate  03:00.0  GPU-8932f937
  name=7900  gfx1036  vendor=amd  driver=rocm  min-memory=8G  not TERM
Commas separate several.

Rules come from flags, CLSTEER_* variables, ~/.config/clsteer/config.toml and
/etc/clsteer/config.toml, in that order.

Exit status: 0 success, 1 a problem or failure, 2 wrong usage or configuration,
75 no GPU is free for `run --lease`.";

/// The first commands are all that a desktop needs.
const EVERYDAY_COMMANDS: usize = 5;

/// Give OpenCL, HIP, CUDA and Vulkan programs the right GPU
#[derive(Parser)]
#[command(name = "clsteer", version, after_help = OVERVIEW, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

impl Arguments {
    /// clap has no headings among commands, so the help lists them itself.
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

    /// As clap would, but with better advice where its guess misleads.
    pub fn read() -> failure::Result<Self> {
        let error = match Self::with_headings()
            .try_get_matches()
            .and_then(|found| Self::from_arg_matches(&found))
        {
            Ok(arguments) => return Ok(arguments),
            Err(error) => error,
        };
        let first = std::env::args_os().nth(1).unwrap_or_default();
        let advice = match first.to_str().unwrap_or_default() {
            "unpin" | "unhide" | "undo" => "`clsteer reset` undoes `hide`, `pin` and `show`",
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
pub enum Command {
    /// Find what is wrong, and mend it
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
        service: Option<UnitName>,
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
    /// Undo `hide`, `pin` and `show`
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
        service: Option<UnitName>,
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
        service: Option<UnitName>,
        #[command(flatten)]
        target: Target,
    },
    /// Print the variables of `run`, for a shell or a container
    #[command(
        after_help = "Examples:\n  eval \"$(clsteer env --hide integrated)\"\n  clsteer env --format fish | source\n  docker run $(clsteer env --format docker) IMAGE"
    )]
    Env {
        /// Whom the lines are for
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
    /// What the helper unit runs, to write the unit's variables into a file.
    #[command(name = "__service", hide = true)]
    ServiceStart {
        /// The unit is a user's own
        #[arg(long)]
        user: bool,
        /// Become the unit's user, and print its variables
        #[arg(long)]
        child: bool,
        unit: UnitName,
        file: PathBuf,
    },
    /// A lease's outer keeper. Its standard output has the locks.
    #[command(name = keeper::COMMAND, hide = true)]
    KeepLease,
    /// The child process in which the other commands open drivers.
    #[command(name = "__probe", hide = true)]
    Probe {
        /// Steer AMD's runtime, by these flags and no other rule
        #[arg(long)]
        steer: bool,
        /// Start the library as AMD's ROCR, and list its GPUs
        #[arg(long)]
        agents: bool,
        /// Start the library as a program starts this API, and list its devices
        #[arg(long)]
        api: Option<String>,
        #[command(flatten)]
        flags: Flags,
        libraries: Vec<PathBuf>,
    },
}
