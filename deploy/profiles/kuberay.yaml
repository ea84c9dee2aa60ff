# KubeRay's workers, each on one NUMA node beside its GPUs. Their containers' names are the user's own.
# A worker that needs more CPUs or GPUs than one NUMA node has would be refused: list such groups under NotIn.
profiles:
  - name: kuberay
    matchLabels: {ray.io/node-type: worker}
    matchExpressions:
      - {key: ray.io/group, operator: NotIn, values: [whole-node]}
    defaults: {align: numa, scope: pod}
