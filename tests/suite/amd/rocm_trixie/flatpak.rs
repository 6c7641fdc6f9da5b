//! `install --flatpak`, under the real Flatpak and with AMD's runtime inside the apps.

use std::fs;

use serde_json::Value;

use crate::amd::{IGPU, XTX};
use crate::bed::flatpak::{DARKTABLE, Desktop, EXTENSION};
use crate::bed::*;
use crate::names::each;

const OTHER: &str = "org.example.Other";
const OVERRIDES: &str = "var/lib/flatpak/overrides/global";

/// The ids of `doctor`'s findings about Flatpaks.
fn findings(desktop: &Desktop) -> Value {
    let mut ids = each(&desktop.shell("clsteer doctor --json").json()["findings"], "id");
    ids.as_array_mut().unwrap().retain(|id| id.as_str().unwrap().starts_with("flatpak"));
    ids
}

/// The names of the extensions' and the overrides' files, and what they hold.
fn flatpaks_files(desktop: &Desktop) -> String {
    let script = "find /var/lib/flatpak home/.local/share/flatpak \
                  '(' -path '*/extension*' -o -path '*/overrides/*' ')' \
                  '(' -type f -exec cksum {} + -o -print ')' | sort";
    desktop.shell(script).expect(0).stdout
}

#[test]
fn doctor_offers_it_and_darktable_gets_the_order_and_the_workaround() {
    let desktop = Desktop::new("raphael-xtx");
    desktop.shell("clsteer install").expect(0);
    check!(desktop.see(DARKTABLE, "targets"), ["gfx1100@15", XTX]);
    desktop.shell("clsteer doctor").expect(1).says(&[DARKTABLE, "install --flatpak"]);
    let report = "clsteer report >report.toml; clsteer doctor --machine report.toml";
    desktop.shell(report).expect(1).says(&[DARKTABLE]);
    let plain = desktop.shell("unset HSA_OVERRIDE_GFX_VERSION; clsteer doctor");
    assert!(!plain.stdout.contains("Flatpak"), "{plain:?}");

    // The override stays a problem for HIP, which takes the iGPU first.
    desktop.shell("clsteer doctor --fix --yes").expect(1).says(&["1 problem."]);
    check!(desktop.see(DARKTABLE, "targets"), [XTX, IGPU]);
    check!(findings(&desktop), []);
    desktop.shell("clsteer install --flatpak").expect(0).quiet().says(&["Nothing to do"]);

    let run =
        format!("clsteer run --only 03:00.0 -- flatpak run {DARKTABLE} libOpenCL.so.1 reachable");
    check!(desktop.shell(&run).expect(0).json(), [XTX]);
}

#[test]
fn the_users_rules_reach_every_app_and_a_block_can_name_its_id() {
    let desktop = Desktop::new("raphael-xtx");
    desktop.install_app("--user", OTHER);
    let hide = format!("clsteer hide --app {DARKTABLE} integrated");
    let refusal = desktop.shell(&hide).expect(1).warns(&["does not reach", "install --flatpak"]);
    assert!(!refusal.stdout.contains("is now"), "{refusal:?}");

    desktop.shell("clsteer install --flatpak").expect(0);
    desktop.shell(&hide).expect(0).quiet();
    check!(desktop.see(DARKTABLE, "reachable"), [XTX]);
    check!(desktop.see(OTHER, "devices"), [XTX, IGPU]);

    let config = format!(
        "[[app]]\nmatch = 'org.*'\nonly = 'integrated'\n[[app]]\nmatch = '{DARKTABLE}'\nonly = 'discrete'"
    );
    write(&desktop.path("home/.config/clsteer/config.toml"), config);
    check!(desktop.see(DARKTABLE, "reachable"), [XTX]);
    check!(desktop.see(OTHER, "reachable"), [IGPU]);

    // Another user's own apps are like this one.
    desktop.shell("flatpak override --user --reset").expect(0);
    let advice = format!("flatpak override --user --filesystem=xdg-config/clsteer:ro {OTHER}");
    let pin = format!("clsteer pin --app {OTHER} discrete");
    desktop.shell(&pin).expect(1).warns(&[&advice]);
    desktop.shell(&format!("{advice}; {pin}")).expect(0);
    check!(desktop.see(OTHER, "reachable"), [XTX]);

    let link = "cd ~/.config/clsteer; mv config.toml ~; ln -s ~/config.toml";
    desktop.shell(&format!("{link}; {pin}")).expect(0).warns(&["leads elsewhere"]);
}

#[test]
fn the_systems_rules_follow_later_edits() {
    let desktop = Desktop::new("raphael-xtx");
    desktop.shell("clsteer install --flatpak; clsteer hide --system integrated").expect(0);
    check!(desktop.see(DARKTABLE, "reachable"), [XTX]);

    desktop.shell("clsteer reset --system").expect(0);
    let (fleet, copy) = ("etc/clsteer/config.d/fleet.toml", "clsteer/config.d/fleet.toml");
    write(&desktop.path(fleet), "only = 'integrated'");
    check!(findings(&desktop), ["flatpak-stale-rules"]);
    desktop.shell("clsteer install").expect(0);
    check!(desktop.see(DARKTABLE, "reachable"), [IGPU]);

    for (mode, of_copy) in [("640", "600\n"), ("644", "644\n")] {
        let script =
            format!("chmod {mode} /{fleet}; clsteer install >log; stat -c %a /{EXTENSION}/{copy}");
        assert_eq!(desktop.shell(&script).expect(0).stdout, of_copy);
    }
    fs::remove_file(desktop.path(fleet)).unwrap();
    check!(findings(&desktop), ["flatpak-stale-rules"]);
    desktop.shell("unset HSA_OVERRIDE_GFX_VERSION; clsteer doctor --fix --yes").expect(0);
    check!(desktop.see(DARKTABLE, "devices"), [XTX, IGPU]);
}

