{{/*
`helm upgrade --reuse-values` leaves out the values that the earlier chart did not have. This puts in their
defaults, and what one value implies for another. It prints nothing.
*/}}
{{- define "nri-topology.completeValues" -}}
{{- range $key, $defaults := .Files.Get "files/later-values.yaml" | fromYaml }}
{{- if not (hasKey $.Values $key) }}
{{- $_ := set $.Values $key $defaults }}
{{- else if kindIs "map" $defaults }}
{{- $_ := set $.Values $key (mergeOverwrite $defaults (get $.Values $key)) }}
{{- end }}
{{- end }}
{{- if and .Values.pools (not .Values.poolLabel) }}
{{- fail "pools needs poolLabel: the node label whose values name the pools" }}
{{- end }}
{{- end }}

{{/*
Takes the root context and a template's name. Renders that for the nodes in no pool, and then for each pool,
with the pool's values over the top level's. The context gains Pool, and Suffix for objects' names.
*/}}
{{- define "nri-topology.forEachPool" -}}
{{- $root := index . 0 }}
{{- $template := index . 1 }}
{{- include "nri-topology.completeValues" $root }}
{{- range $pool := prepend (keys $root.Values.pools | sortAlpha) "" }}
{{- $own := get $root.Values.pools $pool | default dict | deepCopy }}
{{- $values := deepCopy $root.Values.AsMap }}
{{- /* reservedCPUs beats reservedCores, but not a pool's own. */}}
{{- if hasKey ($own.config | default dict) "reservedCores" }}
{{- $_ := unset $values.config "reservedCPUs" }}
{{- end }}
{{- /* A digest beats a tag, but not a pool's own. */}}
{{- if or (dig "image" "tag" "" $own) (dig "image" "repository" "" $own) }}
{{- $_ := unset $values.image "digest" }}
{{- end }}
{{- $values = mergeOverwrite $values $own }}
{{- include "nri-topology.checkConfig" $values.config }}
{{- if $values.scheduler.enabled }}
{{- $_ := set $values.config "publishState" true }}
{{- end }}
{{- $suffix := include "nri-topology.poolSuffix" $pool }}
{{- include $template (dict "Values" $values "Chart" $root.Chart "Release" $root.Release "Pool" $pool "Suffix" $suffix) }}
{{- end }}
{{- end }}

{{/* Takes a config, and fails on what the schema cannot see and the daemon would reject. It prints nothing. */}}
{{- define "nri-topology.checkConfig" -}}
{{- $cpus := .reservedCPUs | default list | join "," }}
{{- range splitList "," (nospace $cpus) | compact }}
{{- $ends := splitList "-" . }}
{{- if or (gt (first $ends | atoi) (last $ends | atoi)) (gt (last $ends | atoi) 65535) }}
{{- fail (printf "reservedCPUs is not a cpulist: %s runs backwards, or past the highest id" .) }}
{{- end }}
{{- end }}
{{- $names := list }}
{{- range .profiles }}
{{- if has .name $names }}
{{- fail (printf "two profiles are named %q: give each its own name" .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- end }}
{{- end }}

{{/* A label's value may hold what a name may not. A checksum then keeps m5.large and m5_large apart. */}}
{{- define "nri-topology.poolSuffix" -}}
{{- $plain := regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc 30 | trimSuffix "-" }}
{{- if . }}-pool-{{ $plain }}{{ if ne $plain . }}-{{ sha256sum . | trunc 8 }}{{ end }}{{ end }}
{{- end }}

{{/* Takes a pool's context and a component. A pool's pods are another component, so that no selectors overlap. */}}
{{- define "nri-topology.poolSelector" -}}
{{- $pool := (index . 0).Pool }}
{{- if $pool }}
{{- include "nri-topology.selector" (print (index . 1) "-pool") }}
topology.nri.io/pool: {{ $pool | quote }}
{{- else }}
{{- include "nri-topology.selector" (index . 1) }}
{{- end }}
{{- end }}

{{/* The user's affinity, narrowed to this pool's nodes. Terms are alternatives, so each one is narrowed. */}}
{{- define "nri-topology.poolAffinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- if .Values.pools }}
{{- $rule := dict "key" .Values.poolLabel "operator" "In" "values" (list .Pool) }}
{{- if not .Pool }}
{{- $rule = dict "key" .Values.poolLabel "operator" "NotIn" "values" (keys .Values.pools | sortAlpha) }}
{{- end }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) }}
{{- range $term := $terms }}
{{- $_ := set $term "matchExpressions" (append ($term.matchExpressions | default list) $rule) }}
{{- end }}
{{- $affinity = mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) }}
{{- end }}
{{- with $affinity }}{{ toYaml . }}{{ end }}
{{- end }}
