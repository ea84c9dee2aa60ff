# `lab build`: host tools, Kubernetes, and the guest's disk image. Sourced by `lab`.

HOST_PACKAGES=(qemu-system-x86 qemu-utils mmdebstrap e2fsprogs openssh-client openssl socat
               debian-archive-keyring)
GUEST_PACKAGES=linux-image-cloud-amd64,systemd-sysv,udev,dbus,kmod,openssh-server,iproute2,iptables
GUEST_PACKAGES+=,procps,python3,busybox-static,containerd,runc,crun,containernetworking-plugins
KUBERNETES=1.34
KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
WORK=$LAB_DIR/build
ROOT=$WORK/root
WHEELS=$PROJECT/requirements/run.txt

install_host_tools() {
    say "installing host packages"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${HOST_PACKAGES[@]}" >/dev/null
    [[ -x $BIN/kubelet ]] && return
    say "installing Kubernetes $KUBERNETES and etcd from conda-forge"
    micromamba create -qy -p "$LAB_DIR/k8s" --override-channels -c conda-forge \
        kubernetes-{server,node,client}="$KUBERNETES" etcd
}

debian_mirror() {
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p
}

# Debian testing's containerd and runc, unpacked beside the stable ones.
add_containerd_2() {
    local state=$WORK/apt deb
    mkdir -p "$state"/{lists/partial,cache/archives/partial,parts}
    echo "deb [signed-by=$KEYRING] $(debian_mirror) forky main" >"$state/sources.list"
    local apt=(apt-get -qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/parts"
               -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state/cache" -o Dir::State::Status=/dev/null)
    "${apt[@]}" update && (cd "$state" && "${apt[@]}" download 'containerd=2.1.*' runc) || return
    for deb in "$state"/*.deb; do dpkg-deb -x "$deb" "$ROOT/opt/containerd-2.1" || return; done
}

# make_image NAME COMMAND_JSON: the guest's static busybox as an archive for `ctr images import`.
make_image() {
    local dir=$WORK/image-$1 applet
    mkdir -p "$dir"/fs/{bin,etc,tmp,usr} "$ROOT/opt/images"
    cp "$ROOT/usr/bin/busybox" "$dir/fs/bin/"
    for applet in $("$dir/fs/bin/busybox" --list); do
        [[ $applet == busybox ]] || ln -s busybox "$dir/fs/bin/$applet"
    done
    # With these links, mounting the node's /usr gives a pod the node's programs.
    ln -s usr/lib usr/lib64 "$dir/fs/"
    tar -C "$dir/fs" -cf "$dir/layer.tar" .
    cat >"$dir/config.json" <<JSON
{"architecture": "amd64", "os": "linux", "config": {"Env": ["PATH=/bin:/usr/bin"], "Cmd": $2},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$dir/layer.tar" | cut -d' ' -f1)"]}}
JSON
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"lab.test/$1:1\"], \"Layers\": [\"layer.tar\"]}]" \
        >"$dir/manifest.json"
    tar -C "$dir" -cf "$ROOT/opt/images/$1.tar" manifest.json config.json layer.tar
}

# The guest has no network, and compiles far more slowly than a chroot does.
add_plugin_dependencies() {
    "${PYTHON:-python3}" -m pip install -q --root-user-action ignore --no-deps --no-compile \
        --only-binary :all: --python-version "$GUEST_PYTHON" --target "$ROOT$GUEST_SITE" -r "$WHEELS"
    chroot "$ROOT" /usr/bin/python3 -m compileall -q "$GUEST_SITE"
}

configure_guest() {
    install -m 755 "$BIN/kubelet" "$ROOT/usr/local/bin/"
    printf '%s\n' '[Match]' Driver=virtio_net '[Network]' Address=10.0.2.15/24 Gateway=10.0.2.2 \
        >"$ROOT/etc/systemd/network/lab.network"
    echo lab >"$ROOT/etc/hostname"
    echo "127.0.0.1 localhost lab" >"$ROOT/etc/hosts"
    : >"$ROOT/etc/resolv.conf"
    rm -f "$ROOT"/etc/systemd/system/{multi-user.target.wants/containerd.service,timers.target.wants/*}
    ln -s /usr/lib/systemd/system/systemd-networkd.service "$ROOT/etc/systemd/system/multi-user.target.wants/"

    rm -f "$LAB_DIR"/ssh_key{,.pub}
    ssh-keygen -q -t ed25519 -N '' -C lab -f "$LAB_DIR/ssh_key"
    install -D -m 600 "$LAB_DIR/ssh_key.pub" "$ROOT/root/.ssh/authorized_keys"
    echo "lab $(cat "$ROOT/etc/ssh/ssh_host_ed25519_key.pub")" >"$LAB_DIR/known_hosts"
}

build() {
    local sources
    sources=$(cat "$HERE/build.sh" "$WHEELS" | sha256sum)
    if [[ $sources == $(cat "$LAB_DIR/fingerprint" 2>/dev/null) ]] && command -v qemu-img >/dev/null; then
        say "the image in $LAB_DIR is up to date"
        return
    fi
    ((EUID == 0)) || die "building needs root"
    command -v micromamba >/dev/null || die "micromamba is needed, to install Kubernetes from conda-forge"
    pid_of qemu >/dev/null && die "the lab is running; use 'lab down' first"
    rm -rf --one-file-system "$WORK" "$LAB_DIR/fingerprint"
    mkdir -p "$WORK"
    install_host_tools

    say "installing Debian trixie (log: $LAB_DIR/build.log)"
    mmdebstrap --variant=apt --keyring="$KEYRING" --include="$GUEST_PACKAGES" \
        trixie "$ROOT" "deb $(debian_mirror) trixie main" >"$LAB_DIR/build.log" 2>&1
    add_containerd_2 || say "WARNING: apt has no containerd 2.1; only 'lab up 1.7' will work"
    make_image pause '["sh", "-c", "trap exit TERM; sleep inf & wait"]'
    make_image busybox '["sh"]'
    add_plugin_dependencies
    configure_guest

    say "writing the disk image"
    cp "$ROOT"/boot/vmlinuz-* "$LAB_DIR/vmlinuz"
    cp "$ROOT"/boot/initrd.img-* "$LAB_DIR/initrd"
    rm -f "$LAB_DIR/disk.img"
    mke2fs -q -t ext4 -d "$ROOT" "$LAB_DIR/disk.img" 8G >/dev/null
    rm -rf --one-file-system "$WORK"
    echo "$sources" >"$LAB_DIR/fingerprint"
    say "built in $LAB_DIR"
}
