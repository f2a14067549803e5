---
upgrade:
  - |
    Internal modules have moved or been renamed, and their old import paths are gone. A program that
    imports ``nvlink_sched`` must use only the names under "Python interface" in
    ``docs/reference.md``, which are where they were. Upgrade with ``pip install``, and not by
    replacing files, so that the commands' entry points are written anew.
