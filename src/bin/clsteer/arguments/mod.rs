//! The command line. Its texts are also the man pages.

mod groups;
pub mod steering;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueHint};
use clsteer::host::text::quoted;

use crate::failure::{self, Failure};
use crate::service::UnitName;

pub const WATCHER_COMMAND: &str = "__watch-lease";
pub use groups::*;

const OVERVIEW: &str = "\
Examples:
  clsteer doctor                          find what is wrong
  sudo clsteer doctor --fix               mend it
  clsteer list                            see every device
  clsteer hide integrated                 never show the iGPU
  clsteer run --only dgpu -- darktable    steer one program, with no install

A selector is terms that must all hold; commas separate selectors:
  all  gpu  cpu  accelerator  discrete  integrated  0000:03:00.0  1002:744c
  gfx1036  gfx103*  GPU-8932f937  0  name=7900  vendor=amd  driver=rocm
  renderD128  numa=1  min-cu=40  max-memory=4G  overridden  incompatible
  duplicate  not TERM

Settings come from the flags, the CLSTEER_* variables,
~/.config/clsteer/config.toml and /etc/clsteer/config.toml, in that order.

Exit status: 0 on success, 1 on a finding or failure, 2 on wrong usage or
configuration, 75 if no GPU is free to lease.";

/// Order, hide, pin and truthfully name OpenCL devices
#[derive(Parser)]
#[command(name = "clsteer", version, after_help = OVERVIEW, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

