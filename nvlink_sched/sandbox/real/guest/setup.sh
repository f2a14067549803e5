#!/bin/sh
# Runs inside the guests' image while it is built.
install -m 644 cloud.yaml /etc/cloud/cloud.cfg.d/90-sandbox.cfg
install -m 755 nvidia-smi.sh /usr/bin/nvidia-smi
install -m 644 stand_in_driver.py /usr/local/lib/
install -m 644 stand-in-driver.service /etc/systemd/system/
systemctl enable stand-in-driver.service
printf '127.0.0.1 localhost\n' > /etc/hosts

# Emulation is slow, so a guest does nothing that it does not need.
systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
    e2scrub_reap.service fstrim.timer getty-static.service getty@tty1.service
