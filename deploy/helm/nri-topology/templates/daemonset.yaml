{{- include "nri-topology.forEachPool" (list . "nri-topology.plugin") }}

{{- define "nri-topology.plugin" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nri-topology{{ .Suffix }}
  {{- include "nri-topology.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nri-topology.poolSelector" (list . "plugin") | nindent 6 }}
  {{- include "nri-topology.updateStrategy" . | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "nri-topology.poolSelector" (list . "plugin") | nindent 8 }}
        {{- include "nri-topology.podLabels" . }}
        topology.nri.io/metrics: "true"
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: nri-topology
      terminationGracePeriodSeconds: 60  # time to release a node that has left
      hostPID: {{ .Values.hostPID }}
      {{- include "nri-topology.onLinuxNodes" . | nindent 6 }}
      containers:
        - name: plugin
          {{- include "nri-topology.image" (list . .Values.image) | nindent 10 }}
          args:
            - run
            {{- include "nri-topology.commonArgs" . | nindent 12 }}
          env:
            {{- include "nri-topology.hostEnv" . | nindent 12 }}
            - {name: NRI_TOPOLOGY_CONFIG, value: /etc/nri-topology/config.yaml}
            # With this, a plugin that is stopped checks whether its node has left the DaemonSet.
            - name: NRI_TOPOLOGY_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            {{- include "nri-topology.env" . | nindent 12 }}
          {{- if .Values.pools }}
          # On a node that changes pool, the scheduler holds the new plugin until the old one has left this port.
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}, hostPort: {{ .Values.metrics.port }}}
          {{- end }}
          {{- include "nri-topology.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "nri-topology.securityContext" (list . (dig "platform" "pods" list .Values.config) .Values.quiet.enabled) | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nri-topology, readOnly: true}
            {{- include "nri-topology.hostMounts" . | trim | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: nri-topology{{ .Suffix }}}
        {{- include "nri-topology.hostVolumes" . | trim | nindent 8 }}
{{- end }}
