# A 4-GPU SXM board. Each GPU is linked to every other, so any subset is valid.
# An example: `nvlink-sched topology discover` writes this file for your own hosts.
version: 1
kinds:
  - name: sxm-4gpu
    hosts: [sxm-1]
    defaults:
      model: a100-40gb
      vendor_id: "10de"
      product_id: "20b0"
      device_type: type-PF
      memory_mib: 40960
      architecture: ampere
    gpus:
      - {index: 0, address: "0000:01:00.0", numa_node: 0}
      - {index: 1, address: "0000:41:00.0", numa_node: 0}
      - {index: 2, address: "0000:81:00.0", numa_node: 1}
      - {index: 3, address: "0000:c1:00.0", numa_node: 1}
    meshes:
      - [0, 1, 2, 3]
