#!/bin/sh
# Makes a compute host as an operator has it before the README's first step: stock Nova on libvirt.
pip install --quiet --break-system-packages --no-index --find-links wheels -r requirements.txt
rm -r wheels
useradd --system --home-dir /var/lib/nova --groups libvirt nova
cp -r /usr/local/etc/nova /etc/nova
echo 'nova ALL = (root) NOPASSWD: /usr/local/bin/nova-rootwrap /etc/nova/rootwrap.conf *' \
    > /etc/sudoers.d/nova
install -m 644 nova-compute.service ssh-on-port.service /etc/systemd/system/
passwd --delete root
systemctl enable ssh-on-port.service
systemctl mask ssh.service apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service
printf '127.0.0.1 localhost gpu-01\n' > /etc/hosts
