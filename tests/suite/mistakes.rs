//! A wrong configuration gets one clear warning, never harms the program, and never unpins it.

use crate::bed::*;

const BOTH: [&str; 2] = ["gfx1100@03", "gfx1036@15"];

#[test]
fn a_mistake_is_named_with_its_line_and_fix_and_the_rest_applies() {
    let bed = kept_bed("xtx-raphael");
    for (line, fix) in [
        ("hid = ['dgpu']", "unknown key `hid`; did you mean `hide`?"),
        ("colour = 'red'", "there are hide, show, only"),
        ("order = ['intergrated']", "did you mean `integrated`?"),
        ("order = ['7900']", "did you mean `name=7900`?"),
        ("order = ['RX 7900 XTX']", "did you mean `name=\"RX 7900 XTX\"`?"),
        ("order = ['nvidia']", "did you mean `vendor=nvidia`?"),
        ("order = ['vendor=nvida']", "did you mean `nvidia`?"),
        ("order = ['drivr=rocm']", "did you mean `driver=`?"),
        ("order = ['gfx11']", "gfx103*"),
        ("order = ['03:00']", "0000:03:00.0"),
        ("order = ['min-memory=4']", "min-memory=4G"),
        ("order = ['gpu not']", "`not` needs a term"),
        ("order = ['name=\"RX']", "quote is not closed"),
        ("order = [true]", "takes text in quotes"),
        ("names = 'reapir'", "did you mean `repair`?"),
        ("names = '{modle}'", "did you mean `{model}`?"),
        ("names = 'a {'", "write `{{`"),
        ("skip-drivers = 'clovr'", "did you mean `clover`?"),
        ("override = 'kep'", "did you mean `keep`?"),
        ("override = 'gfx1030'", "did you mean `discrete as gfx1030`?"),
        ("override = 'dgpu as 10.3'", "did you mean `gfx1030`?"),
        ("override = 'dgpu as nativ'", "did you mean `native`?"),
        ("override = ['keep', 'dgpu as native']", "`keep` stands alone"),
        ("override = '0 as native'", "name the GPU by its kind, ISA or PCI address"),
        ("skip-gpus = 'driver=rocm'", "is not known before AMD's runtime starts"),
        ("skip-gpus = 'gfx8'", "gfx103*"),
        ("empty-platforms = 'no'", "\"drop\" or \"keep\""),
        ("[[app]]", "needs a line like: match"),
        ("[[rename]]", "needs a `device`"),
        ("order = [\"\\u001b[2J\"]", "\\u{1b}"),
    ] {
        write(&bed.path("config.toml"), format!("hide = 'igpu'\n{line}\n"));
        check!(
            bed.probe("devices devices").warns(&["config.toml:2: ", fix]).json()[1],
            ["gfx1100@03"]
        );
    }
}

#[test]
fn a_bad_selector_matches_nothing() {
    let output =
        kept_bed("xtx-raphael").config("hide = ['gpu intergrated', 'dgpu']").probe("devices");
    check!(output.warns(&["intergrated"]).json(), ["gfx1036@15"]);
    for pin in ["only = 'discreet'", "only = 0", "only = '0'", "only = 'not dicsrete'"] {
        check!(
            kept_bed("xtx-raphael").config(pin).probe("reachable").warns(&["config.toml:1"]).json(),
            []
        );
    }
    let output = kept_bed("xtx-raphael").env("CLSTEER_ONLY", "7900").probe("reachable");
    check!(output.warns(&["CLSTEER_ONLY", "did you mean `name=7900`?"]).json(), []);
}

