{{- define "nri-topology.resetName" }} nri-topology-reset{{ .Suffix }}{{ end }}
{{- if .Values.reset.enabled }}
{{- $daemonSets := include "nri-topology.forEachPool" (list . "nri-topology.resetName") | trim | splitList " " -}}
# Helm waits for a Job but not for a DaemonSet, so this Job waits for those that reset the nodes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nri-topology-reset
  {{- include "nri-topology.metadata" . | nindent 2 }}
  {{- include "nri-topology.afterUninstall" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nri-topology-reset
  {{- include "nri-topology.metadata" . | nindent 2 }}
  {{- include "nri-topology.afterUninstall" 0 | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ join ", " $daemonSets }}]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nri-topology]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nri-topology-reset
  {{- include "nri-topology.metadata" . | nindent 2 }}
  {{- include "nri-topology.afterUninstall" 0 | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nri-topology-reset
subjects:
  - kind: ServiceAccount
    name: nri-topology-reset
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nri-topology-reset-wait
  {{- include "nri-topology.metadata" . | nindent 2 }}
  {{- include "nri-topology.afterUninstall" 1 | nindent 2 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ add .Values.reset.timeoutSeconds 60 }}
  ttlSecondsAfterFinished: 3600  # time to read the log if it fails
  template:
    metadata:
      labels:
        {{- include "nri-topology.selector" "reset-wait" | nindent 8 }}
        {{- include "nri-topology.podLabels" . }}
    spec:
      serviceAccountName: nri-topology-reset
      restartPolicy: Never
      hostNetwork: true
      nodeSelector:
        {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector) | nindent 8 }}
      tolerations:
        - {operator: Exists, effect: NoSchedule}  # not NoExecute, which marks a node that is down
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: wait
          {{- include "nri-topology.image" (list . .Values.image) | nindent 10 }}
          command:
            - python3
            - -c
            - |
              {{- .Files.Get "files/wait_for_reset.py" | nindent 14 }}
            - {{ .Values.reset.timeoutSeconds | int | quote }}
            {{- toYaml $daemonSets | nindent 12 }}
          env:
            {{- include "nri-topology.env" . | nindent 12 }}
          {{- include "nri-topology.unprivileged" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
