//! Services under a real systemd, which has mock cgroups.

use crate::amd::desktops::{RAPHAEL, RX_6700, RX_7900, machine_of};
use crate::amd::hip::buses;
use crate::amd::{IGPU, XTX, desktop};
use crate::bed::*;
use crate::vulkan;

pub const UNITS: &str = "system/etc/systemd/system";
const DROP_IN: &str = "zz-clsteer.conf";
const OLD_DROP_IN: &str = include_str!("../../../released/drop-in-0.3.conf");

/// The desktop, with the users `ollama` and `ada`.
pub struct System {
    pub bed: Bed,
    _users: ManyUsers,
}

impl System {
    pub fn new() -> Self {
        Self::on(desktop(Runtime::Trixie))
    }

    pub fn on(bed: Bed) -> Self {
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
                 BindReadOnlyPaths={}\n[Unit]\nDefaultDependencies=no\nStartLimitIntervalSec=0",
                simulator.display(),
                // A unit with its own /tmp would not see a checkout that is in there.
                built("").display()
            ),
        );
        // Only root can ask systemd without D-Bus, which must not get the settings above.
        system.unit("dbus.service.d/bed.conf", "[Unit]\nDefaultDependencies=no");
        write(
            &system.bed.path(&format!("{UNITS}/dbus.socket.d/bed.conf")),
            "[Unit]\nDefaultDependencies=no\n",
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

    /// systemd keeps it loaded, as it does an enabled unit, but does not start it.
    pub fn unit(&self, name: &str, settings: &str) {
        if name.ends_with(".service") && !name.contains('@') {
            let reference = self.bed.path(&format!("{UNITS}/nothing.target.d/{name}.conf"));
            write(&reference, format!("[Unit]\nAfter={name}\n"));
        }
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

    /// Runs a script that must succeed beside systemd.
    pub fn boot(&self, script: &str) -> Output {
        self.beside_systemd(script).expect(0)
    }

    pub fn beside_systemd(&self, script: &str) -> Output {
        let mock = compiled("mock_cgroups.c", "libmock_cgroups.so", &["-shared", "-ldl"]);
        let boot = self.bed.path("systemd.sh");
        std::fs::copy(repository().join("tests/hosts/systemd.sh"), &boot).unwrap();
        self.bed.command("sh").arg(boot).arg(mock).arg(Self::with_functions(script)).run()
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
fn doctor_gives_ollama_its_card_alone_and_an_isa_that_its_rocblas_has() {
    for (chips, expected) in [
        ([RX_6700, RAPHAEL], "10.3.0 [\"gfx1030@15\"]"),
        ([RX_7900, RAPHAEL], "[\"gfx1100@15\"]"),
        ([RAPHAEL, RX_7900], "[\"gfx1100@03\"]"),
    ] {
        let system = System::on(machine_of(&chips).on(Runtime::Trixie));
        system.bed.add_rocblas("system/usr/local/lib/ollama/rocm");
        let probe = built("examples/probe");
        let script =
            format!("echo $HSA_OVERRIDE_GFX_VERSION $({} libOpenCL.so.1 hip)", probe.display());
        write(&system.bed.path("system/etc/serve"), script);
        system.unit("ollama.service", "ExecStart=sh /etc/serve");
        let seen = system
            .boot("clsteer doctor --fix --yes >&2 || :; systemctl daemon-reload; start ollama");
        assert_eq!(seen.stdout.trim(), expected, "{seen:?}");
    }
}

#[test]
fn each_start_goes_by_the_rules_and_the_units_variables_as_they_are_then() {
    let system = System::new();
    system.rules("[[app]]\nmatch = 'llm'\nonly = 'discrete'");
    system.probing_unit("llm.service", "hip", "EnvironmentFile=-/etc/llm");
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
fn an_incompatible_override_is_replaced_as_it_cannot_be_unset() {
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
fn a_users_own_unit_loosens_what_the_login_exported_and_its_old_drop_in_works_until_replaced() {
    let system = System::new();
    write(&system.bed.path("old.conf"), OLD_DROP_IN);
    system.bed.clsteer("install").expect(0);
    let probe = built("examples/probe");
    let units = "/tmp/ada/.config/systemd/user";
    let seen = system.boot(&format!(
        "as_ada mkdir -p {units} /tmp/ada/run; export XDG_RUNTIME_DIR=/tmp/ada/run
         as_ada cp -r /etc/systemd/system/service.d {units}
         sed -i '/^Bind/d; s|/tmp/[oe]|/tmp/ada/&|; s|ada//tmp|ada|' {units}/service.d/bed.conf
         for unit in bare llm old; do
             printf '[Service]\nExecStart={} libOpenCL.so.1 hip\n' >{units}/$unit.service
         done
         as_ada mkdir {units}/old.service.d
         sed 's/__service/& --user/' old.conf >{units}/old.service.d/{DROP_IN}
         chown -R ada {units}
         as_ada env LD_PRELOAD={} /usr/lib/systemd/systemd --user --unit=paths.target &
         until [ -S /tmp/ada/run/systemd/private ]; do kill -0 $!; sleep 0.05; done
         {{
             as_ada clsteer hide --apis all integrated; as_ada clsteer show --app llm integrated
             as_ada clsteer install --service llm; as_ada systemctl --user daemon-reload
         }} >&2
         login=$(as_ada clsteer env --login); eval \"$login\"
         as_ada systemctl --user import-environment ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES CLSTEER_EXPORTED
         for unit in bare llm; do as_ada systemctl --user start $unit; done
         as_ada systemctl --user unset-environment ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
         as_ada systemctl --user start old; as_ada clsteer install --service old >&2
         as_ada systemctl --user daemon-reload; as_ada systemctl --user start old
         cat /tmp/ada/out; cmp {units}/old.service.d/{DROP_IN} {units}/llm.service.d/{DROP_IN}
         as_ada clsteer uninstall --service old >&2
         as_ada clsteer uninstall --service llm >&2; test ! -e {units}/llm.service.d
         test ! -e {units}/clsteer-env@.service",
        probe.display(),
        built("libmock_cgroups.so").display(),
    ));
    check!(
        seen.says(&["systemctl --user restart llm.service"]).json(),
        [[XTX], [XTX, IGPU], [XTX], [XTX]]
    );
}

#[test]
fn fix_steers_a_service_that_gets_the_igpu_which_the_user_has_hidden() {
    let system = System::new();
    system.probing_unit("ollama.service", "hip", "User=ollama");
    system.bed.clsteer("install").expect(0);
    let seen = system.boot(
        "systemctl start dbus; as_ada clsteer hide --apis all integrated >&2; start ollama
         as_ada clsteer doctor >&2 && exit 1
         SUDO_USER=ada clsteer doctor --fix --yes >&2
         systemctl daemon-reload; start ollama
         as_ada bash -lc 'clsteer doctor' >&2",
    );
    let seen = seen.says(&[
        "ollama.service does not read that file; repeat this with sudo and --system, and run: sudo \
         clsteer install --service ollama",
        "The service ollama.service gets", "(15:00.0), which",
        "Left for you to do: # Restart the service: sudo systemctl daemon-reload && sudo systemctl restart ollama.service",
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
    system.steer(&["alone", "edited", "gone"]);
    system.boot("clsteer install --service alias");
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
fn a_name_that_is_no_units_is_refused_and_nothing_is_installed() {
    let system = System::new();
    system.unit("ollama.service", "ExecStart=true");
    std::os::unix::fs::symlink("/dev/null", system.bed.path(&format!("{UNITS}/off.service")))
        .unwrap();
    for (name, status, words) in [
        ("olama", 2, "there is no unit olama.service; did you mean `ollama`?"),
        ("off", 2, "masked"),
        ("../x", 2, "no service can have this name"),
        ("'a%n$b'", 2, "no service can have this name"),
    ] {
        system.shell(&format!("clsteer install --service {name}")).expect(status).says(&[words]);
    }
    assert!(!system.bed.path("system/etc/clsteer").exists());
}

#[test]
fn a_units_block_reaches_vulkan() {
    let system = System::new();
    system.rules("[[app]]\nmatch = 'ollama'\nhide = 'integrated'");
    let driver = system.bed.path("system/etc/fake.json");
    write(&driver, vulkan::driver_manifest(&vulkan::fake_vulkan_driver()));
    let settings = format!(
        "ExecStart={} devices\nUser=ollama\n\
         Environment=VK_DRIVER_FILES=/etc/fake.json FAKE_GPUS=164e@15,744c@03 \
         CLSTEER_DISABLE=0",
        vulkan::program().display()
    );
    system.unit("bare.service", &settings);
    system.unit("ollama.service", &settings);
    system.steer(&["ollama"]);
    assert_eq!(system.boot("start bare; start ollama").stdout, "03 15\n03\n");
}

#[test]
fn a_units_own_mask_reaches_vulkan() {
    let system = System::new();
    let driver = system.bed.path("system/etc/fake.json");
    write(&driver, vulkan::driver_manifest(&vulkan::fake_vulkan_driver()));
    let settings = format!(
        "ExecStart={} devices\nUser=ollama\n\
         Environment=VK_DRIVER_FILES=/etc/fake.json FAKE_GPUS=164e@15,744c@03 \
         ROCR_VISIBLE_DEVICES=GPU-1111aaaa2222bbbb",
        vulkan::program().display()
    );
    system.unit("ollama.service", &settings);
    system.steer(&["ollama"]);
    assert_eq!(system.boot("start ollama").stdout, "03\n");
}

/// Each unit's settings lead to a library of its user's, which notes who loads it.
#[test]
fn nothing_that_a_unit_names_is_loaded_or_shown_by_root() {
    let system = System::new();
    let marker = compiled("load_marker.c", "libload_marker.so", &["-shared"]);
    let leads_there = "LD_LIBRARY_PATH=/tmp/ada/lib LD_AUDIT=/tmp/ada/lib/libOpenCL.so.1 \
                       VIRTUAL_ENV=/tmp/ada CLSTEER_VENDORS=/tmp/ada/lib OCL_ICD_VENDORS=/tmp/ada/lib";
    // Only OpenCL's drivers know what an index means, so this pin has them started.
    let user = "User=ada\nEnvironment=CLSTEER_ONLY=0\nExecStart=printenv HIP_VISIBLE_DEVICES";
    system.unit("direct.service", &format!("{user}\nEnvironment={leads_there}"));
    system.unit("later.service", user);
    system.unit("job@.service", &format!("{user}\nEnvironmentFile=/tmp/%i/*.env"));
    let named = "User=ada\nEnvironment=CLSTEER_CONFIG=/etc/secret.toml";
    system.probing_unit("named.service", "hip", named);
    system.steer(&["direct", "later", "job@", "named"]);
    system.unit("later.service.d/zzz.conf", "EnvironmentFile=/tmp/ada/own.env");
    // The drivers that we start have the helper unit's environment, so this notes their user.
    let (marker, simulator) = (marker.display(), built("libkfd_sim.so"));
    let watch = format!("Environment=LD_PRELOAD={}:/tmp/watch.so", simulator.display());
    system.unit("clsteer-env@.service.d/watch.conf", &watch);
    let said = system.boot(&format!(
        "install -m 666 /dev/null /tmp/loaded; cp {marker} /tmp/watch.so; as_ada mkdir /tmp/ada/lib
         cd /tmp/ada/lib; for name in libOpenCL.so.1 libhsa-runtime64.so.1; do as_ada cp {marker} $name; done
         echo $PWD/libOpenCL.so.1 >own.icd
         printf '%s\\n' {leads_there} LD_PRELOAD=$PWD/libOpenCL.so.1 >../own.env
         echo 'swordfish = 1' >/etc/secret.toml; chmod 600 /etc/secret.toml
         for unit in direct later job@ada named; do start $unit; done; cat /tmp/err >&2
         sort -u /tmp/loaded | grep -e /tmp/ada -e __probe | cut -d ' ' -f 1,2 | sort -u"
    ));
    assert_eq!(said.stdout, "0\n0\n0\n[]\n1000 /tmp/ada/lib/libOpenCL.so.1\n1000 /tmp/watch.so\n");
    assert!(!said.says(&["/etc/secret.toml", "Permission denied"]).stderr.contains("swordfish"));
}

/// `%I` puts the line breaks into the command, which `systemctl show` prints as it is.
#[test]
fn an_instances_name_cannot_forge_its_user() {
    let system = System::new();
    let settings = "User=ada\nEnvironment=CLSTEER_CONFIG=/etc/secret.toml\nExecStart=true %I";
    system.unit("job@.service", settings);
    system.steer(&["job@"]);
    let said = system.boot(
        r"echo 'swordfish = 1' >/etc/secret.toml; chmod 600 /etc/secret.toml
          unit='job@\x0aUser\x3droot\x0a'; systemctl show $unit | grep -x User=root
          start $unit; cat /tmp/err >&2",
    );
    assert!(!said.says(&["has a line break in its name"]).stderr.contains("swordfish"));
}

#[test]
fn under_sudo_the_files_of_a_users_unit_are_read_as_that_user() {
    let system = System::new();
    let said = system.boot(&format!(
        "export XDG_RUNTIME_DIR=/run/user/1000; install -d -o 1000 $XDG_RUNTIME_DIR
         units=/tmp/ada/.config/systemd/user; as_ada mkdir -p $units
         printf '[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=sleep 100\n' >$units/llm.service
         printf 'EnvironmentFile=-/etc/%s.env\n' open secret >>$units/llm.service
         echo ROCR_VISIBLE_DEVICES=marlin >/etc/open.env
         echo HIP_VISIBLE_DEVICES=swordfish >/etc/secret.env; chmod 600 /etc/secret.env
         as_ada env LD_PRELOAD={} /usr/lib/systemd/systemd --user --unit=llm.service &
         until as_ada systemctl --user -q is-active llm; do kill -0 $!; sleep 0.05; done
         SUDO_USER=ada clsteer report",
        built("libmock_cgroups.so").display(),
    ));
    assert!(!said.says(&["marlin"]).stdout.contains("swordfish"));
}

#[test]
fn a_unit_never_gets_the_file_of_one_whose_name_lacks_its_backslash() {
    let system = System::new();
    system.unit("job@.service", "ExecStart=printenv CLSTEER_APP");
    system.steer(&["job@"]);
    let said = system.boot(r"start job@ax2db; start 'job@a\x2db'; start job@ax2db");
    assert_eq!(said.stdout, "job@ax2db\njob@a\\x2db\njob@ax2db\n");
}

#[test]
fn a_units_own_mask_counts_wherever_systemd_finds_it() {
    let system = System::new();
    system.rules("order = 'discrete'");
    system.probing_unit("job@.service", "hip", "User=ollama\nEnvironmentFile=/etc/%i.d/*.env");
    system.unit("job@unset.service.d/own.conf", "UnsetEnvironment=HIP_VISIBLE_DEVICES=0");
    system.steer(&["job@"]);
    let seen = system.boot(
        "umask 077; mkdir /etc/private.d; ln -s private.d /etc/unset.d
         echo HIP_VISIBLE_DEVICES=0 >/etc/private.d/a.env; start job@private; start job@unset",
    );
    check!(seen.json(), [[IGPU], [XTX, IGPU]]);
}

#[test]
fn a_restart_gets_the_present_rules_whoever_asks_for_it() {
    let system = System::new();
    system.rules("only = 'discrete'");
    let settings = "Type=exec\nRestart=always\nExecStart=sh /etc/serve";
    system.unit("llm.service", "");
    system.unit("llm.service.d/own.conf", settings);
    let serve = format!("{} none hip; exec sleep 100", built("examples/probe").display());
    write(&system.bed.path("system/etc/serve"), serve);
    system.steer(&["llm"]);
    let seen = system.boot(
        "lines() { until [ $(wc -l </tmp/out) = $1 ]; do sleep 0.05; done; }
         systemctl start llm; lines 1
         clsteer pin --system integrated >&2; systemctl restart llm; lines 2
         clsteer pin --system discrete >&2; kill $(systemctl show -P MainPID llm); lines 3
         cat /tmp/out",
    );
    check!(seen.json(), [[XTX], [IGPU], [XTX]]);
}

#[test]
fn a_pin_holds_in_a_units_own_pre_start_command_and_after_a_reset() {
    let system = System::new();
    system.rules("only = 'discrete'");
    let before = format!("ExecStartPre={} none hip", built("examples/probe").display());
    system.probing_unit("early.service", "hip", &before);
    system.probing_unit("reset.service", "hip", "");
    system.unit("reset.service.d/zzz.conf", "ExecStartPre=");
    system.steer(&["early", "reset"]);
    check!(system.boot("start early; start reset").json(), [[XTX], [XTX], [XTX]]);
}

#[test]
fn with_no_room_for_its_variables_only_a_pinned_unit_loses_its_gpus() {
    let system = System::new();
    system.rules("hide = 'integrated'\n[[app]]\nmatch = 'pinned'\nonly = 'discrete'");
    system.probing_unit("pinned.service", "hip targets", "");
    system.probing_unit("free.service", "hip", "");
    system.steer(&["pinned", "free"]);
    let seen = system.boot(
        "mount -o remount,size=1m /run; head -c 2M /dev/zero >/run/filler && exit 1
         start pinned; start free
         rm /run/filler; mount -t tmpfs -o ro none /run/clsteer-services
         systemctl start pinned && exit 1; start free",
    );
    check!(seen.json(), [[], [], [IGPU, XTX], [IGPU, XTX]]);
}

#[test]
fn a_unit_that_starts_before_the_kernel_driver_waits_for_it() {
    let system = System::new();
    system.rules("hide = 'integrated'");
    system.probing_unit("llm.service", "hip", "");
    system.steer(&["llm"]);
    let seen = system.boot(
        "LD_PRELOAD= mv sys/class/kfd/kfd/topology/nodes later; start llm & sleep 2
         LD_PRELOAD= mv later sys/class/kfd/kfd/topology/nodes; wait $!",
    );
    check!(seen.json(), [XTX]);
}

#[test]
fn an_upgrade_replaces_every_old_drop_in() {
    let system = System::new();
    system.rules("hide = 'integrated'");
    let drop_in = |unit| system.bed.path(&format!("{UNITS}/{unit}.service.d/{DROP_IN}"));
    for (unit, text) in [("llm", OLD_DROP_IN.into()), ("job@", format!("{OLD_DROP_IN}Nice=1\n"))] {
        system.probing_unit(&format!("{unit}.service"), "hip", "User=ollama");
        write(&drop_in(unit), text);
    }
    let seen = system.boot(
        "systemctl show -P ExecStartPre llm | grep -q __service; clsteer install --unattended --verbose >&2
         test -z \"$(systemctl show -P ExecStartPre -P ExecStopPost llm job@a)\"
         start llm; start job@a; clsteer install --unattended >&2",
    );
    check!(seen.says(&["reload systemd", "Nothing to do"]).json(), [[XTX], [XTX]]);
    let kept = std::fs::read_to_string(drop_in("job@").with_extension("conf.old")).unwrap();
    assert!(kept.ends_with("Nice=1\n"));
}

/// It prints the GPUs that ollama lists, and then the one on which it validates each: for that it
/// sets `ROCR_VISIBLE_DEVICES` to the GPU's place in the list. The simulator enforces the unit's
/// device list, as the cgroups are mocks.
const OLLAMA: &str = r#"
    nodes=$(systemctl show -P DeviceAllow ollama | sed -nE 's,^/dev/(char/226:|dri/renderD)([0-9]+).*,\2,p')
    [ -z "$nodes" ] || export KFD_SIM_CGROUP=$(echo $nodes | tr ' ' ,)
    listed=$("$1" none hip)
    echo "$listed"
    for place in $(seq 0 $(($(echo "$listed" | tr -cd @ | wc -c) - 1))); do
        ROCR_VISIBLE_DEVICES=$place "$1" none hip
    done
"#;

fn with_ollama(bed: Bed, rules: &str) -> System {
    let system = System::on(bed);
    system.rules(rules);
    write(&system.bed.path("system/etc/ollama"), OLLAMA);
    let command = format!("ExecStart=sh -e /etc/ollama {}", built("examples/probe").display());
    system.unit("ollama.service", &command);
    system.steer(&["ollama"]);
    system
}

#[test]
fn ollama_keeps_a_card_that_comes_after_the_hidden_igpu() {
    let system = with_ollama(desktop(Runtime::Trixie), "hide = 'integrated'");
    let seen = system.boot(
        "start ollama; start ollama
         echo 'only = \"integrated\"' >/etc/clsteer/config.toml
         start ollama; echo 'only = \"discrete\"' >/etc/clsteer/config.toml; start ollama
         rm /usr/local/bin/clsteer; start ollama",
    );
    let expected = serde_json::json!([
        [XTX],
        [XTX],
        [XTX],
        [XTX],
        [IGPU],
        [IGPU],
        [XTX],
        [XTX],
        [IGPU, XTX],
        [IGPU],
        [XTX]
    ]);
    assert_eq!(seen.json(), expected);
}

/// A card with no unique id is named by its index, which differs inside the cgroup.
#[test]
fn doctor_counts_ollamas_mask_within_its_cgroup() {
    let machine = Machine::named("raphael-xtx").without("kfd.2.unique_id");
    let system = with_ollama(machine.on(Runtime::Trixie), "hide = 'integrated'");
    system.unit("ollama.service.d/own.conf", "Type=exec\nExecStart=\nExecStart=sleep 100");
    let said = system.boot(
        "clsteer doctor --service ollama; systemctl start ollama
         grep -x 'ROCR_VISIBLE_DEVICES=\"0\"' /run/clsteer-services/ollama.service.env
         members=/sys/fs/cgroup$(systemctl show -P ControlGroup ollama)/cgroup.procs; : >$members
         clsteer doctor --service ollama >/dev/null || true; test -s $members",
    );
    said.gives("HIP", &["(03:00.0)"]);
}

#[test]
fn ollamas_cards_stay_in_the_kernels_order() {
    let system = with_ollama(amd(Runtime::Trixie, "four-mi210"), "only = ['c3:00.0', '43:00.0']");
    let seen = system.boot(
        "start ollama; echo 'order = \"c3:00.0\"' >/etc/clsteer/config.toml; start ollama
         clsteer hide --system 43:00.0 >&2; systemctl start ollama; clsteer uninstall >&2
         test -z \"$(systemctl show -P DeviceAllow ollama)\"",
    );
    let (pinned, all) = (["43", "c3"], ["63", "43", "e3", "c3"]);
    let validated = |list: &[&'static str]| -> Vec<Vec<&str>> {
        [list.to_vec()].into_iter().chain(list.iter().map(|&bus| vec![bus])).collect()
    };
    assert_eq!(buses(&seen.json()), [validated(&pinned), validated(&all)].concat());
}

#[test]
fn a_units_own_device_list_is_never_widened_and_the_masks_count_within_it() {
    let system = with_ollama(amd(Runtime::Trixie, "four-mi210"), "hide = '63:00.0'");
    let seen = system.boot(
        "systemctl start ollama; : >/tmp/out
         printf '[Service]\\nDeviceAllow=/dev/dri/renderD%s\\n' 130 131 \\
             >/etc/systemd/system/ollama.service.d/own.conf
         echo 'hide = \"e3:00.0\"' >/etc/clsteer/config.toml; systemctl daemon-reload; start ollama
         test $(systemctl show -P DeviceAllow ollama | wc -l) = 2
         echo 'hide = \"c3:00.0\"' >/etc/clsteer/config.toml; start ollama; cat /tmp/err >&2",
    );
    let seen = seen.says(&["cannot get a device cgroup"]).json();
    assert_eq!(buses(&seen), [&["e3", "c3"][..], &["e3"], &["c3"], &["e3"], &["e3"]]);
}

/// The helper unit times out while it waits for a kernel driver.
#[test]
fn our_device_list_does_not_widen_a_new_one_of_the_units_even_if_the_helper_unit_is_killed() {
    let system = with_ollama(desktop(Runtime::Trixie), "hide = 'integrated'");
    let said = system.boot(
        "systemctl start ollama; test -n \"$(systemctl show -P DeviceAllow ollama)\"
         cd /etc/systemd/system; mkdir clsteer-env@.service.d
         printf '[Service]\nDeviceAllow=/dev/null r\n' >ollama.service.d/own.conf
         printf '[Service]\nTimeoutStartSec=5\n' >clsteer-env@.service.d/own.conf
         cd - >/dev/null; systemctl daemon-reload
         LD_PRELOAD= mv sys/class/kfd/kfd/topology/nodes gone; systemctl start ollama || true
         systemctl show -P DeviceAllow ollama",
    );
    assert_eq!(said.stdout, "/dev/null r\n");
}
