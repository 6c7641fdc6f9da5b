//! The executable of the `clsteer` command. Its code starts in `mod.rs`.

use std::process::ExitCode;

use clsteer::cli;

/// A constructor, because Rust's runtime sets SIGPIPE to be ignored before `main`. Anywhere else in
/// `src`, it would also run in each program that loads the shared library.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = cli::remember_inherited_signals;

fn main() -> ExitCode {
    cli::main()
}
