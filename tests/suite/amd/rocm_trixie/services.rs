//! Services under a real systemd, which has mock cgroups.

use crate::amd::{IGPU, XTX, desktop};
use crate::bed::*;
use crate::vulkan;

pub const UNITS: &str = "system/etc/systemd/system";
const DROP_IN: &str = "zz-clsteer.conf";

/// The desktop, with the users `ollama` and `ada`.
pub struct System {
    pub bed: Bed,
    _users: ManyUsers,
}

impl System {
    pub fn new() -> Self {
        Self::on(desktop(Runtime::Trixie))
    }

    fn on(bed: Bed) -> Self {
        let users = ManyUsers::new();
        let bed = bed.with_own_system().with_daemons().with_users(&users);
        let system = Self { bed: bed.env("PROBE", built("examples/probe")), _users: users };
        let directory = system.bed.path("");
        let (directory, simulator) = (directory.display(), built("libkfd_sim.so"));
        system.unit(
            "service.d/bed.conf",
            &format!(
                "Type=oneshot\nStandardOutput=append:/tmp/out\nStandardError=append:/tmp/err\n\
                 Environment=LD_PRELOAD={} KFD_SIM_ROOT={directory}\nBindPaths={directory}\n\
                 BindReadOnlyPaths={}\n[Unit]\nDefaultDependencies=no",
                simulator.display(),
                // A unit with its own /tmp would not see a checkout that is in there.
                built("").display()
            ),
        );
        system
            .shell(
                "chmod 755 .; chmod 666 dev/kfd dev/dri/*
             echo ollama:x:900:900::/:/bin/sh >>/etc/passwd; echo ollama:x:900: >>/etc/group
             echo ada:x:1000:1000::/tmp/ada:/bin/sh >>/etc/passwd; echo ada:x:1000: >>/etc/group",
            )
            .expect(0);
        system
    }

    pub fn unit(&self, name: &str, settings: &str) {
        write(&self.bed.path(&format!("{UNITS}/{name}")), format!("[Service]\n{settings}\n"));
    }

    /// Its command takes these steps of the probe.
    fn probing_unit(&self, name: &str, steps: &str, settings: &str) {
        let probe = built("examples/probe");
        self.unit(
            name,
            &format!("ExecStart={} libOpenCL.so.1 {steps}\n{settings}", probe.display()),
        );
    }

    pub fn rules(&self, text: &str) {
        write(&self.bed.path("system/etc/clsteer/config.toml"), text);
    }

