# AMD Instinct cards in two xGMI hives of four.
# An example: `nvlink-sched topology discover` writes this file for your own hosts.
version: 1
kinds:
  - name: amd-two-hives
    hosts: [amd-1]
    defaults:
      model: mi210
      vendor_id: "1002"
      product_id: "740f"
      device_type: type-PF
      memory_mib: 65520
      architecture: cdna2
    gpus:
      - {index: 0, address: "0000:03:00.0", numa_node: 0}
      - {index: 1, address: "0000:23:00.0", numa_node: 0}
      - {index: 2, address: "0000:43:00.0", numa_node: 0}
      - {index: 3, address: "0000:63:00.0", numa_node: 0}
      - {index: 4, address: "0000:83:00.0", numa_node: 1}
      - {index: 5, address: "0000:a3:00.0", numa_node: 1}
      - {index: 6, address: "0000:c3:00.0", numa_node: 1}
      - {index: 7, address: "0000:e3:00.0", numa_node: 1}
    meshes:
      - [0, 1, 2, 3]
      - [4, 5, 6, 7]
