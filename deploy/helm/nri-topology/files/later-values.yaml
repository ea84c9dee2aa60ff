# Made from values.yaml by `make manifests`.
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
  enabled: false
  evictAfter: ''
  extenderResources:
    limits:
      memory: 1Gi
    requests:
      cpu: 100m
      memory: 128Mi
  image:
    pullPolicy: IfNotPresent
    repository: registry.k8s.io/kube-scheduler
    tag: ''
  nodeSelector: {}
  priorityClassName: system-cluster-critical
  replicas: 2
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
  tolerations: []
