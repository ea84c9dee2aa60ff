# The plugin's config file (docs/config.md). A change reaches running plugins without a restart.
config: {}

# No image is published: build deploy/Containerfile and push it to a registry of yours.
image:
  repository: localhost/nri-topology
  tag: ""  # empty: the chart's appVersion
  digest: ""  # such as sha256:..., which is used instead of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The plugin asks kubelet for its settings, at /configz. Files stand in where that is off, and before Kubernetes 1.33.
kubelet:
  rootDir: /var/lib/kubelet  # k0s: /var/lib/k0s/kubelet
  # The directories in which EKS, Bottlerocket and k0s keep kubelet's config. Each is made if it is absent.
  configDirs: [/etc/kubernetes/kubelet, /run/k0s/kubelet]
  # A config file elsewhere. kubeadm: /var/lib/kubelet/config.yaml. The pod does not start on a node that lacks it.
  configFile: ""
  # auto works with either driver. systemd mounts the cgroups read-only; cgroupfs leaves out the system bus.
  cgroupDriver: auto

runtime:
  nriSocket: /var/run/nri/nri.sock
  # For a runtime without NRI, such as /run/containerd/containerd.sock. Used instead of nriSocket.
  criSocket: ""
  # The CRI socket that moves running containers when no NRI reply is due. Like nriSocket, it amounts to root
  # on the node. auto mounts the directories of containerd, k0s, k3s and CRI-O; a path mounts its own; "" mounts none.
  updateSocket: auto

# More of the node's config files for the plugin to read. A directory ends in a slash. The pod does not start
# on a node that lacks a file. k3s: /etc/rancher/k3s/config.yaml. CRI-O: /etc/crio/.
hostConfigs: []

# Lets the plugin read pods, so that it knows their true size. RBAC cannot narrow that to one node's pods.
# false: a pod's size is inferred from its cgroup values.
readPods: true

quiet:
  # Lets the plugin act on `quiet` annotations: it may then write the node's /proc/irq, CPU settings, workqueue mask and
  # cgroups, and has CAP_SYS_ADMIN, which the kernel asks for an isolated partition. It is still not privileged.
  enabled: false

# Each kind of node can have values of its own. Nodes in no pool have those of the top level.
poolLabel: ""  # a node label, such as node.kubernetes.io/instance-type
# By that label's value, as in {edge: {config: {reservedCores: 1}}}. A pool may set config, image, maxUnavailable,
# kubelet, runtime, hostConfigs, quiet, resources, env, appArmorProfile and seLinuxOptions. Maps are merged, and
# lists replaced.
pools: {}

# The stock kube-scheduler with our extender beside it, for pods with `schedulerName: nri-topology`.
scheduler:
  enabled: false  # implies config.publishState
  # Which pods of the default scheduler are sent to ours: requirements (those that could be refused), pinned
  # (those too) or none. It takes the MutatingAdmissionPolicy API. Without that, `kubectl apply` warns of them.
  route: requirements
  # Unless that is none, pods that ask for one of these extended resources are sent too, as in [nvidia.com/gpu].
  routeDevices: []
  replicas: 2  # one leads
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: ""  # empty: the cluster's version, as of the last `helm upgrade`
    pullPolicy: IfNotPresent
  # Such as 5m: evict a pod that has stood refused that long, if it will be replaced and another node fits it.
  evictAfter: ""
  binPacking: false  # true: fill the fullest nodes first, by kube-scheduler's MostAllocated
  weight: 1  # of alignment, among kube-scheduler's scores. A higher one can outweigh pods' own preferences
  featureGates: {}  # those of the cluster's own scheduler, as in {DRAPartitionableDevices: true}
  profile: {}  # more of its profile: plugins, pluginConfig, percentageOfNodesToScore
  config: {}  # more of its KubeSchedulerConfiguration, as in {clientConnection: {qps: 200, burst: 400}}
  disruptionBudget: true  # a drain takes one replica at a time
  env: {}  # over the top level's. An API server address on loopback is left out of that
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  extenderResources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical

# Has the API server warn of a bad annotation, and of a pod that needs our scheduler. It never denies anything.
admissionWarnings: true

log:
  format: text  # or json
  level: info

metrics:
  port: 9847  # on the node's network
  expose: false  # true: listen on every address, not on loopback alone. A ServiceMonitor implies it
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# No CPU limit: every container's start would wait while the plugin is throttled.
resources:
  requests:
    cpu: 100m
    memory: 80Mi
  limits:
    memory: 256Mi

nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
maxUnavailable: 1  # nodes at a time in a rolling upgrade
podAnnotations: {}
podLabels: {}  # for all the chart's pods
# More environment, such as KUBERNETES_SERVICE_HOST where Services do not work without CNI.
env: {}
# true lets `status --verify` see the containers' processes as well as their cgroups.
hostPID: false

# The runtimes' default AppArmor and SELinux profiles deny the system bus and the host's cgroups.
appArmorProfile:
  type: Unconfined
seLinuxOptions:
  type: spc_t

# After `helm uninstall`, run `nri-topology reset` on each node.
reset:
  enabled: true
  timeoutSeconds: 180

windows:
  enabled: false
  image:
    repository: localhost/nri-topology-windows
    tag: ""
    pullPolicy: IfNotPresent
  criEndpoint: npipe:////./pipe/containerd-containerd
  nodeSelector: {}
