"""What ``sandbox up --real-guests`` adds: libvirt, QEMU, a Debian image and the guests' network."""
