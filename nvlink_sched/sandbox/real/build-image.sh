#!/bin/sh
# Usage: build-image.sh RECIPE OUTPUT
# Builds a bootable Debian disk in the working directory, and writes it to OUTPUT as qcow2.
# RECIPE is a folder with packages.txt, kernel-options.txt, and setup.sh, which runs in the image.
set -eu
umask 022
export RECIPE="$1"
packages=$(grep -hv '^#' "$RECIPE/packages.txt" | xargs)

# The mode "unshare" keeps mmdebstrap's mounts out of this machine, even if it is killed.
# shellcheck disable=SC2016 # mmdebstrap expands the hooks.
mmdebstrap --mode=unshare --variant=apt \
    --include="linux-image-cloud-amd64 tiny-initramfs grub-pc-bin e2fsprogs systemd-sysv udev" \
    --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --customize-hook='cp -r "$RECIPE" "$1/recipe"' \
    --customize-hook='chroot "$1" sh -c "cd /recipe && sh -eu setup.sh"' \
    bookworm root

# mmdebstrap has copied these two from this machine.
: > root/etc/resolv.conf
echo localhost > root/etc/hostname
echo '/dev/vda1 / ext4 defaults 0 0' > root/etc/fstab

# tiny-initramfs chose its modules for this machine's disks. cloud-init looks for a config drive
# before udev runs, so the drivers of CD-ROM drives must be here too.
kernel=$(ls root/lib/modules)
chroot root mktirfs -m no -M no --include-modules=virtio_pci,virtio_blk,virtio_scsi,ata_piix,sr_mod \
    -o "/boot/initrd.img-$kernel" "$kernel"
cat > root/recipe/grub.cfg << END
linux (hd0,msdos1)/vmlinuz root=/dev/vda1 rw console=ttyS0 $(cat "$RECIPE/kernel-options.txt")
initrd (hd0,msdos1)/initrd.img
boot
END
chroot root grub-mkimage --format=i386-pc --prefix=/ --config=/recipe/grub.cfg \
    biosdisk part_msdos ext2 linux boot > core.img
rm -r root/recipe

# GRUB goes into the first MiB, and the one partition has the rest, with 512 MiB to spare.
size=$(($(du -sm root | cut -f 1) + 512))
cat root/usr/lib/grub/i386-pc/boot.img core.img > disk.raw
dd if=/dev/zero of=disk.raw bs=1 seek=446 count=64 conv=notrunc status=none
truncate --size="$((size + 1))M" disk.raw
echo 'start=2048, type=83, bootable' | sfdisk --quiet --wipe=never disk.raw
# The image's own settings leave out the features that its GRUB cannot read.
MKE2FS_CONFIG=root/etc/mke2fs.conf mke2fs -q -t ext4 -d root -E offset=1048576 disk.raw "${size}M"
qemu-img convert -f raw -O qcow2 disk.raw "$2"
