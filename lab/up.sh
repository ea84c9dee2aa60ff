# `lab up`: a fresh guest and a fresh control plane. Sourced by `lab`.

GUEST_API=10.0.2.100    # where the guest finds the API server
ETCD_URL=http://127.0.0.1:$ETCD_PORT

# For speed under emulation: boot on one CPU, skip hardening, and keep Go from spinning on 16 threads.
# QEMU translates code again if its page moves, and logind makes systemd announce every change of a unit.
KERNEL_SHORTCUTS=(maxcpus=1 mitigations=off nowatchdog norandmaps init_on_alloc=0 audit=0
                  numa_balancing=disable transparent_hugepage=never lsm=capability
                  systemd.setenv=GOMAXPROCS=2 systemd.mask=systemd-logind.service)

# spawn NAME COMMAND...: run in the background, with NAME.log and NAME.pid in $RUN.
spawn() {
    setsid "${@:2}" </dev/null >"$RUN/$1.log" 2>&1 &
    echo $! >"$RUN/$1.pid"
}

# wait_for PROCESS WHAT COMMAND...: repeat COMMAND until it succeeds, while PROCESS lives.
wait_for() {
    local deadline=$((SECONDS + 300))
    until "${@:3}" &>/dev/null; do
        sleep 1
        pid_of "$1" >/dev/null || die "$1 has stopped; see $RUN/$1.log"
        ((SECONDS < deadline)) || die "gave up waiting for $2; the logs are in $RUN"
    done
    say "$2"
}

# certificate NAME SUBJECT OPENSSL_ARGS...
certificate() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 30 \
        -keyout "$RUN/$1.key" -out "$RUN/$1.crt" -subj "$2" "${@:3}" 2>>"$RUN/openssl.log"
}

# kubeconfig NAME SERVER
kubeconfig() {
    cat >"$RUN/$1.conf" <<YAML
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: "$2", certificate-authority: ca.crt}}]
users: [{name: lab, user: {client-certificate: $1.crt, client-key: $1.key}}]
YAML
}

make_credentials() {
    certificate ca /CN=lab-ca
    local leaf=(-CA "$RUN/ca.crt" -CAkey "$RUN/ca.key" -addext basicConstraints=CA:FALSE
                -addext "subjectAltName=DNS:localhost,IP:127.0.0.1,IP:$GUEST_API")
    certificate apiserver /CN=apiserver "${leaf[@]}"
    certificate admin /O=system:masters/CN=admin "${leaf[@]}"
    certificate kubelet /O=system:nodes/CN=system:node:localhost "${leaf[@]}"
    openssl genrsa -out "$RUN/tokens.key" 2048
    kubeconfig admin "https://127.0.0.1:$API_PORT"
    kubeconfig kubelet "https://$GUEST_API:6443"
    cat >"$RUN/ssh_config" <<CONFIG
Host lab
    HostName 127.0.0.1
    Port $SSH_PORT
    User root
    IdentityFile $LAB_DIR/ssh_key
    IdentitiesOnly yes
    HostKeyAlias lab
    UserKnownHostsFile $LAB_DIR/known_hosts
    BatchMode yes
    ConnectTimeout 20
    ServerAliveInterval 20
    ControlMaster auto
    ControlPath $RUN/ssh
    ControlPersist yes
    StreamLocalBindUnlink yes
    LogLevel ERROR
CONFIG
}

start_guest() {
    local network=user,model=virtio-net-pci,restrict=on
    network+=,hostfwd=tcp:127.0.0.1:$SSH_PORT-:22,hostfwd=tcp:127.0.0.1:$KUBELET_PORT-:$KUBELET_PORT
    network+=",guestfwd=tcp:$GUEST_API:6443-cmd:socat - TCP:127.0.0.1:$API_PORT"
    qemu-img create -q -f qcow2 -F raw -b "$LAB_DIR/disk.img" "$RUN/disk.qcow2"
    # With a lower CPUID level, QEMU 10 aborts when a program asks for a leaf past the last one.
    spawn qemu qemu-system-x86_64 -nodefaults -display none -serial "file:$RUN/console.log" \
        -machine q35 -accel tcg,thread=multi -cpu Nehalem,l3-cache=on,level=0x21 \
        -smp 16,sockets=2,dies=2,cores=2,threads=2 -m 4G \
        -object memory-backend-ram,id=ram0,size=2G -numa node,nodeid=0,cpus=0-7,memdev=ram0 \
        -object memory-backend-ram,id=ram1,size=2G -numa node,nodeid=1,cpus=8-15,memdev=ram1 \
        -drive "file=$RUN/disk.qcow2,if=virtio,cache=unsafe" -device virtio-rng-pci -nic "$network" \
        -kernel "$LAB_DIR/vmlinuz" -initrd "$LAB_DIR/initrd" \
        -append "root=/dev/vda rw console=ttyS0 quiet ${KERNEL_SHORTCUTS[*]}"
}

start_api_server() {
    spawn kube-apiserver "$BIN/kube-apiserver" --etcd-servers "$ETCD_URL" \
        --bind-address 127.0.0.1 --secure-port "$API_PORT" --advertise-address "$GUEST_API" \
        --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 \
        --tls-cert-file "$RUN/apiserver.crt" --tls-private-key-file "$RUN/apiserver.key" \
        --client-ca-file "$RUN/ca.crt" --authorization-mode Node,RBAC --allow-privileged \
        --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true \
        --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file "$RUN/tokens.key" --service-account-signing-key-file "$RUN/tokens.key" \
        --kubelet-preferred-address-types Hostname --kubelet-certificate-authority "$RUN/ca.crt" \
        --kubelet-client-certificate "$RUN/admin.crt" --kubelet-client-key "$RUN/admin.key"
    wait_for kube-apiserver "API server ready" kubectl get --raw /readyz
}

start_control_plane() {
    spawn etcd "$BIN/etcd" --data-dir "$RUN/etcd" --listen-client-urls "$ETCD_URL" \
        --advertise-client-urls "$ETCD_URL" --listen-peer-urls "http://127.0.0.1:$ETCD_PEER_PORT"
    start_api_server

    local common=(--kubeconfig "$RUN/admin.conf" --leader-elect=false --secure-port 0)
    spawn kube-scheduler "$BIN/kube-scheduler" "${common[@]}"
    spawn kube-controller-manager "$BIN/kube-controller-manager" "${common[@]}" \
        --root-ca-file "$RUN/ca.crt" --node-monitor-grace-period 5m --flex-volume-plugin-dir "$RUN/flex"
}

up() {
    local version=${1:-2.1} driver=${2:-systemd}
    [[ $version =~ ^(1\.7|2\.1)$ && $driver =~ ^(systemd|cgroupfs)$ ]] ||
        die "usage: lab up [1.7|2.1] [systemd|cgroupfs]"
    [[ -f $LAB_DIR/disk.img ]] || die "there is no disk image; use 'lab build'"
    down
    rm -rf "$RUN"
    mkdir -m 700 "$RUN"

    make_credentials
    start_guest
    start_control_plane
    wait_for qemu "guest booted" guest true
    tar -C "$RUN" -c ca.crt kubelet.{conf,crt,key} | guest "tar -xm --one-top-level=/etc/kubernetes"
    install_files
    guest start-node "$version" "$driver" "$KUBELET_PORT"
    wait_for qemu "node ready" kubectl wait --for=condition=Ready --timeout=10s node/localhost
}
