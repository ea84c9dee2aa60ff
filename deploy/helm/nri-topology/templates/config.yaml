{{- include "nri-topology.forEachPool" (list . "nri-topology.config") }}

{{- define "nri-topology.config" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nri-topology{{ .Suffix }}
  {{- include "nri-topology.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
{{- end }}
