//! The groups of flags that the commands are made of.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, ValueHint};

pub(super) const SELDOM: &str = "Seldom needed";
const SHARING: &str = "Sharing a server's GPUs among jobs";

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
    /// Build for another AMD chip, as in 'gfx1031 as gfx1030', or `keep`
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
    /// Empty if neither flag is given.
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
    pub fn patience(&self) -> Duration {
        if self.no_wait { Duration::ZERO } else { self.timeout.unwrap_or(Duration::MAX) }
    }
}

#[derive(Args)]
pub struct FixFlags {
    /// Mend the problems, after asking
    #[arg(long)]
    pub fix: bool,
    /// Do not ask
    #[arg(long, short, requires = "fix")]
    pub yes: bool,
    /// Only show what would change
    #[arg(long, requires = "fix")]
    pub dry_run: bool,
}

/// Those of `hide`, `pin` and `show`.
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
    /// Print the steps, and take none
    #[arg(long)]
    pub dry_run: bool,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("expected a number of seconds")
}
