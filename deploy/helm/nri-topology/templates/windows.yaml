{{- if .Values.windows.enabled -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nri-topology-windows
  {{- include "nri-topology.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nri-topology.selector" "windows" | nindent 6 }}
  {{- include "nri-topology.updateStrategy" . | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "nri-topology.selector" "windows" | nindent 8 }}
        {{- include "nri-topology.podLabels" . }}
        topology.nri.io/metrics: "true"
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: nri-topology
      {{- include "nri-topology.onEveryNode" . | nindent 6 }}
      nodeSelector:
        {{- toYaml (merge (dict "kubernetes.io/os" "windows") .Values.windows.nodeSelector) | nindent 8 }}
      securityContext:
        windowsOptions:
          hostProcess: true
          runAsUserName: NT AUTHORITY\SYSTEM  # no one else can open a container's job object
      containers:
        - name: plugin
          {{- include "nri-topology.image" (list . .Values.windows.image) | nindent 10 }}
          command: ["%CONTAINER_SANDBOX_MOUNT_POINT%/python/python.exe", -m, nri_plugin]
          args:
            - run
            {{- include "nri-topology.commonArgs" . | nindent 12 }}
          env:
            - {name: NRI_TOPOLOGY_CONFIG, value: /etc/nri-topology/config.yaml}
            - {name: NRI_TOPOLOGY_CRI, value: {{ .Values.windows.criEndpoint | quote }}}
            {{- include "nri-topology.env" . | nindent 12 }}
          {{- include "nri-topology.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nri-topology}
      volumes:
        - name: config
          configMap: {name: nri-topology}
{{- end }}
