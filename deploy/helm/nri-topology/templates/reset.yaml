{{- if .Values.reset.enabled }}
{{- include "nri-topology.forEachPool" (list . "nri-topology.reset") }}
{{- end }}

{{- define "nri-topology.reset" }}
---
# Runs `reset` once on each node. A pod is ready when its node is done.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nri-topology-reset{{ .Suffix }}
  {{- include "nri-topology.metadata" . | nindent 2 }}
  {{- include "nri-topology.afterUninstall" 0 | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nri-topology.poolSelector" (list . "reset") | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        {{- include "nri-topology.poolSelector" (list . "reset") | nindent 8 }}
        {{- include "nri-topology.podLabels" . }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      {{- include "nri-topology.onLinuxNodes" . | nindent 6 }}
      initContainers:
        - name: reset
          {{- include "nri-topology.image" (list . .Values.image) | nindent 10 }}
          # `helm template` prints hooks too, so this pod may run beside the plugin. It then waits.
          command:
            - sh
            - -c
            - |
              [ -e /release/config.yaml ] && echo "Waiting: nri-topology is still installed."
              while [ -e /release/config.yaml ]; do sleep 5; done
              exec nri-topology "$@"
            - sh
          args: [reset, --host-root=/host, --wait=60]
          env:
            {{- include "nri-topology.hostEnv" . | nindent 12 }}
          {{- include "nri-topology.securityContext" (list . true false) | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: release, mountPath: /release, readOnly: true}
            {{- include "nri-topology.hostMounts" . | trim | nindent 12 }}
      containers:
        - name: done
          {{- include "nri-topology.image" (list . .Values.image) | nindent 10 }}
          command: [sleep, infinity]
          {{- include "nri-topology.unprivileged" . | nindent 10 }}
      volumes:
        - name: release  # empty once the release is gone
          configMap: {name: nri-topology, optional: true}
        {{- include "nri-topology.hostVolumes" . | trim | nindent 8 }}
{{- end }}
