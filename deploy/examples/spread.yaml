# For work that is bound by memory bandwidth: a few cores in each L3 cache of one NUMA node.
apiVersion: v1
kind: Pod
metadata:
  name: spread
  annotations:
    spread.topology.nri.io: l3
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "grep allowed_list /proc/self/status; exec sleep 1d"]
      resources:
        limits: {cpu: 4, memory: 64Mi}
