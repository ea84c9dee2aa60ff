# CloudNativePG's instances, but not its poolers or Jobs. To have them pinned, give the Cluster's `resources`
# equal requests and limits in whole CPUs. Otherwise they are confined to the NUMA node.
profiles:
  - name: cloudnative-pg
    matchLabels: {cnpg.io/podRole: instance}
    defaults:
      align/container.postgres: numa
      smt/container.postgres: whole-cores