#[test]
fn uninstall_removes_only_what_is_ours() {
    let desktop = Desktop::new("raphael-xtx");
    desktop
        .shell("flatpak override --user --filesystem=/srv:ro; clsteer hide --system cpu")
        .expect(0);
    let before = flatpaks_files(&desktop);
    desktop.shell("clsteer install --flatpak --dry-run").expect(0).says(&["clsteer.icd"]);
    assert_eq!(flatpaks_files(&desktop), before);
    desktop
        .shell("clsteer install --flatpak; clsteer uninstall --flatpak; clsteer install")
        .expect(0);
    assert_eq!(flatpaks_files(&desktop), before);

    let script = "clsteer install --flatpak; flatpak override --filesystem=/opt --device=all";
    desktop.shell(&format!("{script}; clsteer uninstall")).expect(0);
    let overrides = fs::read_to_string(desktop.path(OVERRIDES)).unwrap();
    assert_eq!(overrides, "[Context]\nfilesystems=/opt;\ndevices=all;\n");
    fs::remove_file(desktop.path(OVERRIDES)).unwrap();
    assert_eq!(flatpaks_files(&desktop), before);

    desktop.shell("flatpak override --filesystem=xdg-config/clsteer:ro").expect(0);
    let with_admins_entry = flatpaks_files(&desktop);
    desktop.shell("clsteer install --flatpak; clsteer uninstall").expect(0);
    assert_eq!(flatpaks_files(&desktop), with_admins_entry);
}

#[test]
fn another_extension_of_its_name_is_joined_or_left_alone() {
    let desktop = Desktop::new("raphael-xtx");
    // The driver moves into such an extension, and the app has run with that.
    let extensions = desktop.path("var/lib/flatpak/extension");
    let host = extensions.join("org.freedesktop.Platform.GL.host");
    fs::rename(extensions.join("org.freedesktop.Platform.GL.default"), &host).unwrap();
    check!(desktop.see(DARKTABLE, "targets"), ["gfx1100@15", XTX]);
    desktop
        .shell("clsteer install --flatpak")
        .expect(1)
        .warns(&["could hide", "GL.host/x86_64/1,"]);
    assert!(!desktop.path("etc/clsteer").exists() && !desktop.path(EXTENSION).exists());

    fs::rename(host.join("x86_64/1"), desktop.path(EXTENSION)).unwrap();
    desktop.shell("flatpak list --user").expect(0);
    let before = flatpaks_files(&desktop);
    desktop.shell("clsteer install --flatpak").expect(0);
    check!(desktop.see(DARKTABLE, "targets"), [XTX, IGPU]);

    fs::create_dir(host.join("x86_64/1")).unwrap();
    check!(findings(&desktop), ["flatpak-extensions-clash"]);
    fs::remove_dir(host.join("x86_64/1")).unwrap();
    desktop.shell("clsteer uninstall").expect(0);
    assert_eq!(flatpaks_files(&desktop), before);
}

#[test]
fn a_runtime_that_cannot_take_the_library_is_named() {
    let desktop = Desktop::new("raphael-xtx");
    let runtime = desktop.path("var/lib/flatpak/runtime/org.example.Platform/x86_64/1/active");
    let replace = |name: &str, content: &str| {
        fs::remove_file(runtime.join(name)).unwrap();
        write(&runtime.join(name), content);
    };
    replace("files/lib/x86_64-linux-gnu/libc.so.6", "\0GLIBC_2.2.5\0GLIBC_2.9\0GLIBC_2.12\0");
    desktop.shell("clsteer install --flatpak").expect(0).warns(&[DARKTABLE, "older glibc"]);
    replace("metadata", "[Runtime]\nname=org.example.Platform\n");
    let hide = format!("clsteer hide --app {DARKTABLE} integrated");
    desktop.shell(&hide).expect(1).warns(&["does not take freedesktop's GL extensions"]);
}

#[test]
fn racing_edits_of_the_systems_rules_all_succeed_and_reach_the_copy() {
    let desktop = Desktop::new("raphael-xtx");
    desktop.shell("clsteer install --flatpak").expect(0);
    let race = "seq 24 | xargs -P 24 -I N clsteer hide --system --app programN integrated";
    desktop.shell(race).expect(0);
    let rules = fs::read_to_string(desktop.path("etc/clsteer/config.toml")).unwrap();
    assert_eq!(rules.matches("integrated").count(), 24);
    check!(findings(&desktop), []);
}

#[test]
fn an_app_whose_runtime_has_no_driver_is_said_to_still_have_none() {
    let desktop = Desktop::new("raphael-xtx");
    let mesa = "var/lib/flatpak/extension/org.freedesktop.Platform.GL.default";
    fs::remove_dir_all(desktop.path(mesa)).unwrap();
    let warning = format!("{DARKTABLE} still has no OpenCL driver");
    desktop.shell("clsteer install --flatpak").expect(0).warns(&[&warning]);
    check!(desktop.see(DARKTABLE, "devices"), []);
    check!(findings(&desktop), ["flatpak-without-driver"]);
}
