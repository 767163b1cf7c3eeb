# Prometheus rules over the gateways' /metrics, scraped as the job "stoker". Set the two latencies to your targets.
groups:
  - name: stoker
    rules:
      - alert: StokerGatewayDown
        expr: up{job="stoker"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The gateway at {{ $labels.instance }} cannot be scraped"}
      - alert: StokerNoGateway
        expr: absent(up{job="stoker"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No gateway answers}
      - alert: StokerModelHasNoWorker
        expr: count by (model) (stoker_requests_total{model!=""}) unless count by (model) (stoker_tokens_in_flight)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No gateway is connected to a worker of {{ $labels.model }}"}
      - alert: StokerRequestsFailing
        expr: >-
          sum by (model) (rate(stoker_requests_total{outcome="failed"}[5m]))
          / sum by (model) (rate(stoker_requests_total{outcome!="invalid"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests for {{ $labels.model }} fail"}
      - alert: StokerRequestsRejected
        expr: >-
          sum by (model) (rate(stoker_requests_total{outcome="rejected"}[5m]))
          / sum by (model) (rate(stoker_requests_total{outcome!="invalid"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of requests for {{ $labels.model }} find no room"}
      - alert: StokerSlowFirstToken
        expr: histogram_quantile(0.9, sum by (model, le) (rate(stoker_time_to_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The p90 time to first token of {{ $labels.model }} is over 2 s"}
      - alert: StokerSlowTokens
        expr: histogram_quantile(0.9, sum by (model, le) (rate(stoker_inter_token_latency_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The p90 time between tokens of {{ $labels.model }} is over 100 ms"}
      - alert: StokerQueueBehind
        expr: max by (model) (stoker_queue_oldest_wait_seconds) > 3600
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A queued item for {{ $labels.model }} has waited over an hour"}