#[test]
fn a_file_that_does_not_parse_is_ignored_unless_it_pins() {
    let broken = |text: &str| {
        kept_bed("xtx-raphael").user_config(text).env("CLSTEER_ORDER", "igpu").probe("devices")
    };
    let output = broken("hide = 'dgpu'\n# only = 'gpu'\nnames = keep\n");
    check!(output.warns(&["config.toml:3", "is ignored"]).json(), ["gfx1036@15", "gfx1100@03"]);
    for (text, fixed) in [
        ("hide = integrated", "`hide = \"integrated\"`"),
        ("hide = [igpu, cpu] # mine", "`hide = [\"igpu\", \"cpu\"]`"),
    ] {
        broken(text).warns(&["config.toml:1: text needs quotes", fixed]);
    }
    for text in [
        "only = ['gpu'",
        "x\n  \"only\"='gpu'",
        "only: gpu",
        "# old line ends\ronly = 'gpu'\r",
        "only\u{a0}= 'gpu'",
        "[[app]]\nONLY = “gpu”",
        "app = [{match='x', only='gpu'",
    ] {
        check!(broken(text).warns(&["no device is shown"]).json(), []);
    }
}

#[test]
fn a_named_file_that_cannot_be_read_gives_no_devices_at_once() {
    let bed = kept_bed("xtx-raphael");
    bed.command("mkfifo").arg("fifo").run().expect(0);
    write(&bed.path("large"), "#".repeat((1 << 20) + 1));
    for (path, cause) in [
        ("missing", "No such file"),
        ("fifo", "not a regular file"),
        ("home", "not a regular file"),
        ("/dev/zero", "not a regular file"),
        ("large", "larger than 1 MiB"),
    ] {
        let output = bed.probe_command("reachable").env("CLSTEER_CONFIG", path).run().expect(0);
        check!(output.warns(&[path, cause, "no device is shown"]).json(), []);
    }
}

#[test]
fn a_fifo_in_place_of_the_users_file_is_refused_at_once() {
    let bed = kept_bed("xtx-raphael").user_config("");
    std::fs::remove_file(bed.user_config_path()).unwrap();
    bed.command("mkfifo").arg(bed.user_config_path()).run().expect(0);
    check!(bed.probe("devices").warns(&["not a regular file"]).json(), BOTH);
}

#[test]
fn warnings_stay_short_whatever_the_input() {
    let long = "x".repeat(200_000);
    for text in [
        format!("hide = {}", "[".repeat(500_000)),
        format!("hide = {}", "{a=".repeat(200_000)),
        format!("{}b = 1", "a.".repeat(200_000)),
        format!("hide = '{long}'"),
        format!("hide = '{}{long}'", "not ".repeat(100_000)),
        format!("hide = 'name={long}'"),
        format!("names = '{long}'"),
        format!("{long} = 1"),
    ] {
        check!(
            kept_bed("xtx-raphael").config(text).probe("devices").warns(&["config.toml:1"]).json(),
            BOTH
        );
    }
    let many = kept_bed("xtx-raphael")
        .config(format!("hide = [{}]", "'x',\n".repeat(20_000)))
        .probe("devices");
    assert_eq!(many.says(&["and 19995 more problems"]).stderr.lines().count(), 6);
}

#[test]
fn a_list_of_nothing_but_mistakes_leaves_the_key_to_a_lower_source() {
    let rename = "[[rename]]\ndevice = 'igpu'\nname = 'x'";
    let (reordered, renamed) = (["gfx1036@15", "gfx1100@03"], ["gfx1100@03", "x@15"]);
    for (lower, higher, expected) in [
        ("order = 'igpu'", "order = ['discreet', 'dgpuu']", reordered),
        ("hide = 'igpu'\nshow = 'igpu'", "show = 'discreet'", BOTH),
        (rename, "rename = [{device = 'discreet', name = 'y'}]", renamed),
        (rename, "rename = [{device = 'dgpu', name = '{discreet}'}]", renamed),
    ] {
        let text = format!("{lower}\n[[app]]\nmatch = 'probe'\n{higher}");
        let output = kept_bed("xtx-raphael").config(text).probe("devices");
        check!(output.says(&["discreet"]).json(), expected);
    }
    let bed = kept_bed("xtx-raphael").config("order = 'igpu'").env("CLSTEER_ORDER", "discreet");
    check!(bed.probe("devices").warns(&["CLSTEER_ORDER"]).json(), reordered);

    // A list that is empty on purpose does count.
    let bed =
        kept_bed("xtx-raphael").config("order = 'igpu'\n[[app]]\nmatch = 'probe'\norder = []");
    check!(bed.see("devices"), BOTH);
}
