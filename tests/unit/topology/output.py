"""Imaginary hosts, and what each tool would print on them."""

import dataclasses
import itertools
import json
import uuid

BUSES = ("18", "2a", "3a", "5d", "9a", "ab", "ba", "db")
HGX_PARTITIONS = [range(1, 9), (1, 2, 3, 4), (5, 6, 7, 8), (1, 3), (2, 4), (5, 7), (6, 8)]
HGX_PARTITIONS += [(module,) for module in range(1, 9)]
NO_CLUSTER = str(uuid.UUID(int=0))


def everyone(count):
    return tuple(itertools.combinations(range(count), 2))


@dataclasses.dataclass(frozen=True)
class Machine:
    count: int
    links: tuple = ()
    name: str = "NVIDIA A100 80GB PCIe"
    ids: str = "10de:20b5"
    width: int = 12
    modules: tuple = ()
    cluster: str = NO_CLUSTER
    mig: tuple = ()

    @property
    def indices(self):
        return range(self.count)

    def address(self, index):
        return f"0000:{BUSES[index]}:00.0" if self.count <= 8 else f"0000:{index + 16:02x}:00.0"

    def bus_id(self, index):
        return "0000" + self.address(index).upper()

    def module(self, index):
        return self.modules[index] if self.modules else 1

    def node(self, index):
        return 2 * index // self.count

    def linked(self, one, other):
        return (one, other) in self.links or (other, one) in self.links

    @property
    def device_id(self):
        return f"0x{(self.ids[5:] + self.ids[:4]).upper()}"

    def topo(self):
        def cell(i, j):
            return " X " if i == j else f"NV{self.width}" if self.linked(i, j) else "SYS"

        names = [f"GPU{i}" for i in self.indices]
        rows = [["", *names, "NIC0", "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]]
        for i in self.indices:
            cells = [cell(i, j) for j in self.indices]
            rows.append([names[i], *cells, "PXB", "0-31,64-95", str(self.node(i)), "", "N/A"])
        rows.append(["NIC0", *["PXB"] * self.count, " X "])
        legend = "\nLegend:\n\n  X    = Self\n  NV#  = # NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"
        return "".join("\t".join(row) + "\n" for row in rows) + legend

    def csv(self):
        return "index, pci.bus_id, pci.device_id, name, memory.total [MiB]\n" + "".join(
            f"{i}, {self.bus_id(i)}, {self.device_id}, {self.name}, 81559 MiB\n"
            for i in self.indices
        )

    def query(self):
        return f"Driver Version : 570.86.15\nAttached GPUs : {self.count}\n" + "".join(
            f"GPU {self.bus_id(i)}\n"
            f"    Product Name    : {self.name}\n"
            f"    MIG Mode\n        Current : {'Enabled' if i in self.mig else 'Disabled'}\n"
            f"    Module ID       : {self.module(i)}\n"
            f"    PCI\n        Device Id : {self.device_id}\n        Bus Id : {self.bus_id(i)}\n"
            "    FB Memory Usage\n        Total : 81559 MiB\n"
            "    BAR1 Memory Usage\n        Total : 131072 MiB\n"
            "    Fabric\n        State : Completed\n        Status : Success\n"
            f"        CliqueId : 7\n        ClusterUUID : {self.cluster}\n\n"
            for i in self.indices
        )

    def xml(self):
        gpus = "".join(
            f'<gpu id="{self.bus_id(i)}">\n<product_name>{self.name}</product_name>\n'
            f"<mig_mode><current_mig>{'Enabled' if i in self.mig else 'N/A'}</current_mig>"
            f"</mig_mode>\n<gpu_module_id>{self.module(i)}</gpu_module_id>\n"
            f"<pci><pci_device_id>{self.device_id[2:]}</pci_device_id></pci>\n"
            "<fb_memory_usage><total>81559 MiB</total></fb_memory_usage>\n"
            "<fabric><state>Completed</state><status>Success</status><cliqueId>7</cliqueId>"
            f"<clusterUuid>{self.cluster}</clusterUuid></fabric>\n</gpu>\n"
            for i in self.indices
        )
        return (
            '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
            "<nvidia_smi_log>\n<driver_version>570.86.15</driver_version>\n"
            f"<attached_gpus>{self.count}</attached_gpus>\n{gpus}</nvidia_smi_log>\n"
        )

    def fmpm(self, partitions=HGX_PARTITIONS, addresses=False):
        def gpu(module):
            bus_id = self.bus_id(self.modules.index(module)) if addresses else "00000000:00:00.0"
            return {"physicalId": module, "pciBusId": bus_id, "uuid": ""}

        entries = [
            {"partitionId": n, "isActive": 0, "numGpus": len(p), "gpuInfo": [*map(gpu, p)]}
            for n, p in enumerate(partitions)
        ]
        document = {"version": 1, "numPartitions": len(entries), "partitionInfo": entries}
        return json.dumps(document, indent=3, sort_keys=True, separators=(",", " : ")) + "\n"

    def lspci(self, detail=""):
        return "0000:00:00.0 Host bridge [0600]: Intel Corporation Device [8086:09a2]\n" + "".join(
            f"{self.address(i)} 3D controller [0302]: Vendor Chip [{self.name}] [{self.ids}] "
            f"(rev a1)\n{detail}"
            for i in self.indices
        )

    def _amd_table(self, title, labels, own, linked, apart):
        rows = [title, "       " + "  ".join(labels)]
        for i in self.indices:
            cells = (
                own if i == j else linked if self.linked(i, j) else apart for j in self.indices
            )
            rows.append(f"{labels[i]}   " + "   ".join(cells))
        return "\n".join(rows) + "\n\n"

    def rocm_smi(self):
        labels = [f"GPU{i}" for i in self.indices]
        return self._amd_table(
            "=== Weight between two GPUs ===", labels, "0", "15", "72"
        ) + self._amd_table("=== Link Type between two GPUs ===", labels, "0", "XGMI", "PCIE")

    def amd_smi(self):
        labels = [self.address(i) for i in self.indices]
        return (
            self._amd_table("ACCESS TABLE:", labels, "ENABLED", "ENABLED", "DISABLED")
            + self._amd_table("HOPS TABLE:", labels, "0", "1", "3")
            + self._amd_table("LINK TYPE TABLE:", labels, "SELF", "XGMI", "PCIE")
            + self._amd_table("NUMA BW TABLE:", labels, "N/A", "50000-50000", "N/A")
        )


def grep(text, *words):
    return "".join(line for line in text.splitlines(True) if any(word in line for word in words))


def tac(text):
    return "".join(reversed(text.splitlines(True)))


BRIDGED = Machine(6, ((0, 3), (1, 2)))
BRIDGED_GROUPS = [("mesh", 0, 3), ("mesh", 1, 2)]
HGX = Machine(8, everyone(8), "NVIDIA H100 80GB HBM3", "10de:2330", 18, (2, 1, 4, 3, 7, 8, 5, 6))
HGX_SETS = ((0, 2), (1, 3), (4, 6), (5, 7), (0, 1, 2, 3), (4, 5, 6, 7), tuple(range(8)))
HGX_GROUPS = sorted(("set", *group) for group in HGX_SETS)
CLUSTER = "00ab34cd-0000-4000-8000-00000000beef"
TRAY = Machine(4, everyone(4), "NVIDIA GB200", "10de:2941", 18, (1, 2, 3, 4), CLUSTER)
HIVES = Machine(4, ((0, 1), (2, 3)), "Instinct MI210", "1002:740f")
