"""What ``config render`` writes for hosts with slices."""

import json
import os
import subprocess

import yaml

from tests.unit.topology import base

MIG = base.EXAMPLES / "mig.yaml"
FUNCTIONS = [
    f"0000:{bus}:{at}" for bus in ("18", "3a") for at in (*(f"00.{n}" for n in range(2, 8)), "01.0")
]

# They keep their state in files, and log each change.
NVIDIA_SMI = """#!/bin/sh
case "$*" in
*mig.mode.current*) cat "$SYSFS/mode-$2" ;;
"-i "*" -mig 1") echo Enabled > "$SYSFS/mode-$2"; echo "mode $2" >> "$SYSFS/log" ;;
*-lgi) cat "$SYSFS/instances-$3" ;;
*-cgi*) [ ! -e "$SYSFS/broken-$3" ] || exit 1
    echo "|   0  MIG $5    19 |" >> "$SYSFS/instances-$3"; echo "instance $3 $5" >> "$SYSFS/log" ;;
*) exit 64 ;;
esac
"""
SRIOV_MANAGE = """#!/bin/sh
echo 16 > "$SYSFS/bus/pci/devices/$2/sriov_numvfs"; echo "functions $2" >> "$SYSFS/log"
"""


def values(text, key):
    return [line.partition(" = ")[2] for line in text.splitlines() if line.startswith(f"{key} =")]


class TestRender(base.TestCase):
    def render(self, host, *more, topology=MIG):
        return self.command("render", topology, "--host", host, *more)

    def test_virtual_functions_replace_their_gpus_and_give_way_again(self):
        whole = MIG.read_text().replace("      - {gpu: ", "      # ")
        before = self.render("mig-1", topology=whole)
        text = self.render("mig-1", "--nova-conf", before)
        self.assertEqual(self.render("mig-1").count("\n"), text.count("\n"))
        specs = {each["address"]: each for each in map(json.loads, values(text, "device_spec"))}
        self.assertEqual(
            FUNCTIONS, [at for at, each in specs.items() if each.get("managed") == "no"]
        )
        self.assertEqual((20, False), (len(specs), "0000:18:00.0" in specs))
        self.assertEqual("CUSTOM_GPU_H100_1G_10GB", specs[FUNCTIONS[0]]["resource_class"])
        self.assertEqual(text, self.render("mig-1", "--nova-conf", text))
        back = self.render("mig-1", "--nova-conf", text, topology=whole)
        self.assertEqual(values(before, "device_spec"), values(back, "device_spec"))

    def test_a_line_that_would_stop_nova_compute_is_refused(self):
        broad = '[pci]\ndevice_spec = {"vendor_id": "10de"}\n'
        for host in ("mig-1", "mig-2"):
            self.assertRefuses(
                ":2: this also matches the sliced GPU",
                "render",
                MIG,
                "--host",
                host,
                "--nova-conf",
                broad,
            )

    def test_mediated_devices_join_the_operators_own_types(self):
        own = "[devices]\nenabled_mdev_types = nvidia-35\n"
        text = self.render("mig-2", "--nova-conf", own)
        self.assertEqual(["nvidia-35,nvidia-700,nvidia-696"], values(text, "enabled_mdev_types"))
        self.assertEqual(
            "0000:b1:00.4,0000:b1:00.5,0000:b1:00.6", values(text, "device_addresses")[0]
        )
        self.assertEqual(2, len(values(text, "device_spec")))
        self.assertEqual(text, self.render("mig-2", "--nova-conf", text))
        whole = MIG.read_text().replace("      - {gpu: ", "      # ")
        back = self.render("mig-2", "--nova-conf", text, topology=whole)
        self.assertEqual(["nvidia-35"], values(back, "enabled_mdev_types"))
        taken = own.replace("35", "700")
        self.assertRefuses(
            "only one resource class", "render", MIG, "--host", "mig-2", "--nova-conf", taken
        )

        (override,) = yaml.safe_load(self.render("mig-2", "-f", "helm"))["conf"]["overrides"][
            "nova_compute"
        ]["hosts"]
        self.assertEqual(2, len(override["conf"]["nova"]["nvlink"]["mediated_slices"]["values"]))

    def test_no_binding_takes_a_sliced_gpu(self):
        for form in ("bind", "modprobe", "driverctl"):
            text = self.render("mig-2", "-f", form)
            self.assertIn("0000:17:00.0", text)
            self.assertNotRegex(text, "0000:b1|0000:ca|ids=")

    def test_mig_parted(self):
        entry = {"devices": [2], "mig-enabled": True, "mig-devices": {"2g.20gb": 3}}
        self.assertEqual(
            {"version": "v1", "mig-configs": {"nvlink-sched": [entry]}},
            yaml.safe_load(self.render("mig-2", "-f", "mig-parted")),
        )

    def test_the_boot_script_makes_what_is_missing(self):
        script = self.save(self.render("mig-1", "-f", "slices"))
        for name, text in (("nvidia-smi", NVIDIA_SMI), ("sriov-manage", SRIOV_MANAGE)):
            self.save(text, f"bin/{name}").chmod(0o755)
        for gpu in ("0000:18:00.0", "0000:3a:00.0"):
            self.save("0\n", f"bus/pci/devices/{gpu}/sriov_numvfs")
        types = [
            self.save("0\n", f"bus/pci/devices/{at}/nvidia/current_vgpu_type") for at in FUNCTIONS
        ]
        broken = self.save("", "broken-0000:18:00.0")

        def boot():
            log = self.save("", "log")
            environment = {"SYSFS": str(self.folder), "PATH": f"{self.folder}/bin:{os.defpath}"}
            done = subprocess.run(["sh", script], env=environment, capture_output=True, check=False)
            return done.returncode, log.read_text().splitlines(), [t.read_text() for t in types]

        def begun(gpu):
            return [f"mode {gpu}", f"functions {gpu}"]

        first, second = ([f"instance 0000:{bus}:00.0 1g.10gb"] * 7 for bus in ("18", "3a"))
        steps = [*begun("0000:18:00.0"), *begun("0000:3a:00.0"), *second]
        self.assertEqual((1, steps, ["0\n"] * 7 + ["1074\n"] * 7), boot())
        broken.unlink()
        self.assertEqual((0, first, ["1074\n"] * 14), boot())
        self.assertEqual((0, [], ["1074\n"] * 14), boot())


