"""The libvirt hook for NVIDIA Fabric Manager."""
