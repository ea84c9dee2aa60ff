{{- include "nri-topology.completeValues" . }}
{{- if .Values.admissionWarnings }}
{{- $table := .Files.Get "files/annotations.yaml" | fromYaml -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nri-topology-annotations
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    {{- include "nri-topology.podsAndWorkloads" . | nindent 4 }}
  variables:
    {{- include "nri-topology.podVariables" . | nindent 4 }}
    # A regular expression for each key's values. Of terms, only the lack of a selector can be seen.
    - name: patterns
      expression: >-
        {
        {{- range $key, $row := $table }}
        {{- $pattern := printf "^(%s)$" (join "|" $row.words) }}
        {{- if $row.takesList }}
        {{- $word := printf "(%s)" (join "|" (rest $row.words)) }}
        {{- $pattern = printf `^[\s,]*(%s|%s(\s*,[\s,]*%s)*)[\s,]*$` (first $row.words) $word $word }}
        {{- else if not $row.words }}
        {{- $pattern = `matchlabels|matchexpressions|^(\[\s*\]|null|~)?$` }}
        {{- end }}
        "{{ $key }}.topology.nri.io": {{ quote $pattern }},
        {{- end }}
        }
    - name: bad
      expression: variables.written.filter(a, a[0] in variables.patterns && !a[2].matches(variables.patterns[a[0]]))
    - name: unknown
      expression: >-
        variables.written.filter(a, a[0].endsWith(".topology.nri.io")
        && !(a[0] in variables.patterns && a[1].matches("^(pod|container[.].+)?$")))
  validations:
    {{- range $key, $row := $table }}
    {{- $name := print $key ".topology.nri.io" }}
    {{- $rest := print "is not one of " (join ", " $row.words) }}
    {{- if $row.takesList }}
    {{- $rest = printf "is not %s, or a comma list of %s" (first $row.words) (join ", " (rest $row.words)) }}
    {{- else if not $row.words }}
    {{- $rest = "is not a list of terms, such as [{matchLabels: {app: db}}]" }}
    {{- end }}
    - expression: '!variables.bad.exists(a, a[0] == "{{ $name }}")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "{{ $name }}").map(a, "{{ $name }}: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " {{ $rest }}, so the container will be refused"
    {{- end }}
    - expression: size(variables.unknown) == 0
      messageExpression: >-
        variables.unknown.map(a, a[0] + (a[1] == "" ? "" : "/" + a[1]))[0]
        + " will be ignored: write KEY.topology.nri.io, with /container.NAME if need be, where KEY is one of {{ keys $table | sortAlpha | join ", " }}"
---
{{ include "nri-topology.warnBinding" (list . "nri-topology-annotations") }}
{{- end }}
