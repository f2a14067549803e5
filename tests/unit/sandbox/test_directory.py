import pathlib

import fixtures
import testtools

from nvlink_sched import exceptions
from nvlink_sched.sandbox import guests, layout


class TestDirectory(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.scratch = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.layout = layout.SandboxFiles(self.scratch / "sandbox")

    def test_someone_elses_directory_is_refused_untouched(self):
        (self.scratch / "etc").mkdir()
        self.scratch.chmod(0o755)
        error = self.assertRaises(exceptions.Error, layout.SandboxFiles(self.scratch).claim)
        self.assertIn("is not empty and is not a sandbox", str(error))
        self.assertEqual(["etc"], [path.name for path in self.scratch.iterdir()])
        self.assertEqual(0o755, self.scratch.stat().st_mode & 0o777)

    def test_a_file_is_refused(self):
        self.layout.root.touch()
        error = self.assertRaises(exceptions.Error, self.layout.claim)
        self.assertIn("cannot use it", str(error))

    def test_removal_keeps_what_a_person_added(self):
        self.layout.claim()
        self.layout.reset()
        (self.layout.root / "notes.txt").write_text("mine")
        self.layout.remove()
        self.assertEqual("mine", (self.layout.root / "notes.txt").read_text())
        self.assertFalse(self.layout.etc.exists())
        self.layout.claim()

    def test_removal_follows_no_link(self):
        self.layout.claim()
        (self.scratch / "kept").mkdir()
        (self.scratch / "kept" / "file").touch()
        self.layout.logs.symlink_to(self.scratch / "kept")
        self.layout.remove()
        self.assertTrue((self.scratch / "kept" / "file").exists())
        self.assertFalse(self.layout.root.exists())

    def test_state_of_another_format(self):
        self.layout.claim()
        for text in ('{"format": 2}', '{"format": 1}', "[]", "3", ""):
            (self.layout.root / "state.json").write_text(text)
            error = self.assertRaises(exceptions.Error, self.layout.load)
            self.assertIn("sandbox down", str(error))

    def test_a_guests_addresses_are_its_host_devices(self):
        xml = """<domain><uuid>u</uuid><devices><hostdev type='pci'>
            <source><address domain='0x0019' bus='0xAB' slot='0x00' function='0x1'/></source>
            <address type='pci' domain='0x0000' bus='0x00' slot='0x05' function='0x0'/>
        </hostdev></devices></domain>"""
        self.assertEqual(("0019:ab:00.1",), guests.addresses(xml))
