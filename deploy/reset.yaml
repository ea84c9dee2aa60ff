# Made from the Helm chart by `make manifests`.
# Runs `reset` once on each node. A pod is ready when its node is done.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nri-topology-reset
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nri-topology
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nri-topology
      app.kubernetes.io/component: reset
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nri-topology
        app.kubernetes.io/component: reset
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      hostNetwork: true
      priorityClassName: "system-node-critical"
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      initContainers:
        - name: reset
          image: "localhost/nri-topology:0.2.0"
          imagePullPolicy: IfNotPresent
          # `helm template` prints hooks too, so this pod may run beside the plugin. It then waits.
          command:
            - sh
            - -c
            - |
              [ -e /release/config.yaml ] && echo "Waiting: nri-topology is still installed."
              while [ -e /release/config.yaml ]; do sleep 5; done
              exec nri-topology "$@"
            - sh
          args: [reset, --host-root=/host, --wait=60]
          env:
            - {name: NRI_TOPOLOGY_HOST_ROOT, value: /host}
            - {name: NRI_TOPOLOGY_SOCKET, value: "/var/run/nri/nri.sock"}
          securityContext:
            runAsUser: 0  # the sockets and the cgroup files are root's
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [DAC_OVERRIDE]  # the root of the cgroup tree has no write permission
            seccompProfile:
              type: RuntimeDefault
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: release, mountPath: /release, readOnly: true}
            - {name: runtime, mountPath: "/var/run/nri", readOnly: true}
            - {name: containerd, mountPath: "/host/run/containerd", readOnly: true}
            - {name: crio, mountPath: "/host/run/crio", readOnly: true}
            - {name: k0s, mountPath: "/host/run/k0s", readOnly: true}
            - {name: k3s, mountPath: "/host/run/k3s/containerd", readOnly: true}
            - {name: sys, mountPath: "/host/sys", readOnly: true}
            - {name: cgroups, mountPath: "/host/sys/fs/cgroup", readOnly: false}
            - {name: state, mountPath: "/host/run/nri-topology", readOnly: false}
            - {name: dbus, mountPath: "/host/run/dbus", readOnly: true}
            - {name: pod-resources, mountPath: "/host/var/lib/kubelet/pod-resources", readOnly: true}
            - {name: device-plugins, mountPath: "/host/var/lib/kubelet/device-plugins", readOnly: true}
            - {name: host-config-0, mountPath: "/host/etc/kubernetes/kubelet", readOnly: true}
      containers:
        - name: done
          image: "localhost/nri-topology:0.2.0"
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
      volumes:
        - name: release  # empty once the release is gone
          configMap: {name: nri-topology, optional: true}
        - name: runtime
          hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}
        - name: containerd
          hostPath: {path: "/run/containerd", type: DirectoryOrCreate}
        - name: crio
          hostPath: {path: "/run/crio", type: DirectoryOrCreate}
        - name: k0s
          hostPath: {path: "/run/k0s", type: DirectoryOrCreate}
        - name: k3s
          hostPath: {path: "/run/k3s/containerd", type: DirectoryOrCreate}
        - name: sys
          hostPath: {path: "/sys", type: Directory}
        - name: cgroups
          hostPath: {path: "/sys/fs/cgroup", type: Directory}
        - name: state
          hostPath: {path: "/run/nri-topology", type: DirectoryOrCreate}
        - name: dbus
          hostPath: {path: "/run/dbus", type: DirectoryOrCreate}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: DirectoryOrCreate}
        - name: host-config-0
          hostPath: {path: "/etc/kubernetes/kubelet", type: DirectoryOrCreate}
