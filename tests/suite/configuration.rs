//! The sources of settings, how they combine, and the documented examples.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::bed::*;

const BOTH: [&str; 2] = ["gfx1100@03", "gfx1036@15"];

#[test]
fn the_users_file_is_found_through_home_or_xdg_and_clsteer_config_replaces_it() {
    let bed = kept_bed("xtx-raphael").user_config("hide = 'igpu'");
    check!(bed.see("devices"), ["gfx1100@03"]);
    let elsewhere = bed.path("elsewhere");
    write(&elsewhere.join("clsteer/config.toml"), "hide = 'dgpu'");
    let bed = bed.env("XDG_CONFIG_HOME", elsewhere);
    check!(bed.see("devices"), ["gfx1036@15"]);
    let empty = bed.path("config.toml");
    check!(bed.env("CLSTEER_CONFIG", empty).see("devices"), BOTH);
}

#[test]
fn variables_outrank_the_file_but_hides_add_up() {
    let machine = || kept_bed("xtx-raphael");
    check!(
        machine().config("only = 'dgpu'").env("CLSTEER_ONLY", "igpu").see("devices"),
        ["gfx1036@15"]
    );
    check!(
        machine().config("names = 'keep'").env("CLSTEER_NAMES", "{cu}").see("devices"),
        ["96@03", "2@15"]
    );
    check!(
        machine().config("order = 'dgpu'").env("CLSTEER_ORDER", "1").see("devices"),
        ["gfx1036@15", "gfx1100@03"]
    );
    check!(machine().config("hide = 'dgpu'").env("CLSTEER_HIDE", "igpu").see("reachable"), []);
    let blank = machine()
        .config("names = '{cu}'\norder = 'igpu'")
        .env("CLSTEER_NAMES", "")
        .env("CLSTEER_ORDER", "");
    check!(blank.see("devices"), ["2@15", "96@03"]);
}

#[test]
fn show_lifts_hides_of_its_own_source_and_lower_ones_only() {
    check!(
        kept_bed("xtx-raphael").config("hide = 'gpu'\nshow = 'igpu'").see("devices"),
        ["gfx1036@15"]
    );
    check!(
        kept_bed("xtx-raphael").config("hide = 'igpu'").env("CLSTEER_SHOW", "all").see("devices"),
        BOTH
    );
    check!(
        kept_bed("xtx-raphael").config("show = 'all'").env("CLSTEER_HIDE", "igpu").see("devices"),
        ["gfx1100@03"]
    );
    check!(
        kept_bed("xtx-raphael").config("show = 'all'\nonly = 'dgpu'").see("devices"),
        ["gfx1100@03"]
    );
}

#[test]
fn the_first_matching_app_block_counts() {
    let config = "hide = 'igpu'\n[[app]]\nmatch = 'other'\nonly = 'igpu'\nshow = 'all'\n\
                  [[app]]\nmatch = 'GLOB'\nshow = 'igpu'\n[[app.rename]]\ndevice = 'igpu'\nname = 'small'\n\
                  [[app]]\nmatch = '*'\nnames = 'late'\n";
    for glob in ["probe", "pro*", "*/examples/probe"] {
        check!(
            kept_bed("xtx-raphael").config(config.replace("GLOB", glob)).see("devices"),
            ["gfx1100@03", "small@15"]
        );
    }
    check!(kept_bed("xtx-raphael").config(config).see("devices"), ["late@03"]);
    check!(
        kept_bed("xtx-raphael").config(config).env("CLSTEER_APP", "other").see("devices"),
        ["gfx1036@15"]
    );
}

#[test]
fn an_app_block_knows_a_script_and_a_module_under_their_interpreter() {
    let bed =
        kept_bed("xtx-raphael").config("[[app]]\nmatch = ['train.py', 'jobs.*']\nonly = 'igpu'");
    let script =
        "import pyopencl\nprint(*(d.name for d in pyopencl.get_platforms()[0].get_devices()))\n";
    for file in ["train.py", "jobs/night.py", "other.py"] {
        write(&bed.path(file), script);
    }
    let python = |arguments: &[&str]| bed.command("python3").args(arguments).run().expect(0).stdout;
    assert_eq!(python(&["-u", "./train.py"]), "gfx1036\n");
    assert_eq!(python(&["-m", "jobs.night"]), "gfx1036\n");
    assert_eq!(python(&["other.py", "train.py"]), "gfx1100 gfx1036\n");
}

#[test]
fn disable_steers_nothing_but_still_loads_our_drivers() {
    for mode in INSTALLED {
        let bed = kept_bed("raphael-xtx-rocm61")
            .mode(mode)
            .config("hide = 'igpu'\nskip-drivers = 'amd'\nbroken");
        check!(
            bed.env("CLSTEER_DISABLE", "1").see("devices vendor-function:clFakeAMD"),
            [["gfx1100@15", "gfx1100@03"], "libamdocl64.so"]
        );
    }
    check!(kept_bed("xtx-raphael").env("CLSTEER_DISABLE", "0").see("devices"), BOTH);
}

