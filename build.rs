//! Link settings for the library.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
    satisfy_cl_sys(&out);
    // The SONAME is how a loader finds us again as a layer. `nodelete` keeps replaced slots
    // valid after a loader closes us, and `-Bsymbolic` keeps our calls out of the loader.
    for flag in ["-soname,libclsteer.so", "-z,nodelete", "-z,defs", "-Bsymbolic"] {
        println!("cargo::rustc-cdylib-link-arg=-Wl,{flag}");
    }
}

/// `cl-sys` asks for `-lOpenCL` though we use only its types. An empty archive answers that.
fn satisfy_cl_sys(out: &Path) {
    fs::write(out.join("libOpenCL.a"), "!<arch>\n").expect("OUT_DIR is writable");
    println!("cargo::rustc-link-search=native={}", out.display());
}
