{{- $metrics := .Values.metrics }}
{{- if $metrics.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: nri-topology
  {{- include "nri-topology.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a plugin that has lost its runtime is the one to hear from
  selector:
    app.kubernetes.io/name: nri-topology
    topology.nri.io/metrics: "true"
  ports:
    - {name: metrics, port: {{ $metrics.port }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: nri-topology
  {{- include "nri-topology.metadata" . | nindent 2 }}
    {{- with $metrics.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nri-topology
  endpoints:
    - port: metrics
      interval: {{ $metrics.serviceMonitor.interval }}
      honorLabels: true  # a metric's `namespace` and `pod` are a workload's, not the plugin's
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if $metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: nri-topology
  {{- include "nri-topology.metadata" . | nindent 2 }}
    {{- with $metrics.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nri-topology-dashboard
  {{- include "nri-topology.metadata" . | nindent 2 }}
    {{- with $metrics.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  nri-topology.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
