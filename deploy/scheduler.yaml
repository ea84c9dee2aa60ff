# Made from the Helm chart by `make manifests`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nri-topology-scheduler
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: nri-topology
      app.kubernetes.io/component: scheduler
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nri-topology-scheduler
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nri-topology-scheduler
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
data:
  config.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    extenders:
    - bindVerb: bind
      filterVerb: filter
      httpTimeout: 5s
      ignorable: false
      nodeCacheCapable: true
      preemptVerb: preempt
      prioritizeVerb: prioritize
      urlPrefix: http://127.0.0.1:9848
      weight: 1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceName: nri-topology-scheduler
      resourceNamespace: kube-system
    profiles:
    - schedulerName: nri-topology
---
# What the extender needs beyond those.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nri-topology-scheduler
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [topology.nri.io]
    resources: [nodeplacements]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nri-topology-as-kube-scheduler
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:kube-scheduler
subjects:
  - kind: ServiceAccount
    name: nri-topology-scheduler
    namespace: "kube-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nri-topology-as-volume-scheduler
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:volume-scheduler
subjects:
  - kind: ServiceAccount
    name: nri-topology-scheduler
    namespace: "kube-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nri-topology-scheduler
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nri-topology-scheduler
subjects:
  - kind: ServiceAccount
    name: nri-topology-scheduler
    namespace: "kube-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nri-topology-scheduler
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
rules:
  # For leader election. RBAC cannot narrow `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [nri-topology-scheduler]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nri-topology-scheduler
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nri-topology-scheduler
subjects:
  - kind: ServiceAccount
    name: nri-topology-scheduler
    namespace: "kube-system"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nri-topology-scheduler
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: nri-topology
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nri-topology
        app.kubernetes.io/component: scheduler
      annotations:
        checksum/config: "fbd1fffe7795d11f"  # kube-scheduler reads it only at its start
    spec:
      serviceAccountName: nri-topology-scheduler
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor  # so that replicas can share the only node that takes them
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: nri-topology
              app.kubernetes.io/component: scheduler
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: nri-topology
              app.kubernetes.io/component: scheduler
      containers:
        - name: kube-scheduler
          image: "registry.k8s.io/kube-scheduler:v1.34.0"
          imagePullPolicy: IfNotPresent
          command:
            - kube-scheduler
            - --config=/etc/nri-topology/config.yaml
            # It then needs no access to kube-system's ConfigMaps. Its port still takes tokens.
            - --authentication-skip-lookup
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # It would renew its Lease with no extender, and schedule nothing. Stopped, it lets the standby lead.
          livenessProbe:
            httpGet: {port: 9849, path: /healthz}
            initialDelaySeconds: 10
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
          readinessProbe:
            httpGet: {scheme: HTTPS, port: 10259, path: /healthz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nri-topology, readOnly: true}
        # Its verbs bind pods, so they stay on the pod's loopback. The other port has only health and metrics.
        - name: extender
          image: "localhost/nri-topology:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - extender
            - --health-listen=:9849
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - {name: metrics, containerPort: 9849}
          startupProbe:
            httpGet: {port: 9849, path: /healthz}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {port: 9849, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: 9849, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
      volumes:
        - name: config
          configMap: {name: nri-topology-scheduler}
---
# kube-scheduler makes its own Lease, which Helm cannot adopt. As a hook, it is deleted after an uninstall.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: nri-topology-scheduler
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
