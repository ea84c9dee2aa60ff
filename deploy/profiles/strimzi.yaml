# Strimzi's Kafka brokers, but not its dedicated controllers, its operators or Kafka Connect.
# The page cache that a broker lives on is filled from its own NUMA node first.
profiles:
  - name: strimzi
    matchLabels: {strimzi.io/component-type: kafka, strimzi.io/broker-role: "true"}
    defaults:
      align/container.kafka: numa
