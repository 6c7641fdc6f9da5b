//! The `clsteer` command, end to end.

mod bare_opencl;
mod causes;
mod containers;
mod doctor;
mod edit;
mod env;
mod gpus;
mod install;
mod jobs;
mod large_configs;
pub mod lease;
pub mod lease_file;
mod lease_lifetime;
mod list;
mod login;
mod login_files;
mod model_names;
pub mod other_apis;
mod ownership;
mod queue;
mod queue_stress;
mod readers;
mod report;
mod run;

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::bed::*;

impl Bed {
    /// The command on a machine where the loader reads the bed's vendor directory.
    fn clsteer_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(built("clsteer"));
        if self.mode != Mode::Exclusive {
            command.env_remove("CLSTEER_VENDORS");
        }
        command.args(arguments);
        command
    }

    /// `line` is split at spaces, and `PROBE` in it stands for the probe and its loader.
    pub fn clsteer_line(&self, line: &str) -> Command {
        let (probe, loader, own) = (built("examples/probe"), self.loader.path(), built("clsteer"));
        let words = line.split(' ').flat_map(|word| match word {
            "PROBE" => vec![probe.to_str().unwrap(), &loader],
            "CLSTEER" => vec![own.to_str().unwrap()],
            _ => vec![word],
        });
        self.clsteer_command(&words.collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn clsteer(&self, line: &str) -> Output {
        self.clsteer_line(line).run()
    }

    /// The same on a terminal, on which this is typed. All output is then in `stdout`.
    pub fn clsteer_on_terminal(&self, line: &str, typed: &str) -> Output {
        write(&self.path("typed"), typed);
        let mut script = self.command("script");
        script.env_remove("CLSTEER_VENDORS").env("NO_COLOR", "1").env("OWN", built("clsteer"));
        script.args(["--quiet", "--return", "--command", &format!("\"$OWN\" {line}"), "/dev/null"]);
        script.stdin(std::fs::File::open(self.path("typed")).unwrap()).run()
    }

    /// The same command for a user who is not root: this one, or `nobody` if this one is root.
    pub fn unprivileged(&self, original: &Command) -> Command {
        // That user may not be able to reach the build directory.
        let own = self.path("clsteer");
        std::fs::copy(original.get_program(), &own).unwrap();
        self.bare_command("chmod").args(["-R", "go+rX", "."]).run().expect(0);
        let mut command = self.bare_command(own);
        command
            .env_clear()
            .envs(original.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .args(original.get_args());
        if is_root() {
            command.uid(65534).gid(65534);
        }
        command
    }
}

/// Text that would do harm if a shell, TOML or JSON took it for more than text.
const HOSTILE: &str = "a'b\"c $(touch harmed) `touch harmed`; \\ é #";

#[test]
fn help_man_pages_and_completions_cover_every_command() {
    let bed = Machine::default().bed();
    let commands = [
        "list",
        "run",
        "env",
        "hide",
        "pin",
        "show",
        "override",
        "reset",
        "doctor",
        "install",
        "uninstall",
        "report",
    ];
    bed.clsteer("--help").expect(0).says(&commands).says(&["Examples:"]);
    bed.clsteer("man pages").expect(0);
    for command in commands {
        bed.clsteer(&format!("{command} --help"))
            .expect(0)
            .says(&["Examples:", &format!("clsteer {command}")]);
        assert!(bed.path(&format!("pages/clsteer-{command}.1")).exists());
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            !bed.clsteer(&format!("completions {shell}"))
                .expect(0)
                .says(&commands)
                .stdout
                .contains("__probe")
        );
    }
    for wrong in ["lst", "run", "hide", "run --no-wait true", "run --lease --timeout x true"] {
        bed.clsteer(wrong).expect(2);
    }
}

#[test]
fn help_has_the_everyday_commands_and_flags_first() {
    let bed = Machine::default().bed();
    let help = bed.clsteer("--help").expect(0).stdout;
    let everyday = help.split("\n\n").find(|part| part.starts_with("Commands:")).unwrap();
    let names: Vec<_> =
        everyday.lines().skip(1).flat_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(names, ["doctor", "list", "hide", "pin", "run"]);
    assert!(help.lines().all(|line| line.len() <= 80), "{help}");
    let of_run = bed.clsteer("run --help").expect(0).stdout;
    let order =
        ["  --only", "Seldom needed:", "  --apis", "among jobs:", "  --lease", "  --per-rank"];
    assert!(order.map(|part| of_run.find(part).unwrap()).is_sorted(), "{of_run}");
}

#[test]
fn natural_slips_get_the_right_advice() {
    let bed = kept_bed("xtx-raphael").env("CLSTEER_LOCKS", "locks");
    for (line, code, advice) in [
        ("unpin", 2, "clsteer reset"),
        ("--only 1 clinfo", 2, "clsteer run"),
        ("run --lease 2 -- true", 2, "--lease=2"),
        ("run --lease 2 true", 2, "--lease=2"),
        ("run --only gpu --lease=2 true", 0, "see `clsteer doctor`"),
        ("run --hide integrated --only 1 true", 1, "wins over a pin; lift it with --show"),
        ("pin 0.1", 2, "the # column"),
        ("pin 0 1", 1, "0,1"),
        ("pin AMD Radeon RX 6800 XT", 2, "did you mean `name=\"AMD Radeon RX 6800 XT\"`?"),
        ("pin amd gpu", 2, "did you mean `vendor=amd`?"),
        ("hide --app dark* gpu", 0, "every device is hidden"),
        ("reset", 0, "clsteer reset --app 'dark*'"),
    ] {
        bed.clsteer(line).expect(code).says(&[advice]);
    }
}
