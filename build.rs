//! Link settings for the library, and the copy of it that the command carries.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    let out = PathBuf::from(variable("OUT_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
    satisfy_cl_sys(&out);
    // Instrumented code cannot be linked without the fuzzer, which needs no library.
    if env::var_os("CARGO_CFG_FUZZING").is_some() {
        for name in ["CLSTEER_LIBRARY", "CLSTEER_STUB", "CLSTEER_LIBRARY_HASH"] {
            println!("cargo::rustc-env={name}=/dev/null");
        }
        return;
    }
    // The SONAME is how a loader finds us again as a layer. `nodelete` keeps replaced slots
    // valid after a loader closes us, and `-Bsymbolic` keeps our calls out of the loader. `run`
    // knows its own build by the id.
    for flag in ["-soname,libclsteer.so", "-z,nodelete", "-z,defs", "-Bsymbolic", "--build-id"] {
        println!("cargo::rustc-cdylib-link-arg=-Wl,{flag}");
    }
    for flag in sysroot_flags() {
        println!("cargo::rustc-cdylib-link-arg={flag}");
    }
    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        let (library, stub) = (build_library(&out), build_stub(&out));
        let mut hasher = DefaultHasher::new();
        for (name, path) in [("CLSTEER_LIBRARY", library), ("CLSTEER_STUB", stub)] {
            fs::read(&path).expect("it was built").hash(&mut hasher);
            println!("cargo::rustc-env={name}={}", path.display());
        }
        println!("cargo::rustc-env=CLSTEER_LIBRARY_HASH={:016x}", hasher.finish());
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("cargo sets {name}: {error}"))
}

/// The C compiler's flags for linking to the glibc in `CLSTEER_BUILD_SYSROOT`, if that is set.
fn sysroot_flags() -> Vec<String> {
    println!("cargo::rerun-if-env-changed=CLSTEER_BUILD_SYSROOT");
    let Ok(root) = env::var("CLSTEER_BUILD_SYSROOT") else { return Vec::new() };
    // The linker would pass over a missing directory, and take the host's glibc.
    let libraries = format!("{root}/usr/lib64");
    assert!(Path::new(&libraries).is_dir(), "CLSTEER_BUILD_SYSROOT: there is no {libraries}");
    // Without `-B`, gcc searches the host's directories before the sysroot's.
    vec![format!("--sysroot={root}"), format!("-B{libraries}")]
}

/// `cl-sys` asks for `-lOpenCL` though we use only its types. An empty archive answers that.
fn satisfy_cl_sys(out: &Path) {
    fs::write(out.join("libOpenCL.a"), "!<arch>\n").expect("OUT_DIR is writable");
    println!("cargo::rustc-link-search=native={}", out.display());
}

/// `cargo install` installs no library, so the command embeds one and writes it out on demand.
fn build_library(out: &Path) -> PathBuf {
    let sources = fs::read_dir("src").expect("src exists").flatten().map(|entry| entry.path());
    for path in sources
        .filter(|path| !path.ends_with("cli"))
        .chain(["Cargo.toml".into(), "Cargo.lock".into()])
    {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let target = variable("TARGET");
    let directory = out.join("library");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "rustc",
        "--lib",
        "--crate-type",
        "cdylib",
        "--no-default-features",
        "--target",
        &target,
    ]);
    // Whatever the command's own profile, so that the tests load the library that users get.
    cargo.args(["--release", "--target-dir"]).arg(&directory);
    // A shared build directory is locked by the build that is running us.
    cargo.env("CARGO_BUILD_BUILD_DIR", &directory);
    cargo
        .env_remove("CARGO_FEATURE_CLI")
        .env_remove("CARGO_FEATURE_DEFAULT")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    assert!(cargo.status().expect("cargo runs").success(), "the library does not build");

    directory.join(target).join("release").join("libclsteer.so")
}

/// With the C compiler that Rust needs anyway, as its linker.
fn build_stub(out: &Path) -> PathBuf {
    let stub = out.join("libclsteer-stub.so");
    let mut compiler = cc::Build::new().opt_level(2).debug(false).get_compiler().to_command();
    compiler.args(sysroot_flags());
    compiler.args(["-shared", "-s", "-o"]).arg(&stub).args(["src/rocr/stub.c", "-ldl"]);
    assert!(compiler.status().expect("cc runs").success(), "the stub does not build");
    stub
}
