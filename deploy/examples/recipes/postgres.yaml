# PostgreSQL with its shared buffers in huge pages, all on the NUMA node of its CPUs.
apiVersion: v1
kind: Pod
metadata:
  name: postgres
  annotations:
    align.topology.nri.io: numa
spec:
  containers:
    - name: main
      image: postgres:17
      args: [-c, shared_buffers=8GB, -c, huge_pages=on]
      envFrom:
        - secretRef: {name: postgres}  # with POSTGRES_PASSWORD
      resources:
        # Its shared memory is a little more than the buffers: `postgres -C shared_memory_size` says how much.
        limits: {cpu: 8, memory: 8Gi, hugepages-2Mi: 9Gi}
