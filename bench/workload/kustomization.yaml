configMapGenerator:
  - name: workload
    files: [workload.c, jitter.c]
generatorOptions:
  disableNameSuffixHash: true