# A write to `bind` or `unbind` takes effect before the next program runs, as it would in sysfs.
KERNEL = """#!/bin/sh
gpu=$SYSFS/bus/pci/devices/0000:18:00.0 drivers=$SYSFS/bus/pci/drivers
if [ -s "$drivers/pci-pf-stub/unbind" ]; then rm "$gpu/driver"; fi
if [ -s "$drivers/nvidia/bind" ] && [ ! -L "$gpu/driver" ]; then
    ln -s "$drivers/nvidia" "$gpu/driver"; echo bound >> "$SYSFS/log"
fi
: > "$drivers/pci-pf-stub/unbind"; : > "$drivers/nvidia/bind"
"""
NEEDS_THE_DRIVER = f"""{KERNEL}
[ "$(readlink "$gpu/driver")" = "$drivers/nvidia" ] || exit 1
"""
# Each line of `failures` makes one call fail, and says on which driver and with how many functions.
FAILING_SRIOV_MANAGE = f"""{NEEDS_THE_DRIVER}
echo "sriov-manage $1" >> "$SYSFS/log"
if [ "$1" = -d ]; then echo 0 > "$gpu/sriov_numvfs"; exit; fi
[ "$(cat "$gpu/sriov_numvfs")" = 0 ] || exit 0
if read -r driver functions < "$SYSFS/failures"; then
    sed -i 1d "$SYSFS/failures"
    rm "$gpu/driver"
    [ "$driver" = none ] || ln -s "$drivers/$driver" "$gpu/driver"
    echo "$functions" > "$gpu/sriov_numvfs"
    exit 1
fi
echo 16 > "$gpu/sriov_numvfs"
for function in {" ".join(FUNCTIONS[:7])}; do
    mkdir -p "$gpu/../$function/nvidia"; echo 0 > "$gpu/../$function/nvidia/current_vgpu_type"
done
"""


