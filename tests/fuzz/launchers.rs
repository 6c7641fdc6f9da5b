//! The files that start programs or set their variables: systemd's, Flatpak's, menus' and shells'.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use clsteer::cli::parsers::{
    Format, Launcher, Manager, Setting, Unit, UnitName, drop_in, env, launchers, overrides,
    shell_files,
};
use clsteer::policy::amd::OVERRIDE;
use clsteer::sys::text::decode;
use clsteer::sys::{Env, EnvDiff};

use super::{Scratch, Target};

pub const TARGETS: &[Target] = &[
    Target {
        name: "unit",
        check: unit,
        seeds: &[
            "ExecStart={ path=/bin/clsteer ; argv[]=/bin/clsteer run a ; pid=0 }\nUser=nobody\n\
             Group=7\nEnvironment=\"HSA_OVERRIDE_GFX_VERSION=10.3.0\" LD_PRELOAD=/a A=1 B=1 B=2\n\
             UnsetEnvironment=A\nDeviceAllow=char-drm rw\nLoadState=loaded\n",
        ],
    },
    Target { name: "unit-name", check: unit_name, seeds: &["a-b\\x2dc@1.service", "ollama"] },
    Target {
        name: "env-file",
        check: environment_file,
        seeds: &["A=1\n# B=2\nA = \"x \\\" $y\"\nC='1 2'\\\n3\r\n", "/a b/`c`\\"],
    },
    Target {
        name: "desktop",
        check: menu_entry,
        seeds: &[
            "[Desktop Entry]\nExec=env HSA_OVERRIDE_GFX_VERSION=\"10.3.0\" A=$B clsteer run x %U\n\
             [Environment]\nROCR_VISIBLE_DEVICES=0\nSECRET=1\nHIP_VISIBLE_DEVICES=\n",
        ],
    },
    Target {
        name: "flatpak",
        check: flatpak_overrides,
        seeds: &[
            "# a\n[Context]\ndevices=all;\nfilesystems=!home;/a\\;b:ro;\n\n[Environment]\nA=b\n",
            "[Context]\nfilesystems=home\n[A]\nb=c\n[Context]\r\nfilesystems=xdg-config/clsteer:ro;\n",
        ],
    },
    Target {
        name: "start-up",
        check: start_up_file,
        seeds: &[
            "if true; then export HSA_OVERRIDE_GFX_VERSION='10.3.0' A=1; fi # b\nset -gx HIP_X 1\n\
             SETUVAR --export ROCR_VISIBLE_DEVICES:1\nLD_PRELOAD DEFAULT=a\n",
            "HSA_OVERRIDE_GFX_VERSION=\"11.0.0\"\n",
            "10.3.0",
        ],
    },
];

fn at_home(scratch: &Scratch) -> Env {
    let mut env = Env::default();
    env.set("HOME", scratch.root());
    env.set("XDG_DATA_DIRS", scratch.root());
    env
}

/// `doctor` sends people to that line.
fn assert_line_exists(bytes: &[u8], number: usize) {
    assert!((1..=decode(bytes).lines().count()).contains(&number), "line {number}");
}

/// A report has these, so none may be a secret of the program's.
fn assert_only_about_gpus(launcher: &Launcher) {
    for Setting { name, .. } in &launcher.env {
        let starts = ["CLSTEER_", "CUDA_", "GPU_", "HIP_", "HSA_", "ROCR_"];
        assert!(starts.iter().any(|start| name.starts_with(start)), "{name}");
    }
}

/// A unit of which `systemctl show` prints these lines.
fn shown_unit(lines: &str) -> Option<Unit> {
    Unit::parse(Manager::System, &format!("Id=a@b.service\nFragmentPath=\nDropInPaths=\n{lines}"))
}

fn unit(bytes: &[u8]) {
    let text = decode(bytes);
    // They would lead to any file of this machine.
    if ["EnvironmentFiles", "FragmentPath", "DropInPaths"].iter().any(|key| text.contains(key)) {
        return;
    }
    let Some(unit) = shown_unit(&text) else { return };
    let mut names = BTreeSet::new();
    for Setting { name, .. } in unit.assignments(|_| true) {
        assert!(names.insert(name.clone()), "{name} counts twice");
    }
    assert_only_about_gpus(&Launcher::from_unit(&unit));
}

/// A name goes into paths and into lines for a shell.
fn unit_name(bytes: &[u8]) {
    let Ok(name) = String::from_utf8_lossy(bytes).parse::<UnitName>() else { return };
    assert!(name.to_string().parse() == Ok(name.clone()));
    assert!(!name.stem().contains('/') && format!("{name}.env").len() < 256);
    let words = shlex::split(&drop_in::install_command(&name, Manager::User)).unwrap();
    assert!(words.len() == 4 && words[3].parse() == Ok(name), "{words:?}");
}

