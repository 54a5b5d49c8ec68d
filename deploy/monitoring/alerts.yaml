groups:
  - name: rdmad
    rules:
      - alert: RdmadDown
        # Under a job of another name, a daemon is known only for a day after its last answer.
        expr: up{job=~".*rdmad.*"} == 0 or (up == 0 and on (job, instance) last_over_time(rdmad_info[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: rdmad on {{ $labels.instance }} does not answer.
          description: Its clients can neither push nor pull. See its log.
      - alert: RdmadNotReady
        expr: rdmad_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: rdmad on {{ $labels.instance }} is not ready.
          description: "`rdmactl status` there says what it is waiting for."
      - alert: RdmadPushesFail
        expr: increase(rdmad_pushes_total{outcome="failed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Pushes on {{ $labels.instance }} did not commit.
          description: The trainer's error names the rank, and why.
      - alert: RdmadPullsFail
        expr: increase(rdmad_pulls_total{outcome="failed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Pulls on {{ $labels.instance }} failed.
          description: Its readers still have their old weights.
      - alert: RdmadReadersAreStale
        expr: rdmad_version_lag > 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A reader on {{ $labels.instance }} is {{ $value }} versions behind {{ $labels.model }}.
          description: "`rdmactl ls` shows which. Raise the threshold if versions are numbered in larger steps."
      - alert: RdmadOnSlowerPath
        # A series first appears with a count above zero, which increase() does not see.
        expr: increase(rdmad_fallbacks_total[15m]) > 0 or (rdmad_fallbacks_total unless rdmad_fallbacks_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fell back to {{ $labels.to }}, because of {{ $labels.cause }}."
          description: "`rdmactl peers` or `rdmactl doctor` there gives the fix."
      - alert: RdmadPortLost
        expr: rdmad_port_usable == 0 and max_over_time(rdmad_port_usable[1d]) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.port }} on {{ $labels.instance }} has stopped working."
          description: "`rdmactl devices` there says why."
      - alert: RdmadDamagedPieces
        expr: increase(rdmad_checksum_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Pieces reached {{ $labels.instance }} damaged.
          description: They were not installed. The log names the rail.
      - alert: RdmadActorRestarts
        expr: increase(rdmad_actor_restarts_total{actor!="device"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The actor {{ $labels.actor }} on {{ $labels.instance }} failed.
          description: "`rdmactl status` there gives the cause."
      - alert: RdmadLoanOverdue
        expr: rdmad_overdue_loans > 0 and on (job, instance) (rdmad_memory_used_bytes / rdmad_memory_budget_bytes > 0.8)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Memory on {{ $labels.instance }} is short, and a client has kept some past its timeout.
          description: "`rdmactl status` there names the client, which may be stopped."
