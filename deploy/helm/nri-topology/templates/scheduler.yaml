{{- include "nri-topology.completeValues" . }}
{{- $scheduler := .Values.scheduler }}
{{- if $scheduler.enabled }}
{{- $config := .Files.Get "files/scheduler-config.yaml" | replace "resourceNamespace: kube-system" (printf "resourceNamespace: %q" .Release.Namespace) }}
{{- /* A vendor's version, such as v1.33.4-eks-e386d34 or v1.33.4+k3s1, names no upstream image. */}}
{{- $version := print "v" (regexFind `[0-9]+\.[0-9]+\.[0-9]+` (print .Capabilities.KubeVersion.Version ".0")) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- trim $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
spec:
  replicas: {{ $scheduler.replicas }}
  selector:
    matchLabels:
      {{- include "nri-topology.selector" "scheduler" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "nri-topology.selector" "scheduler" | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | trunc 16 | quote }}  # kube-scheduler reads it only at its start
    spec:
      serviceAccountName: nri-topology-scheduler
      priorityClassName: {{ $scheduler.priorityClassName | quote }}
      nodeSelector:
        {{- toYaml (merge (dict "kubernetes.io/os" "linux") $scheduler.nodeSelector) | nindent 8 }}
      {{- with $scheduler.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "nri-topology.selector" "scheduler" | nindent 14 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: kube-scheduler
          {{- include "nri-topology.image" (list . (merge (dict "tag" ($scheduler.image.tag | default $version)) $scheduler.image)) | nindent 10 }}
          command:
            - kube-scheduler
            - --config=/etc/nri-topology/config.yaml
            # It then needs no access to kube-system's ConfigMaps. Its port still takes tokens.
            - --authentication-skip-lookup
          env:
            {{- include "nri-topology.env" . | nindent 12 }}
          {{- include "nri-topology.probesAt" (list "scheme: HTTPS, port: 10259" "/healthz") | nindent 10 }}
          resources:
            {{- toYaml $scheduler.resources | nindent 12 }}
          {{- include "nri-topology.unprivileged" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nri-topology, readOnly: true}
        # Its verbs bind pods, so they stay on the pod's loopback. The other port has only health and metrics.
        - name: extender
          {{- include "nri-topology.image" (list . .Values.image) | nindent 10 }}
          args:
            - extender
            - --health-listen=:9849
            {{- with $scheduler.evictAfter }}
            - --evict-after={{ . }}
            - --evict-lease={{ $.Release.Namespace }}/nri-topology-scheduler
            {{- end }}
          env:
            {{- include "nri-topology.env" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 9849}
          {{- include "nri-topology.probesAt" (list "port: 9849" "/readyz") | nindent 10 }}
          resources:
            {{- toYaml $scheduler.extenderResources | nindent 12 }}
          {{- include "nri-topology.unprivileged" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
      volumes:
        - name: config
          configMap: {name: nri-topology-scheduler}
{{- if .Values.metrics.serviceMonitor.enabled }}
---
# The chart's ServiceMonitor finds this too.
apiVersion: v1
kind: Service
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "nri-topology.selector" "scheduler" | nindent 4 }}
  ports:
    - {name: metrics, port: 9849}
{{- end }}
{{- end }}
