{{- define "nri-topology.publishes" }}{{ if .Values.config.publishState }}true{{ end }}{{ end }}
{{- if include "nri-topology.forEachPool" (list . "nri-topology.publishes") -}}
{{- /* Not under crds/, which `helm upgrade` never installs. */ -}}
{{ .Files.Get "files/nodeplacements.yaml" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nri-topology-own-node
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [topology.nri.io]
        apiVersions: ["*"]
        resources: [nodeplacements, nodeplacements/*]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    # The plugin as a pod, or as a service with kubelet's credentials.
    - name: is-a-plugin
      expression: >-
        request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:nri-topology"
        || request.userInfo.username.startsWith("system:node:")
  variables:
    # The API server takes the node of a pod's token from the pod, so no client can choose it.
    - name: writer
      expression: >-
        request.userInfo.username.startsWith("system:node:")
        ? request.userInfo.username.substring(size("system:node:"))
        : request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - name: subject
      expression: >-
        request.operation == "DELETE" ? oldObject.metadata.name : object.metadata.name
  validations:
    - expression: variables.writer != ""
      reason: Forbidden
      message: this token belongs to no node, so it may write no NodePlacement
    - expression: variables.writer == "" || variables.writer == variables.subject
      reason: Forbidden
      messageExpression: >-
        "node " + variables.writer + " may write only its own NodePlacement"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nri-topology-own-node
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
spec:
  policyName: nri-topology-own-node
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology-publisher
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
rules:
  - apiGroups: [topology.nri.io]
    resources: [nodeplacements]
    verbs: [create, patch, delete]
  # For the Node's UID, by which its NodePlacement is deleted with it. Each plugin watches only its own Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
---
{{ include "nri-topology.clusterRoleBinding" (list . "nri-topology-publisher" "nri-topology-publisher" "nri-topology") }}
---
# Bind this to whoever runs `kubectl topology`. It shows every namespace's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology-viewer
  {{- include "nri-topology.clusterMetadata" . | nindent 2 }}
rules:
  - apiGroups: [topology.nri.io]
    resources: [nodeplacements]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [get, list]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [list]
{{- end }}
