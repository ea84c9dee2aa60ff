# Made from the Helm chart by `make manifests`.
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
    # For the stock kube-scheduler, with `nri-topology extender` beside it.
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceName: nri-topology-scheduler
      resourceNamespace: "kube-system"
    profiles:
      - schedulerName: nri-topology
    extenders:
      - urlPrefix: http://127.0.0.1:9848
        filterVerb: filter
        prioritizeVerb: prioritize
        preemptVerb: preempt
        bindVerb: bind
        # An aligned place then leads a misaligned one by more than spreading or packing can make up.
        weight: 5
        nodeCacheCapable: true
        httpTimeout: 5s
        # While the extender is away, pods wait rather than go to nodes that may refuse them.
        ignorable: false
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
        checksum/config: "7186ea6ed433cb02"  # kube-scheduler reads it only at its start
    spec:
      serviceAccountName: nri-topology-scheduler
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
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
          startupProbe:
            httpGet: {scheme: HTTPS, port: 10259, path: /healthz}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {scheme: HTTPS, port: 10259, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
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
