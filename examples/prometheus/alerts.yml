# Replicas of a shared channel all report the same backlog and dead letters, hence max. Counters are each one's own.
groups:
  - name: leat
    rules:
      - alert: LeatDown
        expr: up{job="leat"} == 0
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: LeatChannelDown
        expr: leat_channel_up == 0
        for: 1m
        annotations:
          summary: "The storage of {{ $labels.channel }} fails; run `leat doctor`"
      - alert: LeatDataLost
        expr: leat_losses > 0
        annotations:
          summary: "{{ $labels.channel }} has lost stored events; run `leat doctor`"
      - alert: LeatChannelNearlyFull
        expr: leat_channel_held_bytes / leat_channel_limit_bytes > 0.75
        for: 5m
        annotations:
          summary: "{{ $labels.channel }} will soon refuse producers; see `leat status`"
      - alert: LeatBacklogOld
        expr: max by (namespace, subscriber) (leat_backlog_age_seconds) > 300
        for: 5m
        annotations:
          summary: "Events for {{ $labels.subscriber }} have waited for over five minutes"
      - alert: LeatStalled
        expr: leat_stalled{reason!~"Paused|RateLimit"} > 0
        for: 2m
        annotations:
          summary: "Events for {{ $labels.subscriber }} stand still ({{ $labels.reason }}); run `leat doctor`"
      - alert: LeatKafkaTrouble
        expr: leat_channel_warnings > 0 or leat_subscriber_warnings > 0
        for: 5m
        annotations:
          summary: "Part of {{ $labels.channel }} is in trouble on its server; run `leat doctor`"
      - alert: LeatDeadLetters
        expr: max by (namespace, subscriber) (leat_dead_letters) > 0
        annotations:
          summary: "{{ $labels.subscriber }} has dead letters; see `leat dlq list`"
      - alert: LeatResourceNotReady
        expr: leat_resources_not_ready > 0
        for: 5m
        annotations:
          summary: "A {{ $labels.kind }} is not Ready; run `leat doctor`"
      - alert: LeatCutOffFromCluster
        expr: leat_cluster_connected == 0
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} routes by the last known rules; see its log"
