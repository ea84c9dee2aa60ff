{{- include "nri-topology.completeValues" . }}
{{- $scheduler := .Values.scheduler }}
{{- if $scheduler.enabled }}
{{- $config := include "nri-topology.schedulerConfig" . -}}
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
        {{- include "nri-topology.podLabels" . }}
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
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor  # so that replicas can share the only node that takes them
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "nri-topology.selector" "scheduler" | nindent 14 }}
        - topologyKey: topology.kubernetes.io/zone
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
          {{- include "nri-topology.schedulerImage" . | nindent 10 }}
          command:
            - kube-scheduler
            - --config=/etc/nri-topology/config.yaml
            # It then needs no access to kube-system's ConfigMaps. Its port still takes tokens.
            - --authentication-skip-lookup
            {{- with include "nri-topology.featureGates" . }}
            - --feature-gates={{ . }}
            {{- end }}
          env:
            {{- include "nri-topology.schedulerEnv" . | nindent 12 }}
          # It would renew its Lease with no extender, and schedule nothing. Stopped, it lets the standby lead.
          livenessProbe:
            httpGet: {port: 9849, path: /healthz}
            initialDelaySeconds: 10
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
          readinessProbe:
            httpGet: {scheme: HTTPS, port: 10259, path: /healthz}
            periodSeconds: 5
            timeoutSeconds: 5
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
            {{- include "nri-topology.schedulerEnv" . | nindent 12 }}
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
{{- if and $scheduler.disruptionBudget (gt (int $scheduler.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "nri-topology.selector" "scheduler" | nindent 6 }}
{{- end }}
---
# kube-scheduler makes its own Lease, which Helm cannot adopt. As a hook, it is deleted after an uninstall.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: nri-topology-scheduler
  {{- include "nri-topology.metadata" . | nindent 2 }}
  {{- include "nri-topology.afterUninstall" -1 | nindent 2 }}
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
