# locality.sh fills in NODE, and the annotation's value.
apiVersion: batch/v1
kind: Job
metadata:
  name: workload-service
spec:
  parallelism: 4
  completions: 4
  backoffLimit: 0
  template:
    metadata:
      annotations:
        locality.topology.nri.io: auto
    spec:
      restartPolicy: Never
      nodeName: NODE
      containers:
        - name: main
          image: gcc:14
          command: [sh, -ec]
          args:
            - |
              gcc -O2 -pthread -o /tmp/service /src/service.c
              exec /tmp/service 16 4000 60 60
          resources:
            requests: {cpu: 1, memory: 128Mi}
          volumeMounts:
            - {name: source, mountPath: /src}
      volumes:
        - name: source
          configMap: {name: workload-service}
