{{- include "nri-topology.completeValues" . }}
{{- if .Values.scheduler.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
{{- /* The cluster's own roles for a scheduler, which change with its version as kube-scheduler's needs do. */}}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
{{ include "nri-topology.clusterRoleBinding" (list $ (print "nri-topology-as-" .) (print "system:" .) "nri-topology-scheduler") }}
{{- end }}
---
# What the extender needs beyond those.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
rules:
  - apiGroups: [topology.nri.io]
    resources: [nodeplacements]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  {{- if .Values.scheduler.evictAfter }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
---
{{ include "nri-topology.clusterRoleBinding" (list . "nri-topology-scheduler" "nri-topology-scheduler" "nri-topology-scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
rules:
  # For leader election. RBAC cannot narrow `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [nri-topology-scheduler]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nri-topology-scheduler
subjects:
  - kind: ServiceAccount
    name: nri-topology-scheduler
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
