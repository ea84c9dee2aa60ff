{{- include "nri-topology.completeValues" . }}
{{- if and .Values.scheduler.enabled (ne .Values.scheduler.route "none") }}
{{- $version := include "nri-topology.mutatingVersion" . }}
{{- if $version -}}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: nri-topology-route
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded  # a webhook may add labels or annotations after the first pass
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    {{- include "nri-topology.routingVariables" . | nindent 4 }}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.routed ? [JSONPatch{op: "add", path: "/spec/schedulerName", value: "nri-topology"}] : []
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: nri-topology-route
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
spec:
  policyName: nri-topology-route
{{- else if .Values.admissionWarnings -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nri-topology-route
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    {{- include "nri-topology.podsAndWorkloads" . | nindent 4 }}
  variables:
    {{- include "nri-topology.routingVariables" . | nindent 4 }}
  validations:
    - expression: "!variables.routed"
      message: >-
        this pod needs particular CPUs{{ if .Values.scheduler.routeDevices }} or devices{{ end }}, by an annotation, a profile or the nodes' config, and the default scheduler
        may choose a node that lacks them: set schedulerName: nri-topology
---
{{ include "nri-topology.warnBinding" (list . "nri-topology-route") }}
{{- end }}
{{- end }}