class TestFailuresAtBoot(base.TestCase):
    def setUp(self):
        super().setUp()
        one_gpu = MIG.read_text().replace("      - {gpu: 2, profile: 1g", "      # ")
        self.script = self.save(self.command("render", one_gpu, "--host", "mig-1", "-f", "slices"))
        self.save(NEEDS_THE_DRIVER + NVIDIA_SMI, "bin/nvidia-smi").chmod(0o755)
        self.save(FAILING_SRIOV_MANAGE, "bin/sriov-manage").chmod(0o755)
        self.save(KERNEL, "bin/sleep").chmod(0o755)
        self.drivers = self.folder / "bus/pci/drivers"
        self.save("", "bus/pci/drivers/nvidia/bind")
        self.save("", "bus/pci/drivers/pci-pf-stub/unbind")

    def boot(self, driver, functions=0, failures=()):
        """The exit status, what was done to the driver and the functions, and the slices made."""
        gpu = self.save(f"{functions}\n", "bus/pci/devices/0000:18:00.0/sriov_numvfs").parent
        (gpu / "driver").unlink(missing_ok=True)
        if driver:
            (gpu / "driver").symlink_to(self.drivers / driver)
        self.save("".join(f"{each}\n" for each in failures), "failures")
        log = self.save("", "log")
        environment = {"SYSFS": str(self.folder), "PATH": f"{self.folder}/bin:{os.defpath}"}
        done = subprocess.run(
            ["sh", self.script], env=environment, capture_output=True, text=True, check=False
        )
        self.said = done.stderr
        steps = [line for line in log.read_text().splitlines() if line.startswith(("b", "s"))]
        types = [path.read_text() for path in gpu.parent.glob("*/nvidia/current_vgpu_type")]
        return done.returncode, steps, types.count("1074\n")

    def test_a_gpu_that_is_left_unbound_is_bound_and_tried_again(self):
        steps = ["sriov-manage -e", "bound", "sriov-manage -e"]
        self.assertEqual((0, steps, 7), self.boot("nvidia", failures=["none 0"]))

    def test_functions_that_are_half_made_are_made_again(self):
        again = ["sriov-manage -d", "sriov-manage -e"]
        self.assertEqual(
            (0, ["sriov-manage -e", "bound", *again, *again], 7),
            self.boot("nvidia", failures=["pci-pf-stub 16", "nvidia 16"]),
        )

    def test_a_rerun_mends_what_an_earlier_run_left(self):
        self.assertEqual((0, ["bound", "sriov-manage -e"], 7), self.boot(None))
        steps = ["bound", "sriov-manage -d", "sriov-manage -e"]
        self.assertEqual((0, steps, 7), self.boot("pci-pf-stub", functions=16))
        self.assertEqual((0, [], 7), self.boot("nvidia", functions=16))

    def test_it_gives_up_after_five_tries(self):
        status, steps, made = self.boot("nvidia", failures=["none 0"] * 9)
        self.assertEqual((1, 5, 0), (status, steps.count("sriov-manage -e"), made))
        self.assertIn("GPU 0000:18:00.0 did not get its slices.", self.said)

    def test_a_gpu_that_a_guest_may_have_is_left_alone(self):
        self.assertEqual((1, [], 0), self.boot("vfio-pci"))
        self.assertIn("is held by vfio-pci", self.said)
        self.assertEqual("", (self.drivers / "nvidia/bind").read_text())
