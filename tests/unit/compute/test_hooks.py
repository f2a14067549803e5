import types

import testtools

from nvlink_sched.compute import hooks


class Hooks(testtools.TestCase):
    def test_a_changed_argument_counts_for_one_call(self):
        nova = types.SimpleNamespace(claim=lambda server, limits=None: (server, limits))

        def try_twice(call, server):
            return call(server=f"other than {server}", limits=1), call()

        hooks.install([hooks.Hook(nova, "claim", try_twice)])
        self.assertEqual((("other than a", 1), ("a", None)), nova.claim("a"))
