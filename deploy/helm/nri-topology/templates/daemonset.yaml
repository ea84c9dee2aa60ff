{{- include "nri-topology.forEachPool" (list . "nri-topology.plugin") }}

{{- define "nri-topology.plugin" }}
{{- $kubelet := .Values.kubelet }}
{{- $socket := .Values.runtime.criSocket | default .Values.runtime.nriSocket }}
{{- $updateSocket := .Values.runtime.criSocket | empty | ternary .Values.runtime.updateSocket "" }}
{{- /* The host's directories with a CRI socket, and where the plugin sees them. */}}
{{- $criDirectories := dict }}
{{- if eq $updateSocket "auto" }}
{{- range $name, $path := dict "containerd" "/run/containerd" "k3s" "/run/k3s/containerd" "crio" "/run/crio" }}
{{- $_ := set $criDirectories $name (list $path (print "/host" $path)) }}
{{- end }}
{{- else if $updateSocket }}
{{- $_ := set $criDirectories "cri" (list (dir $updateSocket) "/run/cri") }}
{{- end }}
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
        topology.nri.io/metrics: "true"
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: nri-topology
      hostPID: {{ .Values.hostPID }}
      {{- include "nri-topology.onLinuxNodes" . | nindent 6 }}
      containers:
        - name: plugin
          {{- include "nri-topology.image" (list . .Values.image) | nindent 10 }}
          args:
            - run
            {{- include "nri-topology.commonArgs" . | nindent 12 }}
          env:
            # Not flags, so that commands run by `kubectl exec` have them too.
            - {name: NRI_TOPOLOGY_HOST_ROOT, value: /host}
            - {name: NRI_TOPOLOGY_CONFIG, value: /etc/nri-topology/config.yaml}
            {{- if .Values.runtime.criSocket }}
            - {name: NRI_TOPOLOGY_CRI, value: {{ printf "unix:///run/cri/%s" (base $socket) | quote }}}
            {{- else }}
            - {name: NRI_TOPOLOGY_SOCKET, value: {{ printf "/var/run/nri/%s" (base $socket) | quote }}}
            {{- end }}
            {{- if $criDirectories.cri }}
            - {name: NRI_TOPOLOGY_UPDATE_SOCKET, value: {{ printf "/run/cri/%s" (base $updateSocket) | quote }}}
            {{- end }}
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
            - {name: runtime, mountPath: {{ .Values.runtime.criSocket | empty | ternary "/var/run/nri" "/run/cri" }}, readOnly: true}
            {{- range $name, $paths := $criDirectories }}
            - {name: {{ $name }}, mountPath: {{ last $paths }}, readOnly: true}
            {{- end }}
            {{- include "nri-topology.hostMounts" . | nindent 12 }}
            - {name: pod-resources, mountPath: /host/var/lib/kubelet/pod-resources, readOnly: true}
            - {name: device-plugins, mountPath: /host/var/lib/kubelet/device-plugins, readOnly: true}
            - {name: cpu-manager, mountPath: /host/var/lib/kubelet/cpu_manager_state, readOnly: true}
            {{- if $kubelet.configFile }}
            - {name: kubelet-config, mountPath: /host/var/lib/kubelet/config.yaml, readOnly: true}
            {{- end }}
            {{- range $index, $path := .Values.hostConfigs }}
            - {name: host-config-{{ $index }}, mountPath: {{ print "/host" $path | clean | quote }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: nri-topology{{ .Suffix }}}
        - name: runtime
          hostPath: {path: {{ dir $socket | quote }}, type: DirectoryOrCreate}
        {{- range $name, $paths := $criDirectories }}
        - name: {{ $name }}
          hostPath: {path: {{ first $paths | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- include "nri-topology.hostVolumes" . | nindent 8 }}
        # Never kubelet's whole directory, which holds every pod's secrets.
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $kubelet.rootDir | clean | quote }}, type: Directory}
        - name: device-plugins  # here whatever kubelet's root is
          hostPath: {path: /var/lib/kubelet/device-plugins, type: DirectoryOrCreate}
        - name: cpu-manager
          hostPath: {path: {{ printf "%s/cpu_manager_state" $kubelet.rootDir | clean | quote }}, type: File}
        {{- if $kubelet.configFile }}
        - name: kubelet-config
          hostPath: {path: {{ $kubelet.configFile | quote }}, type: File}
        {{- end }}
        {{- range $index, $path := .Values.hostConfigs }}
        - name: host-config-{{ $index }}
          hostPath: {path: {{ clean $path | quote }}, type: {{ hasSuffix "/" $path | ternary "DirectoryOrCreate" "File" }}}
        {{- end }}
{{- end }}
