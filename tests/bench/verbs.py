"""What the verbs transport itself costs for each request.

That is everything from Channel::Read to its callback: the hand-over between two threads, cutting
and posting, arming, epoll and reaping. It is not the daemon's work for each piece (leases, the
callback's own state, checksums), nor a real driver's doorbells and interrupts.
"""

import statistics

from tools.cluster import finish, start

WINDOW = 128  # The most pieces that a daemon has in flight.
LINK_GBPS = 400


def time_reads(in_flight, *read_bytes):
    """Returns the median rate in Gb/s, and the allocations and requests of all rounds."""
    result = finish(start("verbs_bench", in_flight, *read_bytes))
    rounds = result["rounds"]
    request_bytes = rounds[0]["bytes"] / rounds[0]["requests"]
    rate = statistics.median(each["requests"] / each["seconds"] for each in rounds)
    gbps = rate * request_bytes * 8 / 1e9
    print(
        f"  reads of {result['read_bytes'] // 1024} KiB, {in_flight} in flight: "
        f"{rate / 1e6:.2f} million requests of {request_bytes / 1024:.0f} KiB a second, "
        f"enough for {gbps:.0f} Gb/s",
        flush=True,
    )
    return gbps, *(sum(each[field] for each in rounds) for field in ("allocations", "requests"))


def bench_verbs(targets):
    print("The verbs transport on one core, against a double that moves no bytes (not a NIC)")
    pieces = [time_reads(WINDOW), time_reads(1)]
    small = [time_reads(WINDOW, size) for size in (64 * 1024, 4 * 1024)]
    ratio = min(gbps for gbps, _, _ in pieces) / LINK_GBPS
    targets.check(
        f"whole pieces, the slower, at least {LINK_GBPS} Gb/s", f"{ratio:.1f}x", ratio >= 1
    )
    _, allocations, requests = map(sum, zip(*pieces, *small, strict=True))
    targets.check("no allocation", f"{allocations} in {requests:,} requests", allocations == 0)
