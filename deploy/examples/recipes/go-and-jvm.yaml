# Both runtimes size their thread pools by the CPUs that they may run on, so a pinned one needs no flag for that.
apiVersion: v1
kind: Pod
metadata:
  name: go
  annotations:
    align.topology.nri.io: l3
spec:
  containers:
    - name: main
      image: registry.example.com/go-service
      resources:
        limits: {cpu: 4, memory: 2Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: jvm
  annotations:
    align.topology.nri.io: numa
spec:
  containers:
    - name: main
      image: registry.example.com/java-service
      env:
        - {name: JAVA_TOOL_OPTIONS, value: "-XX:MaxRAMPercentage=75 -XX:+AlwaysPreTouch"}
      resources:
        limits: {cpu: 8, memory: 16Gi}
