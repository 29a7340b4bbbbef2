# Puts the private disk over the image, and becomes the agent. The arguments are the agent's environment.
set -eu
/busybox mkdir -p /proc /dev /image /disk /new
/busybox mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /*.ko; do insmod "$module"; done

mount -t erofs -o ro /dev/vda /image
mount -t ext4 -o noatime,discard,noinit_itable,no_prefetch_block_bitmaps,nobarrier /dev/vdb /disk
mkdir /disk/upper /disk/work
# With these options a directory of the image can be renamed, and its hard links stay one file when written to.
mount -t overlay -o lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,index=on,xino=on root /new

ip link set lo up
ip link set eth0 mtu "$mtu" up
ip address add "$address/30" dev eth0
ip route add default via "$gateway"

mount -t proc proc /new/proc
exec env -i "$@" /busybox switch_root /new $agent /proc/self/fd/0 </agent.zip 3</disk/upper
