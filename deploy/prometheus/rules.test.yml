# promtool test rules deploy/prometheus/rules.test.yml
# Each test also checks that its alert does not fire early, and that it does not fire for unaffected series.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: ratios are left out where there is nothing to divide by
    interval: 1m
    input_series:
      - {series: 'refrain_estimated_client_tokens_total{route="main", model="a"}', values: 0+960x10}
      - {series: 'refrain_estimated_client_matched_tokens_total{route="main", model="a"}', values: 0+240x10}
      - {series: 'refrain_estimated_projected_tokens_total{route="main", model="a"}', values: 0+960x10}
      - {series: 'refrain_estimated_projected_matched_tokens_total{route="main", model="a"}', values: 0+720x10}
      - {series: 'refrain_measured_prompt_tokens_total{route="main", model="a"}', values: 0+960x10}
      - {series: 'refrain_cached_tokens_total{route="main", model="a"}', values: 0+480x10}
      - {series: 'refrain_measured_prompt_tokens_total{route="main", model="silent"}', values: 0+0x10}
      - {series: 'refrain_cached_tokens_total{route="main", model="silent"}', values: 0+0x10}
      - {series: 'refrain_estimated_direct_cost_tokens_total{route="main", model="a"}', values: 0+960x10}
      - {series: 'refrain_estimated_cost_tokens_total{route="main", model="a"}', values: 0+1200x10}
    promql_expr_test:
      - expr: sum by (model) (route_model:refrain_client_prefix_reuse:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{model="a"}', value: 0.25}]
      - expr: sum by (model) (route_model:refrain_projected_prefix_reuse:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{model="a"}', value: 0.75}]
      - expr: sum by (model) (route_model:refrain_reported_cache_hit:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{model="a"}', value: 0.5}]
      - expr: sum by (model) (route_model:refrain_estimated_saving:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{labels: '{model="a"}', value: -0.25}]

  - name: a replica is down
    interval: 1m
    input_series:
      - {series: 'up{job="refrain", instance="a"}', values: 0+0x10}
      - {series: 'up{job="refrain", instance="b"}', values: 1+0x10}
      - {series: 'up{job="database", instance="c"}', values: 0+0x10}
    alert_rule_test:
      - {alertname: RefrainDown, eval_time: 1m}
      - alertname: RefrainDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: refrain, instance: a}
            exp_annotations:
              summary: refrain at a does not answer.

  - name: the store fails and stays down
    interval: 1m
    input_series:
      - {series: 'refrain_store_up{instance="a"}', values: 0+0x10}
      - {series: 'refrain_store_up{instance="b"}', values: 1 0 0 1+0x10}
    alert_rule_test:
      - {alertname: RefrainStoreDown, eval_time: 2m}
      - alertname: RefrainStoreDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The store of a is failing, so requests go unrepaired and unrecorded.

  - name: requests fall back
    interval: 1m
    input_series:
      - {series: 'refrain_requests_total{status="2xx"}', values: 0+1000x30}
      - {series: 'refrain_fallbacks_total{reason="store"}', values: 0+100x30}
      - {series: 'refrain_fallbacks_total{reason="panic"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: RefrainFallingBack, eval_time: 10m}
      - alertname: RefrainFallingBack
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, reason: store}
            exp_annotations:
              summary: 10% of requests go without their history (store).

  - name: one upstream fails and another only refuses
    interval: 1m
    input_series:
      - {series: 'refrain_requests_total{route="a", status="2xx"}', values: 0+75x20}
      - {series: 'refrain_requests_total{route="a", status="5xx"}', values: 0+25x20}
      - {series: 'refrain_requests_total{route="b", status="429"}', values: 0+50x20}
      - {series: 'refrain_requests_total{route="b", status="5xx"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: RefrainErrors, eval_time: 5m}
      - alertname: RefrainErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, route: a}
            exp_annotations:
              summary: 25% of requests to a end in a 5xx.

  - name: one replica is slow
    interval: 1m
    input_series:
      - {series: 'refrain_overhead_seconds_bucket{instance="a", le="0.025"}', values: 0+50x20}
      - {series: 'refrain_overhead_seconds_bucket{instance="a", le="0.5"}', values: 0+100x20}
      - {series: 'refrain_overhead_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'refrain_overhead_seconds_bucket{instance="b", le="0.025"}', values: 0+100x20}
      - {series: 'refrain_overhead_seconds_bucket{instance="b", le="0.5"}', values: 0+100x20}
      - {series: 'refrain_overhead_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: RefrainSlow, eval_time: 10m}
      - alertname: RefrainSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: refrain at a holds the slowest requests for over 50 ms.

  - name: a busy model's prefix breaks
    interval: 1m
    input_series:
      - {series: 'refrain_estimated_client_tokens_total{route="main", model="busy"}', values: 0+20000x60}
      - {series: 'refrain_estimated_lost_tokens_total{route="main", model="busy", cause="window-slid"}', values: 0+10000x60}
      - {series: 'refrain_estimated_lost_tokens_total{route="main", model="busy", cause="tool-added"}', values: 0+100x60}
      - {series: 'refrain_estimated_client_tokens_total{route="main", model="quiet"}', values: 0+200x60}
      - {series: 'refrain_estimated_lost_tokens_total{route="main", model="quiet", cause="window-slid"}', values: 0+200x60}
    alert_rule_test:
      - {alertname: RefrainPrefixBreaking, eval_time: 20m}
      - alertname: RefrainPrefixBreaking
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: info, route: main, model: busy, cause: window-slid}
            exp_annotations:
              summary: busy on main loses 50% of its prompt tokens to window-slid.

  - name: an expiry is not the provider's miss
    interval: 1m
    input_series:
      - {series: 'refrain_measured_prompt_tokens_total{route="main", model="a"}', values: 0+20000x60}
      - {series: 'refrain_estimated_missed_tokens_total{route="main", model="a", reason="provider"}', values: 0+10000x60}
      - {series: 'refrain_measured_prompt_tokens_total{route="main", model="b"}', values: 0+20000x60}
      - {series: 'refrain_estimated_missed_tokens_total{route="main", model="b", reason="expired"}', values: 0+10000x60}
    alert_rule_test:
      - {alertname: RefrainProviderMissing, eval_time: 20m}
      - alertname: RefrainProviderMissing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: info, route: main, model: a}
            exp_annotations:
              summary: a on main misses 50% of its prompt tokens though their prefix is unchanged.

  - name: restored reasoning and summaries are allowed for
    interval: 1m
    input_series:
      - {series: 'refrain_estimated_direct_cost_tokens_total{route="main", model="a"}', values: 0+20000x60}
      - {series: 'refrain_estimated_cost_tokens_total{route="main", model="a"}', values: 0+30000x60}
      - {series: 'refrain_estimated_reasoning_cost_tokens_total{route="main", model="a"}', values: 0+0x60}
      - {series: 'refrain_estimated_compaction_cost_tokens_total{route="main", model="a"}', values: 0+0x60}
      - {series: 'refrain_estimated_direct_cost_tokens_total{route="main", model="b"}', values: 0+20000x60}
      - {series: 'refrain_estimated_cost_tokens_total{route="main", model="b"}', values: 0+30000x60}
      - {series: 'refrain_estimated_reasoning_cost_tokens_total{route="main", model="b"}', values: 0+5000x60}
      - {series: 'refrain_estimated_compaction_cost_tokens_total{route="main", model="b"}', values: 0+5000x60}
    alert_rule_test:
      - {alertname: RefrainCostsMore, eval_time: 20m}
      - alertname: RefrainCostsMore
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, route: main, model: a}
            exp_annotations:
              summary: a on main costs an estimated 150% of what going direct would.

  - name: an ejected endpoint of a pool
    interval: 1m
    input_series:
      - {series: 'refrain_endpoint_up{route="gpu", endpoint="a"}', values: 0+0x10}
      - {series: 'refrain_endpoint_up{route="gpu", endpoint="b"}', values: 1+0x10}
      - {series: 'refrain_endpoint_up{route="single", endpoint="c"}', values: 0+0x10}
    alert_rule_test:
      - {alertname: RefrainEndpointDown, eval_time: 2m}
      - alertname: RefrainEndpointDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, route: gpu, endpoint: a}
            exp_annotations:
              summary: a is ejected from the pool gpu.