/// The input serves as a file, and then as a value in one that we write.
fn environment_file(bytes: &[u8]) {
    let scratch = Scratch::new();
    let path = scratch.write("variables", bytes);
    let unit = shown_unit(&format!("EnvironmentFiles={} (ignore_errors=yes)", path.display()));
    let unit = unit.unwrap();
    unit.assignments(|_| true).iter().for_each(|setting| assert_line_exists(bytes, setting.line));

    let (value, mut changes) = (decode(bytes).replace('\0', ""), EnvDiff::default());
    changes.set(OVERRIDE, &value);
    let line = |format| env::lines(format, &changes).next().unwrap();
    scratch.write("variables", line(Format::Systemd).unwrap());
    let read: Vec<_> =
        unit.assignments(|_| true).into_iter().map(|own| (own.name, own.value)).collect();
    assert_eq!(read, [(OVERRIDE.into(), value.clone())]);

    let words = shlex::bytes::split(&line(Format::Sh).unwrap()).unwrap();
    assert_eq!(words, [b"export".to_vec(), format!("{OVERRIDE}={value}").into()]);
    for line in [Format::EnvFile, Format::Slurm].map(line).into_iter().flatten() {
        assert_eq!(line.iter().filter(|byte| b"\r\n".contains(byte)).count(), 1);
    }
}

fn menu_entry(bytes: &[u8]) {
    let scratch = Scratch::new();
    scratch.write(".local/share/applications/a.desktop", bytes);
    scratch.write(".local/share/flatpak/overrides/a", bytes);
    let user = at_home(&scratch);
    for launcher in
        launchers::menu_entries(&user).iter().chain(&launchers::flatpak_overrides(&user))
    {
        assert_only_about_gpus(launcher);
        let is_ours = |setting: &&Setting| {
            scratch.root().to_str().is_some_and(|root| setting.file.starts_with(root))
        };
        launcher
            .env
            .iter()
            .filter(is_ours)
            .for_each(|setting| assert_line_exists(bytes, setting.line));
    }
}

/// Adding our entry and taking it back changes nothing else that Flatpak would read.
fn flatpak_overrides(bytes: &[u8]) {
    let scratch = Scratch::new();
    let path = scratch.write("global", bytes);
    if overrides::has_entry(&path) {
        return;
    }
    let before = meaning(&decode(bytes));
    if overrides::add_entry(&path).is_err() {
        return assert_eq!(fs::read(&path).unwrap(), bytes);
    }
    assert!(overrides::has_entry(&path) && overrides::shares_rules(&path).is_some());
    overrides::remove_entry(&path).unwrap();
    assert!(!overrides::has_entry(&path));
    assert_eq!(meaning(&decode(&fs::read(&path).unwrap_or_default())), before);
}

/// The last value of each key in each group, unless that is empty.
fn meaning(text: &str) -> Vec<(String, String, String)> {
    let (mut group, mut values) = ("", BTreeMap::new());
    for line in text.lines().map(str::trim) {
        if line.starts_with('[') && line.ends_with(']') {
            group = line;
        } else if let Some((key, value)) = line.split_once('=') {
            values.insert((group, key.trim()), value.trim());
        }
    }
    values.retain(|_, value| !value.is_empty());
    values
        .into_iter()
        .map(|((group, key), value)| (group.into(), key.into(), value.into()))
        .collect()
}

/// The input serves as a file, and then as the value in a shell's line.
fn start_up_file(bytes: &[u8]) {
    let (scratch, text) = (Scratch::new(), decode(bytes));
    let mut environment = at_home(&scratch);
    environment.set(OVERRIDE, &text);
    let found_in = |bytes: &[u8]| {
        let path = scratch.write(".bashrc", bytes);
        let all = shell_files::find(&environment, |_| true).into_iter();
        all.filter(move |found| path.to_str() == Some(&found.file))
    };
    for found in found_in(bytes) {
        let line = text.lines().nth(found.line - 1).unwrap();
        assert!(line.contains(&found.name) && !line.trim_start().starts_with('#'), "{line}");
    }
    let mut changes = EnvDiff::default();
    changes.set(OVERRIDE, &text);
    for format in [Format::Sh, Format::Fish] {
        let line = env::lines(format, &changes).next().unwrap().unwrap();
        assert!(found_in(&line).next().is_some(), "{text:?}");
    }
}
