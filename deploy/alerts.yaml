# Example Prometheus rules. They are not part of the kustomization.
groups:
- name: staticpod
  rules:
  - alert: StaticPodDegraded
    expr: staticpod_degraded == 1
    for: 5m
    annotations:
      summary: "{{ $labels.set }} is degraded; run kubectl staticpod status"
  - alert: StaticPodRolloutStuck
    expr: count by (set) (staticpod_nodes) > 1
    for: 1h
    annotations:
      summary: "The nodes of {{ $labels.set }} have been on different revisions for an hour"
  - alert: StaticPodBackoffAtCap
    expr: staticpod_backoff_seconds >= 600
    annotations:
      summary: "A node of {{ $labels.set }} keeps failing, or has fallen back"
  - alert: StaticPodControllerHasNoLeader
    expr: sum(staticpod_leader) == 0 or absent(staticpod_leader)
    for: 5m
    annotations:
      summary: "No controller holds the lease, so nothing rolls out"
