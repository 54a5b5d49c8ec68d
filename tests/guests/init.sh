#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process. It brings up Soft-RoCE, then runs the host's commands among the host's
# files. The kernel passes NUMBER, MTU and SYSTEMD from its command line.
/bin/busybox --install -s /bin
set -e

mkdir -p /host /dev /proc
mount -t devtmpfs dev /dev
mount -t proc proc /proc
for module in /modules/*.ko; do insmod "$module" || echo "skipped $module"; done

options=trans=virtio,version=9p2000.L,msize=512000
shared=$(cat /shared-path)
mount -t 9p -o "$options,ro,cache=loose" host /host
if [ -n "$SYSTEMD" ]; then # Packages can then be installed, into the guest's memory.
  mkdir /changes
  mount -t tmpfs changes /changes
  mkdir /changes/upper /changes/work
  mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /host
fi
mount -t 9p -o "$options" shared "/host$shared"
mount -t devtmpfs dev /host/dev
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t tmpfs run /host/run

export PATH=/usr/sbin:/usr/bin:/sbin:/bin
ip link set lo up
# Two rails with no route between them: an interface answers ARP only for its own address.
echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
ip link set eth0 mtu "$MTU" up
ip link set eth1 mtu 4200 up
for rail in 0 1; do
  ip address add "192.168.7$rail.$NUMBER/24" dev "eth$rail"
  chroot /host rdma link add "rxe$rail" type rxe netdev "eth$rail"
done

[ -n "$SYSTEMD" ] || exec chroot /host /bin/sh "$shared/jobs.sh"

# If the host is a container, systemd would take this guest for one, and ignore its command line.
rm -f /host/.dockerenv
cat >/host/etc/systemd/system/jobs.service <<EOF
[Service]
ExecStart=/bin/sh $shared/jobs.sh
EOF
exec switch_root /host /lib/systemd/systemd --unit=jobs.service
