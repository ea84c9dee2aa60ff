# DPDK polls on every CPU that it is given, so it wants whole cores beside its NIC, with nothing else on them.
apiVersion: v1
kind: Pod
metadata:
  name: dpdk
  namespace: kube-system  # `quiet` needs one of the trustedNamespaces
  annotations:
    align.topology.nri.io: numa
    smt.topology.nri.io: whole-cores
    quiet.topology.nri.io: all
spec:
  containers:
    - name: main
      image: registry.example.com/dpdk
      command: [sh, -c]
      args:
        - |
          lcores=$(echo "$NRI_TOPOLOGY_CPUS" | awk -v RS=, -F- '{for (c = +$1; c <= +$NF; c++) print n++ "@" c}' | paste -sd,)
          exec dpdk-testpmd --lcores "$lcores" -a "$PCIDEVICE_EXAMPLE_COM_VF" -- --stats-period 10
      securityContext:
        capabilities: {add: [IPC_LOCK]}
      resources:
        limits: {cpu: 4, memory: 1Gi, hugepages-1Gi: 2Gi, example.com/vf: 1}
      volumeMounts:
        - {name: pages, mountPath: /dev/hugepages}
  volumes:
    - name: pages
      emptyDir: {medium: HugePages}
