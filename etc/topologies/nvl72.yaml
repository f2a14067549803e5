# GB200 NVL72: each tray is a host with a mesh of four, and the trays of a rack are one
# clique. A full rack has 18 trays; three of each rack keep this small enough for a sandbox.
# An example: `nvlink-sched topology discover` writes this file for your own hosts.
version: 1
kinds:
  - name: nvl72-tray
    hosts: [rack1-tray1, rack1-tray2, rack1-tray3, rack2-tray1, rack2-tray2, rack2-tray3]
    cliques:
      rack1: [rack1-tray1, rack1-tray2, rack1-tray3]
      rack2: [rack2-tray1, rack2-tray2, rack2-tray3]
    defaults:
      model: gb200
      vendor_id: "10de"
      product_id: "2941"
      device_type: type-PF
      memory_mib: 189471
      architecture: blackwell
    gpus:
      - {index: 0, address: "0008:01:00.0", numa_node: 0}
      - {index: 1, address: "0009:01:00.0", numa_node: 0}
      - {index: 2, address: "0018:01:00.0", numa_node: 1}
      - {index: 3, address: "0019:01:00.0", numa_node: 1}
    meshes:
      - [0, 1, 2, 3]
