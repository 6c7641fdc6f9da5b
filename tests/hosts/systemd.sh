#!/bin/sh
# `systemd.sh MOCK SCRIPT` boots systemd in the sandbox, with nothing started, and runs the script
# beside it. MOCK is the library that stands in for the cgroups.
set -eu
mock=$1 script=$2 simulator=$LD_PRELOAD
unset LD_PRELOAD

if [ $$ != 1 ]; then
    # systemd must be the first process of a namespace. That ends with the sandbox.
    mkfifo /tmp/status
    LD_PRELOAD=$simulator unshare --pid --fork --mount-proc sh "$0" "$@" &
    exit "$(cat /tmp/status)"
fi

mkdir -p /run /var/tmp /sys/fs/cgroup
chmod 755 /sys
mount --rbind /sys /sys
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs none /sys/fs/cgroup
touch /sys/fs/cgroup/cgroup.controllers
mkdir -p /run/systemd/system
printf '[Unit]\nDefaultDependencies=no\n' >/run/systemd/system/nothing.target
(
    until [ -S /run/systemd/private ]; do sleep 0.05; done
    status=0
    LD_PRELOAD=$simulator timeout 120 sh -ec "$script" || status=$?
    echo $status >/tmp/status
) &
exec env -i container=test LD_PRELOAD="$mock" /usr/lib/systemd/systemd --system --unit=nothing.target
