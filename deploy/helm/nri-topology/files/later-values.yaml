# Made from values.yaml by `make manifests`.
admissionWarnings: true
hostConfigs: []
kubelet:
  cgroupDriver: auto
  configDirs:
  - /etc/kubernetes/kubelet
  - /run/k0s/kubelet
  configFile: ''
  rootDir: /var/lib/kubelet
poolLabel: ''
pools: {}
quiet:
  enabled: false
readPods: true
runtime:
  criSocket: ''
  nriSocket: /var/run/nri/nri.sock
  updateSocket: auto
scheduler:
  binPacking: false
  config: {}
  disruptionBudget: true
  enabled: false
  env: {}
  evictAfter: ''
  extenderResources:
    limits:
      memory: 1Gi
    requests:
      cpu: 100m
      memory: 128Mi
  featureGates: {}
  image:
    pullPolicy: IfNotPresent
    repository: registry.k8s.io/kube-scheduler
    tag: ''
  nodeSelector: {}
  priorityClassName: system-cluster-critical
  profile: {}
  replicas: 2
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
  route: requirements
  routeDevices: []
  tolerations: []
  weight: 1
