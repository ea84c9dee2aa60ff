{{/*
The CEL of the admission policies. files/annotations.yaml has each key's words, and what the rules make of them.
A setting is [key, scope, value], where the scope is empty or container.NAME.
*/}}

{{/* Prints the version in which the cluster serves MutatingAdmissionPolicy, if it does. */}}
{{- define "nri-topology.mutatingVersion" -}}
{{- $version := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- $version }}
{{- end }}

{{/* Pods, and the objects that have a template for them: `kubectl apply` shows only the latter's warnings. */}}
{{- define "nri-topology.podsAndWorkloads" -}}
resourceRules:
  - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  - apiGroups: [apps, batch]
    apiVersions: [v1]
    resources: [deployments, statefulsets, daemonsets, replicasets, jobs, cronjobs]
    operations: [CREATE, UPDATE]
{{- end }}

{{/* `written` has [name, scope, value, value as written] for each annotation of ours or of Katalyst's. */}}
{{- define "nri-topology.podVariables" -}}
- name: pod
  expression: >-
    request.kind.kind == "Pod" ? dyn(object)
    : request.kind.kind == "CronJob" ? dyn(object).spec.jobTemplate.spec.template
    : dyn(object).spec.template
- name: annotations
  expression: variables.pod.?metadata.?annotations.orValue({})
- name: written
  expression: >-
    variables.annotations
    .filter(k, string(k).matches("(?i)^[^/]*[.]topology[.]nri[.]io(/|$)|^katalyst[.]kubewharf[.]io/microtopology_"))
    .map(k, [
    string(k).lowerAscii().split("/")[0],
    (string(k).lowerAscii().split("/") + [""])[1],
    string(variables.annotations[k]).trim().lowerAscii(),
    string(variables.annotations[k])])
{{- end }}

{{/* Takes a pool's context. Prints, as one line, the part of its config that bears on routing. */}}
{{- define "nri-topology.routingConfig" }}
{{ pick .Values.config "profiles" "exclusive" "alignment" "wholeCores" | toJson }}
{{- end }}

{{/* Takes a profile. Prints whether it matches the pod. */}}
{{- define "nri-topology.profileMatches" -}}
{{- $tests := list }}
{{- $globs := list }}
{{- range .namespaces }}
{{- $glob := regexReplaceAll `[^-a-z0-9*?!\[\]]` (trim . | lower) "_" }}
{{- if not (regexMatch `^([^\[\]]|\[!?[-a-z0-9]+\])*$` $glob) }}
{{- fail (printf "the namespace glob %q has a bracket that encloses no letters or digits" .) }}
{{- end }}
{{- $globs = append $globs ($glob | replace "*" ".*" | replace "?" "." | replace "[!" "[^") }}
{{- end }}
{{- with $globs }}
{{- $tests = append $tests (printf "request.namespace.matches(%q)" (printf "^(%s)$" (join "|" .))) }}
{{- end }}
{{- range $labels, $wanted := dict "namespaceLabels" .namespaceLabels "labels" .matchLabels }}
{{- range $key, $value := $wanted }}
{{- $tests = append $tests (printf "(%q in variables.%s && variables.%s[%q] == %q)" $key $labels $labels $key $value) }}
{{- end }}
{{- end }}
{{- range .matchExpressions }}
{{- $test := printf "%q in variables.labels" .key }}
{{- if .values }}
{{- $test = printf "%s && variables.labels[%q] in %s" $test .key (toJson .values) }}
{{- end }}
{{- $tests = append $tests (printf "%s(%s)" (has .operator (list "In" "Exists") | ternary "" "!") $test) }}
{{- end }}
{{- join " && " $tests | default "true" }}
{{- end }}

