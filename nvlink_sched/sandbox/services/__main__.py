"""Run one service in an interpreter of its own."""

import sys

from nvlink_sched.sandbox import services

services.preload(sys.argv[1])
services.run(sys.argv[1])
