use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use super::HOSTILE;
use crate::bed::*;

fn text(bed: &Bed) -> String {
    fs::read_to_string(bed.user_config_path()).unwrap()
}

#[test]
fn hide_pin_and_reset_change_what_programs_see_and_show_it() {
    let bed = kept_bed("xtx-raphael").unset("CLSTEER_CONFIG");
    let output = bed.clsteer("hide integrated").expect(0).quiet();
    assert_eq!(output.stdout.lines().count(), 4);
    output.says(&["Changed", "+ hide = [\"integrated\"]", "is now hidden by hide `integrated`"]);
    check!(bed.see("devices"), ["gfx1100@03"]);
    bed.clsteer("hide IGPU").expect(0).says(&["Nothing to change"]);
    bed.clsteer("reset").expect(0);
    bed.clsteer("pin 1,0").expect(0);
    assert_eq!(text(&bed), "only = [\"0000:15:00.0 1002:164e\", \"GPU-1111aaaa2222bbbb\"]\n");
    check!(bed.see("devices"), ["gfx1036@15", "gfx1100@03"]);
    bed.clsteer("pin --app probe gpu not igpu").expect(0);
    check!(bed.see("devices"), ["gfx1100@03"]);
}

#[test]
fn override_saves_a_rule_before_the_others_and_reset_removes_it() {
    let bed = bed("xtx-raphael").unset("CLSTEER_CONFIG");
    let bed = bed.user_config("# mine\noverride = 'gfx1036 as gfx1030'\n");
    let rules = |first| format!("# mine\noverride = [{first}, \"gfx1036 as gfx1030\"]\n");
    bed.clsteer("override gfx1100 11.0.2").expect(0).says(&["now compiles for gfx1102"]);
    assert_eq!(text(&bed), rules("\"gfx1100 as gfx1102\""));
    bed.clsteer("override gfx1100 native").expect(0).says(&["now compiles for gfx1100"]);
    bed.clsteer("override gfx1100 NATIVE").expect(0).says(&["Nothing to change"]);
    for (line, code, reason) in [
        ("override 7900 gfx1030", 1, "a gfx1100, which cannot run code for gfx1030"),
        ("override 7900 1102", 2, "gfx1102"),
        ("override driver=rocm gfx1102", 2, "not known before AMD's runtime starts"),
    ] {
        bed.clsteer(line).expect(code).says(&[reason]);
    }
    assert_eq!(text(&bed), rules("\"gfx1100 as native\""));

    // A block's list replaces the top level's, so it starts as a copy.
    bed.clsteer("override --app sh 7900 xtx gfx1102").expect(0).says(&["compiles for gfx1102"]);
    assert_eq!(text(&bed).matches("gfx1036 as gfx1030").count(), 2);
    bed.clsteer("reset").expect(0).says(&["clsteer reset --app sh"]);
    bed.clsteer("reset --app sh").expect(0);
    assert_eq!(text(&bed).trim(), "# mine");

    let bed = bed.user_config("override = 'keep'\n");
    bed.clsteer("reset").expect(0).says(&["Nothing to change"]);
    bed.clsteer("override integrated gfx1030").expect(0);
    assert_eq!(text(&bed), "override = [\"integrated as gfx1030\"]\n");
}

#[test]
fn everything_but_the_changed_key_stays_as_it_was() {
    for (before, line, after) in [
        (
            "# a\nhide = [ # b\n  'cpu', # c\n] # d\n",
            "hide igpu",
            "# a\nhide = [ # b\n  'cpu', \"integrated\", # c\n] # d\n",
        ),
        (
            "# a\nhide = [ # b\n  'name=#', # c\n] # d\nnames = 'keep'\n",
            "reset",
            "# a\n# b\n# c\n# d\nnames = 'keep'\n",
        ),
        ("only = [\n  'cpu', # c\n] # d", "pin igpu", "# c\nonly = [\"integrated\"] # d\n"),
        (
            "\u{feff}Hide = 'cpu' # a\r\n",
            "hide igpu",
            "\u{feff}Hide = ['cpu', \"integrated\"] # a\r\n",
        ),
        ("hide = []", "hide igpu", "hide = [\"integrated\"]\n"),
        (
            "# a\r\nnames = 'keep'",
            "hide igpu",
            "# a\r\nnames = 'keep'\r\nhide = [\"integrated\"]\r\n",
        ),
        (
            "# a\n\n# b\n[[app]]\nmatch = 'x'\n",
            "hide igpu",
            "# a\n\nhide = [\"integrated\"]\n\n# b\n[[app]]\nmatch = 'x'\n",
        ),
        (
            "[[app]]\nmatch = 'x' # a",
            "hide --app X igpu",
            "[[app]]\nmatch = 'x' # a\nhide = [\"integrated\"]\n",
        ),
        (
            "[[app]]\nmatch = '*'\n",
            "pin --app x igpu",
            "[[app]]\nmatch = \"x\"\nonly = [\"integrated\"]\n\n[[app]]\nmatch = '*'\n",
        ),
        (
            "hide = 'cpu'\n[[app]] # a\nmatch = 'x'\nonly = 'gpu' # b\n",
            "reset --app x",
            "hide = 'cpu'\n# a\n# b\n",
        ),
        (
            "[[app]]\nmatch = 'x'\nonly = 'gpu'\nnames = 'keep'\n",
            "reset --app x",
            "[[app]]\nmatch = 'x'\nnames = 'keep'\n",
        ),
        ("[[app]]\nmatch = 'dark*'\nshow = 'igpu'\n", "reset --app darktable", ""),
        ("[[app]]\nmatch = ['a', 'b?']\nonly = 'gpu'\n", "reset --app b?", ""),
        ("show = 'cpu'\n", "show igpu", "show = ['cpu', \"integrated\"]\n"),
        ("hide = 'cpu, iGPU'\n", "show igpu", "hide = [\"cpu\"]\nshow = [\"integrated\"]\n"),
        ("# a\nshow = 'igpu'\n", "hide igpu", "# a\nhide = [\"integrated\"]\n"),
        ("show = 'igpu'\nnames = 'keep'\n", "reset", "names = 'keep'\n"),
        ("hide = 'intergrated'\n", "reset", ""),
    ] {
        let bed = kept_bed("xtx-raphael").user_config(before);
        bed.clsteer(line).expect(0);
        assert_eq!(text(&bed), after, "{line}");
    }
}

