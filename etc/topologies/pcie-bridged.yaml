# PCIe cards with NVLink bridges. GPUs 0 and 3 are bridged although they are not neighbours,
# and GPUs 4 and 5 have no bridge, so they serve only one at a time.
# An example: `nvlink-sched topology discover` writes this file for your own hosts.
version: 1
kinds:
  - name: pcie-bridged
    hosts: [pcie-1]
    defaults:
      model: a100-pcie-80gb
      vendor_id: "10de"
      product_id: "20b5"
      device_type: type-PF
      memory_mib: 81920
      architecture: ampere
    gpus:
      - {index: 0, address: "0000:17:00.0", numa_node: 0}
      - {index: 1, address: "0000:31:00.0", numa_node: 0}
      - {index: 2, address: "0000:4b:00.0", numa_node: 0}
      - {index: 3, address: "0000:65:00.0", numa_node: 0}
      - {index: 4, address: "0000:b1:00.0", numa_node: 1}
      - {index: 5, address: "0000:ca:00.0", numa_node: 1}
    meshes:
      - [0, 3]
      - [1, 2]
