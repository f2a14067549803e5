"""Commands in real guests: cloud-init starts them, and their output comes through real consoles."""

import pathlib
import shutil
import tempfile

from nvlink_sched.sandbox.real import image

TRAIN = pathlib.Path(__file__).with_name("train.py")


def image_with_pytorch():
    with tempfile.TemporaryDirectory() as folder:
        recipe = shutil.copytree(image.GUEST, pathlib.Path(folder, "pytorch"))
        with open(recipe / "packages.txt", "a") as packages:
            print("python3-torch", file=packages)
        return image.cached(recipe, lambda _: None)
