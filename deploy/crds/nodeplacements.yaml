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
