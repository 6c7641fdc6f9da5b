//! This process: what the kernel told it at `exec` (see getauxval(3)), the names of its program,
//! and whether it runs in a Flatpak.

use std::env::consts::ARCH;
use std::ffi::{CStr, OsStr, c_char, c_ulong};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::env::Env;
use super::text::file_name;

/// Whether the process is setuid or setgid, so that whoever set its environment is not trusted.
pub fn is_privileged() -> bool {
    auxiliary_value(libc::AT_SECURE) != 0
}

/// Whether it was started as `ld.so PROGRAM`. The kernel then loads no linker beside that one.
pub fn was_started_through_the_linker() -> bool {
    auxiliary_value(libc::AT_BASE) == 0
}

pub fn path_given_to_exec() -> PathBuf {
    let path = auxiliary_value(libc::AT_EXECFN) as *const c_char;
    if path.is_null() {
        return PathBuf::new();
    }
    // SAFETY: the kernel puts this C string on the first stack, which is never unmapped.
    OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).into()
}

/// The kernel's boot id, which differs between any two machines, and any two boots of one.
pub fn boot_id() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

fn auxiliary_value(key: c_ulong) -> c_ulong {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(key) }
}

/// The names that an `[[app]]` block can match: the paths and file names of the executable, of
/// `argv[0]`, and of an interpreter's script.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub names: Vec<String>,
}

impl Program {
    pub fn current() -> Self {
        // glibc hands the arguments to a library's constructors, so this needs no `/proc`.
        let arguments: Vec<String> =
            std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect();
        let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
        Self::new(&executable(arguments.first().copied().unwrap_or_default()), &arguments)
    }

    /// The program with this command line. `arguments` starts with `argv[0]`.
    pub fn new(executable: &Path, arguments: &[&str]) -> Self {
        let executable = executable.to_string_lossy();
        let mut paths = vec![executable.trim_end_matches(" (deleted)")];
        paths.extend(arguments.first());
        paths.extend(paths.iter().find_map(|path| script(file_name(path), arguments.get(1..)?)));
        let names = paths.iter().flat_map(|path| [path, file_name(path)]);
        Self { names: names.filter(|name| !name.is_empty()).map(str::to_owned).collect() }
    }
}

/// Each interpreter, with its options that take a separate value and those that carry the
/// program's text in place of a script.
const INTERPRETERS: [(&str, &[&str], &[&str]); 12] = [
    ("python", &["-W", "-X", "--check-hash-based-pycs"], &["-c"]),
    ("pypy", &["-W", "-X", "--jit"], &["-c"]),
    ("perl", &["-I"], &["-e", "-E"]),
    ("ruby", &["-I", "-r", "-C"], &["-e"]),
    ("node", &["-r", "--require", "--import"], &["-e", "-p", "--eval"]),
    ("julia", &["-t", "-p", "-J", "-L", "--threads"], &["-e", "-E"]),
    ("java", &["-cp", "-classpath", "--class-path", "-p", "--module-path"], &[]),
    ("lua", &["-l"], &["-e"]),
    ("luajit", &["-l"], &["-e"]),
    ("php", &["-d", "-c"], &["-r"]),
    ("dotnet", &[], &[]),
    ("mono", &[], &[]),
];

/// The real path of this process's program, which was called by `called_as`.
fn executable(called_as: &str) -> PathBuf {
    let started_as = if was_started_through_the_linker() {
        // To the kernel, the executable is ld.so. The arguments start with the program's path.
        PathBuf::from(called_as)
    } else if let Ok(path) = Path::new("/proc/thread-self/exe").read_link() {
        // Unlike `/proc/self`, this still answers when the main thread has exited.
        return path;
    } else {
        path_given_to_exec()
    };
    started_as.canonicalize().unwrap_or(started_as)
}

/// The script or module that an interpreter was given.
fn script<'a>(executable: &str, arguments: &[&'a str]) -> Option<&'a str> {
    // python3.13t is python.
    let language = executable.split(|c: char| !c.is_ascii_alphabetic()).next()?;
    let (_, with_value, inline) = INTERPRETERS.iter().find(|(name, ..)| *name == language)?;
    let mut arguments = arguments.iter().copied();
    while let Some(argument) = arguments.next() {
        if inline.contains(&argument) || argument == "-" {
            return None;
        } else if with_value.contains(&argument) {
            arguments.next();
        } else if !argument.starts_with('-') {
            return Some(argument);
        } else if language.starts_with("py") && argument.len() > 2 && argument.starts_with("-m") {
            return Some(&argument[2..]);
        }
    }
    None
}

/// The library's path within the Flatpak extension that `install --flatpak` makes.
pub const FLATPAK_LIBRARY: &str = "lib/libclsteer.so";
/// The extension's copy of the system's config file, as the host's `/etc` is out of reach.
pub const FLATPAK_SYSTEM_FILE: &str = "clsteer/config.toml";

/// Where freedesktop's runtimes have their libraries, below `/usr`.
pub fn flatpak_libraries() -> PathBuf {
    format!("lib/{ARCH}-linux-gnu").into()
}

/// Where those runtimes mount the extension.
pub fn flatpak_extension() -> PathBuf {
    Path::new("/usr").join(flatpak_libraries()).join("GL/host")
}

/// The id of the Flatpak app that this is. `None` outside a sandbox that has the extension, even if
/// `FLATPAK_ID` was inherited from one.
pub fn flatpak_app_id(env: &Env) -> Option<String> {
    env.text("FLATPAK_ID").filter(|_| flatpak_extension().join(FLATPAK_LIBRARY).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_script_among_an_interpreters_options() {
        for (line, expected) in [
            ("python3.11 -u -X dev train.py data", Some("train.py")),
            ("python -m pkg.main x", Some("pkg.main")),
            ("python -mpkg", Some("pkg")),
            ("python -c pass x", None),
            ("java -cp lib -jar app.jar", Some("app.jar")),
            ("ffmpeg train.py", None),
        ] {
            let words: Vec<&str> = line.split(' ').collect();
            assert_eq!(script(words[0], &words[1..]), expected, "{line}");
        }
    }
}
