# shellcheck shell=bash
# What the scripts share. Source it from the repository's root.

target=${CARGO_TARGET_DIR:-$PWD/target}
deps=${CLSTEER_TEST_DEPS:-$target/test-deps}
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

say() { printf '%s\n' "$*" >&2; }
die() { say "$*"; exit 1; }

command -v cargo >/dev/null || die "Rust 1.85 or later is needed, and cargo is not on the PATH."

# Installs those of these Debian packages that are missing; elsewhere, names them.
need_packages() {
    if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
        say "This is not Debian or Ubuntu. Make sure that you have the equivalents of: $*"
        return
    fi
    local package missing=() as_root=()
    for package in "$@"; do
        dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing with apt: ${missing[*]}"
    if ((EUID)); then
        command -v sudo >/dev/null || die "That needs root. Run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    "${as_root[@]}" apt-get -qq update
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs a cargo subcommand of this version under $deps, and puts it on the PATH.
need_cargo_tool() {
    export PATH="$deps/tools/bin:$PATH"
    command -v "$1" >/dev/null && return
    say "Installing $1 into $deps/tools"
    cargo install --quiet --locked --debug --root "$deps/tools" --version "$2" "$1"
}

# `once NAME COMMAND...` fills $deps/NAME, the command's last argument, unless that has succeeded before.
# `set -e` does not hold inside the command.
once() {
    local directory=$deps/$1
    shift
    [[ -e $directory/.complete ]] && return
    say "Installing into $directory"
    rm -rf "$directory"
    mkdir -p "$deps"
    "$@" "$directory" && touch "$directory/.complete"
}

# `conda_forge PACKAGE... DIRECTORY` makes a conda environment.
conda_forge() {
    "$conda" create --quiet --yes --override-channels --channel conda-forge "${@:1:$#-1}" \
        --prefix "${!#}" >/dev/null
}

# Has later builds link the library to glibc 2.17, from conda-forge. Fails if that cannot be had.
link_to_old_glibc() {
    [[ $conda ]] && once glibc-2.17 conda_forge "sysroot_linux-${HOSTTYPE#x86_}=2.17" &&
        export CLSTEER_BUILD_SYSROOT=$deps/glibc-2.17/$HOSTTYPE-conda-linux-gnu/sysroot
}

# Prints the oldest version of glibc that can load this library or program.
needed_glibc() {
    readelf --version-info --wide "$1" | sed -n 's/.*Name: GLIBC_\([0-9.]*\) .*/\1/p' | sort -V | tail -n 1
}

# `write_tarball LIBRARY ICD-FILE PROCESSOR` packs the two-file installation, and prints the tarball's path.
# It is for unpacking in /, so it holds no directory but our own, whose mode and owner tar would reset.
write_tarball() (
    local library version tarball files docs=usr/local/share/doc/clsteer
    library=$(<"$2") library=${library#/}
    version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
    tarball=$target/tarball/clsteer-$version-$3.tar.gz
    files=$(mktemp -d)
    trap 'rm -rf "$files"' EXIT
    install -D --mode=644 "$1" "$files/$library"
    install -D --mode=644 --target-directory="$files/etc/OpenCL/vendors" "$2"
    install -D --mode=644 --target-directory="$files/$docs" config/config.toml LICENSE-*
    mkdir -p "$target/tarball"
    # The .icd file comes last, so that no program finds it without the library.
    tar --create --gzip --file="$tarball" --owner=root:0 --group=root:0 --sort=name --directory="$files" \
        "$docs" "$(sed -E 's|(/clsteer[^/]*)/.*|\1|' <<<"$library")" "etc/OpenCL/vendors/${2##*/}"
    echo "$tarball"
)

# Installs what it takes to build a root with AMD's runtime, and to run programs in it.
need_root_tools() {
    # mmdebstrap only recommends the last three.
    need_packages build-essential libdrm-dev bubblewrap debian-archive-keyring mmdebstrap gpg mount uidmap
}

# `stage_machine FILE DIRECTORY [DEBIAN-ROOT]` sets a directory up as a simulated machine, and the
# array `machine` to the arguments for `env` that run a program on it. With a root, the driver is
# that root's AMD runtime.
stage_machine() {
    local lines
    lines=$("$target/release/examples/stage" "$@")
    # shellcheck disable=SC2034 # for the caller
    mapfile -t machine <<<"$lines"
}

# Prints the path of the library as `clsteer install` writes it, below this directory. That one is
# smaller than target/release/libclsteer.so, which cargo cannot optimise at link time.
shipped_library() {
    mkdir -p "$1"
    "$target/release/clsteer" install --prefix "$1" >/dev/null
    echo "$1/lib/clsteer/libclsteer.so"
}

# Forgets the user's own OpenCL settings, and makes a directory $scratch that goes at exit.
isolate() {
    unset "${!CLSTEER_@}" "${!OCL_ICD_@}" "${!OPENCL_@}" "${!HSA_OVERRIDE_@}"
    export CLSTEER_TEST_DEPS=$deps
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    # Root's `clsteer run` passes over a state directory that is closed, and writes into /var/lib.
    chmod a+x "$scratch"
    mkdir "$scratch/none"
    touch "$scratch/config.toml"
    export CLSTEER_CONFIG=$scratch/config.toml CLSTEER_VENDORS=$scratch/none
    export XDG_CACHE_HOME=$scratch/cache XDG_STATE_HOME=$scratch/state
}
