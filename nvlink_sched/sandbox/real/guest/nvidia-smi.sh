#!/bin/sh
# A stand-in that replays what the sandbox gave this guest's emulated GPUs.
recording="/run/stand-ins/nvidia-smi${*:+ $*}"
[ ! -f "$recording" ] || exec cat "$recording"
echo "This stand-in has no output for: nvidia-smi $*"
exit 9
