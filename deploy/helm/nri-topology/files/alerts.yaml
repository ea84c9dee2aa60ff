groups:
  - name: nri-topology
    rules:
      - alert: NriTopologyDown
        expr: up{job="nri-topology"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The plugin on {{ $labels.node }} does not answer, so new containers there may start unpinned.
      - alert: NriTopologyDisconnected
        expr: nri_topology_state_ok{topic="runtime"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The plugin on {{ $labels.node }} cannot reach the runtime, so new containers start unpinned.
          description: Run `nri-topology doctor` on the node.
      - alert: NriTopologyPlacementDisabled
        expr: nri_topology_state_ok{topic="placement"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No container is pinned on {{ $labels.node }}.
          description: The node's Events say why.
      - alert: NriTopologyFenceDegraded
        expr: nri_topology_state_ok{topic="fence"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pinned pods start slowly on {{ $labels.node }}, where shared containers are updated one by one.
          description: The node's Events say why.
      - alert: NriTopologyConfigRejected
        expr: nri_topology_state_ok{topic="config"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The plugin on {{ $labels.node }} runs on its old config, and would not start with the new one.
          description: The node's Events name the key at fault.
      - alert: NriTopologySlowReplies
        expr: >-
          histogram_quantile(0.99, sum by (node, le) (rate(nri_topology_reply_seconds_bucket[10m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Replies on {{ $labels.node }} are nearing the runtime's timeout, past which containers start unpinned.
      - alert: NriTopologyRefusingContainers
        expr: sum by (node, reason) (increase(nri_topology_refusals_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Containers keep being refused on {{ $labels.node }}: {{ $labels.reason }}."
          description: The pods' Events say what would fix it.
      - alert: NriTopologyMisalignedContainers
        expr: nri_topology_misaligned_containers > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} span more caches or NUMA nodes than they need."
      - alert: NriTopologyTopologyUnreadable
        expr: nri_topology_state_ok{topic="topology"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The CPUs of {{ $labels.node }} cannot be read, so the plugin goes by what it last saw."
          description: The node's Events say why.
      - alert: NriTopologyKubeletSettingsUnknown
        expr: nri_topology_state_ok{topic="kubelet"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "kubelet's settings on {{ $labels.node }} cannot be read, so its reserved CPUs may be given out."
          description: The node's Events say why.
      - alert: NriTopologyPodsNotWatched
        expr: nri_topology_state_ok{topic="pods"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.node }} cannot see pods' specs, and infers their sizes."
          description: The node's Events say why.
      - alert: NriTopologyUpdatesDegraded
        expr: nri_topology_state_ok{topic="updates"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Changes to running containers on {{ $labels.node }} are held up."
          description: The node's Events say why.
      - alert: NriTopologyHostSettingFailed
        expr: nri_topology_state_ok{topic="host"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A setting of the plugin's is not in force on {{ $labels.node }}."
          description: The node's Events say why.
      - alert: NriTopologyLocalityDegraded
        expr: nri_topology_state_ok{topic="locality"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Locality is enabled on {{ $labels.node }}, but does not work there."
          description: The node's Events say why.
      - alert: NriTopologyNotInForce
        expr: nri_topology_standing_warnings{reason="not-in-force"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} do not have in the kernel what they were given."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyMemoryShort
        expr: nri_topology_standing_warnings{reason="memory-short"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} are bound to NUMA nodes that are short of memory."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyRequirementUnmet
        expr: nri_topology_standing_warnings{reason="unmet"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} run with a requirement unmet."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyFellBackToShared
        expr: nri_topology_standing_warnings{reason="fell-back"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} run shared for want of room."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyOverflowed
        expr: nri_topology_standing_warnings{reason="overflowed"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} run outside the domain that they asked for."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyNotQuiet
        expr: nri_topology_standing_warnings{reason="not-quiet"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} lack the quiet CPUs that they asked for."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyNeedsRestart
        expr: nri_topology_standing_warnings{reason="needs-restart"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} need a restart to be placed as they should."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyNotKnown
        expr: nri_topology_standing_warnings{reason="unknown"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} were placed without some fact that could not be found."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologySettingIgnored
        expr: nri_topology_standing_warnings{reason="ignored"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.node }} have a setting that is ignored."
          description: Run `kubectl topology pods -A --warnings`, or read the pods' Events.
      - alert: NriTopologyInternalErrors
        expr: >-
          increase(nri_topology_internal_errors_total[15m]) > 0
          or (nri_topology_internal_errors_total > 0 unless nri_topology_internal_errors_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: A bug in the plugin on {{ $labels.node }} may have left a container unpinned.
          description: Its log has the traceback.
      - alert: NriTopologySchedulerDown
        expr: max(up{job="nri-topology-scheduler"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No extender answers, so the pods of the nri-topology scheduler stay Pending.
      - alert: NriTopologyExtenderNotWatching
        expr: nri_topology_extender_watching == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The extender {{ $labels.pod }} does not follow the API server, so its view of the nodes is ageing.
          description: Its /readyz and its log say why.
      - alert: NriTopologyExtenderSlow
        expr: >-
          histogram_quantile(0.99, sum by (verb, le) (rate(nri_topology_extender_request_seconds_bucket[10m]))) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The extender's {{ $labels.verb }} answers are nearing kube-scheduler's timeout.
      - alert: NriTopologyExtenderBindsFailing
        expr: sum(increase(nri_topology_extender_attempts_total{outcome="bind-failed"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The API server keeps failing the extender's binds.
          description: The pods' FailedScheduling Events have its answers.
      - alert: NriTopologyNodesClosed
        expr: max by (state) (nri_topology_extender_nodes{state!="fresh"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are {{ $labels.state }}, and take no pod with a requirement."
          description: "`kubectl topology nodes` names them."
      - alert: NriTopologyPodsWaiting
        expr: max(nri_topology_extender_waiting_pods) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} pods fit by totals and are refused by every node. No autoscaler adds a node for them."
          description: "`kubectl topology pods -A --warnings` says what would have to leave."
