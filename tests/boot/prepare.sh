#!/bin/bash
# The first process of the machine that scripts/boot starts. It sets up what an administrator would
# have before a reboot, and then becomes systemd.
set -eu
[[ $$ == 1 ]] || { echo "This is only for the machine of scripts/boot." >&2; exit 1; }
export PATH=/usr/sbin:/usr/bin
cd /opt/checks

# `put FILE LINE...` writes a file, and makes its directory.
put() {
    [[ -d ${1%/*} ]] || mkdir -p "${1%/*}"
    printf '%s\n' "${@:2}" >"$1"
}

# Emulation is slow, so nothing runs that the checks do not need.
put /etc/ssh/sshd_config.d/quick.conf 'KexAlgorithms curve25519-sha256'
for unit in ldconfig.service timers.target e2scrub_reap.service getty-static.service \
    {getty@tty1,serial-getty@ttyS0,podman,podman-{auto-update,clean-transient,restart}}.service; do
    ln -sf /dev/null "/etc/systemd/system/$unit"
done
put /etc/hostname localhost
put /etc/hosts '127.0.0.1 localhost'
touch /etc/.updated /var/.updated
systemd-machine-id-setup

# ada and bob log in, with one key. svc runs the services.
ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
put /etc/ssh/ssh_config.d/checks.conf 'StrictHostKeyChecking no' 'LogLevel ERROR'
cp -r /root/.ssh /etc/skel
cp /root/.ssh/id_ed25519.pub /etc/skel/.ssh/authorized_keys
useradd --create-home --shell /bin/bash --groups render ada
useradd --create-home --shell /bin/bash --groups render bob
useradd --system --groups render svc
put /etc/sudoers.d/ada 'ada ALL=(ALL) NOPASSWD: ALL'
put /etc/tmpfiles.d/checks.conf 'd /run/seen 1777' 'd /run/markers 1777' 'c /dev/kfd 0660 root render - 1:3'

# `look NAME` saves the GPUs that HIP offers here, as /run/seen/NAME.
# shellcheck disable=SC2016 # the script expands it
put /usr/local/bin/look '#!/bin/sh' '/opt/checks/probe libOpenCL.so.1 hip >"/run/seen/$1.new"' \
    'mv "/run/seen/$1.new" "/run/seen/$1"'
chmod +x /usr/local/bin/look

# The simulated GPUs are only PCI devices until the driver of the two real ones has bound.
cp -a xtx-raphael tree-without-driver
rm -r tree-without-driver/{dev/*,sys/class,sys/devices/virtual,sys/bus/pci/drivers} \
    tree-without-driver/sys/devices/pci*/*/{driver,drm}
ln -s tree-without-driver current-tree
mkdir /etc/kfd-sim
ln -s /opt/checks/current-tree /etc/kfd-sim/clsteer
ln -s /opt/checks/current-tree /etc/kfd-sim/probe
put /etc/udev/rules.d/99-tree.rules \
    'ACTION=="add", KERNEL=="renderD129", RUN+="/usr/bin/ln -sfn xtx-raphael /opt/checks/current-tree"'

# That driver loads as slowly as amdgpu can: it waits until the checks let it go on.
put /etc/modprobe.d/late.conf \
    'install virtio_gpu until [ -e /run/load-driver ]; do sleep 1; done; modprobe --ignore-install virtio_gpu'

put /etc/systemd/system/early.service '[Service]' Type=oneshot RemainAfterExit=yes User=svc \
    'ExecStart=look early' '[Install]' WantedBy=multi-user.target
put /etc/systemd/system/checks.service '[Service]' ExecStart=/opt/checks/checks.sh \
    StandardOutput=file:/dev/ttyS1 'ExecStopPost=systemctl --force --force poweroff' \
    '[Install]' WantedBy=multi-user.target
systemctl --quiet enable early checks

dpkg --install new.deb
put /etc/clsteer/config.toml 'hide = "integrated"'
clsteer install --service early

put /etc/ld.so.preload /opt/checks/xtx-raphael/libkfd_sim.so
exec /sbin/init
