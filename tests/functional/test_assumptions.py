"""What the scheduler assumes of Nova's behaviour, which the check at start cannot see."""

import copy
import uuid

import fixtures
from nova.scheduler import filters
from oslo_serialization import jsonutils

from nvlink_sched.scheduler import attempt
from nvlink_sched.scheduler.placement import claim
from tests.functional import base


class Assumptions(base.TestCase):
    def watch(self, owner, name, before=None, after=None):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            if before:
                before(*args[1:])
            result = original(*args, **kwargs)
            return after(result) if after else result

        self.useFixture(fixtures.MockPatchObject(owner, name, watched))

    def test_the_stand_in_candidate_chooses_no_host_and_is_never_claimed(self):
        self.add_host()
        self.add_host()
        nowhere, selected = str(uuid.uuid4()), []

        def of_no_host(answer):
            (_stand_in,), summaries, version = answer
            return [{"allocations": {nowhere: {}}}], summaries, version

        def record(selections, _spec):
            selected.extend(jsonutils.loads(each.allocation_request) for each in selections[0])

        self.watch(attempt.SchedulingAttempt, "query", after=of_no_host)
        self.watch(attempt.SchedulingAttempt, "spread_alternates", before=record)
        self.assertOnOneGroup(self.boot(2))
        # Nova's own choice and alternate each have a root provider and two GPUs.
        self.assertEqual([3, 3], [len(each["allocations"]) for each in selected])

    def test_nova_claims_the_very_object_that_the_filter_gave_it(self):
        self.add_host()
        given, claimed = [], []

        def record(hosts):
            given.extend(each for host in hosts for each in host.allocation_candidates)
            return hosts

        self.watch(attempt.SchedulingAttempt, "expand", after=record)
        self.watch(claim.Claimer, "claim", before=lambda _c, _s, each, *_: claimed.append(each))
        # With a NUMA topology, both of Nova's filters of candidates have a say.
        self.assertOnOneGroup(self.boot(2, {"hw:numa_nodes": "1"}))
        (candidate,) = claimed
        self.assertIn(id(candidate), [id(each) for each in given])

    def test_nova_reads_the_candidate_again_after_the_claim(self):
        host = self.add_host()
        taken = []

        def lose_the_first_group(_context, _server, candidate, *_):
            by_address = self.providers(host)
            for gpu in self.kinds[host].gpus:
                if by_address[gpu.address] in candidate["allocations"]:
                    taken.append(gpu.index)
            self.occupy(host, *taken)

        self.watch(claim.Claimer, "claim", before=lose_the_first_group)
        server = self.boot(2)
        self.assertOnOneGroup(server)
        self.assertEqual((2, set()), (len(taken), self.gpus(server) & set(taken)))

    def test_a_nova_that_copied_candidates_would_place_nothing(self):
        self.add_host()
        original = filters.CandidateFilterMixin.filter_candidates

        def copying(own, host_state, passes):
            host_state.allocation_candidates = copy.deepcopy(host_state.allocation_candidates)
            return original(own, host_state, passes)

        with fixtures.MockPatchObject(filters.CandidateFilterMixin, "filter_candidates", copying):
            self.assertRefused(self.boot(2))
