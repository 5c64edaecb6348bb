#!/bin/sh
# The first process of nfs.sh's virtual machine: an NFS server, and two mounts of it over loopback
# that share no cache. `rounds` comes from the kernel's command line.
set -e
export PATH=/bin
/bin/busybox --install -s /bin
trap 'poweroff -f' EXIT
mkdir -p /proc /dev /run /tmp /export /a /b /var/lib/nfs/v4recovery
ln -s /run /var/run
mount -t proc proc /proc
mount -t devtmpfs dev /dev
mount -t tmpfs export /export
mount -t tmpfs tmp /tmp
ip link set lo up
printf 'root:x:0:0::/:/bin/sh\n_rpc:x:100:100::/:/bin/false\n' >/etc/passwd
echo '127.0.0.1 localhost' >/etc/hosts
touch /var/lib/nfs/etab /var/lib/nfs/rmtab
depmod
for module in nfsd nfsv3 nfsv4; do modprobe $module; done

mount -t nfsd nfsd /proc/fs/nfsd
rpcbind
echo '/export 127.0.0.1(rw,sync,no_root_squash,no_subtree_check,insecure,fsid=0)' >/etc/exports
exportfs -a
rpc.mountd
echo 10 >/proc/fs/nfsd/nfsv4gracetime
echo 10 >/proc/sys/fs/nfs/nlm_grace_period
echo 8 >/proc/fs/nfsd/threads
echo "Linux $(uname -r)"

run() {
    echo "NFS $1"
    for place in /a /b; do
        mount -t nfs -o "vers=$1,nosharecache,port=2049,addr=127.0.0.1,$3" "127.0.0.1:$2" $place
    done
    stress "/a/$1" "/b/$1" "/tmp/$1" "${rounds:?}"
    umount /a /b
}
run 3 /export nolock,proto=tcp,mountproto=tcp
run 4.2 / clientaddr=127.0.0.1
echo "all passed"
