from tests.sandbox import base
from tests.sandbox.tenants import accounting, launching, publishing, steps


class TestTenants(
    publishing.Publishing,
    launching.Launching,
    accounting.Accounting,
    steps.Steps,
    base.SandboxTestCase,
):
    """One class, so that the three stories share one sandbox."""
