"""Commands in real guests: cloud-init starts them, and their output comes through real consoles."""

import base64
import dataclasses
import gzip
import pathlib
import re
import shutil
import tempfile

from nvlink_sched.model import specs
from nvlink_sched.queue import console, user_data
from nvlink_sched.sandbox import options
from nvlink_sched.sandbox.real import image
from tests.sandbox import base
from tests.sandbox.queueing import local_guests
from tests.sandbox.queueing import steps as queue_steps
from tests.sandbox.real_guests import steps
from tests.unit.queue import test_guest

TRAIN = pathlib.Path(__file__).with_name("train.py")


def image_with_pytorch():
    with tempfile.TemporaryDirectory() as folder:
        recipe = shutil.copytree(image.GUEST, pathlib.Path(folder, "pytorch"))
        with open(recipe / "packages.txt", "a") as packages:
            print("python3-torch", file=packages)
        return image.cached(recipe, lambda _: None)


class CommandsTestCase(local_guests.Saying, queue_steps.Steps, steps.RealGuestsTestCase):
    options = options.Options(base.topology("sxm-4gpu"), real_guests=True, queue=True)

    def until(self, probe, what):
        return base.wait_for(probe, what, 2 * base.TIMEOUT_S)


class TestCommands(CommandsTestCase):
    def test_a_failing_ranks_status_and_last_lines_come_back(self):
        own = self.sandbox.layout.root / "own.gz"
        own.write_bytes(
            gzip.compress("#cloud-config\nruncmd: [echo prépare > /root/first]\n".encode())
        )
        line = """
            cat first
            [ $NVLINK_RANK = 1 ] || exec python3 -m http.server 80
            until curl --silent http://$NVLINK_LEADER/first; do sleep 1; done
            sleep 12; echo "It broke: $REASON"; exit 42
        """
        key = self.submit_command(
            "train", f"--gpus 1 --count 2 --user-data {own} --env REASON=$x", line
        )
        self.until(lambda: any(each.gpus for each in self.job(key).activity), "a report")
        said = self.say("job", "wait", "train", exits=42).err
        self.assertIn("train 1: prépare\ntrain 1: prépare\ntrain 1: It broke: $x\n", said)
        self.assertIn("GET /first", self.logs("train", "--rank", 0))
        self.assertEqual(
            [queue_steps.SHELVED] * 2, self.statuses(self.tidied(key, "failed").servers)
        )
        self.assertGreater(self.job(key).gpu_hours["idle"], 0)

    def test_volumes_are_mounted_after_the_tenants_user_data(self):
        """The sandbox has no Cinder, so the user data makes disks with the volumes' names."""
        own = b"""#!/bin/sh
            mkdir /files; echo data > /files/file
            for id in own shared; do
                mke2fs -q -t ext4 -d /files /$id.img 8M
                mkdir -p /dev/disk/by-id
                ln -s $(losetup --find --show /$id.img) /dev/disk/by-id/virtio-$id
            done
        """
        work = {
            "command": "cat /own/file /shared/file && touch /own/new && ! touch /shared/new",
            "volumes": [
                {"id": key, "path": f"/{key}", "read_only": key == "shared"}
                for key in ("own", "shared")
            ],
            "script": None,
            "env": {},
        }
        data = base64.b64encode(user_data.combined(own, work)).decode()
        compute, (model,) = self.admin.compute, self.options.topology.models
        flavor = compute.find_flavor(f"gpu.{model}.x1")
        server = self.wait(
            compute.create_server(
                name="data",
                flavor_id=flavor.id,
                image_id=self.image,
                networks="auto",
                user_data=data,
                metadata=test_guest.METADATA,
            )
        )

        def ended():
            found = console.reports(self.console(server), 0)
            return found.state and found.state.state == "exited" and found

        found = self.until(ended, "the command")
        self.assertEqual((0, b"data\ndata\n"), (found.state.status, found.output[-1].data[:10]))

    def test_vendor_data_makes_a_direct_launch_report(self):
        path = self.sandbox.layout.root / "vendor.json"
        path.write_text(self.nvlink("reporter", "--vendor-data").stdout)
        setting = f"[api]\nvendordata_jsonfile_path = {path}"
        self.sandbox.configure(dataclasses.replace(self.options, controller_conf=setting))
        self.sandbox.restart("nova-metadata")
        (model,) = self.options.topology.models
        server = self.create(f"gpu.{model}.x2")
        self.shell(
            server, "for f in /run/stand-ins/*--query-gpu*; do sed -i '1s/^0,/93,/' \"$f\"; done"
        )

        def is_half_busy():
            servers = self.queue.activity().servers
            return [bool(gpu.active) for each in servers for gpu in each.gpus] == [True, False]

        self.until(is_half_busy, "a report")


class TestPyTorch(CommandsTestCase):
    # Emulated guests are slow to save, so the notice is the default one.
    options = dataclasses.replace(
        CommandsTestCase.options, queue_conf="[queue]\nnotice_seconds = 120"
    )

    def test_a_collective_is_preempted_and_resumes_from_its_checkpoint(self):
        formats = {"disk_format": "qcow2", "container_format": "bare", "visibility": "public"}
        self.admin.image.create_image("pytorch", filename=str(image_with_pytorch()), **formats)
        (model,) = self.options.topology.models
        self.create_flavor("one", f"{model}:1", {specs.INTERLOCK: "required"}, ram=1024, disk=4)
        flags = f"--flavor one --count 2 --image pytorch --preemptible --script {TRAIN}"
        # On Python 3.11, Debian's PyTorch 1.13 cannot parse its own defaults for these two.
        flags += " --env PET_REDIRECTS=1:1 --env PET_TEE=1:1"
        key = self.submit_command("train", flags, "torchrun train.py")
        self.until_logged("train", "of 2 begins at step 0.", times=2)

        self.job(self.submit("urgent", "--gpus 4", base.BOB), state="running")
        self.job(key, state="preempted")
        self.cli("job cancel urgent --delete-servers", base.BOB)
        self.job(key, state="ended", exit_code=0, preemptions=1)
        self.say("job", "wait", "train")
        for rank in (0, 1):
            log = self.logs("train", "--rank", rank)
            (step,) = re.findall(r"Saved step (\d+)", log)
            self.assertIn(f"Rank {rank} of 2 begins at step {step}.\nDone: 3 a step.", log)
