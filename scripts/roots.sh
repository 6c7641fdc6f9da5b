# shellcheck shell=bash
# Builds throwaway Debian roots. Source it after lib.sh.

host_keyring=/usr/share/keyrings/debian-archive-keyring.gpg
mirror=${CLSTEER_TEST_MIRROR:-}

check_sandbox() {
    command -v bwrap >/dev/null || die "Running a program in a root needs bwrap, from bubblewrap."
    bwrap --unshare-user --unshare-pid --ro-bind / / --dev /dev --proc /proc true ||
        die "Running a program in a root needs user namespaces, which this system refuses to bwrap."
}

check_builder() {
    command -v mmdebstrap >/dev/null || die "Building a root needs mmdebstrap."
    [[ -e $host_keyring ]] || die "Building a root needs $host_keyring, from debian-archive-keyring."
    ((EUID)) || return 0
    command -v newuidmap >/dev/null || die "Building a root needs newuidmap, from uidmap."
    for file in /etc/subuid /etc/subgid; do
        grep -qs "^$(id -un):" $file || die "Building a root needs a range for $(id -un) in $file."
    done
}

host_mirror() {
    # shellcheck disable=SC2016 # apt expands it
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# The host's settings for reaching that mirror: its proxy, and whether it accepts an index past its
# date, as it must for a snapshot. Signatures are always checked.
host_settings() {
    apt-config dump | grep -E '^Acquire::(https?::Proxy|Check-Valid-Until) ' || true
}

# `bootstrap DIRECTORY ARGUMENT...` runs mmdebstrap in namespaces of its own, so that a
# package's scripts see none of the machine's processes. Going through tar makes the files ours.
bootstrap() {
    local directory=$1 settings
    shift
    mapfile -t settings < <(host_settings)
    mkdir -p "$directory"
    # Without --ignore-zeros tar may stop reading before the padding, and break mmdebstrap's pipe.
    mmdebstrap --mode=unshare --format=tar --keyring="$keyring" "${settings[@]/#/--aptopt=}" "$@" |
        tar --extract --ignore-zeros --no-same-owner --exclude='./dev/*' --directory "$directory"
    # Some files, such as /etc/shadow, have a mode that only root can read past.
    chmod -R u+rwX "$directory"
}

# Sets $mirror, and $keyring to one that verifies trixie, sid and experimental.
find_archive() {
    check_builder
    mirror=${mirror:-$(host_mirror)}
    [[ $mirror ]] || die "apt knows no Debian mirror. Run apt-get update, or set CLSTEER_TEST_MIRROR."
    # Debian signs a release with the keys of the one before as well. So the host's keyring can
    # verify trixie's, and that one has the keys of sid and experimental.
    keys=$(mktemp -d)
    trap 'rm -rf "$keys"' EXIT
    keyring=$host_keyring
    bootstrap "$keys" --quiet --variant=extract --include=debian-archive-keyring \
        trixie - "deb $mirror trixie main"
    # mmdebstrap reads it as another user.
    chmod -R a+rX "$keys"
    keyring=$keys$host_keyring
}
