"""A GPU host as a QEMU machine: Debian with systemd, an IOMMU, two NUMA nodes and four "GPUs".

The machine has no network device. SSH runs over a serial port, and forwards the ports of one
sandbox, so those ports are all that the machine can reach.
"""

import pathlib
import shutil
import subprocess
import sys
from importlib import metadata

import fixtures
import tomllib

from nvlink_sched.sandbox.real import image, libvirtd
from tests.sandbox import base, real_guests

NAME = "gpu-01"
GPUS = ("0000:41:00.0", "0000:42:00.0", "0000:81:00.0", "0000:82:00.0")
"""virtio-gpu devices, two on each NUMA node. Each has a root port, and so an IOMMU group."""
AUDIO = "0000:41:00.1"
"""A second function of the first GPU, in its IOMMU group."""

_MACHINE = """
    -nodefaults -display none -nic none -serial file:console.log
    -machine q35,kernel-irqchip=split -smp 2,sockets=2 -m 4G
    -accel tcg -cpu max
    -object memory-backend-ram,id=ram0,size=2G -numa node,memdev=ram0,cpus=0
    -object memory-backend-ram,id=ram1,size=2G -numa node,memdev=ram1,cpus=1
    -device intel-iommu,intremap=on,caching-mode=on
    -drive file=disk,id=root,if=none,cache=unsafe
    -device virtio-blk-pci,drive=root,bootindex=0
    -drive file=instances,format=raw,id=instances,if=none,cache=unsafe
    -device virtio-blk-pci,drive=instances
    -chardev socket,id=ssh,path=port,server=on,wait=off
    -device virtio-serial-pci -device virtserialport,chardev=ssh,name=ssh
"""


def obstacle():
    """Why the machine cannot run here, if it cannot."""
    for program in ("ssh", "socat", "setpriv", "uv"):
        if not shutil.which(program):
            return f"{program} is not installed"
    return real_guests.obstacle()


def _gpus():
    for node, bus in enumerate((0x40, 0x80)):
        yield f"-device pxb-pcie,id=node{node},bus_nr={bus},numa_node={node},bus=pcie.0"
        for slot in (0, 1):
            port = f"port{2 * node + slot}"
            yield f"-device pcie-root-port,id={port},bus=node{node},chassis={node + 1},slot={slot}"
            yield f"-device virtio-gpu-pci,bus={port},addr=0.0,multifunction=on"
    yield "-device ich9-intel-hda,bus=port0,addr=0.1"


def _image(scratch):
    """Nova, and what this project depends on, come from wheels that are downloaded here."""
    recipe = shutil.copytree(pathlib.Path(__file__).with_name("recipe"), scratch / "gpu-host")
    project = tomllib.loads((base.ROOT / "pyproject.toml").read_text())["project"]
    wanted = [f"{name}=={metadata.version(name)}" for name in ("nova", "sqlalchemy")]
    wanted += project["dependencies"] + project["optional-dependencies"]["queue"]
    (recipe / "requirements.txt").write_text("\n".join(wanted))
    if not image.path_in_cache(recipe).exists():
        download = "download --quiet --python-version 3.11 --only-binary :all: --dest wheels"
        command = [sys.executable, "-m", "pip", *download.split(), "-r", "requirements.txt"]
        subprocess.run(command, cwd=recipe, check=True)
    return image.cached(recipe, lambda _: None)


class GpuHost(fixtures.Fixture):
    def __init__(self, ports):
        self.ports = ports

    def _setUp(self):
        self.home = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        overlay = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "qcow2", "-b"]
        subprocess.run([*overlay, _image(self.home), self.home / "disk"], check=True)
        subprocess.check_output(["mke2fs", "-q", "-t", "ext4", self.home / "instances", "16G"])
        self._start([libvirtd.QEMU, *" ".join([_MACHINE, *_gpus()]).split()])
        self._wait_for_file("port")
        options = [
            "ProxyCommand=socat - UNIX-CONNECT:port",
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "ExitOnForwardFailure=yes",
            # An idle serial port can keep its last bytes until more follow.
            "ServerAliveInterval=2",
            "ServerAliveCountMax=300",
            *(f"RemoteForward={port} 127.0.0.1:{port}" for port in self.ports),
        ]
        self._start([*self._ssh("-M", "-N", *(f"-o{option}" for option in options))])
        self._wait_for_file("ssh")
        self.run(f"hostnamectl hostname {NAME}; mount --mkdir /dev/vdb /var/lib/nova")
        # libvirt would probe the emulated KVM, which can lock the machine up under QEMU 7.2.
        self.run("modprobe --remove kvm_amd")

    def _start(self, command):
        with open(self.home / "log", "a") as log:
            self._last = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.addCleanup(self._last.wait)
        self.addCleanup(self._last.kill)

    def _wait_for_file(self, name):
        def is_there():
            if self._last.poll() is not None:
                raise AssertionError((self.home / "log").read_text())
            return (self.home / name).exists()

        base.wait_for(is_there, f"the GPU host's {name}")

    def _ssh(self, *options):
        # Without the shared connection, the last option makes SSH fail and not look the name up.
        return [
            "ssh",
            "-F",
            "/dev/null",
            "-S",
            "ssh",
            *options,
            "-oProxyCommand=false",
            f"root@{NAME}",
        ]

    def run(self, script, data=b"", exits=0):
        """Run shell commands as root, and return their standard output."""
        done = subprocess.run(
            [*self._ssh(), f"set -e; {script}"],
            cwd=self.home,
            input=data,
            capture_output=True,
            timeout=3 * base.TIMEOUT_S,
        )
        if exits not in (None, done.returncode):
            output = (done.stdout + done.stderr).decode()
            raise AssertionError(f"{script}\nexited with {done.returncode}:\n{output}")
        return done.stdout.decode()

    def write(self, path, content):
        data = content if isinstance(content, bytes) else content.encode()
        self.run(f"mkdir -p $(dirname {path}); cat > {path}", data)
