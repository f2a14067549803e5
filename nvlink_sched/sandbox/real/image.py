"""Build a Debian disk image from a recipe, and keep it in the user's cache."""

from __future__ import annotations

import hashlib
import subprocess
import tempfile
from pathlib import Path
from typing import Callable

import platformdirs

from nvlink_sched import exceptions

GUEST = Path(__file__).with_name("guest")
"""The recipe of the image `sandbox`. build-image.sh says what a recipe is."""

_SCRIPT = Path(__file__).with_name("build-image.sh")


def path_in_cache(recipe: Path) -> Path:
    """Where the image from these very files is kept. The recipe's subfolders do not count."""
    digest = hashlib.sha256()
    for path in (_SCRIPT, *sorted(filter(Path.is_file, recipe.iterdir()))):
        digest.update(path.name.encode() + path.read_bytes())
    cache = platformdirs.user_cache_path("nvlink-sched")
    return cache / f"{recipe.name}-{digest.hexdigest()[:16]}.qcow2"


def cached(recipe: Path, note: Callable[[str], None]) -> Path:
    """The recipe's image, which is built unless the cache has it."""
    image = path_in_cache(recipe)
    cache = image.parent
    if not image.exists():
        note(f"Building {image} from Debian's packages. This is done once.")
        try:
            cache.mkdir(parents=True, exist_ok=True)
            _build(recipe, image)
        except OSError as error:
            raise exceptions.Error(f"{cache}: cannot build an image: {error.strerror}.") from error
    return image


def _build(recipe: Path, image: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="building-", dir=image.parent) as scratch:
        built = subprocess.run(
            ["sh", _SCRIPT, recipe, "image.qcow2"],
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if built.returncode:
            log = image.with_suffix(".log")
            log.write_bytes(built.stdout)
            raise exceptions.Error(
                f"The image could not be built. It needs a Debian mirror, and 2 GiB free in "
                f"{image.parent}. See {log}."
            )
        # The rename is atomic, so a build that is interrupted leaves no image.
        Path(scratch, "image.qcow2").rename(image)
