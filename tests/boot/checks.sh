#!/bin/bash
# The checks of scripts/boot. They run as root in its machine, in order, each on what the last has
# left. The machine has a card and then an iGPU, which the system's rules hide.
# shellcheck disable=SC2016,SC2317 # other shells expand the quoted scripts; checks are called by name
[[ -e /etc/kfd-sim ]] || { echo "This is only for the machine of scripts/boot." >&2; exit 1; }
cd /opt/checks || exit

CARD='["gfx1100@03"]'
BOTH='["gfx1100@03","gfx1036@15"]'
# In the machine's seconds. A step takes a few, so this runs out only when a check fails.
PATIENCE=120

# `wait_until COMMAND...` repeats the command until it succeeds.
wait_until() {
    local - end=$((SECONDS + PATIENCE))
    set +x
    until "$@"; do
        ((SECONDS < end)) || return 1
        sleep 0.5
    done
}

# `put FILE LINE...` writes a file, and makes its directory.
put() { mkdir -p "${1%/*}" && printf '%s\n' "${@:2}" >"$1"; }

# `saw NAME GPUS` waits for the result of `look NAME`, compares it, and removes it.
saw() {
    wait_until test -e "/run/seen/$1"
    [[ $(<"/run/seen/$1") == "$2" ]]
    rm "/run/seen/$1"
}

# `as USER SCRIPT` runs the script in a login shell over ssh.
as() { timeout $PATIENCE ssh -T "$1@localhost" <<<"set -e; $2"; }

# `in_systemd_of USER COMMAND...` runs the command as a unit of the user's systemd.
in_systemd_of() {
    setpriv --reuid="$1" --regid="$1" --clear-groups env XDG_RUNTIME_DIR="/run/user/$(id -u "$1")" \
        systemd-run --user --quiet --wait --pipe "${@:2}" </dev/null | cat
}

# `systemd_gives USER PATTERN` matches the variables of ours that the user's units get.
systemd_gives() {
    local found
    found=$(in_systemd_of "$1" env | sed -En '/^(CLSTEER_|[A-Z]+_VISIBLE_DEVICES)/p')
    # shellcheck disable=SC2053 # it is a pattern
    [[ $found == $2 ]]
}

## Services

a_service_that_starts_before_the_gpus_driver_is_steered() {
    has_begun() { pgrep -x clsteer || [[ -e /run/seen/early ]]; }
    wait_until has_begun
    # Time for clsteer to go on without the driver, if it would. No result depends on its length.
    sleep 3
    [[ ! -e /dev/dri ]]
    touch /run/load-driver
    saw early "$CARD"
}

# Plants the marker library in each way that a unit's variables can lead to it. Instance NAME of
# planted@.service gets the variables of /var/lib/svc/NAME.env, which svc owns.
plant_library() {
    local home=/var/lib/svc name
    put /etc/systemd/system/planted@.service.d/later.conf '[Service]' "EnvironmentFile=$home/%i.e*"
    put $home/preload.env LD_PRELOAD=$home/marker.so
    put $home/search.env LD_LIBRARY_PATH=$home OCL_ICD_VENDORS=$home
    put $home/wheel.env VIRTUAL_ENV=$home
    put $home/marker.icd $home/marker.so
    put $home/lib/python3.13/site-packages/pyopencl/.libs/marker.icd $home/marker.so
    for name in marker.so libOpenCL.so.1 libamdocl64.so libhsa-runtime64.so.1 libcuda.so.1; do
        cp marker.so $home/$name
    done
    chown -R svc: $home
    systemctl daemon-reload
}

steer_planted_unit() {
    rm -rf /etc/systemd/system/planted@.service.d
    put /etc/systemd/system/planted@.service '[Service]' Type=oneshot User=svc StateDirectory=svc \
        'ExecStart=sh -c "env >/run/seen/variables"'
    clsteer install --service planted@
}

