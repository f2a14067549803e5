#!/bin/sh
# Usage: libvirtd.sh HOSTNAME
# The first process of a host's namespaces. It runs in the folder that libvirtd.py has prepared,
# and puts that folder's contents in the place of this machine's configuration, state and devices.
set -eu
hostname "$1"
# Nova looks for a guest's console in /dev/pts.
for node in null zero random urandom net/tun pts; do
    mount --bind "/dev/$node" "dev/$node"
done
mount --rbind dev /dev
# A new sysfs has the interfaces of the guests' network, and none of this machine's cgroups.
umount --recursive /sys/fs/cgroup || true
mount -t sysfs none /sys
for path in etc/libvirt etc/passwd etc/group sys/bus sys/kernel run var/cache var/lib var/log; do
    mount --bind "$path" "/$path"
done

export PATH="$PWD/bin:$PATH"
mkdir -p /var/log/libvirt
virtlogd --daemon
# As systemd would, start libvirtd again after it is killed.
until libvirtd --pid-file /run/libvirtd.pid; do [ $? = 137 ]; done
