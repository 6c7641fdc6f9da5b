//! What `doctor` makes of the units, menu entries and Flatpak overrides that set a GPU's variable.

use super::services::{System, UNITS};
use crate::bed::*;
use crate::names::each;

const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION=11.0.0";

fn installed() -> System {
    let system = System::new();
    system.bed.clsteer("install").expect(0);
    system
}

/// But for the notes on the iGPU in this shell's HIP.
fn ids(output: &Output) -> serde_json::Value {
    let mut ids = each(&output.json()["findings"], "id");
    ids.as_array_mut().unwrap().retain(|id| id != "apis-disagree" && id != "mixed-isas");
    ids
}

#[test]
fn a_machine_with_none_hears_nothing_of_them() {
    let system = installed();
    system.unit("web.service", "ExecStart=true\nEnvironment=PORT=80");
    system.unit("cron.service.d/gpu.conf", &format!("Environment={OVERRIDE}"));
    let said = system
        .beside_systemd("clsteer hide --system --apis all integrated; bash -lc 'clsteer doctor'")
        .expect(0);
    assert!(!said.stdout.contains("service") && !said.stdout.contains("Units"), "{said:?}");
}

#[test]
fn a_list_from_another_machine_is_named_with_the_line_that_counts() {
    let system = installed();
    system.unit("llm.service", "Environment=ROCR_VISIBLE_DEVICES=0");
    system.unit(
        "llm.service.d/override.conf",
        "\nEnvironment=A=b \\\n \"ROCR_VISIBLE_DEVICES=2,3,1,0\"",
    );
    system.unit("filed.service", "Environment=HIP_VISIBLE_DEVICES=0\nEnvironmentFile=/etc/%N");
    write(&system.bed.path("system/etc/filed"), "# GPUs\nHIP_VISIBLE_DEVICES='7'\n");
    system.unit("reset.service", "Environment=ROCR_VISIBLE_DEVICES=7\nEnvironment=");
    system.unit("cpu.service", "Environment=ROCR_VISIBLE_DEVICES=-1");
    system.unit("job@.service", "Environment=ROCR_VISIBLE_DEVICES=%i");
    system.beside_systemd("clsteer doctor").expect(1).says(&[
        "llm.service gets ROCR_VISIBLE_DEVICES=`2,3,1,0` from \
         /etc/systemd/system/llm.service.d/override.conf:3",
        "AMD's runtime has none of its 2",
        "filed.service gets HIP_VISIBLE_DEVICES=`7` from /etc/filed:2",
        "HIP takes the iGPU first",
        "3 problems",
    ]);
    check!(
        ids(&system.beside_systemd("clsteer doctor --service llm --json").expect(1)),
        ["variable-hides-gpus"]
    );
    system.beside_systemd("clsteer doctor --service job@1").expect(0).gives("HIP", &["(03:00.0)"]);
}

#[test]
fn an_override_is_checked_wherever_it_stands_and_the_report_replays_that() {
    let mut system = installed();
    // This shell's own HIP is not at issue.
    system.bed = system.bed.env("HIP_VISIBLE_DEVICES", "1,0");
    let (bed, home) = (&system.bed, system.bed.path("home/.local/share"));
    system.unit("llm.service", &format!("User=ollama\nEnvironment=TOKEN=secret {OVERRIDE}"));
    system.unit("compatible.service", &format!("Environment={OVERRIDE} ROCR_VISIBLE_DEVICES=1"));
    let entry = |command| format!("[Desktop Entry]\nName=A\nExec=env {OVERRIDE} {command} %U\n");
    write(&home.join("applications/blender.desktop"), entry("blender"));
    write(&home.join("applications/wrapped.desktop"), entry("clsteer run -- blender"));
    write(
        &home.join("flatpak/overrides/org.darktable.Darktable"),
        format!("[Environment]\n{OVERRIDE}\n"),
    );
    let said = system.beside_systemd("clsteer doctor").expect(1).says(&[
        "llm.service gets HSA_OVERRIDE_GFX_VERSION=`11.0.0` from /etc/systemd/system/llm.service:3",
        "does not run on",
        "(15:00.0), and a program",
        "applications/blender.desktop:3",
        "overrides/org.darktable.Darktable:2",
        "3 problems",
    ]);
    assert!(!said.stdout.contains("wrapped.desktop"));

    let report = system.beside_systemd("clsteer report").expect(0).stdout;
    assert!(!report.contains("secret") && !report.contains(home.to_str().unwrap()), "{report}");
    write(&bed.path("report.toml"), report);
    system
        .beside_systemd("clsteer doctor --fix --yes")
        .expect(1)
        .says(&["gave llm.service a drop-in", "2 problems"]);
    system.beside_systemd("clsteer doctor").says(&["llm.service (steered)"]);
    std::fs::remove_dir_all(bed.path(UNITS)).unwrap();
    let replayed = bed.clsteer("doctor --json --machine report.toml").expect(1);
    assert_eq!(ids(&replayed), serde_json::json!(vec!["incompatible-override"; 3]));
}

