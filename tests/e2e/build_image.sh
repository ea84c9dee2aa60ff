#!/bin/bash
# build_image.sh ARCHIVE [TREE TAG]: builds deploy/Containerfile with buildah, for `ctr images import`.
# Needs root. No image registry is used: the base is made of Debian's packages, from the host's mirror.
set -euo pipefail
archive=$1
project=${2:-$(cd "$(dirname "$0")/../.." && pwd)}
work=${LAB_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/nri-lab}/image
base=localhost/debian-base image=localhost/nri-topology:${3:-test}

type -P buildah >/dev/null ||
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends buildah
mkdir -p "$work"
# Its mounts end with it. Where overlayfs cannot be mounted, set STORAGE_DRIVER=vfs.
buildah() {
    unshare --mount buildah --root "$work/store" --runroot "$work/run" \
        --storage-driver "${STORAGE_DRIVER:-overlay}" "$@"
}

if ! buildah inspect --type image "$base" &>/dev/null; then
    mkdir -p "$work/base"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    mmdebstrap --variant=apt --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' trixie "$work/base/base.tar" "deb $mirror trixie main"
    printf '%s\n' 'FROM scratch' 'ADD base.tar /' >"$work/base/Containerfile"
    buildah build --tag "$base" "$work/base"
    rm -r "$work/base"
fi

# The host's pip fetches the wheels, so the build needs none of the host's settings.
"${PYTHON:-python3}" -m pip download -q --dest "$work/wheels" --only-binary :all: --python-version 3.13 \
    -c "$project/requirements/dev.txt" -r "$project/requirements/run.txt" hatchling
printf '%s\n' '[global]' 'no-index = true' 'find-links = /mnt' >"$work/pip.conf"

buildah build --isolation chroot --layers --pull-never --build-arg "BASE=$base" \
    --volume "$work/wheels:/mnt:ro" --volume "$work/pip.conf:/etc/pip.conf:ro" \
    --file "$project/deploy/Containerfile" --tag "$image" "$project"
rm -f "$archive"
buildah push "$image" "docker-archive:$archive:$image"
