"""Every limit and delay that the rules set themselves.

Routing is judged in the agent. The limits for NVLink, GPU memory and device ELBI are its settings too, and reach the
rules as `moe_threshold`.
"""

PAGE_MINUTES = 1  # that a critical fault in the routing or a GPU must last
WARN_MINUTES = 10  # that any other must last, in one and the same pod
MISSING_HOOK_MINUTES = 60  # longer than a large model takes to download and load
GAP_MINUTES = 2  # of missed scrapes or relief, which neither resolve an alert nor restart its delay
EVENT_MINUTES = 15  # for which one XID error, ECC error or failed action keeps its alert firing

MOST_PODS = 0.5  # share of a model's pods beyond which a fault that has already paged pages again
SPREAD_MINUTES = 2  # how far back the rule looks for that earlier page; several evaluations, so that none misses it

CHECK_RETRY_MINUTES = 20  # longer than the agent waits by default before it tries a failed check again
UNCHECKED_MINUTES = 30  # that checks must keep failing; longer than the above, so that one failure raises nothing

COVERAGE = 0.95  # share of the scheduled tokens that every layer must be seen for

SIBLING_NATS = 0.3  # between a pod's mean router entropy and the median of its checkpoint's pods
SIBLINGS = 3  # the fewest pods that have a meaningful median
SIBLING_TOKENS = 2048  # in ten minutes, for a pod to be compared

DEVICE_ROUTES = 1000  # per GPU and layer in five minutes, so that chance moves device ELBI by 0.03 at most

THROTTLED_SHARE = 0.5  # of the time
PCIE_FULL = 0.7  # of the link's capacity, which packet headers keep real transfers from reaching
GPU_IDLE = 0.3  # utilisation
GPU_BUSY = 0.9  # utilisation
MEMORY_IDLE = 0.15  # share of the time in which GPU memory is read or written
POWER_IDLE = 0.5  # of the power limit; a kernel that computes draws nearly all of it, and one that spins little
SLOWDOWN = 2  # decode step time over its usual value
BATCH_GROWTH = 1.25  # tokens in a decode step over their usual number, beyond which slower steps are expected
USUAL_HOURS = 6  # of history, whose median is the usual value
