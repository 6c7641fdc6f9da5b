//! A command's work is in proportion to the configuration.

use crate::bed::*;

/// Blocks with sound pins, and last one whose pin matches nothing.
fn blocks(count: usize) -> String {
    let block = |nth| format!("[[app]]\nmatch = 'program{nth}'\nonly = 'min-memory={nth}M'\n");
    (1..count).map(block).collect::<String>() + "[[app]]\nmatch = 'last'\nonly = 'gfx1201'\n"
}

#[test]
fn no_command_opens_more_files_for_more_blocks() {
    let bed = bed("two-xtx");
    for line in ["doctor", "list --app last", "hide --app program1 cpu", "reset", "env --login"] {
        let opened = [50, 500].map(|count| {
            write(&bed.path("config.toml"), blocks(count));
            let mut strace = bed.command("strace");
            strace.args(["-ocalls", "-etrace=%file"]).arg(built("clsteer")).args(line.split(' '));
            let output = strace.env_remove("CLSTEER_VENDORS").run();
            assert!(output.stdout.lines().count() + output.stderr.lines().count() < 50, "{line}");
            std::fs::read_to_string(bed.path("calls")).unwrap().lines().count()
        });
        assert!(opened[0] > 0 && opened[1] < opened[0] + 20, "{line}: {opened:?}");
    }
}

#[test]
fn doctor_finds_the_one_bad_pin_among_thousands() {
    let bed = bed("two-xtx").config(blocks(2857));
    bed.clsteer("doctor").expect(1).says(&["For `last`,", "matches no visible device"]);
}
