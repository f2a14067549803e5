#!/bin/sh
# Usage: libvirtd.sh HOSTNAME
# The first process of a host's namespaces. It runs in the folder that libvirtd.py has prepared,
# and puts that folder's contents in the place of this machine's configuration, state and devices.
set -eu
hostname "$1"
for node in null zero random urandom net/tun; do
    mount --bind "/dev/$node" "dev/$node"
done
mount -t devpts -o newinstance,ptmxmode=0666 none dev/pts
mount --rbind dev /dev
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
