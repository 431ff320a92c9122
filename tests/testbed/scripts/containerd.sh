#!/bin/bash
# Starts containerd again, to read its settings. Containers run on. Run inside `sandbox.sh exec`.
set -euo pipefail
. "$(dirname "$0")/env.sh"
old=$(pid_of containerd)
kill "$old"
await "containerd gone" 30 test ! -e "/proc/$old/exe"
bg containerd containerd --config "$WORK/containerd.toml"
await containerd 30 ctr --connect-timeout 200ms version
