"""The scheduler and the middleware keep held GPUs for those who have the key."""

from nvlink_sched.model import holds, specs, traits
from tests import machines
from tests.functional.middleware import MiddlewareCase

WITH_KEY = {specs.HOLD_HINT: "secret"}


class Holds(MiddlewareCase):
    def hold(self, host, indices, key, until=0):
        ids = [self.providers(host)[machines.HGX.gpus[index].address] for index in indices]
        self.add_traits(host, *holds.Hold(holds.Kind.STARTING, key, until).traits(ids))

    def test_only_the_key_opens_a_hold(self):
        host, project = self.add_host(), self.api.project_id
        free = self.occupy(host, 4)
        self.hold(host, [4, 5, 6, 7], holds.key_for_hint(project, "secret"))
        self.hold(host, [0, 2], holds.key_for_hint("another project", "secret"))
        self.hold(host, [1, 3], holds.key_for_hint(project, "lapsed"), until=1)
        self.run_periodic_update(host)
        free()
        self.assertRefusedAtOnce("The largest free group has 2.", 4)
        self.assertEqual({1, 3}, self.gpus(self.boot(2)))

        queue_only = {specs.QUEUE: "required"}
        self.assertRefusedAtOnce("only through the queue", 4, queue_only)
        server = self.boot(4, queue_only, hints=WITH_KEY)
        self.assertEqual({4, 5, 6, 7}, self.gpus(server))
        self.assertRefused(self.boot(1, hints=WITH_KEY), "No host has a free h100 GPU.")

        # A queue-only server moves as any other does, but is unshelved only in its turn.
        other = self.add_host()
        self.act(server, "migrate")
        server = self.act(server, "confirmResize")
        self.assertEqual(other, self.host(server))
        self.drop_traits(host, traits.HOLD)
        self.assertEqual("SHELVED_OFFLOADED", self.act(self.shelve(server), "unshelve")["status"])

    def reserve(self, host, starts):
        hold = holds.Hold(holds.Kind.RESERVATION, holds.closed_key("booking"), starts=starts)
        self.add_traits(host, *hold.traits(self.providers(host).values()))

    def test_a_refusal_says_that_gpus_are_reserved_or_held(self):
        host = self.add_host()
        self.hold(host, range(8), holds.closed_key("job"))
        self.assertRefusedAtOnce("are held for a queued job.", 1)
        self.drop_traits(host, traits.HOLD)
        self.reserve(host, starts=2_000_000_000)
        self.assertRefusedAtOnce("are reserved.", 8)
        refused = self.boot(1, hints=WITH_KEY)
        self.assertRefused(refused, "are reserved.")
        self.assertNotIn("again later", refused["fault"]["message"])
        too_many = self.boot_many(2, 8, hints=WITH_KEY)[0]
        self.assertNotIn("reserved", too_many["fault"]["message"])

    def test_a_reservation_admits_the_moves_of_servers_that_end_before_it(self):
        source = self.add_host()
        late, early, own = (
            self.boot(2, tags=sorted(holds.move_tags(ends, reservation)))
            for ends, reservation in ((2001, None), (1999, None), (None, "booking"))
        )
        booked = self.add_host()
        self.reserve(booked, starts=2000)
        self.assertRefusedAtOnce("are reserved.", 4)
        self.set_down(source, True)
        late, early, own = (self.act(each, "evacuate", {}) for each in (late, early, own))
        self.assertEqual([source, booked, booked], list(map(self.host, (late, early, own))))
        self.assertEqual((2, 2), (len(self.gpus(early)), len(self.gpus(own))))

    def test_a_request_takes_its_hold_before_gpus_that_pack_better(self):
        held, tighter = self.add_host(), self.add_host()
        self.occupy(tighter, 4)
        self.hold(held, [4, 5, 6, 7], holds.key_for_hint(self.api.project_id, "secret"))
        first, second = (self.boot(4, hints=WITH_KEY) for _ in range(2))
        self.assertEqual((held, {4, 5, 6, 7}), (self.host(first), self.gpus(first)))
        self.assertOnOneGroup(second)
