"""Tests on ``sandbox up --real-guests``."""

import pathlib
import tempfile

from nvlink_sched.sandbox.real import requirements


def obstacle():
    """Why real guests cannot run here, if they cannot."""
    return requirements.obstacle(pathlib.Path(tempfile.gettempdir(), "sandbox"))
