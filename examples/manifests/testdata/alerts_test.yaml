# For promtool. Each alert is quiet at first, and then fires once however many replicas report.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'belay_blockers{belay_reason="FencingRequired",belay_severity="Critical",pod="a"}', values: 1x5}
      - {series: 'belay_blockers{belay_reason="FencingRequired",belay_severity="Critical",pod="b"}', values: 1x5}
      - {series: 'belay_blockers{belay_reason="OverQuota",belay_severity="Stuck",pod="a"}', values: 1x5}
    alert_rule_test:
      - {alertname: BelayGuestDown, eval_time: 1m}
      - alertname: BelayGuestDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, belay_reason: FencingRequired}
            exp_annotations:
              summary: "A workload is down or has lost a disk: FencingRequired. Run kubectl belay status."
              runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belayguestdown
  - interval: 1m
    input_series:
      - {series: 'belay_blockers{belay_reason="OverQuota",belay_severity="Stuck",pod="a"}', values: 1x5 stale}
      - {series: 'belay_blockers{belay_reason="OverQuota",belay_severity="Stuck",pod="restarted"}', values: _x6 1x10}
      - {series: 'belay_blockers{belay_reason="NodeNotReady",belay_severity="Warning",pod="a"}', values: 1x15}
    alert_rule_test:
      - {alertname: BelayOperationStuck, eval_time: 9m}
      - alertname: BelayOperationStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, belay_reason: OverQuota}
            exp_annotations:
              summary: "An operation does not end: OverQuota. Run kubectl belay status."
              runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belayoperationstuck
  - interval: 1m
    input_series:
      - {series: 'belay_blockers{belay_reason="PowerSourceUnverified",belay_severity="Warning",pod="a"}', values: 3x20}
      - {series: 'belay_blockers{belay_reason="NodeNotReady",belay_severity="Warning",pod="a"}', values: 1x20}
    alert_rule_test:
      - {alertname: BelayFencerNotTrusted, eval_time: 14m}
      - alertname: BelayFencerNotTrusted
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, belay_reason: PowerSourceUnverified}
            exp_annotations:
              summary: "A node could not be failed over: PowerSourceUnverified. Run kubectl belay status."
              runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belayfencernottrusted
  - interval: 1m
    input_series:
      - {series: 'belay_blockers_oldest_age_seconds', values: 0x20 stale}
      - {series: 'belay_status_age_seconds', values: 30x20 stale}
    alert_rule_test:
      - {alertname: BelayStatusUnknown, eval_time: 25m}
      - alertname: BelayStatusUnknown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No belay controller reports the cluster's state, so its other alerts cannot fire."
              runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belaystatusunknown
  - interval: 1m
    input_series:
      - {series: 'belay_blockers_oldest_age_seconds', values: 0x40}
      - {series: 'belay_status_age_seconds', values: 0+60x40}
    alert_rule_test:
      - {alertname: BelayStatusUnknown, eval_time: 20m}
      - alertname: BelayStatusUnknown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No belay controller reports the cluster's state, so its other alerts cannot fire."
              runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belaystatusunknown
