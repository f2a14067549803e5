"""Direct launches avoid hosts that have a maintenance window, while they can."""

from nvlink_sched.model import windows
from tests.functional import test_cliques


class Windows(test_cliques.Case):
    def plan(self, host, start):
        self.add_traits(host, *windows.Window("fw", start, start + 60).traits)

    def test_a_host_with_a_window_is_the_last_resort_and_the_latest_goes_first(self):
        soon, later, never = (self.add_host() for _ in range(3))
        self.occupy(soon, 4)
        self.plan(soon, 2_000_000_000)
        self.plan(later, 2_100_000_000)
        servers = [self.boot(4) for _ in range(5)]
        self.assertEachOnOneGroup(servers)
        self.assertEqual([never, never, later, later, soon], list(map(self.host, servers)))

    def test_a_job_takes_the_tightest_clique_only_if_that_has_no_window(self):
        self.racks(tight=2, roomy=3)
        self.plan(next(host for host, name in self.clique.items() if name == "tight"), 2 * 10**9)
        self.assertInClique("roomy", self.boot_many(2, "gb200:4", test_cliques.SAME))
        self.assertInClique("tight", self.boot_many(2, "gb200:4", test_cliques.SAME))