# `loaders_of_marker INSTANCE...` starts those instances, and prints the ids that loaded the library.
loaders_of_marker() {
    local name
    rm -f /run/markers/* /run/seen/variables
    for name; do systemctl start "planted@$name" || return; done
    ls /run/markers
}

a_services_user_gets_no_library_loaded_as_root() {
    steer_planted_unit
    plant_library
    [[ $(loaders_of_marker search wheel preload) == "$(id -u svc)" ]]
    grep _VISIBLE_DEVICES= /run/seen/variables
}

# ollama tests each GPU again, under a mask that is its place in the first list.
ollama_keeps_its_card_behind_an_igpu() {
    ln -sfn raphael-xtx current-tree
    put /etc/systemd/system/ollama.service '[Service]' Type=oneshot User=svc \
        'ExecStart=look listed' 'ExecStart=env ROCR_VISIBLE_DEVICES=0 look tested'
    clsteer install --service ollama
    systemctl daemon-reload
    systemctl start ollama
    saw listed "$CARD"
    saw tested "$CARD"
    ln -sfn xtx-raphael current-tree
}

## Logins

a_getty_login_is_steered() {
    put /etc/systemd/system/getty@tty2.service.d/ada.conf '[Service]' ExecStart= \
        'ExecStart=agetty --autologin ada --noclear tty2 linux'
    echo '[ "$(tty)" != /dev/tty2 ] || look getty' >>/home/ada/.profile
    systemctl start getty@tty2
    saw getty "$CARD"
}

an_ssh_login_is_steered_and_a_remote_command_only_in_opencl() {
    as ada 'look ssh'
    saw ssh "$CARD"
    [[ $(ssh -n ada@localhost /opt/checks/probe libOpenCL.so.1 reachable) == "$CARD" ]]
    ssh -n ada@localhost look command
    saw command "$BOTH"
}

# The session passes its variables on to the user's systemd, as GNOME and KDE do.
a_lightdm_login_is_steered() {
    put /etc/X11/xorg.conf 'Section "Device"' 'Identifier "first"' 'Driver "modesetting"' \
        'Option "kmsdev" "/dev/dri/card0"' 'Option "AccelMethod" "none"' EndSection \
        'Section "Module"' 'Disable "glx"' EndSection
    put /etc/lightdm/lightdm.conf.d/bob.conf '[Seat:*]' autologin-user=bob autologin-session=look
    put /usr/share/xsessions/look.desktop '[Desktop Entry]' Name=look Exec=/usr/local/bin/session
    put /usr/local/bin/session '#!/bin/sh' 'systemctl --user import-environment' 'look lightdm' 'exec sleep infinity'
    chmod +x /usr/local/bin/session
    loginctl enable-linger bob
    systemctl start lightdm
    saw lightdm "$CARD"
    systemctl stop lightdm
}

# ada's systemd has the variables from the generator, and bob's from his last session as well.
an_edit_of_the_systems_rules_reaches_every_users_systemd() {
    in_systemd_of ada look unit
    saw unit "$CARD"
    systemd_gives bob '*CUDA_VISIBLE_DEVICES=0*'
    as ada 'sudo clsteer reset'
    systemd_gives ada ''
    systemd_gives bob ''
    in_systemd_of bob look unit
    saw unit "$BOTH"
}

a_users_edit_reaches_only_their_own_systemd() {
    as ada 'clsteer hide integrated'
    in_systemd_of ada look unit
    saw unit "$CARD"
    systemd_gives bob ''
    # This session has a visibility mask of its own, which a login with the full masks narrows.
    as ada 'eval "$(CLSTEER_DISABLE=1 clsteer env --login)"
        export ROCR_VISIBLE_DEVICES=0,1
        eval "$(CLSTEER_APIS=all clsteer env --login)"
        [ "$ROCR_VISIBLE_DEVICES" != 0,1 ]
        systemctl --user import-environment
        clsteer reset'
    systemd_gives ada ROCR_VISIBLE_DEVICES=0,1
    clsteer hide --system integrated
    systemd_gives bob '*CUDA_VISIBLE_DEVICES=0*'
}

## Leases. The rules leave one GPU, for which ada and bob compete.

# A job that notes its process id, and runs until it is killed.
JOB='sh -c "echo \$\$ >/run/seen/job.new; mv /run/seen/job.new /run/seen/job; exec sleep infinity"'

bob_gets_the_gpu() { as bob 'clsteer run --lease --timeout 60 -- true'; }

the_job_keeps_the_gpu_until_it_ends() {
    wait_until test -e /run/seen/job
    as bob 'status=0; clsteer run --lease --timeout 3 -- true || status=$?; [ $status = 75 ]'
    kill "$(</run/seen/job)"
    rm /run/seen/job
    bob_gets_the_gpu
}

a_lease_keeps_another_user_out() {
    as ada "clsteer run --lease -- $JOB </dev/null &>/dev/null &"
    the_job_keeps_the_gpu_until_it_ends
}

# sudo closes the job's descriptors, and PAM resets its limits.
a_lease_lasts_while_a_job_runs_in_the_background_under_sudo() {
    put /etc/security/limits.d/locks.conf 'root - locks unlimited'
    put /usr/local/bin/detach '#!/bin/sh' "sudo setsid --fork $JOB" 'touch /run/seen/detached'
    chmod +x /usr/local/bin/detach
    as ada 'clsteer run --lease -- detach </dev/null &>/dev/null &'
    wait_until test -e /run/seen/detached
    the_job_keeps_the_gpu_until_it_ends
}

a_lease_ends_although_podmans_pause_process_stays() {
    mkdir -p /srv/container/{usr,etc,dev,proc,sys,run}
    cp -P /bin /lib /lib64 /srv/container
    chown -R ada: /srv/container
    put /usr/local/bin/contain '#!/bin/sh' 'podman run --rm --network=none --volume=/usr:/usr:ro \
        $(clsteer env --format podman) --rootfs /srv/container test -c /dev/dri/renderD128'
    chmod +x /usr/local/bin/contain
    [[ ! $(pgrep -u ada -x catatonit) ]]
    as ada 'clsteer run --lease -- contain'
    bob_gets_the_gpu
    pgrep -u ada -x catatonit
}

a_lease_ends_although_sshs_master_and_agent_stay() {
    as ada 'clsteer run --lease -- sh -ec "ssh-agent; ssh -n -M -S ~/master -o ControlPersist=yes localhost true" &>/dev/null'
    bob_gets_the_gpu
    pgrep -u ada -x ssh-agent
    pgrep -u ada -x ssh
}

## The package

leaves_only_the_rules() {
    local left
    left=$(find /etc /usr/bin /usr/local /usr/lib/{clsteer,systemd,tmpfiles.d} /var/lib/clsteer -iname '*clsteer*' \
        ! -path /etc/clsteer ! -path '/etc/kfd-sim/*' 2>/dev/null || true)
    [[ ! $left && $(ls -A /etc/clsteer) == config.toml ]]
}

a_purge_leaves_the_machine_as_it_is_without_clsteer() {
    dpkg --purge clsteer
    leaves_only_the_rules
    systemctl restart early
    saw early "$BOTH"
    as bob 'look ssh'
    saw ssh "$BOTH"
}

an_upgrade_replaces_the_drop_in_that_loaded_a_library_as_root() {
    dpkg --install released.deb
    steer_planted_unit
    plant_library
    loaders_of_marker preload | grep -x 0
    # No reload follows: the administrator may not know that one is due.
    dpkg --install new.deb
    [[ $(loaders_of_marker preload) == "$(id -u svc)" ]]
    grep _VISIBLE_DEVICES= /run/seen/variables
}

an_upgrade_leaves_the_administrators_uninstall_standing() {
    clsteer uninstall
    dpkg --install new.deb
    [[ ! -e /etc/OpenCL/vendors/clsteer.icd && ! -e /etc/profile.d/zz-clsteer.sh ]]
    dpkg --remove clsteer
    leaves_only_the_rules
}

a_package_with_a_damaged_record_is_removed() {
    dpkg --install new.deb
    [[ -e /etc/OpenCL/vendors/clsteer.icd ]]
    echo 'files = [' >/etc/clsteer/installation.toml
    dpkg --remove clsteer
    leaves_only_the_rules
}

checks=(
    a_service_that_starts_before_the_gpus_driver_is_steered
    a_services_user_gets_no_library_loaded_as_root
    ollama_keeps_its_card_behind_an_igpu
    a_getty_login_is_steered
    an_ssh_login_is_steered_and_a_remote_command_only_in_opencl
    a_lightdm_login_is_steered
    an_edit_of_the_systems_rules_reaches_every_users_systemd
    a_users_edit_reaches_only_their_own_systemd
    a_lease_keeps_another_user_out
    a_lease_lasts_while_a_job_runs_in_the_background_under_sudo
    a_lease_ends_although_podmans_pause_process_stays
    a_lease_ends_although_sshs_master_and_agent_stay
    a_purge_leaves_the_machine_as_it_is_without_clsteer
    an_upgrade_replaces_the_drop_in_that_loaded_a_library_as_root
    an_upgrade_leaves_the_administrators_uninstall_standing
    a_package_with_a_damaged_record_is_removed
)

# The first failure ends the run, as the later checks would only wait for what it has left undone.
passed=0
for check in "${checks[@]}"; do
    (set -exo pipefail; "$check") &>/run/check.log </dev/null
    # shellcheck disable=SC2181 # as a condition, the subshell would ignore `set -e`
    if (($?)); then
        journalctl --no-pager --lines=60
        cat /run/check.log
        echo "check $check ... FAILED"
        break
    fi
    echo "check $check ... ok"
    passed=$((passed + 1))
done
echo "boot: $passed passed, $((${#checks[@]} - passed)) failed"
# Changing a setting waits until the port has sent everything.
stty -F /dev/ttyS1 -echo
