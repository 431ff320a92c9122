#!/bin/bash
# Does to the node what a reboot does: every container ends, and /run is empty. The control plane
# stays, as if it were elsewhere. Run inside `sandbox.sh exec`.
set -euo pipefail
. "$(dirname "$0")/env.sh"
doomed="$(pid_of kubelet) $(pid_of containerd) $(pid_of gpu-plugin)"
for first in /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/init.pid; do
  doomed+=" $(ps -o ppid= -p "$(cat "$first")" || true)"    # its shim
done
kill -KILL $doomed 2>/dev/null || true
no_containers() {
  local left; left=$(find /sys/fs/cgroup/pids/kubepods -name cgroup.procs -exec cat {} +)
  [ -z "$left" ] || { kill -KILL $left; return 1; }
}
await "containers gone" 30 no_containers
# The kubelet would wait for a pod's old cgroups to go.
find /sys/fs/cgroup/*/kubepods -mindepth 1 -depth -type d -path '*/kubepods*/pod*' -delete 2>/dev/null || true
rm "$WORK/pid/kubelet"
findmnt -rno TARGET | grep -E '^(/run/|/var/lib/kubelet/pods/)' | sort -r | xargs -r umount --lazy || true
find /run -mindepth 1 -delete
bg containerd containerd --config "$WORK/containerd.toml"
await containerd 30 ctr --connect-timeout 200ms version
"$RECIPES/kubelet.sh"
# NVIDIA's device plugin runs in a pod, so it comes only after the kubelet has admitted its pods.
await "pods admitted" 120 sh -c 'ctr -n k8s.io tasks list -q | grep -q .'
start_gpu_plugin
