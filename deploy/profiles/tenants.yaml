# Tenants who are not trusted: their pinned containers share no core with anyone, and they cannot scatter small pods
# over every cache. Put this first. Tenants must not be able to label their own namespaces.
profiles:
  - name: tenants
    namespaceLabels: {example.com/tenant: "true"}
    forced: {smt: whole-cores}
    forbidden: [anti-affinity, spread]
