import re

import fixtures
import requests

from nvlink_sched.cloud import connection, limits
from tests.unit.cli import mock_cloud

LOGIN = "http://east.invalid/v3/auth/tokens"
ASK_A_CLOUD = (
    *(
        "audit",
        "availability",
        "capacity",
        "defrag --for f",
        "doctor",
        "explain f",
        "server show s",
        "metrics",
        "usage",
    ),
    *("flavor find", "flavor list", "flavor publish", "launch j --gpus 1 --image i"),
    *("host list", "host show h", "host drain h", "gpu cordon h 0000:18:00.0"),
    *("quota show", "quota set --default h100=1"),
)


class TestOneLine(mock_cloud.TestCase):
    def assertOneLine(self, words, line="flavor list", **how):
        result = self.cli(line, **how)
        self.assertEqual((2, ""), result[:2])
        self.assertEqual(1, len(result.err.splitlines()), f"{line}: {result.err}")
        self.assertIn(words, result.err, line)
        return result.err

    def test_no_credentials(self):
        self.add_cloud(auth_url=None)
        for line in ASK_A_CLOUD:
            self.assertOneLine("No credentials", line)
        self.assertOneLine("Cloud west was not found", cloud="west")

    def test_a_broken_clouds_yaml_is_named_but_not_quoted(self):
        self.path.write_text("clouds:\n  east:\n    password: s3cret: x\n")
        result = self.cli("flavor list")
        self.assertEqual(2, result.code)
        self.assertIn(str(self.path), result.err)
        self.assertNotIn("s3cret", result.err)

    def test_every_command_says_why_it_could_not_log_in(self):
        self.add_cloud()
        for answer, words in (
            ({"status_code": 401}, "the token has expired"),
            ({"exc": requests.ConnectionError}, "Cannot reach http://east.invalid"),
        ):
            self.http.post(LOGIN, **answer)
            for line in ASK_A_CLOUD:
                self.assertOneLine(words, line)

    def test_unreachable(self):
        nova = self.add_cloud()
        self.http.get(re.compile(re.escape(nova)), exc=requests.ConnectionError)
        self.assertOneLine("Cannot reach http://one.east.invalid")
        for error, words in (
            (requests.ConnectionError, "no connection"),
            (requests.ConnectTimeout, "timed out"),
            (requests.exceptions.SSLError, "TLS failed"),
        ):
            self.http.post(LOGIN, exc=error)
            self.assertIn(words, self.assertOneLine("Cannot reach http://east.invalid"))

    def test_what_nova_answers(self):
        nova = self.add_cloud()
        for status, message, words in (
            (401, "Authentication required", "the token has expired"),
            (403, "Policy doesn't allow x to be performed.", "needs an administrator's"),
            (406, "Version 2.87 is not supported by the API.", "too old"),
            (500, "a\nb" * 900, "answered HTTP 500: a ba b"),
        ):
            body = {"fault": {"message": message}}
            headers = {"Content-Type": "application/json"}
            self.http.get(f"{nova}/flavors/detail", status_code=status, json=body, headers=headers)
            self.assertLess(len(self.assertOneLine(words)), 600)

    def test_too_old_a_microversion(self):
        self.add_cloud(newest="2.60")
        for line in ("flavor list", "flavor find", "flavor publish", "usage", "quota show"):
            self.assertOneLine("offers microversion 2.60", line)

    def test_an_error_that_nobody_foresaw_is_not_a_finding(self):
        self.http.get(self.add_cloud() + "/flavors/detail", json={})
        self.assertOneLine("KeyError; --debug shows where")

    def test_nova_33_does_not_count_gpus(self):
        nova = self.add_cloud(newest="2.103")
        self.useFixture(fixtures.MockPatch("openstack.connection.Connection.identity"))
        unset = dict.fromkeys(
            ("instances", "cores", "ram", "key_pairs", "metadata_items", "server_group_members"), 0
        )
        self.http.get(f"{nova}/os-quota-sets/a1/defaults", json={"quota_set": unset})
        self.useFixture(fixtures.EnvironmentVariable("OS_CLIENT_CONFIG_FILE", str(self.path)))
        (reason,) = limits.Limits(connection.connect("east")).why_ignored()
        self.assertIn("only from Nova 34", reason)


class TestSeveralClouds(mock_cloud.TestCase):
    def labels(self, options, **how):
        result = self.cli(f"flavor find -f json {options}", **how)
        self.assertEqual(0, result.code, result.err)
        return [row["cloud"] for row in result.rows], result.err

    def test_regions(self):
        self.add_cloud("east", regions=("one", "two"))
        self.add_cloud("west", regions=("one", "two"))
        self.assertEqual(["two", "one"], self.labels("--region two,one")[0])
        found = self.labels("--cloud east,west:two --region one --cloud east")[0]
        self.assertEqual(["east:one", "west:two"], found)
        asked = {request.hostname for request in self.http.request_history[-12:]}
        self.assertIn("two.west.invalid", asked)

    def test_one_that_fails_does_not_stop_the_rest(self):
        self.add_cloud("east")
        self.http.get(self.add_cloud("west") + "/flavors/detail", text="<html>Log in</html>")
        found, said = self.labels("--cloud nowhere,west,east")
        self.assertEqual(["east"], found)
        self.assertIn("Left out nowhere: Cloud nowhere was not found", said)
        self.assertIn("Left out west: An API did not answer", said)
        self.assertEqual(2, self.cli("flavor find --cloud nowhere,west").code)

    def test_os_password_goes_only_to_its_own_cloud(self):
        self.add_cloud("east", password=None)
        self.add_cloud("west", password=None)
        found, said = self.labels("--cloud east,west", OS_PASSWORD="for-east")
        self.assertEqual(["east"], found)
        self.assertIn("Left out west: No password", said)
        told = {r.hostname for r in self.http.request_history if "for-east" in (r.text or "")}
        self.assertEqual({"east.invalid"}, told)