#[test]
fn what_cannot_be_saved_leaves_the_file_alone() {
    for (machine, before, line, code, cause) in [
        ("xtx-raphael", "# a\n", "hide intergrated", 2, "did you mean `integrated`?"),
        ("xtx-raphael", "hide = [\n", "hide igpu", 2, "config.toml:1"),
        ("xtx-raphael", "app = [{ match = 'x' }]", "hide --app x igpu", 2, "edit it by hand"),
        ("xtx-raphael", "# a\n", "pin gfx1201", 1, "no visible device"),
        ("xtx-raphael", "hide = 'igpu'", "pin 1", 1, "no visible device"),
        ("xtx-raphael", "# a\n", "hide 6800", 1, "no model here is named like `6800`"),
        ("impossible-topology", "# a\n", "pin 2", 1, "identical device"),
    ] {
        let bed = kept_bed(machine).user_config(before);
        bed.clsteer(line).expect(code).says(&[cause]);
        assert_eq!(text(&bed), before);
    }
}

#[test]
fn an_edit_replaces_the_file_whole_and_keeps_its_link_and_mode() {
    let bed = kept_bed("xtx-raphael").user_config("");
    let real = bed.path("dotfiles/clsteer.toml");
    write(&real, "# mine\n");
    set_mode(&real, 0o640);
    fs::remove_file(bed.user_config_path()).unwrap();
    symlink(&real, bed.user_config_path()).unwrap();
    let reader = fs::File::open(&real).unwrap();
    bed.clsteer("hide igpu").expect(0);
    assert_eq!(std::io::read_to_string(reader).unwrap(), "# mine\n");
    assert!(bed.user_config_path().is_symlink() && text(&bed).contains("integrated"));
    assert_eq!(
        (real.metadata().unwrap().mode() & 0o777, bed.path("dotfiles").read_dir().unwrap().count()),
        (0o640, 1)
    );
}

#[test]
fn edits_at_the_same_time_all_count() {
    let bed = kept_bed("xtx-raphael").unset("CLSTEER_CONFIG");
    let mut edits: Vec<_> =
        (1..=8).map(|units| bed.clsteer_line(&format!("hide cu={units}"))).collect();
    std::thread::scope(|scope| {
        edits.iter_mut().for_each(|edit| drop(scope.spawn(|| edit.run().expect(0))))
    });
    assert_eq!(text(&bed).matches("cu=").count(), 8);
}

#[test]
fn text_stays_text_in_the_file() {
    let bed = kept_bed("xtx-raphael").unset("CLSTEER_CONFIG");
    let app = format!("{HOSTILE}\"]\nonly = []\n");
    bed.clsteer_command(&["hide", "--app", &app, "igpu,name='a\"] \\ #'"]).run().expect(0);
    check!(bed.see("devices"), ["gfx1100@03", "gfx1036@15"]);
    let saved: toml::Table = text(&bed).parse().unwrap();
    assert_eq!(saved["app"][0]["match"].as_str(), Some(&*app));
}

#[test]
fn an_edit_warns_if_clsteer_is_not_installed() {
    kept_bed("xtx-raphael")
        .mode(Mode::Absent)
        .clsteer("hide igpu")
        .expect(0)
        .warns(&["not installed", "clsteer install"]);
}