{{/*
Takes a list of profiles, "forced" or "defaults", and the name of the variable that says which of them match.
Prints those settings of the matching ones, the winners first.
*/}}
{{- define "nri-topology.profileSettings" -}}
{{- $section := index . 1 }}
{{- $settings := list }}
{{- range $index, $profile := first . }}
{{- $written := get $profile $section | default dict }}
{{- range $kind := list "/container[.]" "/pod$" "^[^/]*$" }}
{{- range $name, $value := $written }}
{{- if regexMatch $kind $name }}
{{- $key := splitList "/" $name | first }}
{{- $scope := trimPrefix $key $name | trimPrefix "/pod" | trimPrefix "/" | lower }}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) | lower }}
{{- $settings = append $settings (list $key $scope $text (toString $index)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if $settings }}{{ toJson $settings }}.filter(s, variables.{{ last . }}[int(s[3])]){{ else }}[]{{ end }}
{{- end }}

{{/* Takes the table and one of its columns. Prints whether `v`, a container's values by key, has such a word. */}}
{{- define "nri-topology.hasWord" -}}
{{- $column := last . }}
{{- $tests := list }}
{{- range $key, $row := first . }}
{{- with get $row $column }}
{{- $tests = append $tests (printf "v[%q] in %s" $key (toJson .)) }}
{{- end }}
{{- end }}
{{- printf "(%s)" (join " || " $tests) }}
{{- end }}

{{/*
Variables that end in `routed`: whether the pod is the default scheduler's and needs ours, under some pool's config.
CEL cannot read YAML, so terms count as required unless `required: false` is there once for each selector.
*/}}
{{- define "nri-topology.routingVariables" -}}
{{- $table := .Files.Get "files/annotations.yaml" | fromYaml }}
{{- $keys := list }}
{{- $terms := list }}
{{- range $key, $row := $table }}
{{- if not $row.words }}
{{- $terms = append $terms $key }}
{{- end }}
{{- if or (not $row.words) $row.required $row.asksToBePinned }}
{{- $keys = append $keys $key }}
{{- end }}
{{- end }}
{{- include "nri-topology.podVariables" . }}
- name: labels
  expression: variables.pod.?metadata.?labels.orValue({})
- name: namespaceLabels
  expression: dyn(namespaceObject).?metadata.?labels.orValue({})
- name: own
  expression: >-
    (variables.written.filter(a, a[1].startsWith("container."))
    + variables.written.filter(a, a[1] == "pod").map(a, [a[0], "", a[2]])
    + variables.written.filter(a, a[1] == "")).map(a, [a[0].replace(".topology.nri.io", ""), a[1], a[2]])
    + variables.written.filter(a, a[1].startsWith("microtopology_")).map(a, [
    a[1].replace("microtopology_", "").replace("anti", "anti-"), "",
    a[2].matches("required[^a-z]*(matchlabels|zone)") ? "matchlabels" : "[]"])
- name: containers
  expression: variables.pod.spec.containers + variables.pod.spec.?initContainers.orValue([])
# In a template, a request that is left out has yet to be set to its limit.
- name: guaranteed
  expression: >-
    (size(variables.pod.spec.?resources.orValue({})) > 0 ? [variables.pod.spec] : variables.containers)
    .all(c, ["cpu", "memory"].all(r, r in c.?resources.?limits.orValue({})
    && quantity(c.resources.?requests[?r].orValue(c.resources.limits[r])).compareTo(quantity(c.resources.limits[r])) == 0))
- name: pinnable
  expression: >-
    !variables.guaranteed ? [] : variables.containers.filter(c,
    string(c.?resources.?limits.?cpu.orValue(size(variables.pod.spec.containers) == 1
    ? variables.pod.spec.?resources.?limits.?cpu.orValue("") : "")).matches("^[1-9][0-9]*k?$")).map(c, c.name)
{{- $configs := include "nri-topology.forEachPool" (list . "nri-topology.routingConfig") | trim | splitList "\n" | uniq }}
{{- $needs := list }}
{{- range $number, $json := $configs }}
{{- $config := fromJson $json }}
{{- $profiles := $config.profiles | default list }}
{{- $matched := print "matched" $number }}
{{- $tests := list }}
{{- $forbidden := list }}
{{- range $index, $profile := $profiles }}
{{- $tests = append $tests (include "nri-topology.profileMatches" $profile) }}
{{- range $profile.forbidden }}
{{- $forbidden = append $forbidden (list . (toString $index)) }}
{{- end }}
{{- end }}
{{- with $tests }}
- name: {{ $matched }}
  expression: {{ printf "[%s]" (join ", " .) | quote }}
{{- end }}
- name: settings{{ $number }}
  expression: >-
    {{ include "nri-topology.profileSettings" (list $profiles "forced" $matched) }}
    + variables.own{{ with $forbidden }}.filter(s, !{{ toJson . }}.exists(f, f[0] == s[0] && variables.{{ $matched }}[int(f[1])])){{ end }}
    + {{ include "nri-topology.profileSettings" (list $profiles "defaults" $matched) }}
{{- /* When a pinned container is routed: always, or where the config could have it refused. */}}
{{- $whenPinned := $config.wholeCores | default false | ternary `v["smt"] == ""` "false" }}
{{- if or (eq $.Values.scheduler.route "pinned") (ne ($config.alignment | default "best-effort") "best-effort") }}
{{- $whenPinned = "true" }}
{{- end }}
{{- $needs = append $needs (print "variables.needs" $number) }}
- name: needs{{ $number }}
  expression: >-
    variables.containers.exists(c,
    [variables.settings{{ $number }}.filter(s, s[1] == "" || s[1] == "container." + string(c.name))].exists(mine, [{
    {{- range $keys }}
    {{ quote . }}: string((mine.filter(s, s[0] == {{ quote . }}).map(s, s[2]) + [""])[0]),
    {{- end }}
    }].exists(v, {{ include "nri-topology.hasWord" (list $table "required") }}
    || {{ toJson $terms }}.exists(k, size(v[k].findAll("matchlabels|matchexpressions"))
    > size(v[k].findAll("required[^a-z0-9]+(false|no|off)")))
    || (c.name in variables.pinnable && !(v["cpus"] in ["shared", "untouched"])
    && ({{ include "nri-topology.hasWord" (list $table "requiredIfPinned") }} || {{ $whenPinned }}
    {{- if eq ($config.exclusive | default "auto") "annotated" }} && {{ include "nri-topology.hasWord" (list $table "asksToBePinned") }}{{ end }})))))
{{- end }}
{{- with .Values.scheduler.routeDevices }}
{{- $needs = append $needs "variables.hasDevices" }}
- name: hasDevices
  expression: >-
    variables.containers.exists(c, {{ toJson . }}.exists(r, string(c.?resources.?limits[?r].orValue("0")) != "0"))
{{- end }}
- name: routed
  expression: >-
    variables.pod.spec.?schedulerName.orValue("") in ["", "default-scheduler"]
    && variables.pod.spec.?nodeName.orValue("") == ""
    && variables.labels[?"app.kubernetes.io/name"].orValue("") != "nri-topology"
    && ({{ join " || " $needs }})
{{- end }}

{{/* Takes the root context and a ValidatingAdmissionPolicy's name. */}}
{{- define "nri-topology.warnBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ last . }}
  {{- include "nri-topology.clusterMetadata" (first .) | nindent 2 }}
spec:
  policyName: {{ last . }}
  validationActions: [Warn]
{{- end }}
