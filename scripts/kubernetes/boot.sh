#!/usr/bin/env bash
# Start Kubernetes in the namespaces that isolate.sh prepared, create the file `ready`, and keep running.
set -euo pipefail

(($$ == 1)) || { echo "This would change the host. Run scripts/with_cluster.sh instead." >&2; exit 1; }

settings=$(dirname "$0")
node_address=10.99.0.1
# Pods look for the API server at this address. Assigning it to the node itself makes kube-proxy unnecessary.
service_address=10.96.0.1
export KUBECONFIG=$PWD/kubeconfig

start() {
    "$@" >"logs/$1" 2>&1 &
}

wait_for() {
    local deadline=$((SECONDS + 180))
    until "$@" >logs/waiting 2>&1; do
        ((SECONDS < deadline)) || { echo "Gave up waiting for: $*" >&2; exit 1; }
        sleep 0.5
    done
}

create_network() {
    ip link set lo up
    ip link add node type veth peer name node-peer
    ip address add "$node_address/32" dev node
    ip address add "$service_address/32" dev node
    ip link set node up
    ip link set node-peer up
}

create_credentials() {
    local token
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >tokens.csv
    openssl genrsa -out accounts.key 2048
    cat >kubeconfig <<EOF
apiVersion: v1
kind: Config
current-context: sandyard-test
contexts: [{name: sandyard-test, context: {cluster: node, user: admin}}]
clusters: [{name: node, cluster: {server: "https://$node_address", certificate-authority: "$PWD/certs/apiserver.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
EOF
}

# Each pod needs a "pause" container that only holds its namespaces. `catatonit -P` is a static program for that.
create_pause_image() {
    mkdir pause
    tar --create --file pause/layer.tar --directory "$TOOLS/debian/usr/bin" --dereference catatonit
    cat >pause/config.json <<EOF
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "config": {"Entrypoint": ["/catatonit", "-P"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum pause/layer.tar | cut -d ' ' -f 1)"]}}
EOF
    echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:1"], "Layers": ["layer.tar"]}]' >pause/manifest.json
    tar --create --file pause.tar --directory pause manifest.json config.json layer.tar
}

create_network
create_credentials
create_pause_image
mkdir /run/cni-settings
cp "$settings/pods.conflist" /run/cni-settings
ln -s "$TOOLS/debian/usr/lib/cni" /run/cni-plugins

start containerd --config "$settings/containerd.toml"
start etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --secure-port 443 \
    --advertise-address "$node_address" --service-cluster-ip-range "${service_address%.1}.0/24" \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer https://kubernetes.default.svc --token-auth-file tokens.csv \
    --authorization-mode RBAC --kubelet-preferred-address-types InternalIP

wait_for ctr version
for image in pause sandyard-python sandyard-server; do
    ctr --namespace k8s.io images import "$image.tar"
done
# By default Kubernetes always pulls an image tagged `latest`, but uses its local copy for any other tag.
for image in sandyard-python sandyard-server; do
    ctr --namespace k8s.io images tag "docker.io/library/$image:latest" "localhost/$image:test"
done

wait_for kubectl get --raw /readyz
start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --service-account-private-key-file accounts.key --root-ca-file certs/apiserver.crt \
    --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
start kubelet --config "$settings/kubelet.yaml" --kubeconfig kubeconfig --node-ip "$node_address"

kubectl apply --filename "$settings/../../deploy/kubernetes.yaml"
# Root needs a writable root file system, which the manifest's namespace forbids.
kubectl create namespace sandyard-root
kubectl label namespace sandyard-root pod-security.kubernetes.io/enforce=baseline
for namespace in sandyard sandyard-root; do
    wait_for kubectl get serviceaccount default --namespace "$namespace"
done
wait_for kubectl wait --for condition=Ready node/sandyard-node
touch ready
wait
