from tests.functional import base, fleet


class LargeFleet(base.TestCase):
    def test_the_one_free_group_is_found_behind_a_hundred_hosts(self):
        first = self.add_host()
        fleet.Fleet(self, first).add([{0, 4}] * 99)
        self.occupy(first, 0, 4)
        last = self.add_host()
        server = self.boot(4)
        self.assertOnOneGroup(server)
        self.assertEqual(last, self.host(server))

        # Placement's limit on candidates must not apply either.
        self.flags(max_placement_results=5, group="scheduler")
        self.assertEqual(last, self.host(self.boot(4)))
        self.assertRefused(self.boot(4), "The largest free group has 2.")

    def test_a_host_beyond_the_shortlist_serves_when_the_rest_are_down(self):
        down = self.add_host()
        self.set_down(down, True)
        fleet.Fleet(self, down).add([{0}] * 40)
        last = self.add_host()
        self.assertEqual(last, self.host(self.boot(2)))
