import threading
import time
import uuid

import fixtures
import testtools

from nvlink_sched.scheduler.placement import claim_lock


class Turns(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.model, self.events = str(uuid.uuid4()), []

    def patience(self, seconds):
        self.useFixture(fixtures.MockPatchObject(claim_lock, "PATIENCE_S", seconds))

    def start(self, work):
        def in_turn():
            with claim_lock.held(self.model):
                work()

        thread = threading.Thread(target=in_turn, daemon=True)
        thread.start()
        return thread

    def finish(self, thread):
        thread.join(60)
        self.assertFalse(thread.is_alive())

    def until_waiting(self, count):
        while len(claim_lock._locks[self.model]._waiting) < count:
            time.sleep(0.001)

    def test_requests_go_in_the_order_of_arrival(self):
        self.patience(600)
        threads = []
        with claim_lock.held(self.model):
            for number in range(5):
                threads.append(self.start(lambda number=number: self.events.append(number)))
                self.until_waiting(number + 1)
            self.events.append("first")
        for thread in threads:
            self.finish(thread)
        self.assertEqual(["first", 0, 1, 2, 3, 4], self.events)

    def test_any_number_of_stalled_requests_are_passed(self):
        self.patience(0.2)
        over = threading.Event()
        self.addCleanup(over.set)
        for _ in range(400):
            self.start(over.wait)
        self.finish(self.start(lambda: self.events.append("went")))
        self.assertEqual(["went"], self.events)

    def test_a_request_that_was_passed_waits_for_the_one_that_passed_it(self):
        self.patience(0.01)
        inside = threading.Event()

        def passer():
            claim_lock._locks[self.model]._patience = 600
            inside.set()
            self.until_waiting(1)
            self.events.append("passer")

        with claim_lock.held(self.model):
            thread = self.start(passer)
            self.assertTrue(inside.wait(60))
            claim_lock.reacquire()
            self.events.append("stalled")
        self.finish(thread)
        self.assertEqual(["passer", "stalled"], self.events)
