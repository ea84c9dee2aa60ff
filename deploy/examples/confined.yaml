# Burstable pods get no CPUs of their own, but each can be kept to one NUMA node's shared CPUs.
# They spread while there is room, and move together when a pinned pod needs a whole node.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: confined
spec:
  replicas: 2
  selector:
    matchLabels: {app: confined}
  template:
    metadata:
      labels: {app: confined}
      annotations:
        align.topology.nri.io: numa
    spec:
      containers:
        - name: main
          image: busybox
          command: [sh, -c, "grep allowed_list /proc/self/status; exec sleep 1d"]
          resources:
            requests: {cpu: 500m}
