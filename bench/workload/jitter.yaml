apiVersion: batch/v1
kind: Job
metadata:
  name: jitter
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        cpus.topology.nri.io: exclusive
        quiet.topology.nri.io: all
    spec:
      restartPolicy: Never
      nodeSelector:
        topology.nri.io/workload: "true"
      containers:
        - name: main
          image: gcc:14
          command: [sh, -ec, "gcc -O2 -pthread -o /tmp/jitter /src/jitter.c; sleep 5; /tmp/jitter 30"]
          resources:
            limits: {cpu: 4, memory: 512Mi}
          volumeMounts:
            - {name: source, mountPath: /src}
      volumes:
        - name: source
          configMap: {name: workload}
