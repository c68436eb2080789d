# docs/metrics.md explains each metric and alert.
groups:
  - name: refrain.ratios
    rules:
      - record: route_model:refrain_client_prefix_reuse:ratio_rate5m
        expr: |
          sum by (route, model) (rate(refrain_estimated_client_matched_tokens_total[5m]))
          / (sum by (route, model) (rate(refrain_estimated_client_tokens_total[5m])) > 0)
      - record: route_model:refrain_projected_prefix_reuse:ratio_rate5m
        expr: |
          sum by (route, model) (rate(refrain_estimated_projected_matched_tokens_total[5m]))
          / (sum by (route, model) (rate(refrain_estimated_projected_tokens_total[5m])) > 0)
      - record: route_model:refrain_reported_cache_hit:ratio_rate5m
        expr: |
          sum by (route, model) (rate(refrain_cached_tokens_total[5m]))
          / (sum by (route, model) (rate(refrain_measured_prompt_tokens_total[5m])) > 0)
      - record: route_model:refrain_estimated_saving:ratio_rate5m
        expr: |
          1 - sum by (route, model) (rate(refrain_estimated_cost_tokens_total[5m]))
          / (sum by (route, model) (rate(refrain_estimated_direct_cost_tokens_total[5m])) > 0)
      - record: route_model:refrain_spending_dollars:rate5m
        expr: |
          sum by (route, model) (rate(refrain_estimated_cost_dollars_total[5m]))
          + sum by (route, model) (rate(refrain_output_cost_dollars_total[5m]))

  - name: refrain.health
    rules:
      - alert: RefrainDown
        expr: up{job="refrain"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "refrain at {{ $labels.instance }} does not answer."
      - alert: RefrainStoreDown
        expr: refrain_store_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store of {{ $labels.instance }} is failing, so requests go unrepaired and unrecorded."
      - alert: RefrainEndpointDown
        expr: |
          min by (route, endpoint) (refrain_endpoint_up) == 0
          and on (route) count by (route) (min by (route, endpoint) (refrain_endpoint_up)) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} is ejected from the pool {{ $labels.route }}."
      - alert: RefrainFallingBack
        expr: |
          sum by (reason) (rate(refrain_fallbacks_total[10m]))
          / scalar(sum(rate(refrain_requests_total[10m]))) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests go without their history ({{ $labels.reason }})."
      - alert: RefrainErrors
        expr: |
          sum by (route) (rate(refrain_requests_total{status="5xx"}[5m]))
          / sum by (route) (rate(refrain_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.route }} end in a 5xx."
      - alert: RefrainSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(refrain_overhead_seconds_bucket[5m]))) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "refrain at {{ $labels.instance }} holds the slowest requests for over 50 ms."

  # Each denominator has a minimum value, so that a few short requests cannot trigger an alert.
  - name: refrain.cache
    rules:
      - alert: RefrainPrefixBreaking
        expr: |
          sum by (route, model, cause) (increase(refrain_estimated_lost_tokens_total[30m]))
          / ignoring (cause) group_left ()
          (sum by (route, model) (increase(refrain_estimated_client_tokens_total[30m])) > 100000) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.model }} on {{ $labels.route }} loses {{ $value | humanizePercentage }} of its prompt
            tokens to {{ $labels.cause }}.
      - alert: RefrainProviderMissing
        expr: |
          sum by (route, model) (increase(refrain_estimated_missed_tokens_total{reason="provider"}[30m]))
          / (sum by (route, model) (increase(refrain_measured_prompt_tokens_total[30m])) > 100000) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.model }} on {{ $labels.route }} misses {{ $value | humanizePercentage }} of its prompt
            tokens though their prefix is unchanged.
      - alert: RefrainCostsMore
        expr: |
          sum by (route, model) (
            increase(refrain_estimated_cost_tokens_total[30m])
            - increase(refrain_estimated_reasoning_cost_tokens_total[30m])
            - increase(refrain_estimated_compaction_cost_tokens_total[30m])
          ) / (sum by (route, model) (increase(refrain_estimated_direct_cost_tokens_total[30m])) > 100000) > 1.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} on {{ $labels.route }} costs an estimated {{ $value | humanizePercentage }} of what
            going direct would.
