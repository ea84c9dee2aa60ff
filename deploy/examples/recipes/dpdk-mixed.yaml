# DPDK with its main lcore on shared CPUs, so that all four exclusive CPUs forward packets.
apiVersion: v1
kind: Pod
metadata:
  name: dpdk-mixed
  namespace: kube-system  # `quiet` needs one of the trustedNamespaces, and there the quota is lifted too
  annotations:
    cpus.topology.nri.io: mixed
    align.topology.nri.io: numa
    smt.topology.nri.io: whole-cores
    quiet.topology.nri.io: interrupts, c-states
spec:
  containers:
    - name: main
      image: registry.example.com/dpdk
      command: [sh, -c]
      args:
        - |
          pollers=$(echo "$NRI_TOPOLOGY_CPUS" | awk -v RS=, -F- '{for (c = +$1; c <= +$NF; c++) print ++n "@" c}' | paste -sd,)
          exec dpdk-testpmd --lcores "0@($NRI_TOPOLOGY_SHARED_CPUS),$pollers" -a "$PCIDEVICE_EXAMPLE_COM_VF" \
            -- --nb-cores 4 --rxq 4 --txq 4 --stats-period 10
      securityContext:
        capabilities: {add: [IPC_LOCK]}
      resources:
        limits: {cpu: 4200m, memory: 1Gi, hugepages-1Gi: 2Gi, example.com/vf: 1}
      volumeMounts:
        - {name: pages, mountPath: /dev/hugepages}
  volumes:
    - name: pages
      emptyDir: {medium: HugePages}
