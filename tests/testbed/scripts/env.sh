# Sourced by the other scripts. Set WORK (scratch dir; keep it short, unix sockets live in it) and
# K8S_BIN (dir with etcd, kube-*, kubelet, kubectl, helm).
: "${WORK:?set WORK}" "${K8S_BIN:?set K8S_BIN}"
RECIPES=${BASH_SOURCE[0]%/*}
[[ $RECIPES = /* ]] || RECIPES=$PWD/$RECIPES
export PATH="$K8S_BIN:$PATH" KUBECONFIG="$WORK/admin.kubeconfig" KUBECACHEDIR="$WORK/kubecache"
export GOGC=400  # the Go programs then spend less time on collecting garbage
export HELM_CACHE_HOME="$WORK/helm" HELM_CONFIG_HOME="$WORK/helm" HELM_DATA_HOME="$WORK/helm"
NODE=${NODE:-node1}
NODE_IP=10.200.0.1   # address of the sandbox's own bridge; exists only in its network namespace
SVC_IP=10.96.0.1     # ClusterIP of the "kubernetes" Service; put on the sandbox's loopback
GATES=--feature-gates=DRAConsumableCapacity=true
[ -d "$WORK/pid" ] || mkdir -p "$WORK/log" "$WORK/pid"

# A pid file can outlive its process, and the pid then be a stranger's. So each has the boot and
# the start time beside it.
started() {
  local stat boot fields
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null && read -r boot </proc/sys/kernel/random/boot_id || return 1
  read -ra fields <<<"${stat##*) }"; echo "$boot ${fields[19]}"
}
# remember NAME PID
remember() { started "$2" >"$WORK/pid/$1.started" || true; echo "$2" >"$WORK/pid/$1"; }
# pid_of NAME: print its pid, or fail if that process has ended.
pid_of() {
  local pid was now
  read -r pid <"$WORK/pid/$1" && read -r was <"$WORK/pid/$1.started" && now=$(started "$pid") && [ "$now" = "$was" ] && echo "$pid" && return
  echo "$1 is not running: its pid file is missing or stale" >&2; return 1
}
# bg NAME CMD...: run detached, with a log and a pid file.
bg() { local n=$1; shift; setsid "$@" >"$WORK/log/$n.log" 2>&1 </dev/null & remember "$n" $!; }
# await LABEL SECONDS CMD...: poll until CMD succeeds and print how long that took.
await() {
  local label=$1 end=$((SECONDS + $2)) t0=${EPOCHREALTIME/./}; shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { echo "TIMEOUT: $label" >&2; return 1; }
    sleep 0.1
  done
  echo "$label: $(((${EPOCHREALTIME/./} - t0) / 1000)) ms"
}
# start_gpu_plugin: offer the GPUs in $WORK/driver as nvidia.com/gpu. Set TEST_PYTHON.
start_gpu_plugin() { bg gpu-plugin env -C "$RECIPES/../../.." "$TEST_PYTHON" -m tests.testbed.gpu_plugin "$WORK/driver"; }
