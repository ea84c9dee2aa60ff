#!/bin/sh
# Runs a cache-bound Burstable service on one node, without locality and with it, and prints each replica's figures.
set -eu
[ $# -eq 1 ] || { echo "usage: $0 NODE" >&2; exit 2; }
node=$1 here=$(dirname "$0") name=workload-service

kubectl get node "$node" >/dev/null
kubectl create configmap $name --from-file="$here/service.c" >/dev/null
trap 'kubectl delete --ignore-not-found job/$name configmap/$name >/dev/null' EXIT
trap 'exit 130' INT TERM

for locality in none auto; do
  echo "locality: $locality"
  sed -e "s/nodeName: NODE/nodeName: \"$node\"/" -e "s/nri.io: auto/nri.io: $locality/" "$here/service.yaml" |
    kubectl create -f - >/dev/null
  kubectl wait --for=condition=complete --timeout=10m job/$name >/dev/null
  kubectl logs -l job-name=$name
  kubectl delete --cascade=foreground job/$name >/dev/null
done
echo "If both runs were allowed as many CPUs, locality did not act: see 'nri-topology status' on $node."
