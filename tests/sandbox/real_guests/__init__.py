"""Tests on ``sandbox up --real-guests``."""

import pathlib
import tempfile

from nvlink_sched import exceptions
from nvlink_sched.sandbox.real import requirements


def obstacle():
    """Why real guests cannot run here, if they cannot."""
    try:
        requirements.check(pathlib.Path(tempfile.gettempdir(), "sandbox"))
    except exceptions.Error as error:
        return str(error)
    return None
