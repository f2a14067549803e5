from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.queueing import (
    admitting,
    booking,
    giving_back,
    granting,
    keeping,
    recovering,
    sharing,
    steps,
    waiting,
)
from tests.sandbox.tenants import steps as tenants


class TestWaiting(waiting.Waiting, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(tenants.topology(), "lease_seconds = 2")


class TestTime(giving_back.GivingBack, booking.Booking, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), "lease_seconds = 2")


class TestNothingIsLost(keeping.Keeping, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), steps.IMPATIENT)


class TestGpusComeBack(recovering.Recovering, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), steps.IMPATIENT)


class TestShares(granting.Granting, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), steps.IMPATIENT)


class TestSharedCloud(sharing.Sharing, admitting.Admitting, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), steps.IMPATIENT, neutron=base.has_neutron())
