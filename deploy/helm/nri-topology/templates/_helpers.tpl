{{/* Objects have fixed names, so a second release cannot put a second plugin on the same nodes. */}}

{{/* Takes the name of a component. */}}
{{- define "nri-topology.selector" -}}
app.kubernetes.io/name: nri-topology
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "nri-topology.labels" -}}
app.kubernetes.io/name: nri-topology
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Ends a list of labels in a pod template. The user's cannot replace those that selectors rely on. */}}
{{- define "nri-topology.podLabels" -}}
{{- $ours := list "app.kubernetes.io/name" "app.kubernetes.io/component" "topology.nri.io/pool" "topology.nri.io/metrics" }}
{{- range $key, $value := .Values.podLabels }}
{{- if has $key $ours }}
{{- fail (print "podLabels cannot set " $key ": the chart's selectors use it") }}
{{- end }}
        {{ quote $key }}: {{ quote $value }}
{{- end }}
{{- end }}

{{- define "nri-topology.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "nri-topology.labels" . | nindent 2 }}
{{- end }}

{{- define "nri-topology.clusterMetadata" -}}
labels:
  {{- include "nri-topology.labels" . | nindent 2 }}
{{- end }}

{{/* Takes the root context, and the names of the binding, the ClusterRole and our service account. */}}
{{- define "nri-topology.clusterRoleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ index . 1 }}
  {{- include "nri-topology.clusterMetadata" (first .) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ index . 2 }}
subjects:
  - kind: ServiceAccount
    name: {{ index . 3 }}
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* Takes the root context and an image's values. */}}
{{- define "nri-topology.image" -}}
{{- $root := index . 0 }}
{{- $image := index . 1 -}}
{{- $tag := $image.tag | default $root.Chart.AppVersion | toString -}}
image: {{ print $image.repository (empty $image.digest | ternary (print ":" $tag) (print "@" $image.digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "nri-topology.env" -}}
- name: NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- range $name, $value := .Values.env }}
- name: {{ $name | quote }}
  value: {{ $value | quote }}
{{- end }}
{{- end }}

{{/* What every pod on the nodes has: it starts before CNI does, whatever the taints. */}}
{{- define "nri-topology.onEveryNode" -}}
hostNetwork: true
priorityClassName: {{ .Values.priorityClassName | quote }}
tolerations:
  {{- toYaml .Values.tolerations | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "nri-topology.onLinuxNodes" -}}
{{ include "nri-topology.onEveryNode" . }}
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector) | nindent 2 }}
{{- with include "nri-topology.poolAffinity" . }}
affinity:
  {{- . | nindent 2 }}
{{- end }}
{{- end }}

{{/* With a surge, the old and the new plugin would both place each container, and its creation would fail. */}}
{{- define "nri-topology.updateStrategy" -}}
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 0
    maxUnavailable: {{ .Values.maxUnavailable }}
{{- end }}

{{- define "nri-topology.commonArgs" -}}
- --listen={{ or .Values.metrics.expose .Values.metrics.serviceMonitor.enabled | ternary "0.0.0.0" "127.0.0.1" }}:{{ .Values.metrics.port }}
- --log-format={{ .Values.log.format }}
- --log-level={{ .Values.log.level }}
{{- end }}

{{- define "nri-topology.probes" -}}
{{- include "nri-topology.probesAt" (list (printf "host: 127.0.0.1, port: %d" (int .Values.metrics.port)) "/readyz") }}
{{- end }}

{{/* Takes the address's fields, and the path that tells readiness. */}}
{{- define "nri-topology.probesAt" -}}
{{- $address := first . -}}
startupProbe:
  httpGet: { {{- $address }}, path: /healthz}
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: { {{- $address }}, path: /healthz}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: { {{- $address }}, path: {{ last . }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/* Takes the root context, whether the container creates or removes a top-level cgroup, and whether it makes partitions. */}}
{{- define "nri-topology.securityContext" -}}
{{- $values := (index . 0).Values -}}
securityContext:
  runAsUser: 0  # the sockets and the cgroup files are root's
  privileged: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if and (index . 1) (ne $values.kubelet.cgroupDriver "systemd") }}
    add: [DAC_OVERRIDE{{ if last . }}, SYS_ADMIN{{ end }}]  # the root of the cgroup tree has no write permission
    {{- else if last . }}
    add: [SYS_ADMIN]
    {{- end }}
  seccompProfile:
    type: RuntimeDefault
  {{- with $values.appArmorProfile }}
  appArmorProfile:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $values.seLinuxOptions }}
  seLinuxOptions:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes the hook's weight, which orders the steps of an uninstall. */}}
{{- define "nri-topology.afterUninstall" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "nri-topology.unprivileged" -}}
securityContext:
  runAsUser: 65534
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault
{{- end }}