    /// In the script, `as_ada` runs a command as that user, and `start` prints a unit's output.
    fn with_functions(script: &str) -> String {
        format!(
            "PATH=/usr/local/bin:$PATH:{}; install -d -o 1000 /tmp/ada
             as_ada() {{ HOME=/tmp/ada setpriv --reuid ada --regid ada --clear-groups \"$@\"; }}
             start() {{
                 systemctl start \"$1\" || {{ cat /tmp/err >&2; exit 1; }}
                 cat /tmp/out; : >/tmp/out
             }}
             {script}",
            built("").display()
        )
    }

    pub fn shell(&self, script: &str) -> Output {
        self.bed.command("sh").args(["-ec", &Self::with_functions(script)]).run()
    }

    /// Runs the script beside systemd.
    fn boot(&self, script: &str) -> Output {
        let mock = compiled("mock_cgroups.c", "libmock_cgroups.so", &["-shared", "-ldl"]);
        let boot = self.bed.path("systemd.sh");
        std::fs::copy(repository().join("tests/hosts/systemd.sh"), &boot).unwrap();
        self.bed.command("sh").arg(boot).arg(mock).arg(Self::with_functions(script)).run().expect(0)
    }

    fn steer(&self, names: &[&str]) {
        for name in names {
            self.bed.clsteer(&format!("install --service {name}")).expect(0);
        }
    }
}

#[test]
fn a_unit_gets_the_systems_rules_whoever_runs_it_and_however_it_is_confined() {
    let system = System::new();
    system.rules("hide = 'integrated'");
    write(&system.bed.path("home/.config/clsteer/config.toml"), "only = 'integrated'");
    let home = format!("Environment=HOME={}", system.bed.path("home").display());
    system.probing_unit("bare.service", "hip", "");
    system.probing_unit("root.service", "hip targets", &home);
    system.probing_unit("user.service", "hip", "User=ollama\nProtectSystem=strict");
    system.probing_unit("dynamic.service", "hip", "DynamicUser=yes");
    system.steer(&["root", "user.service", "dynamic"]);
    let seen = system.boot("for unit in bare root user dynamic; do start $unit; done").json();
    check!(seen, [[IGPU, XTX], [XTX], [XTX], [XTX], [XTX]]);
}

#[test]
fn each_start_goes_by_the_rules_and_the_units_variables_as_they_are_then() {
    let system = System::new();
    system.rules("[[app]]\nmatch = 'llm'\nonly = 'discrete'");
    system.probing_unit("llm.service", "hip", "EnvironmentFile=-/etc/llm");
    // As after a power cut on a system whose /run is a disk, the last start's file is left.
    system.unit("llm.service.d/zzz.conf", "ExecStopPost=");
    system.steer(&["llm"]);
    let seen = system.boot(
        "start llm
         clsteer pin --system --app llm integrated >/dev/null; start llm
         echo ROCR_VISIBLE_DEVICES=1 >/etc/llm; : >/etc/clsteer/config.toml; start llm
         rm /etc/llm; echo 'only = \"0000:77:00.0\"' >/etc/clsteer/config.toml; start llm
         echo 'only = [' >/etc/clsteer/config.toml; start llm
         rm /usr/local/bin/clsteer; start llm",
    );
    check!(seen.json(), [[XTX], [IGPU], [XTX], [], [], [IGPU, XTX]]);
}

#[test]
fn an_instance_takes_its_own_block_or_else_its_templates() {
    let system = System::new();
    system.rules(
        "[[app]]\nmatch = 'job@small'\nonly = 'integrated'\n[[app]]\nmatch = 'job'\nonly = 'discrete'",
    );
    system.probing_unit("job@.service", "hip targets", "");
    system.steer(&["job@"]);
    let seen = system.boot("start job@small; start 'job@a\\x2db'").json();
    check!(seen, [[IGPU], [IGPU], [XTX], [XTX]]);
}

#[test]
fn an_override_that_does_not_fit_is_replaced_as_it_cannot_be_unset() {
    let system = System::new();
    system.rules("[[app]]\nmatch = 'one'\nonly = 'integrated'");
    let wrong = "DynamicUser=yes\nEnvironment=HSA_OVERRIDE_GFX_VERSION=9.0.0";
    system.probing_unit("one.service", "hip", wrong);
    system.probing_unit("both.service", "hip targets", wrong);
    system.steer(&["one", "both"]);
    check!(system.boot("start one; start both").json(), [[IGPU], [XTX, IGPU], [XTX, IGPU]]);
}

#[test]
fn a_confined_unit_is_kept_off_a_gpu_that_takes_the_runtime_down() {
    let system = System::on(amd(Runtime::Trixie, "polaris-xtx"));
    system.rules("skip-gpus = 'gfx803'");
    system.probing_unit(
        "llm.service",
        "hip",
        "DynamicUser=yes\nExecStart=sh -c 'echo \"[\\\\\"$$LD_PRELOAD\\\\\"]\"'",
    );
    system.steer(&["llm"]);
    let seen = system.boot("start llm").says(&["/usr/local/lib/clsteer/libclsteer-stub.so"]).json();
    check!(seen[0], [XTX]);
}

#[test]
fn a_users_own_unit_loosens_what_the_login_exported() {
    let system = System::new();
    system.bed.clsteer("install").expect(0);
    let probe = built("examples/probe");
    let units = "/tmp/ada/.config/systemd/user";
    let seen = system.boot(&format!(
        "as_ada mkdir -p {units} /tmp/ada/run; export XDG_RUNTIME_DIR=/tmp/ada/run
         as_ada cp -r /etc/systemd/system/service.d {units}
         sed -i '/^Bind/d; s|/tmp/[oe]|/tmp/ada/&|; s|ada//tmp|ada|' {units}/service.d/bed.conf
         for unit in bare llm; do
             printf '[Service]\nExecStart={} libOpenCL.so.1 hip\n' >{units}/$unit.service
         done
         {{
             as_ada clsteer hide integrated; as_ada clsteer show --app llm integrated
             as_ada clsteer install --service llm
         }} >&2
         as_ada env LD_PRELOAD={} /usr/lib/systemd/systemd --user --unit=paths.target &
         until [ -S /tmp/ada/run/systemd/private ]; do kill -0 $!; sleep 0.05; done
         login=$(as_ada clsteer env --login); eval \"$login\"
         as_ada systemctl --user import-environment ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES CLSTEER_EXPORTED
         for unit in bare llm; do as_ada systemctl --user start $unit; done; cat /tmp/ada/out
         as_ada clsteer uninstall --service llm >&2; test ! -e {units}/llm.service.d",
        probe.display(),
        built("libmock_cgroups.so").display(),
    ));
    check!(seen.says(&["systemctl --user restart llm.service"]).json(), [[XTX], [XTX, IGPU]]);
}

#[test]
fn fix_steers_a_service_that_gets_the_igpu_which_the_user_has_hidden() {
    let system = System::new();
    system.probing_unit("ollama.service", "hip", "User=ollama");
    system.bed.clsteer("install").expect(0);
    let seen = system.boot(
        "as_ada clsteer hide integrated >&2; start ollama
         as_ada clsteer doctor >&2 && exit 1
         SUDO_USER=ada clsteer doctor --fix --yes >&2
         systemctl daemon-reload; start ollama
         as_ada bash -lc 'clsteer doctor' >&2",
    );
    let seen = seen.says(&[
        "ollama.service does not read that file; repeat this with sudo and --system, and run: sudo \
         clsteer install --service ollama",
        "The service ollama.service gets 0000:15:00.0",
        "obeys once you run: sudo systemctl daemon-reload && sudo systemctl restart ollama.service",
        "ollama.service (steered)",
    ]);
    check!(seen.json(), [[IGPU, XTX], [XTX]]);
}

#[test]
fn only_our_drop_ins_are_removed() {
    let system = System::new();
    let (bed, drop_in) =
        (&system.bed, |unit| system.bed.path(&format!("{UNITS}/{unit}.service.d/{DROP_IN}")));
    for name in ["alone", "edited", "gone", "own"] {
        system.unit(&format!("{name}.service"), "ExecStart=true");
    }
    system.unit("own.service.d/override.conf", "Nice=1");
    std::os::unix::fs::symlink("own.service", bed.path(&format!("{UNITS}/alias.service"))).unwrap();
    system.shell("cp -a /etc/systemd/system before").expect(0);
    bed.clsteer("install --service alone --dry-run").expect(0).says(&["would write", DROP_IN]);
    assert!(!drop_in("alone").exists());
    system.steer(&["alone", "edited", "gone", "alias"]);
    assert!(drop_in("own").exists());
    bed.clsteer("install --service alone")
        .expect(0)
        .says(&["Nothing to do", "restart alone.service"]);

    system.shell("mv /etc/systemd/system/gone.service .").expect(0);
    bed.clsteer("uninstall --service gone").expect(0);
    assert!(!drop_in("gone").exists() && drop_in("alone").exists());
    write(&drop_in("edited"), "[Service]\nNice=2\n");
    bed.clsteer("install --service edited").expect(1).says(&[DROP_IN, "delete it first"]);
    bed.clsteer("uninstall --service edited").expect(1).says(&["stays as it is"]);
    bed.clsteer("uninstall").expect(0);
    let difference =
        system.shell("mv gone.service /etc/systemd/system; diff -r before /etc/systemd/system");
    assert_eq!(difference.stdout, "Only in /etc/systemd/system: edited.service.d\n");
}

#[test]
fn a_unit_that_cannot_be_steered_is_refused_and_nothing_is_installed() {
    let system = System::new();
    system.unit("ollama.service", "ExecStart=true");
    system.unit("jail.service", "RootDirectory=/srv");
    system.unit("file.service", "User=ada\nEnvironmentFile=-/tmp/ada/env");
    system.unit("path.service", "User=ada\nEnvironment=LD_LIBRARY_PATH=/usr/lib:/tmp/ada/lib");
    system.unit("near.service", "DynamicUser=yes\nEnvironment=LD_LIBRARY_PATH=/usr/lib:");
    std::os::unix::fs::symlink("/dev/null", system.bed.path(&format!("{UNITS}/off.service")))
        .unwrap();
    for (name, status, words) in [
        ("olama", 2, "there is no unit olama.service; did you mean `ollama`?"),
        ("off", 2, "masked"),
        ("../x", 2, "no service can have this name"),
        ("'a%n$b'", 2, "no service can have this name"),
        ("jail", 1, "RootDirectory (/etc/systemd/system/jail.service:2)"),
        (
            "file",
            1,
            "EnvironmentFile (/etc/systemd/system/file.service:3) names a place that others",
        ),
        ("path", 1, "LD_LIBRARY_PATH (/etc/systemd/system/path.service:3)"),
        ("near", 1, "LD_LIBRARY_PATH"),
    ] {
        system.shell(&format!("clsteer install --service {name}")).expect(status).says(&[words]);
    }
    assert!(!system.bed.path("system/etc/clsteer").exists());
}

#[test]
fn a_units_block_reaches_vulkan() {
    let system = System::new();
    system.rules("[[app]]\nmatch = 'ollama'\nhide = 'integrated'");
    let driver = system.bed.path("system/etc/stand-in.json");
    write(&driver, vulkan::driver_manifest(&vulkan::stand_in_driver()));
    let settings = format!(
        "ExecStart={} devices\nUser=ollama\n\
         Environment=VK_DRIVER_FILES=/etc/stand-in.json STAND_IN_GPUS=164e@15,744c@03 \
         CLSTEER_DISABLE=0",
        vulkan::program().display()
    );
    system.unit("bare.service", &settings);
    system.unit("ollama.service", &settings);
    system.steer(&["ollama"]);
    assert_eq!(system.boot("start bare; start ollama").stdout, "03 15\n03\n");
}
