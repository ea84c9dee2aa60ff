{{/* The cluster's version as upstream names it, such as v1.33.4. */}}
{{- define "nri-topology.upstreamVersion" -}}
{{- $version := semver (regexFind `[0-9]+\.[0-9]+\.[0-9]+` (print .Capabilities.KubeVersion.Version ".0")) }}
{{- /* A vendor's suffix names no upstream image. Nor do the patches from 100 that AKS gives its long-term releases. */ -}}
v{{ $version.Major }}.{{ $version.Minor }}.{{ lt $version.Patch 100 | ternary $version.Patch 0 }}
{{- end }}

{{- define "nri-topology.schedulerImage" -}}
{{- $image := .Values.scheduler.image }}
{{- $apis := .Capabilities.APIVersions }}
{{- /* With no cluster, Helm makes up a version, and lists each API once and without its kinds. */}}
{{- $own := regexFind `KubeClientVersion:"v[0-9.]+` (printf "%#v" .Capabilities.HelmVersion) | trimPrefix `KubeClientVersion:"` }}
{{- $madeUp := eq .Capabilities.KubeVersion.Version (print $own ".0") }}
{{- $told := or (regexMatch `/[A-Z]` (join " " $apis)) (ne (len $apis) (len (uniq $apis))) }}
{{- if and $madeUp (not $told) (not $image.tag) (not $image.digest) }}
{{- fail (printf "the scheduler must have your cluster's version, which Helm does not know: pass --kube-version, as in 1.34.3, or set scheduler.image.tag. %s.0 is also Helm's default, so if you mean it, pass --kube-version=%s" $own $own) }}
{{- end }}
{{- include "nri-topology.image" (list . (merge (dict "tag" ($image.tag | default (include "nri-topology.upstreamVersion" .))) $image)) }}
{{- end }}

{{- define "nri-topology.schedulerConfig" -}}
{{- $scheduler := .Values.scheduler }}
{{- $config := .Files.Get "files/scheduler-config.yaml" | fromYaml }}
{{- $_ := set $config.leaderElection "resourceNamespace" .Release.Namespace }}
{{- $_ := set (first $config.extenders) "weight" (int $scheduler.weight) }}
{{- $profile := mergeOverwrite (deepCopy $scheduler.profile) (first $config.profiles) }}
{{- if $scheduler.binPacking }}
{{- range $profile.pluginConfig }}
{{- if eq .name "NodeResourcesFit" }}
{{- fail "scheduler.binPacking configures NodeResourcesFit, and so does scheduler.profile: keep one of them" }}
{{- end }}
{{- end }}
{{- $packing := dict "name" "NodeResourcesFit" "args" (dict "scoringStrategy" (dict "type" "MostAllocated")) }}
{{- $_ := set $profile "pluginConfig" (append ($profile.pluginConfig | default list) $packing) }}
{{- end }}
{{- $_ := set $config "profiles" (list $profile) }}
{{- if hasKey $scheduler.config "profiles" }}
{{- fail "scheduler.config cannot set profiles: put the settings of the one profile in scheduler.profile" }}
{{- end }}
{{- $extenders := concat ($scheduler.config.extenders | default list) $config.extenders }}
{{- toYaml (set (mergeOverwrite $config (deepCopy $scheduler.config)) "extenders" $extenders) }}
{{- end }}

{{/* As the value of --feature-gates. Before 1.34, a cluster that serves DRA's API has switched its gate on. */}}
{{- define "nri-topology.featureGates" -}}
{{- $gates := deepCopy .Values.scheduler.featureGates }}
{{- $apis := .Capabilities.APIVersions }}
{{- $dra := or ($apis.Has "resource.k8s.io/v1alpha3/ResourceClaim") ($apis.Has "resource.k8s.io/v1beta1/ResourceClaim") ($apis.Has "resource.k8s.io/v1beta2/ResourceClaim") }}
{{- if and $dra (semverCompare "<1.34.0" (include "nri-topology.upstreamVersion" .)) (not (hasKey $gates "DynamicResourceAllocation")) }}
{{- $_ := set $gates "DynamicResourceAllocation" true }}
{{- end }}
{{- $settings := list }}
{{- range $name, $on := $gates }}
{{- $settings = append $settings (printf "%s=%t" $name $on) }}
{{- end }}
{{- join "," $settings }}
{{- end }}

{{/* The scheduler is not on the node's network, so an API server on the node's loopback is not on its own. */}}
{{- define "nri-topology.schedulerEnv" -}}
{{- $env := .Values.env | default dict }}
{{- if regexMatch `(?i)^(localhost\.?|127\.[0-9.]+|\[?::1\]?|0\.0\.0\.0)$` (get $env "KUBERNETES_SERVICE_HOST" | toString) }}
{{- $env = omit $env "KUBERNETES_SERVICE_HOST" "KUBERNETES_SERVICE_PORT" }}
{{- end }}
{{- include "nri-topology.env" (dict "Values" (dict "env" (mergeOverwrite (deepCopy $env) .Values.scheduler.env))) }}
{{- end }}
