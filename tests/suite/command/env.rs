//! `env` after a mistake. Whoever reads its lines goes on, whatever its status is.

use serde_json::Value;

use crate::bed::*;

const FORMATS: [&str; 4] = ["sh", "fish", "slurm", "env-file"];
const FIRST: &str = "gfx1100@03";

/// Nothing is installed, so without the lines a program has both GPUs.
fn bare() -> Bed {
    bed("two-xtx").mode(Mode::Absent)
}

fn env(bed: &Bed, format: &str, flags: &[&str]) -> Output {
    bed.clsteer_command(&[&["env", "--format", format], flags].concat()).run()
}

/// The devices of a program that starts after these lines were taken in.
fn reachable_after(bed: &Bed, format: &str, lines: &str) -> Value {
    let (probe, loader) = (built("examples/probe"), bed.loader.path());
    if matches!(format, "sh" | "fish") {
        let script = format!("{lines}'{}' '{loader}' reachable", probe.display());
        return bed.command(format).args(["-c", &script]).run().expect(0).json();
    }
    let mut probe = bed.probe_command("reachable");
    for line in lines.lines().filter(|line| !line.starts_with('#')) {
        match line.trim_start_matches("export ").split_once('=') {
            Some((name, value)) => probe.env(name, value),
            None => probe.env_remove(line.strip_prefix("unset ").unwrap()),
        };
    }
    probe.run().expect(0).json()
}

#[test]
fn a_pin_that_is_lost_leaves_no_device_in_any_format() {
    for (config, flags, cause) in [
        ("", &["--only", "dicsrete"][..], "did you mean `discrete`?"),
        ("only = 'dicsrete'", &[], "did you mean `discrete`?"),
        ("onyl = 'discrete'", &[], "config.toml:1"),
        ("only = ['discrete'", &[], "config.toml:1"),
    ] {
        let bed = bare().config(config);
        for format in FORMATS {
            let lines = env(&bed, format, flags).expect(2).says(&[cause]).stdout;
            let seen = reachable_after(&bed, format, &lines);
            assert_eq!(seen, serde_json::json!([]), "{config} {format}");
        }
    }
}

#[test]
fn an_unrelated_typo_costs_only_its_own_key() {
    for (config, flags) in [
        ("ordr = 'discrete'", &["--only", "03:00.0"][..]),
        ("only = '03:00.0'", &["--order", "dicsrete"]),
        ("hide = 'c3:00.0'\nnames = '{nmae}'", &[]),
    ] {
        let bed = bare().config(config);
        for format in FORMATS {
            let lines = env(&bed, format, flags).expect(2).stdout;
            check!(reachable_after(&bed, format, &lines), [FIRST]);
        }
    }
}

fn a_line_break_that_the_format_cannot_hold_closes_a_pin(loader: Loader) {
    let bed = bare().under(loader, Mode::Absent);
    for format in ["slurm", "env-file"] {
        let output = env(&bed, format, &["--only", "03:00.0", "--app", "a\nexport B=c"]);
        let lines = output.expect(2).warns(&["line break"]).stdout;
        assert!(!lines.contains("B=c"), "{lines}");
        check!(reachable_after(&bed, format, &lines), []);
    }
}

for_each_loader!(a_line_break_that_the_format_cannot_hold_closes_a_pin);

#[test]
fn a_second_try_gives_the_shell_its_devices_back() {
    // Slurm's lines are a shell's too, if no value has a special character.
    let script = r#"
        eval "$("$0" env "$@")"
        "$PROBE" libOpenCL.so.1 reachable
        eval "$("$0" env --only 03:00.0)"
        "$PROBE" libOpenCL.so.1 reachable
    "#;
    for flags in [&["--only=dicsrete"][..], &["--only=0", "--format=slurm", "--app=a\nb"]] {
        let bed = bare().env("PROBE", built("examples/probe"));
        let mut shell = bed.command("sh");
        shell.env_remove("CLSTEER_VENDORS").args(["-c", script]).arg(built("clsteer")).args(flags);
        check!(shell.run().expect(0).json(), [[], [FIRST]]);
    }
}
