{{/* What both the plugin and `reset` see of the node. */}}

{{/*
Prints, as JSON, the list of host paths to mount. Sockets and configs are reached through their directories,
because a file that is mounted alone goes stale when it is replaced.
*/}}
{{- define "nri-topology.hostPaths" -}}
{{- $runtime := .Values.runtime }}
{{- $kubelet := .Values.kubelet }}
{{- $paths := list }}

{{- if $runtime.criSocket }}
{{- $paths = append $paths (dict "name" "runtime" "path" (dir $runtime.criSocket) "at" "/run/cri") }}
{{- else }}
{{- $paths = append $paths (dict "name" "runtime" "path" (dir $runtime.nriSocket) "at" "/var/run/nri") }}
{{- if eq $runtime.updateSocket "auto" }}
{{- range $name, $path := dict "containerd" "/run/containerd" "k0s" "/run/k0s" "k3s" "/run/k3s/containerd" "crio" "/run/crio" }}
{{- $paths = append $paths (dict "name" $name "path" $path) }}
{{- end }}
{{- else if $runtime.updateSocket }}
{{- $paths = append $paths (dict "name" "cri" "path" (dir $runtime.updateSocket) "at" "/run/cri") }}
{{- end }}
{{- end }}

{{- $writesCgroups := or (ne $kubelet.cgroupDriver "systemd") .Values.quiet.enabled }}
{{- $paths = append $paths (dict "name" "sys" "path" "/sys" "type" "Directory") }}
{{- $paths = append $paths (dict "name" "cgroups" "path" "/sys/fs/cgroup" "type" "Directory" "write" $writesCgroups) }}
{{- $paths = append $paths (dict "name" "state" "path" "/run/nri-topology" "write" true) }}
{{- if dig "enabled" false (.Values.config.locality | default dict) }}
{{- $paths = append $paths (dict "name" "cpu-times" "path" "/proc/stat" "type" "File") }}
{{- end }}
{{- if .Values.quiet.enabled }}
{{- range $name, $path := dict "interrupts" "/proc/irq" "cpus" "/sys/devices/system/cpu" "workqueues" "/sys/devices/virtual/workqueue" }}
{{- $paths = append $paths (dict "name" $name "path" $path "type" "Directory" "write" true) }}
{{- end }}
{{- $paths = append $paths (dict "name" "irqbalance" "path" "/run/irqbalance") }}
{{- end }}
{{- if or (ne $kubelet.cgroupDriver "cgroupfs") .Values.config.fenceHostServices }}
{{- $paths = append $paths (dict "name" "dbus" "path" "/run/dbus") }}
{{- end }}

{{- /* Never all of kubelet's directory, which holds pods' secrets, nor /etc/kubernetes, which may hold the cluster's keys. */}}
{{- $podResources := printf "%s/pod-resources" $kubelet.rootDir | clean }}
{{- $paths = append $paths (dict "name" "pod-resources" "path" $podResources "at" "/host/var/lib/kubelet/pod-resources") }}
{{- $paths = append $paths (dict "name" "device-plugins" "path" "/var/lib/kubelet/device-plugins") }}

{{- $configs := list }}
{{- range $kubelet.configDirs }}
{{- $configs = append $configs (print (clean .) "/") }}
{{- end }}
{{- with $kubelet.configFile }}
{{- $configs = append $configs "/etc/kubernetes/kubelet.conf.d/" }}
{{- $usual := regexMatch `^/etc/kubernetes/kubelet/(config|config\.json|kubelet-config\.json)$|^/run/k0s/kubelet/config\.yaml$` . }}
{{- if not (and $usual (has (print (dir .) "/") $configs)) }}
{{- $paths = append $paths (dict "name" "kubelet-config" "path" . "at" "/host/var/lib/kubelet/config.yaml" "type" "File") }}
{{- end }}
{{- end }}
{{- range $index, $config := concat $configs .Values.hostConfigs }}
{{- $seen := false }}
{{- range $paths }}
{{- $seen = or $seen (hasPrefix (print (.at | default (print "/host" .path)) "/") (print "/host" (clean $config) "/")) }}
{{- end }}
{{- if not $seen }}
{{- $type := hasSuffix "/" $config | ternary "DirectoryOrCreate" "File" }}
{{- $paths = append $paths (dict "name" (print "host-config-" $index) "path" (clean $config) "type" $type) }}
{{- end }}
{{- end }}
{{- toJson $paths }}
{{- end }}

{{- define "nri-topology.hostMounts" -}}
{{- range include "nri-topology.hostPaths" . | fromJsonArray }}
- {name: {{ .name }}, mountPath: {{ .at | default (print "/host" .path) | quote }}, readOnly: {{ not .write }}}
{{- end }}
{{- end }}

{{- define "nri-topology.hostVolumes" -}}
{{- range include "nri-topology.hostPaths" . | fromJsonArray }}
- name: {{ .name }}
  hostPath: {path: {{ quote .path }}, type: {{ .type | default "DirectoryOrCreate" }}}
{{- end }}
{{- end }}

{{/* These are not flags, so that commands run by `kubectl exec` have them too. */}}
{{- define "nri-topology.hostEnv" -}}
{{- $runtime := .Values.runtime -}}
- {name: NRI_TOPOLOGY_HOST_ROOT, value: /host}
{{- if $runtime.criSocket }}
- {name: NRI_TOPOLOGY_CRI, value: {{ printf "unix:///run/cri/%s" (base $runtime.criSocket) | quote }}}
{{- else }}
- {name: NRI_TOPOLOGY_SOCKET, value: {{ printf "/var/run/nri/%s" (base $runtime.nriSocket) | quote }}}
{{- if not (has $runtime.updateSocket (list "auto" "")) }}
- {name: NRI_TOPOLOGY_UPDATE_SOCKET, value: {{ printf "/run/cri/%s" (base $runtime.updateSocket) | quote }}}
{{- end }}
{{- end }}
{{- end }}
