# Puts the private disk over the image, and becomes the agent. The arguments are the agent's environment.
set -eu
/busybox mkdir -p /proc /dev /image /again /disk /new
/busybox mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /*.ko; do insmod "$module"; done

mount -t erofs -o ro /dev/vda /image
# Images pad their directories with whiteouts, which Linux hides only in a directory that two layers have.
losetup -r /dev/loop7 /dev/vda
mount -t erofs -o ro /dev/loop7 /again
mount -t ext4 -o noatime,discard,noinit_itable,no_prefetch_block_bitmaps,nobarrier /dev/vdb /disk
mkdir /disk/upper /disk/work
# Without redirect_dir, a directory of the image could not be renamed.
mount -t overlay -o lowerdir=/image:/again,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,xino=on root /new

ip link set lo up
ip link set eth0 mtu "$mtu" up
ip address add "$address/30" dev eth0
ip route add default via "$gateway"

mount -t proc proc /new/proc
exec env -i "$@" /busybox switch_root /new $agent /proc/self/fd/0 </agent.zip 3</disk/upper
