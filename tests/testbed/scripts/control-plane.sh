#!/bin/bash
# etcd + kube-apiserver with RBAC and ServiceAccount tokens. Run inside `sandbox.sh exec`.
# With controller manager and scheduler, and a proxy to the API on the socket $WORK/api.sock.
set -euo pipefail
. "$(dirname "$0")/env.sh"
P=$WORK/pki; mkdir -p "$P"

key() { openssl ecparam -name prime256v1 -genkey -noout -out "$P/$1.key"; }
cert() { # NAME SUBJECT [extra openssl args]
  key "$1"
  openssl req -x509 -new -key "$P/$1.key" -subj "$2" -days 2 -CA "$P/ca.crt" -CAkey "$P/ca.key" \
    -addext basicConstraints=CA:FALSE "${@:3}" -out "$P/$1.crt"
}
kubeconfig() {
  cat >"$WORK/$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
clusters: [{name: t, cluster: {server: "https://127.0.0.1:443", certificate-authority: $P/ca.crt}}]
users: [{name: t, user: {client-certificate: $P/$1.crt, client-key: $P/$1.key}}]
contexts: [{name: t, context: {cluster: t, user: t}}]
current-context: t
YAML
}
if [ ! -e "$P/ca.crt" ]; then
  key ca; key sa
  openssl req -x509 -new -key "$P/ca.key" -subj /CN=test-ca -days 2 -addext keyUsage=keyCertSign -out "$P/ca.crt"
  cert server /CN=server -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:$SVC_IP,DNS:kubernetes.default.svc"
  cert admin /O=system:masters/CN=admin;                kubeconfig admin
  cert kubelet "/O=system:nodes/CN=system:node:$NODE";  kubeconfig kubelet
fi

bg etcd etcd --unsafe-no-fsync --data-dir "$WORK/etcd" \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
  --listen-peer-urls http://127.0.0.1:2380
await etcd 30 curl -sf http://127.0.0.1:2379/health

bg apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 \
  --secure-port 443 --advertise-address "$NODE_IP" --service-cluster-ip-range 10.96.0.0/24 \
  --tls-cert-file "$P/server.crt" --tls-private-key-file "$P/server.key" --client-ca-file "$P/ca.crt" \
  --authorization-mode Node,RBAC --allow-privileged \
  --service-account-issuer https://kubernetes.default.svc \
  --service-account-key-file "$P/sa.key" --service-account-signing-key-file "$P/sa.key" \
  --kubelet-client-certificate "$P/admin.crt" --kubelet-client-key "$P/admin.key" \
  --kubelet-preferred-address-types InternalIP --enable-aggregator-routing $GATES
await apiserver 120 curl -sf --cacert "$P/ca.crt" https://127.0.0.1/readyz

bg controllers kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
  --use-service-account-credentials --service-account-private-key-file "$P/sa.key" --root-ca-file "$P/ca.crt" $GATES
bg scheduler kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 $GATES
bg proxy kubectl proxy --unix-socket "$WORK/api.sock"
await controllers 120 kubectl get configmap/kube-root-ca.crt serviceaccount/default
await proxy 30 test -S "$WORK/api.sock"
