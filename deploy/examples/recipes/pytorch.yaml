# Training follows its GPUs with no annotation. Inference on CPUs is bound by memory bandwidth, so it spreads.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  containers:
    - name: main
      image: registry.example.com/pytorch-job
      command: [torchrun, --nproc-per-node=8, train.py]
      resources:
        limits: {cpu: 64, memory: 256Gi, nvidia.com/gpu: 8}
---
apiVersion: v1
kind: Pod
metadata:
  name: infer
  annotations:
    smt.topology.nri.io: single-thread
    spread.topology.nri.io: l3
spec:
  containers:
    - name: main
      image: registry.example.com/pytorch-job
      command: [sh, -c, 'OMP_NUM_THREADS=$(nproc) OMP_PROC_BIND=true exec python serve.py']
      resources:
        limits: {cpu: 32, memory: 64Gi}
