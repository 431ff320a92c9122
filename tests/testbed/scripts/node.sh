#!/bin/bash
# containerd + runc + kubelet with bridge networking. Run inside `sandbox.sh exec`, after
# control-plane.sh. Debian packages: runc containernetworking-plugins iptables.
set -euo pipefail
. "$(dirname "$0")/env.sh"
P=$WORK/pki; mkdir -p "$WORK/cni" "$WORK/pause"

cat >"$WORK/containerd.toml" <<TOML
version = 2
root = "$WORK/containerd"        # must not be on an overlay
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test"
  restrict_oom_score_adj = true  # without CAP_SYS_RESOURCE, oom_score_adj cannot be lowered
  enable_cdi = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$WORK/cni"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]   # RuntimeClass handler: plain runc
    runtime_type = "io.containerd.runc.v2"
TOML
cat >"$WORK/cni/10-test.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.200.0.0/24", "dataDir": "/run/cni-ipam", "routes": [{"dst": "$SVC_IP/32"}]}}]}
JSON
bg containerd containerd --config "$WORK/containerd.toml"
await containerd 30 ctr --connect-timeout 200ms version

gcc -static -Os -o "$WORK/pause/pause" -x c - <<'C'
#include <signal.h>
#include <unistd.h>
static void stop(int s) { _exit(0); }
int main(void) { signal(SIGTERM, stop); signal(SIGINT, stop); signal(SIGCHLD, SIG_IGN); for (;;) pause(); }
C
tar -C "$WORK/pause" -cf "$WORK/pause.tar" pause
"$RECIPES/import-rootfs.sh" "$WORK/pause.tar" localhost/pause:test /pause

cat >"$WORK/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $P/ca.crt}}
cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
nodeStatusUpdateFrequency: 1s                  # a plugin's devices become allocatable sooner
syncFrequency: $SYNC_FREQUENCY
makeIPTablesUtilChains: false
resolvConf: ""
imageGCHighThresholdPercent: 100               # a collected image could not be pulled again
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 2s}   # tests end containers on purpose
evictionHard: {memory.available: 100Mi}
YAML
"$RECIPES/kubelet.sh"
await "node ready" 120 kubectl wait --for=condition=Ready "node/$NODE" --timeout=0

start_gpu_plugin
kubectl apply -f - <<YAML
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: nvidia}
YAML
gpus() { kubectl get node "$NODE" -o json | jq -e '.status.allocatable["nvidia.com/gpu"]'; }
await "gpu allocatable" 30 gpus
