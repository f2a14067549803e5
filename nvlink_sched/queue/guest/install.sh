#!/bin/sh
# cloud-init runs this early in every boot. It starts one program of the package `guest`, which
# then waits until the tenant's own user data has run. user_data.py fills in the words between @.
set -eu
folder=/run/nvlink-@PROGRAM@
python=$(command -v python3 || echo /usr/libexec/platform-python)
# Vendor data and user data may both bring the reporter.
mkdir -m 700 "$folder" 2> /dev/null || exit 0
echo @PACKAGE@ | base64 -d > "$folder/guest.zip"
echo @WORK@ | base64 -d > "$folder/work.json"
cat > /run/systemd/system/nvlink-@PROGRAM@.service << END
[Unit]
Description=The @PROGRAM@ of nvlink-sched
After=cloud-final.service

[Service]
User=root
ExecStart=$python $folder/guest.zip $folder/work.json
Restart=on-failure
RestartSec=10
KillMode=mixed
OOMPolicy=continue
LimitMEMLOCK=infinity
LimitNOFILE=1048576
TasksMax=infinity
END
systemctl start --no-block nvlink-@PROGRAM@.service
