"""A file that is replaced can still be read by those who could read it."""

import errno
import os
import stat
import struct

import fixtures

from nvlink_sched import exceptions
from nvlink_sched.files import atomic
from tests.unit.topology import base

HGX = base.EXAMPLES / "hgx-h100.yaml"
USER, GROUP = 4321, 8765


def access(path):
    found = path.stat()
    return found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)


class TestOwners(base.TestCase):
    def owned(self, path, user, group, mode):
        try:
            os.chown(path, user, group)
        except OSError:
            self.skipTest("Only root can give a file away.")
        path.chmod(mode)
        return path

    def as_a_member_of(self, *groups):
        """From here on, a file cannot get another owner, or any group but these."""
        chown = os.fchown

        def unprivileged(descriptor, user, group):
            if user not in (-1, os.geteuid()) or group not in (-1, *groups):
                raise PermissionError(errno.EPERM, "Operation not permitted")
            chown(descriptor, user, group)

        self.useFixture(fixtures.MockPatchObject(os, "fchown", unprivileged))

    def test_a_rendered_file_stays_readable_for_nova(self):
        path = self.owned(self.save("", "nvlink.conf"), 0, GROUP, 0o640)
        self.command("render", HGX, "-o", path)
        self.assertIn("NVLinkFilter", path.read_text())
        self.assertEqual((0, GROUP, 0o640), access(path))

    def test_an_edited_topology_stays_its_owners_behind_a_link(self):
        path = self.owned(self.save(HGX.read_text()), USER, GROUP, 0o600)
        link = self.folder / "link.yaml"
        link.symlink_to(path)
        self.command("remove", link, "hgx-2", "--apply")
        self.assertNotIn("hgx-2", path.read_text())
        self.assertEqual((USER, GROUP, 0o600), access(path))

    def test_a_given_mode_leaves_the_owner(self):
        path = self.owned(self.save("old"), USER, GROUP, 0o644)
        atomic.write(path, "new", 0o600)
        self.assertEqual((USER, GROUP, 0o600), access(path))

    def test_a_strangers_file_in_a_public_folder_does_not_give_them_the_text(self):
        path = self.owned(self.save("old"), USER, GROUP, 0o666)
        self.folder.chmod(0o1777)
        atomic.write(path, "secret", 0o600)
        self.assertEqual((os.geteuid(), os.getegid(), 0o600), access(path))

    def test_a_member_of_the_group_keeps_the_group(self):
        path = self.owned(self.save("old"), USER, GROUP, 0o660)
        self.as_a_member_of(GROUP)
        atomic.write(path, "new")
        self.assertEqual((os.geteuid(), GROUP, 0o660), access(path))

    def test_no_file_is_replaced_if_one_would_lose_its_readers(self):
        public = self.owned(self.save("old"), USER, GROUP, 0o644)
        private = self.owned(self.save("old"), USER, GROUP, 0o640)
        self.as_a_member_of()
        texts = {str(public): "new", str(private): "new"}
        error = self.assertRaises(exceptions.Error, atomic.write_all, texts)
        self.assertIn(f"{private}: cannot write: it would lose its owner and group", str(error))
        self.assertEqual(["old", "old"], [path.read_text() for path in self.folder.iterdir()])
        atomic.write(public, "new")
        self.assertEqual("new", public.read_text())

    def test_an_access_control_list_is_kept(self):
        path, name, nobody = self.save("old"), "system.posix_acl_access", 0xFFFFFFFF
        # The kernel's form of user::rw-, user:USER:r--, group::---, mask::r-- and other::---.
        rows = ((1, 6, nobody), (2, 4, USER), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody))
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *row) for row in rows)
        try:
            os.setxattr(path, name, acl)
        except (AttributeError, OSError):
            self.skipTest("This file system has no access control lists.")
        atomic.write(path, "new")
        self.assertEqual(("new", acl), (path.read_text(), os.getxattr(path, name)))
