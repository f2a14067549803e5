# DGX-1: a cube mesh. Two all-to-all quads, four links between them, and the whole host.
# An example: `nvlink-sched topology discover` writes this file for your own hosts.
version: 1
kinds:
  - name: dgx-1
    hosts: [dgx-1]
    defaults:
      model: v100-32gb
      vendor_id: "10de"
      product_id: "1db5"
      device_type: type-PCI
      memory_mib: 32768
      architecture: volta
    gpus:
      - {index: 0, address: "0000:06:00.0", numa_node: 0}
      - {index: 1, address: "0000:07:00.0", numa_node: 0}
      - {index: 2, address: "0000:0a:00.0", numa_node: 0}
      - {index: 3, address: "0000:0b:00.0", numa_node: 0}
      - {index: 4, address: "0000:85:00.0", numa_node: 1}
      - {index: 5, address: "0000:86:00.0", numa_node: 1}
      - {index: 6, address: "0000:89:00.0", numa_node: 1}
      - {index: 7, address: "0000:8a:00.0", numa_node: 1}
    sets:
      - [0, 1, 2, 3, 4, 5, 6, 7]
    meshes:
      - [0, 1, 2, 3]
      - [4, 5, 6, 7]
      - [0, 4]
      - [1, 5]
      - [2, 6]
      - [3, 7]
