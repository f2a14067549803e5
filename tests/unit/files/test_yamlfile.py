import testtools

from nvlink_sched import exceptions
from nvlink_sched.files import yamlfile


class TestYamlFile(testtools.TestCase):
    def test_values_stay_as_written(self):
        fields = yamlfile.parse("```yaml\na: 010\nb: no\nc:\n```\n", "f").fields("ab", "c")
        self.assertEqual({"a": "010", "b": "no"}, {k: v.text() for k, v in fields.items()})
        self.assertEqual((3, False), (fields["b"].line, fields["b"].boolean()))

    def test_refusals(self):
        for text, message in (
            ("a: &x [1]\nb: [*x, *x]\n", "f:2: YAML aliases"),
            ("a: !!python/name:os.getcwd x\n", "f:1: YAML tags"),
            ("a: 1\n---\na: 2\n", "f:3: a second YAML document"),
            ("a:\n\tb: 1\n", "Indent with spaces"),
            ("a: 1\nb: \x07\n", "f:2: not YAML"),
            ("[1]: 2\n", "f:1: a key must be a single value"),
            ("# nothing\n", "f: the file is empty"),
            ("[" * 50, "limit of 20 levels"),
            ("[" * 100_000, "nest"),
            ("- 1\n" * 100_001, "limit of 100000 values"),
        ):
            error = self.assertRaises(exceptions.InputError, yamlfile.parse, text, "f")
            self.assertIn(message, str(error))