#[test]
fn an_edit_names_a_service_only_if_it_changes_the_gpus() {
    let system = installed();
    system.unit("boinc-client.service", "ExecStart=/usr/bin/boinc");
    let script = "systemctl start dbus; as_ada clsteer hide vendor=nvidia
                  as_ada clsteer hide integrated; as_ada clsteer hide integrated";
    let said = system.beside_systemd(script).expect(0).stdout;
    let after_each_edit = said.split("/config.toml\n").skip(1);
    let is_named: Vec<bool> = after_each_edit.map(|lines| lines.contains("boinc-client")).collect();
    assert_eq!(is_named, [false, true, false], "{said}");
}

#[test]
fn fix_takes_no_card_from_a_service() {
    let system = installed();
    system.unit("boinc-client.service", "ExecStart=/usr/bin/boinc");
    let script = "systemctl start dbus; as_ada clsteer pin --app 'science*' vendor=amd
                  as_ada clsteer hide --apis all discrete
                  SUDO_USER=ada clsteer doctor --fix --yes";
    system.beside_systemd(script).expect(0).says(&[
        "boinc-client.service does not read that file",
        "Note: The service boinc-client.service gets AMD Radeon RX 7900 XTX (03:00.0)",
        "Nothing of clsteer's own needs to change",
    ]);
    system.rules("[[app]]\nmatch = 'boinc-client'\nonly = '0000:77:00.0'");
    system
        .beside_systemd("clsteer doctor --fix --yes")
        .expect(1)
        .says(&["The rules then leave it no GPU"]);
    assert!(!system.bed.path(&format!("{UNITS}/boinc-client.service.d")).exists());

    system.rules("hide = 'integrated'\napis = 'all'");
    system.beside_systemd("clsteer doctor --fix --yes").expect(0).says(&[
        "is not steered, so in HIP",
        "gave boinc-client.service a drop-in",
        "# Restart the service:",
    ]);
}

#[test]
fn a_service_and_a_process_are_judged_as_their_users() {
    let system = installed();
    system.unit("ollama.service", "User=ollama");
    system.unit("member.service", "User=ollama\nSupplementaryGroups=video");
    let close = "chgrp video dev/kfd dev/dri/*; chmod 660 dev/kfd dev/dri/*";
    let said = system.beside_systemd(&format!("{close}; clsteer doctor --service ollama"));
    said.expect(1).says(&["as its user.", "SupplementaryGroups=video"]).gives("HIP", &["no GPU"]);
    system.beside_systemd("clsteer doctor --service member").expect(1).says(&[
        "HIP takes the iGPU first",
        "hide --app member integrated",
        "install --service member",
    ]);

    let of_process = |before: &str| {
        system.shell(&format!(
            "mkfifo -m 666 /tmp/pid; {before} sh -c 'echo $$ >/tmp/pid; sleep 60; :' &
             clsteer doctor --pid $(cat /tmp/pid)"
        ))
    };
    of_process("as_ada").expect(1).says(&["(sh) as its user"]).gives("OpenCL", &["no GPU"]);
    of_process("HIP_VISIBLE_DEVICES=1").expect(0).gives("HIP", &["(03:00.0)"]);
    system.shell("as_ada clsteer doctor --pid $$").expect(1).says(&["is another user's"]);
    system.bed.clsteer("doctor --pid 99999").expect(2).says(&["there is no process 99999"]);
}

/// The process has neither a real device nor a real cgroup, but files in their places.
#[test]
fn a_unit_is_found_by_a_process_that_holds_a_gpu() {
    let system = installed();
    system.rules("hide = 'integrated'");
    system.unit("render.service", "ExecStart=true");
    let script = "mkfifo /tmp/pid; echo 0::/system.slice/render.service >/tmp/cgroup
                  LD_PRELOAD= sh -c 'exec 3>/dev/kfd; echo $$ >/tmp/pid; exec sleep 60' &
                  mount --bind /tmp/cgroup /proc/$(cat /tmp/pid)/cgroup
                  clsteer doctor";
    system.beside_systemd(script).expect(1).says(&["The service render.service is not steered"]);
}

#[test]
fn a_services_variable_is_to_be_removed_in_its_unit() {
    let system = installed();
    system.unit("ollama.service", "ExecStart=true\nEnvironment=HIP_VISIBLE_DEVICES=-1");
    let said = system.beside_systemd("clsteer doctor --service ollama").expect(1);
    let said = said.says(&["in /etc/systemd/system/ollama.service:3", "systemctl restart ollama"]);
    assert!(!said.stdout.contains("unset"), "{}", said.stdout);
}

#[test]
fn a_running_service_is_judged_by_its_process_and_not_by_its_unit() {
    let system = installed();
    system.unit("llm.service", "User=ollama");
    // The unit's own settings do not show this mask.
    let command = "ExecStart=env HIP_VISIBLE_DEVICES=1 sh -c 'echo >/tmp/ready; sleep 60; :'";
    system.unit("llm.service.d/z.conf", &format!("Type=exec\n{command}"));
    let script =
        "mkfifo -m 666 /tmp/ready; start llm; cat /tmp/ready; clsteer doctor --service llm";
    let said = system.boot(script).gives("HIP", &["(03:00.0)"]);
    assert!(!said.stdout.contains("goes by its unit"), "{said:?}");
}
