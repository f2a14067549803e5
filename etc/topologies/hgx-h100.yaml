# HGX H100: eight GPUs behind NVSwitches. Only Fabric Manager's partitions are valid, so the
# groups are exact sets. They follow the module ids, whose PCI order differs between servers.
# An example: `nvlink-sched topology discover` writes this file for your own hosts.
version: 1
kinds:
  - name: hgx-h100
    hosts: [hgx-1, hgx-2]
    defaults:
      model: h100
      vendor_id: "10de"
      product_id: "2330"
      device_type: type-PF
      memory_mib: 81559
      architecture: hopper
    gpus:
      - {index: 0, address: "0000:18:00.0", numa_node: 0, module_id: 2}
      - {index: 1, address: "0000:2a:00.0", numa_node: 0, module_id: 1}
      - {index: 2, address: "0000:3a:00.0", numa_node: 0, module_id: 4}
      - {index: 3, address: "0000:5d:00.0", numa_node: 0, module_id: 3}
      - {index: 4, address: "0000:9a:00.0", numa_node: 1, module_id: 7}
      - {index: 5, address: "0000:ab:00.0", numa_node: 1, module_id: 8}
      - {index: 6, address: "0000:ba:00.0", numa_node: 1, module_id: 5}
      - {index: 7, address: "0000:db:00.0", numa_node: 1, module_id: 6}
    sets:
      - [0, 2]
      - [1, 3]
      - [4, 6]
      - [5, 7]
      - [0, 1, 2, 3]
      - [4, 5, 6, 7]
      - [0, 1, 2, 3, 4, 5, 6, 7]