impl Arguments {
    /// As clap would, but with better advice where its guess misleads.
    pub fn read() -> failure::Result<Self> {
        let error = match Self::try_parse() {
            Ok(arguments) => return Ok(arguments),
            Err(error) => error,
        };
        let first = std::env::args_os().nth(1).unwrap_or_default();
        let advice = match first.to_str().unwrap_or_default() {
            "unpin" | "unhide" | "undo" => "`clsteer reset` undoes `hide` and `pin`",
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
    /// Find what is wrong with this machine's OpenCL, and mend it
    #[command(
        after_help = "Examples:\n  clsteer doctor\n  sudo clsteer doctor --fix\n  sudo clsteer doctor --service ollama\n  clsteer doctor --machine report.toml"
    )]
    Doctor {
        #[command(flatten)]
        fix: FixFlags,
        /// Print JSON
        #[arg(long, conflicts_with = "fix")]
        json: bool,
        /// Examine the machine in this file from `clsteer report`
        #[arg(long, value_name = "FILE", conflicts_with = "fix")]
        machine: Option<PathBuf>,
        /// Judge with the variables and the user of this process
        #[arg(long, conflicts_with_all = ["fix", "machine"])]
        pid: Option<u32>,
        /// Judge with the variables and the user of this systemd unit
        #[arg(long, value_name = "NAME", conflicts_with_all = ["fix", "machine", "pid"])]
        service: Option<UnitName>,
    },
    /// Show every device, what it really is, and what the rules do to it
    #[command(
        after_help = "Examples:\n  clsteer list\n  clsteer list --hide integrated --json\n  clsteer list --app ffmpeg\n  clsteer list --apis all"
    )]
    List {
        #[command(flatten)]
        flags: Flags,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show the machine in this file from `clsteer report`
        #[arg(long, value_name = "FILE")]
        machine: Option<PathBuf>,
    },
    /// Hide devices from now on
    #[command(
        after_help = "Examples:\n  clsteer hide integrated\n  clsteer hide --app darktable driver=clover"
    )]
    Hide(RuleArguments),
    /// Show only these devices from now on, in this order
    #[command(
        after_help = "Examples:\n  clsteer pin 0\n  clsteer pin --app hashcat 0000:c3:00.0,0000:03:00.0"
    )]
    Pin(RuleArguments),
    /// Show devices from now on although `hide` names them
    #[command(after_help = "Examples:\n  clsteer show --app ffmpeg integrated")]
    Show(RuleArguments),
    /// Undo `hide` and `pin`
    #[command(
        after_help = "Examples:\n  clsteer reset\n  clsteer reset --app hashcat\n  sudo clsteer reset --all"
    )]
    Reset {
        /// Remove every rule of the file, those of `doctor --fix` too, and keep a copy
        #[arg(long, conflicts_with = "app")]
        all: bool,
        #[command(flatten)]
        scope: Scope,
    },
    /// Run one program under clsteer, with nothing installed and no root
    #[command(
        after_help = "Examples:\n  clsteer run --only 03:00.0 -- darktable\n  clsteer run --only discrete -- hashcat -b\n  clsteer run --lease=2 --timeout 600 -- python train.py\n  srun -n 4 clsteer run --per-rank -- ./solver"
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
    /// Register the library for every program, and set logins up for HIP and CUDA
    #[command(
        after_help = "Examples:\n  sudo clsteer install\n  sudo clsteer install --service ollama\n  sudo clsteer install --flatpak\n  sudo clsteer install --apis opencl\n  clsteer install --exclusive --dry-run\n  clsteer install --prefix \"$CONDA_PREFIX\""
    )]
    Install {
        /// Also take over the loading of the drivers, so that skipped ones are not loaded and
        /// every loader gets clsteer's platform list
        #[arg(long)]
        exclusive: bool,
        /// Make this the default for `apis`; with neither hip nor cuda in it, logins are left out
        #[arg(long, value_name = "LIST", conflicts_with = "prefix")]
        apis: Vec<String>,
        /// Also put the library into every Flatpak, and let those read the rules
        #[arg(long, conflicts_with_all = ["exclusive", "apis", "prefix"])]
        flatpak: bool,
        /// Also steer this systemd unit, from its next start
        #[arg(long, value_name = "NAME", conflicts_with_all = ["exclusive", "apis", "prefix", "flatpak"])]
        service: Option<UnitName>,
        /// For the packages' scripts: logins that were left out stay out
        #[arg(long, hide = true)]
        unattended: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Undo `install`; the configuration stays
    #[command(
        after_help = "Examples:\n  sudo clsteer uninstall\n  sudo clsteer uninstall --service ollama"
    )]
    Uninstall {
        /// Only take clsteer out of the Flatpaks
        #[arg(long, conflicts_with_all = ["prefix"])]
        flatpak: bool,
        /// Only stop steering this systemd unit
        #[arg(long, value_name = "NAME", conflicts_with_all = ["prefix", "flatpak"])]
        service: Option<UnitName>,
        #[command(flatten)]
        target: Target,
    },
    /// Print the environment of `run` as shell lines
    #[command(
        after_help = "Examples:\n  eval \"$(clsteer env --hide integrated)\"\n  clsteer env --format fish | source\n  docker run $(clsteer env --format docker) IMAGE"
    )]
    Env {
        /// Whom the lines are for
        #[arg(long, value_enum, default_value_t = Format::Sh)]
        format: Format,
        /// Print only what a login exports: the stored rules, for HIP and CUDA
        #[arg(long, conflicts_with = "Flags")]
        login: bool,
        #[command(flatten)]
        flags: Flags,
    },
    /// Print this machine's facts as one file, with no user name, host name or serial number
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
    /// Print the man page, or write all pages into a directory
    #[command(
        after_help = "Examples:\n  clsteer man | man -l -\n  clsteer man ~/.local/share/man/man1"
    )]
    Man {
        /// Where to write one page for each command
        directory: Option<PathBuf>,
    },
    /// What a unit's drop-in runs, to write the unit's variables into a file.
    #[command(name = "__service", hide = true)]
    ServiceStart {
        /// The unit is a user's own
        #[arg(long)]
        user: bool,
        unit: UnitName,
        file: PathBuf,
    },
    /// The process that keeps a lease until no process with this mark is left.
    #[command(name = WATCHER_COMMAND, hide = true)]
    WatchLease { mark: u64 },
    /// The child process in which the other commands open drivers.
    #[command(name = "__probe", hide = true)]
    Probe {
        /// Steer AMD's runtime, by these flags and no other rule
        #[arg(long)]
        steer: bool,
        /// Start the library as AMD's ROCR, and list its GPUs
        #[arg(long)]
        agents: bool,
        #[command(flatten)]
        flags: Flags,
        libraries: Vec<PathBuf>,
    },
}
