# Each replica has a NUMA node, and so its memory bandwidth, apart from the other. A replica with no
# node left is refused, and starts once another has gone.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: apart
spec:
  replicas: 2
  selector:
    matchLabels: {app: apart}
  template:
    metadata:
      labels: {app: apart}
      annotations:
        anti-affinity.topology.nri.io: |
          - level: numa
            matchLabels: {app: apart}
            matchLabelKeys: [pod-template-hash]  # so that a rollout's new replicas may start beside the old
    spec:
      containers:
        - name: main
          image: busybox
          command: [sh, -c, "grep allowed_list /proc/self/status; exec sleep 1d"]
          resources:
            limits: {cpu: 2, memory: 64Mi}
