# For the stock kube-scheduler, with `nri-topology extender` beside it.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceName: nri-topology-scheduler
  resourceNamespace: kube-system
profiles:
  - schedulerName: nri-topology
extenders:
  - urlPrefix: http://127.0.0.1:9848
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    # An aligned place then leads a misaligned one by 80 points, and a pod's own preferences give up to 200.
    weight: 1
    nodeCacheCapable: true
    httpTimeout: 5s
    # While the extender is away, pods wait rather than go to nodes that may refuse them.
    ignorable: false
