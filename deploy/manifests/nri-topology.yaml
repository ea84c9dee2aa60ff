# Made from the Helm chart by `make manifests`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nri-topology
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nri-topology
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
data:
  config.yaml: |
    {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
rules:
  # `list` finds our last Event after a restart, so that it is not posted again.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, list]
  # Each plugin watches its own node's pods, for their true size.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # kubelet's settings, and its address. Never nodes/proxy, which can run commands in any container.
  # The Node's labels also tell a stopping plugin whether its node has left the DaemonSet.
  - apiGroups: [""]
    resources: [nodes, nodes/configz]
    verbs: [get]
  # For the NUMA nodes of devices that pods claim through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # Only for `namespaceLabels` in `profiles` and `platform.pods`.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Only for `nodeResourceTopology`.
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nri-topology
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nri-topology
subjects:
  - kind: ServiceAccount
    name: nri-topology
    namespace: "kube-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nri-topology
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
rules:
  # A stopping plugin releases its node if none of our DaemonSets selects it any more.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nri-topology
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nri-topology
subjects:
  - kind: ServiceAccount
    name: nri-topology
    namespace: "kube-system"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nri-topology
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nri-topology
      app.kubernetes.io/component: plugin
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nri-topology
        app.kubernetes.io/component: plugin
        topology.nri.io/metrics: "true"
    spec:
      serviceAccountName: nri-topology
      terminationGracePeriodSeconds: 60  # time to release a node that has left
      hostPID: false
      hostNetwork: true
      priorityClassName: "system-node-critical"
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: plugin
          image: "localhost/nri-topology:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --listen=127.0.0.1:9847
            - --log-format=text
            - --log-level=info
          env:
            - {name: NRI_TOPOLOGY_HOST_ROOT, value: /host}
            - {name: NRI_TOPOLOGY_SOCKET, value: "/var/run/nri/nri.sock"}
            - {name: NRI_TOPOLOGY_CONFIG, value: /etc/nri-topology/config.yaml}
            # With this, a plugin that is stopped checks whether its node has left the DaemonSet.
            - name: NRI_TOPOLOGY_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          startupProbe:
            httpGet: {host: 127.0.0.1, port: 9847, path: /healthz}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9847, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9847, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 100m
              memory: 80Mi
          securityContext:
            runAsUser: 0  # the sockets and the cgroup files are root's
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nri-topology, readOnly: true}
            - {name: runtime, mountPath: "/var/run/nri", readOnly: true}
            - {name: containerd, mountPath: "/host/run/containerd", readOnly: true}
            - {name: crio, mountPath: "/host/run/crio", readOnly: true}
            - {name: k0s, mountPath: "/host/run/k0s", readOnly: true}
            - {name: k3s, mountPath: "/host/run/k3s/containerd", readOnly: true}
            - {name: sys, mountPath: "/host/sys", readOnly: true}
            - {name: cgroups, mountPath: "/host/sys/fs/cgroup", readOnly: false}
            - {name: state, mountPath: "/host/run/nri-topology", readOnly: false}
            - {name: dbus, mountPath: "/host/run/dbus", readOnly: true}
            - {name: pod-resources, mountPath: "/host/var/lib/kubelet/pod-resources", readOnly: true}
            - {name: device-plugins, mountPath: "/host/var/lib/kubelet/device-plugins", readOnly: true}
            - {name: host-config-0, mountPath: "/host/etc/kubernetes/kubelet", readOnly: true}
      volumes:
        - name: config
          configMap: {name: nri-topology}
        - name: runtime
          hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}
        - name: containerd
          hostPath: {path: "/run/containerd", type: DirectoryOrCreate}
        - name: crio
          hostPath: {path: "/run/crio", type: DirectoryOrCreate}
        - name: k0s
          hostPath: {path: "/run/k0s", type: DirectoryOrCreate}
        - name: k3s
          hostPath: {path: "/run/k3s/containerd", type: DirectoryOrCreate}
        - name: sys
          hostPath: {path: "/sys", type: Directory}
        - name: cgroups
          hostPath: {path: "/sys/fs/cgroup", type: Directory}
        - name: state
          hostPath: {path: "/run/nri-topology", type: DirectoryOrCreate}
        - name: dbus
          hostPath: {path: "/run/dbus", type: DirectoryOrCreate}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: DirectoryOrCreate}
        - name: host-config-0
          hostPath: {path: "/etc/kubernetes/kubelet", type: DirectoryOrCreate}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nri-topology-annotations
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - apiGroups: [apps, batch]
        apiVersions: [v1]
        resources: [deployments, statefulsets, daemonsets, replicasets, jobs, cronjobs]
        operations: [CREATE, UPDATE]
  variables:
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
    # A regular expression for each key's values. Of terms, only the lack of a selector can be seen.
    - name: patterns
      expression: >-
        {
        "affinity.topology.nri.io": "matchlabels|matchexpressions|^(\\[\\s*\\]|null|~)?$",
        "align.topology.nri.io": "^(auto|l3|numa|socket)$",
        "anti-affinity.topology.nri.io": "matchlabels|matchexpressions|^(\\[\\s*\\]|null|~)?$",
        "cpus.topology.nri.io": "^(auto|exclusive|mixed|shared|isolated|untouched)$",
        "l3.topology.nri.io": "^(shared|exclusive)$",
        "locality.topology.nri.io": "^(auto|none)$",
        "memory.topology.nri.io": "^(local|strict|any)$",
        "quiet.topology.nri.io": "^[\\s,]*(none|(all|interrupts|balancing|c-states)(\\s*,[\\s,]*(all|interrupts|balancing|c-states))*)[\\s,]*$",
        "scope.topology.nri.io": "^(container|pod)$",
        "smt.topology.nri.io": "^(auto|whole-cores|single-thread)$",
        "spread.topology.nri.io": "^(none|numa|l3)$",
        }
    - name: bad
      expression: variables.written.filter(a, a[0] in variables.patterns && !a[2].matches(variables.patterns[a[0]]))
    - name: unknown
      expression: >-
        variables.written.filter(a, a[0].endsWith(".topology.nri.io")
        && !(a[0] in variables.patterns && a[1].matches("^(pod|container[.].+)?$")))
  validations:
    - expression: '!variables.bad.exists(a, a[0] == "affinity.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "affinity.topology.nri.io").map(a, "affinity.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not a list of terms, such as [{matchLabels: {app: db}}], so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "align.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "align.topology.nri.io").map(a, "align.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of auto, l3, numa, socket, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "anti-affinity.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "anti-affinity.topology.nri.io").map(a, "anti-affinity.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not a list of terms, such as [{matchLabels: {app: db}}], so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "cpus.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "cpus.topology.nri.io").map(a, "cpus.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of auto, exclusive, mixed, shared, isolated, untouched, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "l3.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "l3.topology.nri.io").map(a, "l3.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of shared, exclusive, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "locality.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "locality.topology.nri.io").map(a, "locality.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of auto, none, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "memory.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "memory.topology.nri.io").map(a, "memory.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of local, strict, any, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "quiet.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "quiet.topology.nri.io").map(a, "quiet.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not none, or a comma list of all, interrupts, balancing, c-states, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "scope.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "scope.topology.nri.io").map(a, "scope.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of container, pod, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "smt.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "smt.topology.nri.io").map(a, "smt.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of auto, whole-cores, single-thread, so the container will be refused"
    - expression: '!variables.bad.exists(a, a[0] == "spread.topology.nri.io")'
      messageExpression: >-
        variables.bad.filter(a, a[0] == "spread.topology.nri.io").map(a, "spread.topology.nri.io: "
        + (a[3].matches("^[ -~]{0,64}$") ? "'" + a[3] + "'" : "its value"))[0]
        + " is not one of none, numa, l3, so the container will be refused"
    - expression: size(variables.unknown) == 0
      messageExpression: >-
        variables.unknown.map(a, a[0] + (a[1] == "" ? "" : "/" + a[1]))[0]
        + " will be ignored: write KEY.topology.nri.io, with /container.NAME if need be, where KEY is one of affinity, align, anti-affinity, cpus, l3, locality, memory, quiet, scope, smt, spread"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nri-topology-annotations
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: nri-topology-annotations
  validationActions: [Warn]
