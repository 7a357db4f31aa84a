#!/bin/sh
# Process 1 of a test node, in namespaces of its own. Arguments: its folder, then for each cgroup
# hierarchy MOUNT_POINT:CONTROLLERS.
set -eu
folder=$1
shift

# The kubelet and privileged pods are root here. They may write only beside the node's folder.
for writable in "${TMPDIR:-/tmp}" "$folder/../.."; do
    mount --rbind "$writable" "$writable"
done
mount -o remount,bind,ro /

mount -t tmpfs tmpfs /run
mount --bind "$folder/lib" /var/lib
mount --bind "$folder/log" /var/log
# As on GKE, even where it is a file system of its own.
mount --rbind /usr /usr
mount -o remount,bind,ro /usr

umount --recursive --lazy /sys/fs/cgroup
mount -t tmpfs tmpfs /sys/fs/cgroup
for hierarchy; do
    mkdir -p "${hierarchy%%:*}"
    case ${hierarchy#*:} in
    "") mount -t cgroup2 cgroup2 "${hierarchy%%:*}" ;;
    *) mount -t cgroup -o "${hierarchy#*:}" cgroup "${hierarchy%%:*}" ;;
    esac
done

# The kubelet would change these on the real kernel unless it finds the values that it wants.
mount --bind -o ro /proc/sys /proc/sys
# These belong to the test's own network.
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
for wanted in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${wanted#*=}" >"$file"
    [ ! -e "/proc/sys/${wanted%=*}" ] || mount --bind "$file" "/proc/sys/${wanted%=*}"
done

# A share of a stand-in APU takes RAM, so the kubelet must find as much as such a machine has.
sed 's/^MemTotal:.*/MemTotal: 134217728 kB/' /proc/meminfo >/run/meminfo
mount --bind /run/meminfo /proc/meminfo

# For pods that follow the node's mounts. unshare has cut these off from the machine's.
mount --make-rshared /

touch "$folder/booted"
# A shell that waits also reaps orphans.
sleep infinity &
wait
