# Made from the Helm chart by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeplacements.topology.nri.io
spec:
  group: topology.nri.io
  scope: Cluster
  names:
    kind: NodePlacement
    listKind: NodePlacementList
    plural: nodeplacements
    singular: nodeplacement
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Free, type: integer, jsonPath: .status.freeCPUs, description: CPUs that could be pinned now}
        - {name: Aligned, type: integer, jsonPath: .status.largestAlignedCPUs, description: The largest container that would be aligned}
        - {name: Pinned, type: integer, jsonPath: .status.exclusive, description: Pinned containers}
        - {name: Misaligned, type: integer, jsonPath: .status.misaligned, description: Pinned containers that are misaligned}
        - {name: Refused, type: integer, jsonPath: .status.refused, description: Containers that stand refused}
        - {name: Mode, type: string, jsonPath: .status.mode}
        - {name: Updated, type: date, jsonPath: .status.updated}
        - {name: Warned, type: integer, jsonPath: .status.warned, description: Running containers with a Warning}
        - {name: Free-L3s, type: integer, jsonPath: .status.freeL3Caches, description: L3 caches that are wholly free}
        - {name: Max-L3, type: integer, jsonPath: .status.largestL3CPUs, description: The largest container that fits in one L3 cache}
        - {name: Max-NUMA, type: integer, jsonPath: .status.largestNumaCPUs, description: The largest container that fits in one NUMA node}
        - {name: Policy, type: string, priority: 1, jsonPath: .status.topologyPolicy, description: kubelet's topologyManagerPolicy}
        - {name: Free-Devices, type: string, priority: 1, jsonPath: .status.freeDevices, description: By resource and NUMA node}
      schema:
        openAPIV3Schema:
          type: object
          description: Where a node's containers are, and what room is left. Named after the node, and written by its nri-topology daemon.
          required: [status]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            status:
              type: object
              required: [version, updated]
              properties:
                version:
                  type: integer
                  description: The format of `state`. It rises only when an older reader would decide wrongly.
                updated:
                  type: string
                  format: date-time
                  description: When it was written. A live daemon writes at least every two minutes.
                mode:
                  type: string
                  description: active; dry-run; disconnected from the runtime; or disabled, where kubelet's static CPU policy is on.
                freeCPUs:
                  type: integer
                  description: CPUs that could be pinned now.
                largestAlignedCPUs:
                  type: integer
                  description: The most CPUs that one more container could get and be aligned.
                exclusive:
                  type: integer
                  description: Pinned containers.
                misaligned:
                  type: integer
                  description: Pinned containers that span more than they would on an empty node.
                refused:
                  type: integer
                  description: Containers that stand refused.
                warned:
                  type: integer
                  description: Running containers with a Warning.
                freeL3Caches:
                  type: integer
                  description: L3 caches of which every CPU could be pinned now.
                largestL3CPUs:
                  type: integer
                  description: The most CPUs that one more container could get in one L3 cache.
                largestNumaCPUs:
                  type: integer
                  description: The most CPUs that one more container could get in one NUMA node.
                freeDevices:
                  type: object
                  description: Devices that no pod has, by resource or DRA driver and then by NUMA node, where -1 is none.
                  additionalProperties:
                    type: object
                    additionalProperties: {type: integer}
                topologyPolicy:
                  type: string
                  description: kubelet's topologyManagerPolicy, on a node with devices.
                state:
                  type: string
                  maxLength: 1048576
                  description: The machine, the config and the containers, as JSON. From 4 KiB it is packed with LZMA, and in base64.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology-publisher
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [topology.nri.io]
    resources: [nodeplacements]
    verbs: [create, patch, delete]
  # For the Node's UID, by which its NodePlacement is deleted with it. Each plugin watches only its own Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
---
# Bind this to whoever runs `kubectl topology`. It shows every namespace's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology-viewer
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nri-topology-publisher
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nri-topology-publisher
subjects:
  - kind: ServiceAccount
    name: nri-topology
    namespace: "kube-system"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nri-topology-own-node
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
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
        request.userInfo.username == "system:serviceaccount:kube-system:nri-topology"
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
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: nri-topology-own-node
  validationActions: [Deny]
