#!/bin/bash
# static-pod.sh PAUSE-IMAGE.tar, nested in `sandbox.sh exec` on pure cgroup v2: run a kubelet as
# node.sh does but without an API server, and print the memory limit of its one pod's container.
set -euo pipefail
. "$(dirname "$0")/env.sh"
mkdir -p "$WORK/manifests"
cat >"$WORK/containerd.toml" <<TOML
version = 2
root = "$WORK/containerd"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test"
  restrict_oom_score_adj = true
  disable_apparmor = true
TOML
cat >"$WORK/manifests/pod.yaml" <<YAML
apiVersion: v1
kind: Pod
metadata: {name: limited}
spec:
  hostNetwork: true
  containers: [{name: main, image: "localhost/pause:test", resources: {limits: {memory: 64Mi}}}]
YAML
cat >"$WORK/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: $WORK/manifests
enableServer: false
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
evictionHard: {memory.available: 100Mi}
YAML
bg containerd containerd --config "$WORK/containerd.toml"
await containerd 120 ctr --connect-timeout 1s version
ctr -n k8s.io images import "$1"
bg kubelet kubelet --config "$WORK/kubelet.yaml" --hostname-override "$NODE" --node-ip "$NODE_IP"
limited() { grep -hvx max /sys/fs/cgroup/kubepods/burstable/pod*/*/memory.max; }
await pod 240 limited || { tail "$WORK/log/kubelet.log"; exit 1; }
limited
