import unittest

from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.queueing import (
    activity,
    admitting,
    booking,
    commands,
    giving_back,
    granting,
    keeping,
    other_tools,
    recovering,
    sharing,
    steps,
    sweeps,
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


@unittest.skipUnless(base.has_neutron(), "Neutron is not installed: it is in the `neutron` extra")
class TestCommands(commands.Commands, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), commands.SETTINGS, neutron=True)


@unittest.skipUnless(base.has_neutron(), "Neutron is not installed: it is in the `neutron` extra")
class TestSweeps(sweeps.Sweeps, steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), commands.SETTINGS, neutron=True)


class TestActivityAndOtherTools(
    activity.Activity, other_tools.OtherTools, steps.Steps, base.SandboxTestCase
):
    options = steps.with_queue(examples.hgx(), "activity_seconds = 1\nclaim_seconds = 15")
