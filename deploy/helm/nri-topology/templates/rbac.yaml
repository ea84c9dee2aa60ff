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
  labels:
    {{- include "nri-topology.labels" . | nindent 4 }}
rules:
  # `list` finds our last Event after a restart, so that it is not posted again.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, list]
  {{- if dig "readPods" true .Values.AsMap }}
  # Each plugin watches its own node's pods, for their true size.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
  # For the NUMA nodes of devices that pods claim through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
  # Only for `namespaceLabels` in `platform.pods`.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Only for `nodeResourceTopology`.
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nri-topology
  labels:
    {{- include "nri-topology.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nri-topology
subjects:
  - kind: ServiceAccount
    name: nri-topology
    namespace: {{ .Release.Namespace | quote }}
