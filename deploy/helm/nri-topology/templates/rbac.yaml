{{- include "nri-topology.completeValues" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nri-topology
  {{- include "nri-topology.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
rules:
  # `list` finds our last Event after a restart, so that it is not posted again.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, list]
  {{- if .Values.readPods }}
  # Each plugin watches its own node's pods, for their true size.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
  # kubelet's settings, and its address. Never nodes/proxy, which can run commands in any container.
  # The Node's labels also tell a stopping plugin whether its node has left the DaemonSet.
  - apiGroups: [""]
    resources: [nodes, nodes/configz]
    verbs: [get]
  # For the NUMA nodes of devices that pods claim through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # Only for `namespaceLabels` in `profiles` and `platform.pods`.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Only for `nodeResourceTopology`.
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [create, patch, delete]
---
{{ include "nri-topology.clusterRoleBinding" (list . "nri-topology" "nri-topology" "nri-topology") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nri-topology
  {{- include "nri-topology.metadata" . | nindent 2 }}
rules:
  # A stopping plugin releases its node if none of our DaemonSets selects it any more.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nri-topology
  {{- include "nri-topology.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nri-topology
subjects:
  - kind: ServiceAccount
    name: nri-topology
    namespace: {{ .Release.Namespace | quote }}
