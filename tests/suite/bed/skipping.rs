//! The runtimes of sid and experimental change under us. What a test cannot judge there is
//! reported as skipped, by the test's name and with the reason.

use std::fs::File;
use std::io::Write;

use super::Runtime;

const PREFIX: &str = "cannot judge, as ";

/// Ends the test. It fails, unless [`skippable`] runs it.
#[track_caller]
pub fn cannot_judge(reason: &str) -> ! {
    panic!("{PREFIX}{reason}")
}

/// A test that cannot judge passes only if `scripts/test` has named a file, which it then prints.
pub fn skippable(test: fn(Runtime), runtime: Runtime) {
    let Err(panic) = std::panic::catch_unwind(|| test(runtime)) else { return };
    let reason = panic.downcast_ref::<String>().and_then(|message| message.strip_prefix(PREFIX));
    let (Some(reason), Some(path)) = (reason, std::env::var_os("CLSTEER_TEST_SKIPPED")) else {
        std::panic::resume_unwind(panic)
    };
    let line =
        format!("test {} ... SKIPPED, as {reason}\n", std::thread::current().name().unwrap());
    let mut file = File::options().append(true).create(true).open(path).unwrap();
    file.write_all(line.as_bytes()).unwrap();
}
