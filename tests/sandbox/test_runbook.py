"""Every `sh` block of the runbook but those of the upgrade, which tests/production has."""

import dataclasses

import yaml

from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from nvlink_sched.topology import examples
from nvlink_sched.topology import file as topology_file
from tests import runbook
from tests.sandbox import base

(HGX,) = examples.hgx().kinds
(BRIDGED,) = base.topology("pcie-bridged").kinds
GPU_2 = "0000:3a:00.0"


def hosts(kind, *names):
    return dataclasses.replace(kind, hosts=names)


class TestRunbook(runbook.RunbookTestCase):
    options = options.Options(
        Topology((hosts(HGX, "gpu-01", "gpu-02", "gpu-03"), hosts(BRIDGED, "gpu-04"))),
        fabric_hook=False,
    )

    def test_the_entries_one_after_another(self):
        self.begin_with_two_hosts()
        self.add_a_host()
        self.add_a_model()
        self.replace_a_gpu()
        self.change_and_retire_a_flavor()

    def save(self, name, kind):
        (self.folder / name).write_text(topology_file.dump(Topology((kind,))))

    def begin_with_two_hosts(self):
        self.save("topology.yaml", hosts(HGX, "gpu-01", "gpu-02"))
        self.type("nvlink-sched config render topology.yaml --output-dir rendered")
        (self.folder / "no-gpus.conf").write_text("[pci]\nreport_in_placement = true\n")
        self.sandbox.restart(
            *self.put_in(None, "rendered/controller.conf"),
            *self.put_in("gpu-03", "no-gpus.conf"),
            *self.put_in("gpu-04", "no-gpus.conf"),
        )
        self.type("nvlink-sched flavor publish --isolate --ram-mib-per-gpu 4096 --apply")
        (export,) = self.entry("Before you begin")
        export()
        self.assertEqual(2, self.launchable("gpu.h100.x8"))

    def launchable(self, flavor):
        return self.nvlink_json("capacity", "--flavor", flavor)[0]["launchable"]

    def add_a_host(self):
        add, publish = self.entry("Add a host")
        self.save("gpu-03.yaml", hosts(HGX, "gpu-03"))
        add()
        self.sandbox.restart(*self.put_in("gpu-03", "gpu-03.conf"))
        publish()
        (isolated,) = self.admin.compute.aggregates()
        self.assertEqual(["gpu-01", "gpu-02", "gpu-03"], sorted(isolated.hosts))
        server = self.boot("gpu.h100.x8", host="gpu-03")
        self.assertOnOneGroup(server, 8)
        self.delete(server)

    def add_a_model(self):
        add, publish = self.entry("Add a model")
        self.save("gpu-04.yaml", hosts(BRIDGED, "gpu-04"))
        add()
        services = list(self.put_in(None, "rendered/controller.conf"))
        for host in self.options.hosts:
            services += self.put_in(host, f"rendered/hosts/{host}/nvlink.conf")
        self.sandbox.restart(*services)
        publish()
        server = self.boot("gpu.a100-pcie-80gb.x2", cloud=base.ALICE)
        self.assertEqual("gpu-04", self.guest(server).host)
        self.assertOnOneGroup(server, 2)
        self.assertEqual(4096, self.admin.compute.find_flavor("gpu.h100.x1").ram)

    def replace_a_gpu(self):
        empty_the_gpu, empty_the_host, give_back = self.entry("Replace a GPU")
        quads = [self.boot("gpu.h100.x4", host="gpu-01") for _ in range(2)]
        on_it, beside_it = sorted(quads, key=self.gpus)
        self.admin.compute.lock_server(on_it)

        empty_the_gpu()
        self.assertNotEqual("gpu-01", self.guest(on_it).host)
        self.assertOnOneGroup(on_it, 4)
        self.assertTrue(self.wait(on_it).is_locked)
        self.assertEqual("gpu-01", self.guest(beside_it).host)
        pair = self.boot("gpu.h100.x2", host="gpu-01")
        self.assertEqual([1, 3], self.gpus(pair))

        empty_the_host()
        self.assertNotIn("gpu-01", [guest.host for guest in self.sandbox.guests()])
        self.sandbox.set_gpu_present("gpu-01", GPU_2, False)
        gone = self.nvlink_json("host", "show", "gpu-01")[2]
        self.assertEqual((2, "missing", True), (gone["gpu"], gone["state"], gone["cordoned"]))
        self.sandbox.set_gpu_present("gpu-01", GPU_2, True)

        give_back()
        self.assertOnOneGroup(self.boot("gpu.h100.x8", host="gpu-01"), 8)
        self.delete()

    def edit_h100(self, **keys):
        path = self.folder / "flavors.yaml"
        catalog = yaml.safe_load(path.read_text())
        (entry,) = (each for each in catalog["flavors"] if each["models"] == ["h100"])
        entry.update(keys)
        path.write_text(yaml.safe_dump(catalog))

    def change_and_retire_a_flavor(self):
        (change,), (retire,) = self.entry("Change a flavor"), self.entry("Retire a flavor")
        old = self.boot("gpu.h100.x2", cloud=base.ALICE)
        self.edit_h100(ram_mib_per_gpu=8192)
        change()
        new = self.boot("gpu.h100.x2", cloud=base.ALICE)
        self.assertEqual((8192, 16384), (self.wait(old).flavor.ram, new.flavor.ram))

        self.edit_h100(gpus=[1, 4, 8])
        retire()
        self.assertIsNone(self.admin.compute.find_flavor("gpu.h100.x2"))
        self.assertIsNotNone(self.admin.compute.find_flavor("gpu.a100-pcie-80gb.x2"))
        self.assertOnOneGroup(self.move(old), 2)
        self.assertOnOneGroup(self.move(new, "gpu.h100.x1"), 1)
        self.type("nvlink-sched audit")
