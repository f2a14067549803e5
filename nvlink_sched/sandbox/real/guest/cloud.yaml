# cloud-init's settings. The modules that need a mirror, a name server or SSH are left out.
datasource_list: [ConfigDrive, OpenStack]
cloud_init_modules:
  - bootcmd
  - write-files
  - growpart
  - resizefs
  - disk_setup
  - mounts
  - set_hostname
  - update_hostname
  - users-groups
cloud_config_modules:
  - set-passwords
  - runcmd
cloud_final_modules:
  - write-files-deferred
  - scripts-vendor
  - scripts-per-once
  - scripts-per-boot
  - scripts-per-instance
  - scripts-user
  - final-message
  - power-state-change
