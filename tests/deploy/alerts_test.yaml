rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: A node that goes wrong in every way
    interval: 1m
    input_series:
      - {series: 'rdmad_info{job="j", instance="a"}', values: 1x30}
      - {series: 'up{job="j", instance="a"}', values: 1x30 0x10}
      - {series: 'rdmad_ready{job="j", instance="a"}', values: 0x30}
      - {series: 'rdmad_pushes_total{job="j", instance="a", outcome="failed"}', values: 0+1x30}
      - {series: 'rdmad_pulls_total{job="j", instance="a", outcome="failed"}', values: 0+1x30}
      - {series: 'rdmad_version_lag{job="j", instance="a"}', values: 9x30}
      - {series: 'rdmad_fallbacks_total{job="j", instance="a"}', values: _x25 1x5}
      - {series: 'rdmad_port_usable{job="j", instance="a"}', values: 1x5 0x25}
      - {series: 'rdmad_checksum_failures_total{job="j", instance="a"}', values: 0+1x30}
      - {series: 'rdmad_actor_restarts_total{job="j", instance="a", actor="planner"}', values: 0+1x30}
      - {series: 'rdmad_overdue_loans{job="j", instance="a"}', values: 1x30}
      - {series: 'rdmad_memory_used_bytes{job="j", instance="a", device="host"}', values: 9x30}
      - {series: 'rdmad_memory_budget_bytes{job="j", instance="a", device="host"}', values: 10x30}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 9}]
      - expr: count(ALERTS{alertstate="firing", alertname="RdmadDown"})
        eval_time: 35m
        exp_samples: [{labels: "{}", value: 1}]
  - name: A daemon that has never answered
    interval: 1m
    input_series:
      - {series: 'up{job="rdmad", instance="a"}', values: 0x10}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing", alertname="RdmadDown"})
        eval_time: 5m
        exp_samples: [{labels: "{}", value: 1}]
  - name: Old trouble, a port that never worked, and another program's outage
    interval: 1m
    input_series:
      - {series: 'up{job="other", instance="a"}', values: 0x30}
      - {series: 'rdmad_info{job="j", instance="a"}', values: 1x30}
      - {series: 'rdmad_fallbacks_total{job="j", instance="a"}', values: 1x30}
      - {series: 'rdmad_pulls_total{job="j", instance="a", outcome="failed"}', values: 3x30}
      - {series: 'rdmad_port_usable{job="j", instance="a"}', values: 0x30}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 30m
        exp_samples: []
