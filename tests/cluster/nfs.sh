#!/bin/bash
# Runs the stress program on real NFS 3 and 4.2, in a virtual machine that has no network card.
#
#   tests/cluster/nfs.sh [ROUNDS]
#
# For Debian; it needs no root and no KVM. It downloads Debian's kernel, busybox and NFS server into
# $MEGAAOT_NFS_DIR (default .env/nfs) and installs nothing.
set -euo pipefail
top=$(cd "$(dirname "$0")/../.." && pwd)
work=${MEGAAOT_NFS_DIR:-$top/.env/nfs}
rounds=${1:-3}
packages=$work/packages
guest=$work/guest

fail() { echo "nfs.sh: $*" >&2 && exit 1; }

download() {
    local kernel libraries wanted=(busybox-static nfs-kernel-server nfs-common rpcbind netbase)
    kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
    [ -n "$kernel" ] || fail "apt knows no linux-image-amd64; run apt-get update"
    mapfile -t libraries < <(apt-get --simulate --no-install-recommends install "${wanted[@]}" |
        awk '/^Inst lib/ { print $2 }')
    rm -rf "$work/debs" "$packages.new" && mkdir -p "$work/debs"
    (cd "$work/debs" && apt-get -qq download "$kernel" "${wanted[@]}" "${libraries[@]}")
    for file in "$work"/debs/*.deb; do dpkg-deb --extract "$file" "$packages.new"; done
    rm -r "$work/debs"
    mv "$packages.new" "$packages"
}

packaged() { find "$packages" -type f -path "$1" -print -quit; }

add_program() {
    local search=$packages/lib/x86_64-linux-gnu:$packages/usr/lib/x86_64-linux-gnu library
    install -D "$1" "$guest/bin/$(basename "$1")"
    for library in $(LD_LIBRARY_PATH=$search ldd "$1" | awk '/=> \// { print $3 }'); do
        install -D "$library" "$guest/lib/x86_64-linux-gnu/$(basename "$library")"
    done
}

make_guest() {
    local program modules
    rm -rf "$guest"
    install -D "$top/tests/cluster/nfs_guest.sh" "$guest/init"
    install -D "$(packaged '*bin/busybox')" "$guest/bin/busybox"
    install -D /lib64/ld-linux-x86-64.so.2 "$guest/lib64/ld-linux-x86-64.so.2"
    ln -s busybox "$guest/bin/sh"
    for program in rpcbind exportfs rpc.mountd; do add_program "$(packaged "*bin/$program")"; done
    add_program "$top/bazel-bin/tests/cluster/stress"
    mkdir "$guest/etc"
    cp /etc/netconfig "$guest/etc" 2>/dev/null || cp "$packages/etc/netconfig" "$guest/etc"
    cp "$packages"/etc/{protocols,rpc,services} "$guest/etc"
    modules=$(dirname "$(packaged '*/modules.order')")
    mkdir -p "$guest/lib/modules/${modules##*/}"
    find "$modules" -regextype egrep \
        -regex '.*/(fs/(nfs|nfsd|nfs_common|lockd|fscache|netfs)|net/(sunrpc|dns_resolver))/.*\.ko.*' \
        ! -path '*rdma*' -exec cp -t "$guest/lib/modules/${modules##*/}" {} +
    (cd "$guest" && find . | bin/busybox cpio -o -H newc -R 0:0 2>/dev/null) >"$work/initramfs"
}

command -v qemu-system-x86_64 >/dev/null || fail "it needs QEMU: apt-get install qemu-system-x86"
"$top/dev" bazel build //tests/cluster:stress
[ -d "$packages" ] || download
make_guest
timeout --foreground 1800 qemu-system-x86_64 -accel tcg -nic none -m 2048 -no-reboot \
    -display none -monitor none -serial stdio -kernel "$(packaged '*/vmlinuz-*')" \
    -initrd "$work/initramfs" \
    -append "console=ttyS0 loglevel=1 panic=-1 mitigations=off rounds=$rounds" </dev/null |
    tee "$work/console.log"
grep -q '^all passed' "$work/console.log" || fail "failed; the output is in $work/console.log"
