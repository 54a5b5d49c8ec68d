"""`rdmad.start_job()` and `rdmad-job`: a daemon on each node of a job. docs/jobs.md is the guide.

    node 0                                       node 1
    ranks ── supervisor (the leader) ═══ TLS ═══ supervisor (a follower) ── ranks
                 │                                   │
               daemon, with the catalog            daemon

A *supervisor* is a process that owns one node's daemon, so that no single rank has to. Each rank
keeps a Unix socket open to it. The kernel closes that socket however the rank ends, which is how
the supervisor knows when to stop. Followers keep a TLS connection open to the leader in the same
way.

Supervisors find each other by exchanging *cards* on a *board*: torchrun's store, a shared folder
under Slurm, or an actor under Ray. Anyone may read a board, so a card holds no secret. The leader's
card has its port and the certificate of the job's CA. A follower's has the hash of a random token.
The follower shows that token over TLS, and gets the job's key in return.
"""