#[test]
fn what_a_killed_edit_left_is_removed_by_the_next() {
    let bed = kept_bed("xtx-raphael").user_config("# mine\n");
    let files = || bed.user_config_path().with_file_name("").read_dir().unwrap().count();
    let mut strace = bed.command("strace");
    strace.args(["-o/dev/null", "-einject=/^rename:signal=KILL"]).arg(built("clsteer"));
    strace.args(["hide", "cpu"]).run().expect(128 + 9);
    assert_eq!((text(&bed).as_str(), files()), ("# mine\n", 2));
    bed.clsteer("hide igpu").expect(0);
    assert_eq!(files(), 1);
}

#[test]
fn a_read_only_file_is_not_replaced() {
    let bed = kept_bed("xtx-raphael").user_config("# mine\n");
    set_mode(&bed.user_config_path(), 0o444);
    bed.clsteer("hide igpu").expect(1).warns(&["is read-only"]);
    assert_eq!(text(&bed), "# mine\n");
}

#[test]
fn a_key_is_changed_under_each_of_its_spellings() {
    let bed = kept_bed("xtx-raphael").user_config("hide = 'cpu'\nHide = 'igpu'\n");
    bed.clsteer("hide cpu,igpu").expect(0).says(&["Nothing to change"]);
    bed.clsteer("reset").expect(0);
    assert_eq!(text(&bed), "");
}

/// Only root can give a directory away, so for another user the owner is that user.
#[test]
fn what_is_made_in_a_home_directory_belongs_to_its_owner() {
    let bed = kept_bed("xtx-raphael").unset("CLSTEER_CONFIG");
    set_mode(&bed.path(""), 0o755);
    let _ = std::os::unix::fs::chown(bed.path("home"), Some(65534), Some(65534));
    bed.clsteer("hide igpu").expect(0);
    let owner =
        |path: &std::path::Path| path.metadata().map(|file| (file.uid(), file.gid())).unwrap();
    for made in bed.user_config_path().ancestors().take(3) {
        assert_eq!(owner(made), owner(&bed.path("home")), "{made:?}");
    }
}

#[test]
fn a_pin_on_a_hidden_device_names_the_command_that_shows_it() {
    let bed = kept_bed("xtx-raphael").user_config("hide = 'integrated'");
    let show = "clsteer show --app probe integrated";
    bed.clsteer("pin --app probe integrated").expect(1).says(&[show]);
    bed.clsteer(&show.replace("clsteer ", "")).expect(0).says(&["is now shown by"]);
    bed.clsteer("pin --app probe integrated").expect(0);
    check!(bed.see("devices"), ["gfx1036@15"]);
    bed.clsteer("show igpu").expect(0);
    bed.clsteer("hide 15:00.0").expect(0).warns(&["is still shown by"]);
    bed.env("CLSTEER_HIDE", "igpu").clsteer("show igpu").expect(0).warns(&["is still hidden"]);
}

#[test]
fn show_by_number_undoes_hide_by_number_also_under_two_drivers() {
    let bed = bed("clover-and-rocm").user_config("");
    bed.clsteer("hide 0").expect(0);
    bed.clsteer("show 0").expect(0).quiet();
    assert_eq!(text(&bed), "show = [\"1002:731f\"]\n");
}

#[test]
fn a_pin_by_index_follows_the_card_and_no_other_passes_in_its_slot() {
    let pinned = |machine, index| {
        let bed = kept_bed(machine).unset("CLSTEER_CONFIG");
        bed.clsteer(&format!("pin {index}")).expect(0);
        text(&bed)
    };
    let moved = Machine::named("xtx-raphael").set("kfd.1.address", "0000:07:00.0");
    let moved =
        moved.set("pci.0.address", "0000:07:00.0").set("platform.0.device.0.topology", "07:00.0");
    check!(moved.kept_bed().config(pinned("xtx-raphael", 0)).see("devices"), ["gfx1100@07"]);
    let swapped = Machine::named("xtx-raphael").with_chip("15", "1002:73df", 100301);
    let swapped = swapped.set("platform.0.device.1.pcie_id", 0x73df).kept_bed();
    check!(swapped.config(pinned("xtx-raphael", 1)).probe("devices").json(), []);
    assert_eq!(pinned("mi300x-partitions", 1), "only = [\"0000:05:00.1 1002:74a1\"]\n");
}

#[test]
fn reset_all_empties_even_a_broken_file_and_keeps_each_copy() {
    let bed = kept_bed("xtx-raphael").user_config("");
    let texts = [&b"hide = 'cpu'\n[[app]]\nmatch = 'x'\nonly = 'gpu'"[..], b"only = [\xff"];
    for (before, suffix) in texts.into_iter().zip(["toml.before-reset", "toml.before-reset-2"]) {
        write(&bed.user_config_path(), before);
        bed.clsteer("reset --all").expect(0).says(&[suffix]);
        assert_eq!(text(&bed), "");
        assert_eq!(fs::read(bed.user_config_path().with_extension(suffix)).unwrap(), before);
    }
    bed.clsteer("reset --all").expect(0).says(&["Nothing to change"]);
}
