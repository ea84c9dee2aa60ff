apiVersion: v2
name: nri-topology
description: Topology-aware CPU and memory placement for Kubernetes nodes, with kubelet unmodified
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
