"""What a worker remembers of a large fleet orders the hosts, and decides nothing."""

from nvlink_sched.model import specs, traits
from tests import machines
from tests.functional import base, extras

SAME_CLIQUE = {specs.CLIQUE: "same"}


class Memory(extras.Extras, base.TestCase):
    def setUp(self):
        super().setUp()
        self.flags(memory_seconds=3600, group="nvlink")
        self.count_as_large()

    def test_a_group_that_came_free_is_found_and_one_that_was_taken_is_not_given(self):
        first, second = self.add_host(), self.add_host()
        free = self.occupy(second, 0, 4)
        self.assertEqual(first, self.host(self.boot(4)))
        self.occupy(first, *set(range(8)) - self.gpus(*self.api.get_servers()))
        self.assertRefused(self.boot(4), "The largest free group has 2.")
        free()
        self.assertEachOnOneGroup(self.boot_many(2, 4))

    def test_a_host_that_left_the_zone_or_was_disabled_or_cordoned_is_not_used(self):
        hosts = left, disabled, cordoned, usable = [self.add_host() for _ in range(4)]
        aggregate = self.add_aggregate("east", hosts, zone="east")
        for host in (left, disabled, cordoned):
            self.occupy(host, 0)
        self.assertRefused(self.boot(3, availability_zone="east"))

        self.api.remove_host_from_aggregate(aggregate["id"], left)
        self.add_traits(disabled, "COMPUTE_STATUS_DISABLED")
        self.add_traits(cordoned, traits.cordon_trait(machines.HGX.gpus[4].address))
        server = self.boot(4, availability_zone="east")
        self.assertOnOneGroup(server)
        self.assertEqual(usable, self.host(server))

    def test_deletions_are_seen_once_the_memory_is_old(self):
        self.flags(max_attempts=1, group="scheduler")
        self.flags(shortlist=1, group="nvlink")
        tight, _ = self.add_host(), self.add_host()
        self.occupy(tight, 0, 1, 2, 3)
        free = self.occupy(tight, 4, 5, 6, 7)
        self.assertRefused(self.boot(3))
        free()
        self.assertNotEqual(tight, self.host(self.boot(1)))
        self.flags(memory_seconds=0, group="nvlink")
        self.occupy(tight, 4, 5, 6)
        server = self.boot(1)
        self.assertEqual((tight, {7}), (self.host(server), self.gpus(server)))

    def free_a_host_unseen(self, **of_host):
        """Returns a host that the worker knows to have room, and one that it takes for full."""
        known, freed = self.add_host(**of_host), self.add_host(**of_host)
        self.occupy(known, 0)
        free = self.occupy(freed, *range(8))
        self.assertRefused(self.boot(3))
        free()
        return known, freed

    def assertSurviveAFailingHost(self, launch, **of_host):
        known, freed = self.free_a_host_unseen(**of_host)
        spawns = self.useFixture(extras.FailingSpawns(self, known))
        servers = launch()
        self.assertEachOnOneGroup(servers)
        self.assertEqual({freed}, set(map(self.host, servers)))
        self.assertEqual(len(servers), len(spawns.begun))

    def test_a_host_that_came_free_is_an_alternate_where_no_other_is(self):
        self.assertSurviveAFailingHost(lambda: [self.boot(1)])

    def test_a_host_that_came_free_is_an_alternate_in_a_multi_create(self):
        self.assertSurviveAFailingHost(lambda: self.boot_many(2, 1))

    def test_a_host_that_came_free_is_an_alternate_in_a_clique(self):
        self.assertSurviveAFailingHost(lambda: [self.boot(1, SAME_CLIQUE)], clique="rack")

    def test_a_remembered_host_still_gets_its_shared_disk(self):
        hosts = [self.add_host(), self.add_host()]
        shared = self.share_a_disk(hosts, 100)
        for root in map(self.compute_rp_uuids.get, hosts):
            inventories = self._get_provider_inventory(root)
            self.amend(
                root, "inventories", {k: v for k, v in inventories.items() if k != "DISK_GB"}
            )
        self.assertRefused(self.boot(3))
        server = self.boot(2)
        self.assertOnOneGroup(server)
        self.assertIn(shared, self.allocation(server["id"]))

    def test_server_groups_keep_their_policies(self):
        self.flags(shortlist=1, group="nvlink")
        self.flags(max_attempts=1, group="scheduler")
        tight, *_, empty = (self.add_host() for _ in range(3))
        self.occupy(tight, 0, 1, 2, 3, 4)
        for policy, hosts in (("affinity", 1), ("soft-affinity", 1), ("soft-anti-affinity", 2)):
            group = self.server_group(policy)
            first = self.boot(1, group=group, host=empty if hosts == 1 else tight)
            second = self.boot(1, group=group)
            self.assertEachOnOneGroup([first, second])
            self.assertEqual(hosts, len({self.host(first), self.host(second)}), policy)
        apart = self.server_group("anti-affinity")
        self.assertEachOnOneGroup(self.boot_many(3, 1, group=apart))
        self.assertRefused(self.boot(1, group=apart))

    def test_a_job_leaves_a_clique_that_only_looked_big_enough(self):
        small = [self.add_host(clique="small") for _ in range(2)]
        large = [self.add_host(clique="large") for _ in range(3)]
        self.assertRefused(self.boot(3))
        self.occupy(small[0], 0)
        job = self.boot_many(2, 8, SAME_CLIQUE)
        self.assertEachOnOneGroup(job)
        self.assertLess(set(map(self.host, job)), set(large))
        self.assertRefused(self.boot_many(2, 8, SAME_CLIQUE)[0], "in one clique is 1")
