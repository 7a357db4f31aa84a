/* All that linux/kfd_ioctl.h needs of this header, which Debian 12 does not install. */
#include <linux/types.h>