#[test]
fn a_setgid_program_ignores_the_variables_and_the_users_file() {
    let bed = bed("xtx-raphael")
        .user_config("names = 'mine'")
        .env("CLSTEER_ONLY", "igpu")
        .env("CLSTEER_LOG", "info");
    // Beside the build, as /tmp is often mounted nosuid.
    let directory = tempfile::tempdir_in(built("")).unwrap();
    let probe = directory.path().join("probe");
    fs::copy(built("examples/probe"), &probe).unwrap();
    let groups = std::process::Command::new("id").arg("-G").run().stdout;
    let other_group =
        groups.split_whitespace().nth(1).map_or(65534, |group| group.parse().unwrap());
    std::os::unix::fs::chown(&probe, None, Some(other_group))
        .expect("this test needs root, or a user with a second group");
    fs::set_permissions(&probe, fs::Permissions::from_mode(0o2755)).unwrap();
    check!(
        bed.command(&probe).args(["libOpenCL.so.1", "devices"]).run().expect(0).quiet().json(),
        ["gfx1100@03"]
    );
}

#[test]
fn the_log_says_which_rule_did_what() {
    let bed = kept_bed("xtx-raphael")
        .config("\nhide = [\n  'cpu',\n  'integrated',\n]\nnames = '{model}'")
        .env("CLSTEER_ORDER", "dgpu");
    let path = bed.path("config.toml").display().to_string();
    let output = bed.env("CLSTEER_LOG", "info").probe("devices devices");
    assert_eq!(output.stderr.lines().count(), 3);
    output.says(&[
        "#1 keeps the override",
        "#0 AMD Radeon RX 7900 XTX (0000:03:00.0, rocm): visible",
        "moved forward by order `discrete` (CLSTEER_ORDER)",
        &format!("hidden by hide `integrated` ({path}:4); renamed from gfx1100 ({path}:6)"),
    ]);
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = "hide = [\"integrated\"]\nskip-drivers = [\"clover\"]\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for text in [
        clean.as_bytes(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).as_bytes(),
        b"# caf\xe9\nHide = ' IGPU , '\nskip_drivers = 'driver=Clover'",
        &utf16,
    ] {
        check!(bed("twins-and-raven2").config(text).see("platforms"), [AMD]);
        check!(kept_bed("xtx-raphael").config(text).see("devices"), ["gfx1100@03"]);
    }
}

#[test]
fn the_manuals_examples_load_without_a_warning() {
    let (mut files, mut selectors) = (0, 0);
    for page in ["README.md", "docs/configuration.md", "docs/override.md", "docs/recipes.md"] {
        let text = fs::read_to_string(repository().join(page)).unwrap();
        for block in text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            assert!(
                bed("two-xtx").config(block).see("platforms devices")[1] != serde_json::json!([]),
                "{block}"
            );
            files += 1;
        }
        let table = text
            .split("| Term | Matches |\n")
            .skip(1)
            .flat_map(|rest| rest.lines().take_while(|line| !line.is_empty()));
        for term in
            table.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2))
        {
            bed("two-xtx").env("CLSTEER_ORDER", term).see("devices");
            selectors += 1;
        }
    }
    assert!(files >= 4 && selectors >= 25, "{files} files, {selectors} selectors");
}

#[test]
fn the_shipped_files_do_what_they_say() {
    let read = |path: &str| fs::read_to_string(repository().join(path)).unwrap();
    let default = read("config/config.toml");
    check!(kept_bed("xtx-raphael").config(&default).see("devices"), BOTH);
    let uncommented: Vec<&str> = default
        .lines()
        .filter_map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')))
        .collect();
    check!(
        bed("two-xtx").config(uncommented.join("\n")).see("devices"),
        ["gfx1100@03", "AMD Radeon RX 7900 XTX #2@c3"]
    );

    let desktop = kept_bed("xtx-raphael").config(read("config/examples/desktop.toml"));
    check!(desktop.see("devices"), ["gfx1100@03"]);
    check!(desktop.env("CLSTEER_APP", "ffmpeg").see("devices"), BOTH);
    check!(
        bed("clover-and-rocm").config(read("config/examples/server.toml")).see("devices"),
        ["AMD Radeon RX 5700 XT at 0000:0c:00.0@0c"]
    );
}

#[test]
fn dev_null_as_the_config_means_no_rules_and_takes_none() {
    let bed =
        kept_bed("xtx-raphael").user_config("hide = 'igpu'").env("CLSTEER_CONFIG", "/dev/null");
    check!(bed.see("devices"), BOTH);
    bed.clsteer("list").expect(0).quiet();
    // Not as root, who could replace the device if this went wrong.
    let mut edit = bed.unprivileged(&bed.clsteer_line("hide cpu"));
    edit.run().expect(1).says(&["/dev/null is not a regular file"]);

    let bed = bed.unset("CLSTEER_CONFIG");
    fs::remove_file(bed.user_config_path()).unwrap();
    std::os::unix::fs::symlink("/dev/null", bed.user_config_path()).unwrap();
    check!(bed.see("devices"), BOTH);
}
