"""Put the programs of ``queue.guest`` into a server's user data, beside the tenant's own."""

from __future__ import annotations

import base64
import email
import gzip
import io
import json
import zipfile
import zlib
from email import encoders
from email.message import Message
from email.mime.multipart import MIMEMultipart
from email.mime.nonmultipart import MIMENonMultipart
from pathlib import Path
from typing import Any, Mapping

from nvlink_sched import exceptions
from nvlink_sched.queue import guest, schema

_FOLDER = Path(guest.__file__).parent
_MODULES = {"runner": ("frames", "output", "runner"), "reporter": ("frames", "reporter")}
_MOST_UNPACKED_BYTES = 4 << 20


def boothook(program: str, work: Mapping[str, Any] | None = None) -> str:
    """What cloud-init needs to start the ``runner`` or the ``reporter`` at every boot."""
    script = (_FOLDER / "install.sh").read_text().replace("@PROGRAM@", program)
    for name, data in {"PACKAGE": _package(program), "WORK": json.dumps(work).encode()}.items():
        script = script.replace(f"@{name}@", base64.b64encode(data).decode())
    return f"#cloud-boothook\n{script}"


def _package(program: str) -> bytes:
    """A zip file that Python runs."""
    folders = guest.__name__.split(".")
    files = {
        "/".join([*folders[:depth], "__init__.py"]): "" for depth in range(1, len(folders) + 1)
    }
    for name in _MODULES[program]:
        files["/".join([*folders, f"{name}.py"])] = (_FOLDER / f"{name}.py").read_text()
    files["__main__.py"] = f"from {guest.__name__}.{program} import main\nmain()\n"
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def combined(own: bytes | None, work: Mapping[str, Any] | None) -> bytes:
    """The tenant's user data with the reporter, and with the runner if there is work."""
    parts = [_own_part(own)] if own else []
    hooks = [boothook("reporter"), *([boothook("runner", work)] if work else [])]
    for hook in hooks:
        parts.append(MIMENonMultipart("text", "cloud-boothook"))
        parts[-1].set_payload(hook)
    data = gzip.compress(MIMEMultipart(_subparts=parts).as_bytes())
    if len(data) > schema.MAX_USER_DATA:
        raise exceptions.Error(
            f"The user data, script and environment are {len(data) - schema.MAX_USER_DATA} bytes "
            "too large for Nova, even when compressed. Put large files in the image or on a volume."
        )
    return data


def _own_part(data: bytes) -> Message:
    """User data may be compressed, be in several parts, or name its kind in its first line."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_UNPACKED_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise exceptions.Error("The user data is a damaged gzip file.") from None
        if len(data) > _MOST_UNPACKED_BYTES:
            raise exceptions.Error(
                f"The user data unpacks to over {_MOST_UNPACKED_BYTES >> 20} MiB."
            )
    if b"mime-version:" in data[:4096].lower():
        return email.message_from_bytes(data)
    part = MIMENonMultipart("text", "plain", charset="utf-8")
    part.set_payload(data)
    encoders.encode_base64(part)
    return part
