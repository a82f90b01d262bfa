#!/usr/bin/env bash
# Build a target of the Dockerfile with Docker, or else with Buildah. If SIF is given, also convert it to that file.
#
#   tools/build_container.sh TARGET TAG [SIF]
#
# TORCH and BASE are the Dockerfile's arguments; for Buildah, BASE may be `debootstrap`. BUILD_OPTIONS go to
# the builder. pip's own PIP_CERT and PIP_FIND_LINKS are passed to the build.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$1
tag=$2
sif=${3:-}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

read -ra options <<<"${BUILD_OPTIONS:-}"
options+=(--target "$target" --tag "$tag" --build-arg "TORCH=${TORCH:-cpu}")
[ -z "${PIP_CERT:-}" ] || options+=(--secret "id=certificates,src=$PIP_CERT")
[ ! -d "${PIP_FIND_LINKS:-}" ] || options+=(--build-context "wheels=$PIP_FIND_LINKS")

# Build a base image from Debian's packages and conda-forge's Python, without a registry. This needs root.
bootstrap_base_image() {
    buildah inspect --type image "$1" &>/dev/null && return
    debootstrap --variant=minbase trixie "$scratch/root" >/dev/null
    rm "$scratch"/root/var/cache/apt/archives/*.deb
    micromamba create --quiet --yes --always-copy --prefix "$scratch/root/opt/python" --relocate-prefix /opt/python \
        --channel conda-forge "python=$(cat .python-version)"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$scratch/root" /
    buildah config --env PATH=/opt/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" "$1"
}

if docker info &>/dev/null; then
    docker build "${options[@]}" ${BASE:+--build-arg "BASE=$BASE"} .
    source=docker-daemon image=$tag
elif command -v buildah >/dev/null; then
    if [ -z "${BASE:-}" ] && ! buildah pull --quiet --retry 0 "$(sed -n 's/^ARG BASE=//p' Dockerfile)"; then
        echo "The base image cannot be pulled, so debootstrap makes one."
        BASE=debootstrap
    fi
    [ "${BASE:-}" != debootstrap ] || bootstrap_base_image debootstrap
    buildah bud --isolation chroot --layers "${options[@]}" ${BASE:+--build-arg "BASE=$BASE"} .
    source=oci-archive image=$scratch/image.tar
    [ -z "$sif" ] || buildah push --quiet --disable-compression "$tag" "oci-archive:$image"
else
    echo "Building needs a running Docker engine, or Buildah." >&2
    exit 1
fi

if [ -n "$sif" ]; then
    singularity=$(command -v apptainer || command -v singularity) || {
        echo "$tag is built. A SIF of it needs Apptainer or Singularity." >&2
        exit 1
    }
    mkdir -p "$(dirname "$sif")"
    "$singularity" build --force --build-arg "SOURCE=$source" --build-arg "IMAGE=$image" "$sif" singularity.def
fi
